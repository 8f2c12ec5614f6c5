"""How one arm is timed, and in which order the arms take their turns."""

import logging
import math
import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from fitcheck.base.turn import CHECK_TOKENS
from fitcheck.engine.results import size_bytes
from fitcheck.fit.placed import spelt_for
from fitcheck.fit.request import Request
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.trials import config_line
from fitcheck.programs.builds import NO_FEW_VARIABLE
from fitcheck.programs.server import OutOfMemoryError, Server, ServerError, serve
from fitcheck.timing.results import Arm, Method, Sample

MIN_PASSES = 3
_MIN_ROUNDS = 2  # of a sample that is cut short
_DRAFT_RESERVE_TOKENS = 8
SPARE_TOKENS = 16  # for drafts, and the server's own reserve at the end of the context
# Checkpoints and the prompt cache copy state to the host in the middle of a prefill.
_SERVER_FLAGS = ("--ctx-checkpoints", "0", "--cache-ram", "0", "--no-warmup")
# Only an arm with the flag lends. Unlike the flag, the variable does no harm to other builds.
# A trial has no token, and its files are in the cache, since they were planned.
_VARIABLES = {"LLAMA_ARG_KV_LEND": "off", "LLAMA_ARG_OFFLINE": "1"}
_KERNEL_OFF = {NO_FEW_VARIABLE: "1"}

_Count = Annotated[int, Meta(ge=0, le=2**31)]
_Ms = Annotated[float, Meta(ge=0, le=1e12)]


class _Timings(Struct):
    prompt_n: _Count
    prompt_ms: _Ms
    predicted_n: _Count
    predicted_ms: _Ms
    draft_n: _Count = 0
    draft_n_accepted: _Count = 0

    @property
    def rounds(self) -> int:
        """The first token comes out of the prefill, and an accepted draft takes no round."""
        return self.predicted_n - 1 - self.draft_n_accepted


class _Completion(Struct):
    timings: _Timings
    tokens: list[int] = []


class _Event(Struct):
    timings: _Timings | None = None
    error: Any = None


def full_depth(context: int, method: Method) -> int:
    """The deepest point from which the timed tokens still fit."""
    timed_tokens = method.generated_tokens + method.checks * CHECK_TOKENS
    return max(1, context - max(256, timed_tokens + SPARE_TOKENS))


@dataclass
class Timer:
    """Times arms of one model.

    With a `states_dir`, the cache is filled once and saved, and later arms restore it: on a real
    card, filling 60k tokens takes far longer than all the timing.
    """

    request: Request
    model: Path
    method: Method
    states_dir: Path | None = None
    timeout_s: float = 7200  # for a load, and for each request

    def run(self, arms: Sequence[Arm], on_progress: Callable[[Arm], None] = lambda _: None) -> None:
        """Time what is still missing, adding samples or a failure to each arm."""
        if self.method.one_start:
            self._run_in_one_start_each(arms, on_progress)
            return
        for pass_index, arm in turns(arms, self.method.passes):
            try:
                arm.samples = [*arm.samples, *self.time(arm, pass_index)]
            except OutOfMemoryError as error:
                arm.failure = str(error)
            except ServerError as error:
                raise ServerError(f"{arm.name}: {error}") from error
            on_progress(arm)

    def _run_in_one_start_each(
        self, arms: Sequence[Arm], on_progress: Callable[[Arm], None]
    ) -> None:
        """No arm waits for another here, so one that crashes is reported after the rest."""
        crashes = []
        for arm in arms:
            passes = range(self.method.passes)
            # By depth, so that no sample pays for the shrinking of a deeper chat.
            missing = sorted((depth, n) for n in passes for depth in arm.missing_depths(n))
            if not missing:
                continue
            try:
                with self._chat(arm) as chat:
                    for depth, pass_index in missing:
                        arm.samples = [*arm.samples, self._sample(chat, depth, pass_index)]
                        on_progress(arm)
            except OutOfMemoryError as error:
                arm.failure = str(error)
                on_progress(arm)
            except ServerError as error:
                crashes.append(f"{arm.name}: {error}")
        if crashes:
            raise ServerError("; ".join(crashes))

    def time(self, arm: Arm, pass_index: int) -> list[Sample]:
        """One pass over the arm's depths, on a server of its own."""
        with self._chat(arm) as chat:
            return [self._sample(chat, d, pass_index) for d in arm.missing_depths(pass_index)]

    @contextmanager
    def _chat(self, arm: Arm) -> Iterator["_Chat"]:
        """An empty chat on a server that is warmed up."""
        rig = self.request.rig
        speculates = _speculates(arm)
        # An older build saves a slot without the draft's cache.
        states_dir = None if speculates and rig.bin_dir else self.states_dir
        args = ["-m", str(self.model), *arm.args, *_SERVER_FLAGS]
        args += ["--slot-save-path", str(states_dir)] if states_dir else []
        self.request.engine.close()  # free the card's memory that the planning process holds
        with serve(
            spelt_for(self.request, CommandLine.parse(args)),
            rig.serving_cards,
            bin_dir=rig.bin_dir,
            timeout_s=self.timeout_s,
            variables={**_VARIABLES, **rig.variables, **(_KERNEL_OFF if arm.kernel_off else {})},
        ) as server:
            chat = _Chat(server, states_dir, speculates)
            chat.extend(min(self.method.prefill_tokens, *arm.depths), generate=2)
            chat.tokens = []
            yield chat

    def _sample(self, chat: "_Chat", depth: int, pass_index: int) -> Sample:
        chat.fill(depth - self.method.prefill_tokens)
        timings = chat.extend(depth, self.method.generated_tokens + 1, self.method.sample_s)
        if timings.rounds < 1:
            raise ServerError(f"llama-server generated nothing at depth {depth}")
        round_ms = round(timings.predicted_ms / timings.rounds, 3)
        prefill_token_ms = timings.prompt_n and round(timings.prompt_ms / timings.prompt_n, 5)
        if not (round_ms and prefill_token_ms):
            raise ServerError(f"llama-server says that depth {depth} took no time")
        return Sample(
            pass_index=pass_index,
            depth=depth,
            round_ms=round_ms,
            prefill_token_ms=prefill_token_ms,
            drafted=timings.draft_n,
            accepted=timings.draft_n_accepted,
            rounds=timings.rounds,
            check_ms=chat.check_ms(self.method.checks),
        )


def _speculates(arm: Arm) -> bool:
    return CommandLine.parse(arm.args).speculates or config_line().speculates


def saved_chats_bytes(request: Request, arms: Sequence[Arm], method: Method) -> int:
    """About what `states_dir` gets: a chat for each depth, and another with a draft's cache."""
    chats = {
        (length, _speculates(arm))
        for pass_index, arm in turns(arms, method.passes)
        for depth in arm.missing_depths(pass_index)
        if (length := depth - method.prefill_tokens) > 0
    }
    if not chats:
        return 0
    loaded = request.inspect(request.line)
    kv_bytes, state_bytes = (
        size_bytes(tensor for tensor in loaded.tensors if tensor.role == role)
        for role in ("kv", "state")
    )
    return sum(kv_bytes * n // loaded.context + state_bytes // loaded.slots for n, _ in chats)


def turns(arms: Sequence[Arm], passes: int) -> Iterator[tuple[int, Arm]]:
    """Every arm once a pass, in reverse on odd passes, so that drift falls on all alike."""
    for pass_index in range(passes):
        for arm in reversed(arms) if pass_index % 2 else arms:
            if arm.missing_depths(pass_index):
                yield pass_index, arm


@dataclass
class _Chat:
    """One slot's tokens. They only ever grow: a recurrent state cannot be wound back."""

    server: Server
    states_dir: Path | None
    speculates: bool
    tokens: list[int] = field(default_factory=list)

    def extend(self, length: int, generate: int, limit_s: float | None = None) -> _Timings:
        """Grow the prompt to `length`, generate, and return the server's timings."""
        prompt = self.tokens + filler(len(self.tokens), length)
        request = {
            "prompt": prompt,
            "n_predict": generate,
            "cache_prompt": bool(self.tokens),
            "id_slot": 0,
            "top_k": 1,
            "ignore_eos": True,
            "return_tokens": True,
        }
        if generate and (self.speculates or limit_s):
            return self._streamed(request, generate, limit_s or math.inf)
        reply: _Completion = self.server.post("/completion", request, _Completion)
        self.tokens = prompt + (reply.tokens[:generate])
        return reply.timings

    def _streamed(self, request: dict[str, Any], generate: int, limit_s: float) -> _Timings:
        """The server shortens its drafts as the end nears, so ask for more, and hang up."""

        def is_enough(event: _Event) -> bool:
            if not (so_far := event.timings):
                return False
            is_late = so_far.predicted_ms >= 1000 * limit_s and so_far.rounds >= _MIN_ROUNDS
            return is_late or so_far.predicted_n >= generate

        request |= {"n_predict": generate + _DRAFT_RESERVE_TOKENS, "timings_per_token": True}
        events: list[_Event] = self.server.post_streamed("/completion", request, _Event, is_enough)
        self.tokens = []
        timings = [event.timings for event in [*filter(is_enough, events), *events[::-1]]]
        if not (found := next(filter(None, timings), None)):
            cause = next((event.error for event in events if event.error), "no timings")
            raise ServerError(f"llama-server failed while generating: {cause!r:.300}")
        return found

    def check_ms(self, batches: int) -> float | None:
        """After generation, the median time of short prompts, which stand for checks of drafts."""
        if not (batches and self.tokens):
            return None
        self.tokens.pop()  # it was sampled, but never decoded
        timed = [self.extend(len(self.tokens) + CHECK_TOKENS, generate=0) for _ in range(batches)]
        times_ms = [each.prompt_ms for each in timed if each.prompt_n == CHECK_TOKENS]
        return round(statistics.median(times_ms or [0]), 3) or None

    def fill(self, length: int) -> None:
        if length <= 0 or length < len(self.tokens):
            self.tokens = []
        if self.states_dir:
            self._restore(self.states_dir, length)
        if length > len(self.tokens):
            self.extend(length, generate=0)
            if self.states_dir:
                name = f"{length}.draft.slot" if self.speculates else f"{length}.slot"
                self.server.post("/slots/0?action=save", {"filename": name})
                os.sync()  # or the disk would be busy while the next sample is timed

    def _restore(self, states_dir: Path, limit: int) -> None:
        """The longest saved chat up to `limit`. One with a draft's cache serves every arm."""
        files = states_dir.glob("*.draft.slot" if self.speculates else "*.slot")
        names = {int(file.name.partition(".")[0]): file.name for file in files}
        self.tokens = []
        if length := max((length for length in names if length <= limit), default=0):
            try:
                self.server.post("/slots/0?action=restore", {"filename": names[length]})
            except ServerError as error:  # this arm's cache is of another type or layout
                logging.getLogger(__name__).warning("This arm fills its own cache: %s", error)
                self.states_dir = None
            else:
                self.tokens = filler(0, length)


def filler(start: int, end: int) -> list[int]:
    """Ordinary tokens of any vocabulary, in an order that does not soon repeat."""
    return [300 + position * position % 1009 for position in range(start, end)]
