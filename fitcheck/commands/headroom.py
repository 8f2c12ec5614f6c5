"""The smallest --fit-target with which a server survives a full context."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from msgspec import Struct

from fitcheck.base.console import Progress
from fitcheck.base.errors import BadInputError
from fitcheck.base.needs import announce
from fitcheck.base.sections import Section
from fitcheck.base.units import MIB
from fitcheck.engine.installed import lib_dir
from fitcheck.fit.request import Request
from fitcheck.flags.command_line import CommandLine
from fitcheck.models import find_model
from fitcheck.programs.builds import version
from fitcheck.programs.server import OutOfMemoryError, ServerError
from fitcheck.timing.arms import command_for, trial_arm
from fitcheck.timing.campaign import (
    label_of,
    require_ram,
    starts_text,
    weights_file,
    weights_to_write,
)
from fitcheck.timing.results import Arm, Method
from fitcheck.timing.summary import time_ms
from fitcheck.timing.timer import Timer, full_depth

DEFAULT_STEP_MIB = 100
REACH_MIB = 1536  # either side of the first target; from llama.cpp's 1024, that is -512 to 2560

_METHOD = Method(passes=1, generated_tokens=8, prefill_tokens=512)


class Start(Struct):
    """One placement, and what became of a server with it."""

    target_mib: int
    left_mib: int  # planned to stay free on the fullest card: the target, or up to a tensor more
    context: int
    stage: int
    args: list[str]  # the placement, without the model and the target
    out_of_memory: str | None = None  # the server's own words
    tokens_per_s: float | None = None  # on a real card, with the context full


class Headroom(Struct, kw_only=True):
    """The smallest --fit-target with which a server survives a full context."""

    format: int = 1
    label: Literal["planned", "measured"]
    model: str
    gpu: str
    build: str  # llama-server's version line
    step_mib: int  # how closely it searched, and how much it spares
    starts: list[Start]
    too_little_mib: int | None  # the most that was left by a start that ran out
    enough_mib: int | None  # the least that was left by a start that ran
    fits_whole: bool  # whether the model runs with nothing on the CPU
    target_mib: int | None  # the answer; None if no margin is safe
    left_mib: int | None  # at that target
    command: list[str] | None  # that runs the model at that target


@dataclass
class TargetSearch:
    """Bisects on targets, but judges by what each placement leaves free.

    A target may pass by luck, because its last tensor freed more than was asked. What a
    placement left free when it ran is enough whichever tensors move another day.
    """

    plan: Callable[[int], Start]
    run: Callable[[Start], None]  # fills in the outcome
    step_mib: int
    starts: list[Start] = field(default_factory=list)
    fits_whole: bool = False

    @property
    def most_starts(self) -> int:
        """The halvings down to a step, two for tensors of uneven size, and a confirmation."""
        return math.ceil(math.log2(2 * REACH_MIB / self.step_mib)) + 3

    @property
    def too_little_mib(self) -> int | None:
        return max((s.left_mib for s in self.starts if s.out_of_memory), default=None)

    @property
    def enough_mib(self) -> int | None:
        return min((s.left_mib for s in self.starts if not s.out_of_memory), default=None)

    def safe_target(self, first_mib: int) -> tuple[int, Start] | None:
        """A target with a step to spare, and the start that confirmed it."""
        lowest_mib, highest_mib = first_mib - REACH_MIB, first_mib + REACH_MIB
        self._bisect(lowest_mib, highest_mib)
        if (enough_mib := self.enough_mib) is None:
            return None
        tightest = next(s for s in self.starts if s.left_mib == enough_mib and not s.out_of_memory)
        self.fits_whole = tightest.stage == 0 and self.plan(lowest_mib).args == tightest.args
        if self.fits_whole:  # a step more would move weights for nothing
            return min(first_mib, enough_mib), tightest
        wanted_mib = enough_mib + self.step_mib
        # Where --fit cuts the context, it may miss its target; aim higher by as much.
        wanted_mib += max(0, wanted_mib - self.plan(wanted_mib).left_mib)
        # Memory is not monotonic, so the answer gets a start of its own.
        for target_mib in range(wanted_mib, max(wanted_mib, highest_mib) + 1, self.step_mib):
            if not (start := self._attempt(target_mib)).out_of_memory:
                return target_mib, start
        return None

    def _bisect(self, low_mib: int, high_mib: int) -> None:
        while high_mib - low_mib > 1 and len(self.starts) < self.most_starts - 1:
            middle_mib = (low_mib + high_mib) // 2
            start = self._attempt(middle_mib)
            if start.out_of_memory:
                low_mib = max(middle_mib, start.left_mib)
            else:
                high_mib = min(middle_mib, start.left_mib)
            if self.enough_mib is not None and self.enough_mib - low_mib <= self.step_mib:
                return

    def _attempt(self, target_mib: int) -> Start:
        """Neighbouring targets often give one placement, which is started only once."""
        start = self.plan(target_mib)
        for earlier in self.starts:
            if earlier.args == start.args:
                return earlier
        self.run(start)
        self.starts.append(start)
        return start


def find_headroom(
    request: Request, step_mib: int, timeout_s: float, progress: Progress
) -> Headroom:
    """Search around the command line's own --fit-target. Any other failure ends the search."""
    rig = request.rig
    if request.settings.user_placed:
        raise BadInputError(
            "-ngl, -ot, -ncmoe, -ncffn and -fit off fix the placement, so --fit-target would "
            "change nothing; leave them out, and unset their LLAMA_ARG_ variables"
        )
    first_arm, first_load = trial_arm("", request)
    first_mib = first_load.cards[0].margin_bytes // MIB
    is_simulated = label_of(rig) != "measured"
    arms: dict[int, Arm] = {}

    def plan(target_mib: int) -> Start:
        aimed = request.with_("-fitt", str(target_mib))
        arm, loaded = trial_arm(f"-fitt {target_mib}", aimed)
        arms[target_mib] = arm
        left_bytes = min(card.free_bytes - card.total_bytes for card in loaded.cards)
        args = CommandLine.parse(arm.args).without("-fitt").words
        return Start(target_mib, left_bytes // MIB, arm.context, arm.stage, args)

    def run(start: Start) -> None:
        arm = arms[start.target_mib]
        arm.depths = [full_depth(arm.context, _METHOD)]
        require_ram([arm])
        last = [f"{s.target_mib} {_outcome(s)}; " for s in search.starts[-1:]]
        progress(f"{''.join(last)}trying {arm.name}", len(search.starts), search.most_starts)
        try:
            arm.samples = timer.time(arm, pass_index=0)
        except OutOfMemoryError as error:
            start.out_of_memory = str(error)
        except ServerError as error:
            raise ServerError(f"at {arm.name}, with no sign of a full card, {error}") from error
        if not is_simulated and (ms := time_ms(arm, arm.depths[0])):
            start.tokens_per_s = round(1000 / ms.median, 2)

    search = TargetSearch(plan, run, step_mib)
    duration = starts_text(f"about {search.most_starts} times", first_arm.context)
    model = _model(request, is_simulated, duration, progress)
    timer = Timer(request, model, _METHOD, timeout_s=timeout_s)
    target_mib = left_mib = command = None
    if found := search.safe_target(first_mib):
        target_mib, confirming = found
        left_mib = confirming.left_mib
        command = command_for(request, ["-fitt", str(target_mib), *confirming.args])
    return Headroom(
        label="planned" if is_simulated else "measured",
        model=request.name,
        gpu=rig.gpu,
        build=version(rig.bin_dir or lib_dir()),
        step_mib=step_mib,
        starts=search.starts,
        too_little_mib=search.too_little_mib,
        enough_mib=search.enough_mib,
        fits_whole=search.fits_whole,
        target_mib=target_mib,
        left_mib=left_mib,
        command=command,
    )


def _model(request: Request, is_simulated: bool, duration: str, progress: Progress) -> Path:
    request.require_weights()
    if request.is_builtin and is_simulated:  # nothing is timed, so it needs no weights
        announce(duration)
        return find_model(request.name, vocabulary=True)
    announce(duration, weights_to_write(request))
    return weights_file(request, progress)


def _outcome(start: Start) -> str:
    return "ran out of memory" if start.out_of_memory else "ran"


def headroom_section(found: Headroom) -> Section:
    columns = 5 if found.label == "measured" else 4  # the host's share is shown as no speed

    def row(start: Start) -> list[str]:
        cells = [str(start.target_mib), f"{start.left_mib:,}", f"{start.context:,}"]
        speed = f"{start.tokens_per_s:.3g}" if start.tokens_per_s else "-"
        return [*cells, "out of memory" if start.out_of_memory else "ran", speed][:columns]

    headings = ["--fit-target", "MiB left free, planned", "Context", "Result", "Tokens/s, one pass"]
    return Section(
        f"{found.model}: starts of llama-server, each filled to the end of its context",
        f"{found.label}: {found.gpu}; llama.cpp {found.build}",
        headings[:columns],
        [row(start) for start in found.starts],
        list(_notes(found)),
    )


def _notes(found: Headroom) -> Iterator[str]:
    if found.label == "planned":
        yield "A simulated card rehearses the search, and says nothing about a real driver."
    if found.target_mib is None:
        yield f"No target is safe: {found.starts[-1].out_of_memory}"
        yield "Close other programs that use the card, or search higher with a larger -fitt."
        return
    if found.fits_whole:
        yield f"The model fits whole and ran, with {found.enough_mib:,} MiB left free."
        yield f"Use --fit-target {found.target_mib}. A lower one would change nothing."
        return
    if found.too_little_mib is None:
        yield (
            "No start ran out of memory. Some drivers spill into RAM instead, and slow down: "
            "compare the speeds. To search lower, pass a smaller -fitt."
        )
    else:
        yield (
            f"Leaving {found.too_little_mib:,} MiB free was too little, "
            f"and {found.enough_mib:,} MiB was enough."
        )
    yield f"Use --fit-target {found.target_mib}, which ran and leaves {found.left_mib:,} MiB free."
