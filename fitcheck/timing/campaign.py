"""A whole measurement: designed once, saved after every turn, resumed from its file."""

import datetime
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import psutil
from msgspec import structs

from fitcheck.base.cache import cache_dir, digest
from fitcheck.base.console import Progress
from fitcheck.base.errors import BadInputError
from fitcheck.base.locks import claimed, scratch
from fitcheck.base.needs import Writes, announce
from fitcheck.base.turn import AGENT_STEP
from fitcheck.base.units import GIB, MIB
from fitcheck.engine.installed import lib_dir
from fitcheck.engine.results import HOST
from fitcheck.fit.limits import MAX_CONTEXT
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.flags.table import DEFAULT_UBATCH
from fitcheck.flags.trials import config_line, trial_arguments
from fitcheck.models import builtin_spec
from fitcheck.models.weights import generated, unwritten_bytes
from fitcheck.programs.builds import NO_FEW_VARIABLE, has_few_kernel, version
from fitcheck.programs.patching import series_digest
from fitcheck.timing.request_words import identity, saved_request
from fitcheck.timing.results import (
    HOST_SHARE,
    Arm,
    Kind,
    Label,
    Method,
    Platform,
    Results,
    load,
    save,
)
from fitcheck.timing.timer import MIN_PASSES, Timer, saved_chats_bytes, turns

_CHECKS = 3  # in each sample of `cost`


@dataclass(frozen=True)
class Question:
    """What to measure. Empty or zero fields take the defaults of the kind."""

    kind: Kind
    arms: Sequence[str] = ()
    sizes: Sequence[int] = ()  # depths, or contexts
    passes: int = MIN_PASSES
    tokens: int = 0
    quick: bool = False
    out: Path | None = None
    sample_s: float | None = None
    one_start: bool = False


@dataclass
class Campaign:
    request: Request
    results: Results
    path: Path
    progress: Progress

    @classmethod
    @contextmanager
    def open(cls, question: Question, request: Request, progress: Progress) -> Iterator[Self]:
        """A campaign that has no arms yet. Until the block ends, its file is no other run's."""
        if question.kind != "map":  # which only plans
            request.require_weights()
        path = question.out or default_path(question.kind, request.name)
        with claimed(path):
            yield cls(request, _describe(question, request), path, progress)

    def resume(self) -> bool:
        """Go on from the file, if there is one. It must hold the same run, but for its passes."""
        if not self.path.exists():
            return False
        saved = load(self.path)
        if differing := _first_difference(saved, self.results):
            raise BadInputError(
                f"{self.path} holds a run with another {differing}; "
                "choose another --out, or delete it"
            )
        begun = (sample.pass_index + 1 for arm in saved.arms for sample in arm.samples)
        passes = max([self.results.method.passes, *begun])
        saved.method = structs.replace(saved.method, passes=passes)
        logging.getLogger(__name__).warning(
            "%s holds this run from %s, and its figures are kept. Delete it to measure afresh.",
            self.path,
            saved.date,
        )
        self.results = saved
        return True

    def save(self) -> None:
        save(self.results, self.path)

    def take_turns(self, rig: Rig | None = None, arms: Sequence[Arm] = ()) -> None:
        """Time what these arms or all still lack, on the request's rig or on another."""
        arms, passes = arms or self.results.arms, self.results.method.passes
        if not any(turns(arms, passes)):
            return
        require_ram([arm for arm in arms if arm.depths])
        total = passes * len([arm for arm in arms if arm.depths])
        request = replace(self.request, rig=rig or self.request.rig)

        def report() -> None:
            left = list(turns(arms, passes))
            if not left:
                doing = "done"
            elif self.results.method.one_start:
                doing = next(arm.name for arm in arms if arm.missing_depths(passes - 1))
            else:
                doing = f"pass {left[0][0] + 1} of {passes}: {left[0][1].name}"
            self.progress(doing, total - len(left), total)

        def save_and_report(_: Arm) -> None:
            self.save()
            report()

        # An idle card fills its cache faster than a disk could.
        saves_chats = bool(request.rig.devices)
        chats_bytes = saved_chats_bytes(request, arms, self.results.method) if saves_chats else 0
        announce(
            _duration(arms, self.results.method),
            {**weights_to_write(request), "saved chats (deleted afterwards)": chats_bytes},
        )
        self.save()
        model = weights_file(request, self.progress)
        report()
        with scratch(cache_dir()) as states:
            states_dir = states if saves_chats else None
            Timer(request, model, self.results.method, states_dir).run(arms, save_and_report)


def _duration(arms: Sequence[Arm], method: Method) -> str:
    left = [arm for _, arm in turns(arms, method.passes)]
    starts = len({id(arm) for arm in left} if method.one_start else left)
    deepest = max(depth for arm in left for depth in arm.depths)
    return starts_text(f"{starts} times" if starts > 1 else "once", deepest)


def starts_text(how_often: str, depth: int) -> str:
    """The work and not its minutes, since how fast the machine does it is the question."""
    return (
        f"This starts llama-server {how_often}, with chats of up to {depth:,} tokens. "
        "For a large model, that takes many minutes."
    )


def _first_difference(saved: Results, asked: Results) -> str | None:
    # Version 0.1.0 ran under config.ini too, and neither recorded it nor spelt it out.
    configured = list(trial_arguments(asked.config or []))

    def compared(results: Results) -> dict[str, object]:
        return {
            "kind": results.kind,
            "model": results.model,
            "config.ini": asked.config if results.config is None else results.config,
            "request": identity(results.request, configured),
            "build": results.machine.build,
            "version of the patches": results.machine.patches,
            "machine": results.machine,
            "method": structs.replace(results.method, passes=0, prefill_tokens=0, checks=0),
            # A run of bench goes on with the prompts that it began with.
            "--turn": results.tuning and results.method.prefill_tokens,
            "tuning": results.tuning,
        }

    its, ours = compared(saved), compared(asked)
    return next((name for name in its if its[name] != ours[name]), None)


def for_arms(request: Request) -> Request:
    """The request that arms vary. Each of them says how it is placed, and whether it lends."""
    if request.settings.user_placed:
        raise BadInputError(
            "-ngl, -ot and -fit off fix the placement; drop them, or pass them to `bench --arm`"
        )
    return request.without("--kv-lend")


def label_of(rig: Rig) -> Label:
    if "simulated" in rig.gpu and not rig.is_idle:
        source = f"--llama-bin: {rig.bin_dir}" if rig.bin_dir else "this build"
        raise BadInputError(f"{source} has a simulated card, whose timings would mean nothing")
    return HOST_SHARE if rig.is_idle else "measured"


def machine_of(request: Request) -> Platform:
    (cpu,) = (device for device in request.engine.devices() if device.name == HOST)
    bin_dir = request.rig.bin_dir or lib_dir()
    return Platform(
        cpu=cpu.description.strip(),
        threads=request.settings.threads,
        ram_gib=round(psutil.virtual_memory().total / GIB),
        gpu=request.rig.gpu,
        build=version(bin_dir),
        patches=series_digest(),
        has_few_kernel=has_few_kernel(bin_dir) and os.environ.get(NO_FEW_VARIABLE, "0") == "0",
    )


def weights_to_write(request: Request) -> Writes:
    size_bytes = unwritten_bytes(builtin_spec(request.name)) if request.is_builtin else 0
    return {"generated weights (kept)": size_bytes}


def weights_file(request: Request, progress: Progress) -> Path:
    """Announce `weights_to_write` first."""
    if not request.is_builtin:
        return Path(request.settings.model)
    progress("generating weights", 0, 1)
    return generated(request.engine, builtin_spec(request.name))


def default_path(kind: Kind, model: str) -> Path:
    return Path("fitcheck-results", f"{kind}-{model.removesuffix('.gguf')}.json")


def _describe(question: Question, request: Request) -> Results:
    rig = request.rig
    if question.passes < MIN_PASSES:
        raise BadInputError(f"--passes: a spread takes at least {MIN_PASSES}")
    if question.kind == "context" and (size := max(question.sizes, default=0)) > MAX_CONTEXT:
        raise BadInputError(f"--at: {size:,} tokens are past the limit of {MAX_CONTEXT:,}")
    # A token takes a second on a small host, and 15 ms on a large card.
    tokens = question.tokens or (8 if rig.is_idle else 32) // (4 if question.quick else 1)
    prefill_tokens = DEFAULT_UBATCH if question.kind == "cost" else AGENT_STEP.prompt_tokens
    checks = _CHECKS if question.kind == "cost" else 0
    is_planned = question.kind == "map" or (question.kind == "memory" and rig.is_idle)
    is_listed = rig.devices and rig.stated.vram is None  # what is free there changes by the day
    sizes_bytes = [rig.cap_bytes] if is_listed else [card.free_bytes for card in rig.cards]
    return Results(
        kind=question.kind,
        label="planned" if is_planned else label_of(rig),
        model=request.name,
        weights="none" if is_planned else "generated" if request.is_builtin else "real",
        date=datetime.date.today().isoformat(),
        request=saved_request(
            [
                *request.line.words,
                *([] if request.is_builtin else [f"header={digest(request.header, 12)}"]),
                *(f"card={size // MIB}MiB" for size in sizes_bytes if size),
                *(f"arm={arm}" for arm in question.arms),
                *(f"size={size}" for size in question.sizes),
                *(["quick"] if question.quick else []),
            ]
        ),
        machine=machine_of(request),
        method=Method(
            question.passes, tokens, prefill_tokens, question.sample_s, question.one_start, checks
        ),
        arms=[],
        config=config_line().words,
    )


def require_ram(arms: Sequence[Arm]) -> None:
    available_mib = psutil.virtual_memory().available / MIB
    for arm in arms:
        if arm.host_mib > available_mib:
            raise BadInputError(
                f"the arm {arm.name} needs {arm.host_mib:,.0f} MiB of RAM, and "
                f"{available_mib:,.0f} MiB are available; it would time the disk"
            )
