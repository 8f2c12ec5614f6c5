"""A whole measurement: designed once, saved after every turn, resumed from its file."""

import datetime
import hashlib
import logging
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import psutil

from fitcheck.engine import Header
from fitcheck.engine.server import SERVING_FLAGS
from fitcheck.errors import BadInputError
from fitcheck.measure import bench, cost
from fitcheck.measure.arms import with_defaults
from fitcheck.measure.memory import check_memory
from fitcheck.measure.results import Arm, Kind, Lever, Method, Results, load, save
from fitcheck.measure.rig import Rig
from fitcheck.measure.timing import MIN_PASSES, Timer, turns
from fitcheck.models import builtin_spec
from fitcheck.models.cache import cache_dir
from fitcheck.models.weights import generated
from fitcheck.planning.request import Request
from fitcheck.units import MIB

Progress = Callable[[str, int, int], None]  # what is happening, turns done, turns in all


@dataclass(frozen=True)
class Question:
    """What to measure. Empty or zero fields take the defaults of the kind."""

    kind: Kind
    words: Sequence[str]  # the model and llama-server's flags
    arms: Sequence[str] = ()
    sizes: Sequence[int] = ()  # depths, or contexts
    passes: int = MIN_PASSES
    tokens: int = 0
    quick: bool = False


def measure(question: Question, rig: Rig, path: Path | None, progress: Progress) -> Results:
    """Answer `question`, going on from whatever `path` holds of the answer already."""
    default_context = cost.DEFAULT_CONTEXT if question.kind == "cost" else bench.DEFAULT_CONTEXT
    request = with_defaults(Request.read(rig.engine, question.words), default_context)
    request = request.changed(request.line.without("--kv-lend"))  # each arm says whether it lends
    if request.settings.user_placed:
        raise BadInputError(
            "-ngl, -ot and -fit off fix the placement; drop them, or pass them to `bench --arm`"
        )
    if question.kind not in ("cost", "map"):
        bench.size_card(rig, request)
    path = path or default_path(question.kind, request.name)

    results = describe(question, rig, request)
    if path.exists():
        results = resumed(load(path), results, path)
    else:
        progress("planning", 0, 1)
        results.arms, results.levers = _design(question, rig, request, results.method)
        require_ram(results.arms if question.kind != "map" else [])
        save(results, path)

    if question.kind == "memory":
        for arm in [arm for arm in results.arms if not (arm.real_memory or arm.failure)]:
            fit_args = request.line.without("-m").with_("--fit-order", arm.name).words
            check_memory(rig, weights_file(request, progress), arm, fit_args)
            save(results, path)
    elif any(turns(results.arms, results.method.passes)):
        take_turns(results, rig, weights_file(request, progress), path, progress)
    return results


def weights_file(request: Request, progress: Progress) -> Path:
    if not request.is_builtin:
        return Path(request.settings.model)
    progress("generating weights", 0, 1)
    return generated(request.engine, builtin_spec(request.name))


def default_path(kind: Kind, model: str) -> Path:
    return Path("fitcheck-results", f"{kind}-{model.removesuffix('.gguf')}.json")


def describe(question: Question, rig: Rig, request: Request) -> Results:
    if question.passes < MIN_PASSES:
        raise BadInputError(f"--passes: a spread takes at least {MIN_PASSES}")
    is_host_share = rig.label == "measured, host share"
    # A token takes a second on a small host, and 15 ms on a large card.
    tokens = question.tokens or (8 if is_host_share else 32) // (4 if question.quick else 1)
    is_planned = question.kind == "map" or (question.kind == "memory" and is_host_share)
    cards = [f"{card.free_bytes // MIB}MiB" for card in rig.cards] or [rig.cap]
    return Results(
        kind=question.kind,
        label="planned" if is_planned else rig.label,
        model=request.name,
        weights="none" if is_planned else "generated" if request.is_builtin else "real",
        date=datetime.date.today().isoformat(),
        request=[
            *request.line.without("-m", *SERVING_FLAGS).words,
            *([] if request.is_builtin else [f"header={_digest(request.header)}"]),
            *(f"card={card}" for card in cards if card),
            *(f"arm={arm}" for arm in question.arms),
            *(f"size={size}" for size in question.sizes),
            *(["quick"] if question.quick else []),
        ],
        machine=rig.machine(request.settings.threads),
        method=Method(question.passes, tokens, prefill_tokens=512),
        arms=[],
    )


def _digest(header: Header) -> str:
    """Tells apart two files of one name."""
    return hashlib.sha256(msgspec.json.encode(header)).hexdigest()[:12]


def resumed(saved: Results, asked: Results, path: Path) -> Results:
    for field in ("kind", "model", "request", "machine", "method", "tuning"):
        if getattr(saved, field) != getattr(asked, field):
            raise BadInputError(
                f"{path} holds a run with another {field}; choose another --out, or delete it"
            )
    logging.getLogger(__name__).warning(
        "%s holds this run from %s, and its figures are kept. Delete it to measure afresh.",
        path,
        saved.date,
    )
    return saved


def _design(
    question: Question, rig: Rig, request: Request, method: Method
) -> tuple[list[Arm], list[Lever]]:
    if question.kind == "cost":
        return cost.design(request, method, lever_layers=4 if question.quick else 8)
    names = question.arms or ("ffn", bench.STOCK)
    if len({name.partition("=")[0] for name in names}) < len(names):
        raise BadInputError("--arm: two arms have the same name")
    if question.kind == "map":
        return bench.by_vram(request, names), []
    if question.kind == "memory":
        return bench.untimed(request, names), []
    context = request.settings.context
    if question.kind == "context":
        quick_sizes = [max(1024, context // 4), context] if question.quick else []
        return bench.by_context(request, names, question.sizes or quick_sizes, method), []
    names = bench.depth_arms(rig, request, question.arms, quick=question.quick)
    quick_sizes = [0, context] if question.quick else []
    return bench.by_depth(request, names, question.sizes or quick_sizes, method), []


def require_ram(arms: Sequence[Arm]) -> None:
    available_mib = psutil.virtual_memory().available / MIB
    for arm in arms:
        if arm.host_mib > available_mib:
            raise BadInputError(
                f"the arm {arm.name} needs {arm.host_mib:,.0f} MiB of RAM, and "
                f"{available_mib:,.0f} MiB are available; it would time the disk"
            )


def take_turns(results: Results, rig: Rig, model: Path, path: Path, progress: Progress) -> None:
    require_ram([arm for arm in results.arms if arm.depths])
    passes = results.method.passes
    total = passes * sum(bool(arm.depths) for arm in results.arms)

    def save_and_report(*_: Arm) -> None:
        save(results, path)
        left = list(turns(results.arms, passes))
        doing = f"pass {left[0][0] + 1} of {passes}: {left[0][1].name}" if left else "done"
        progress(doing, total - len(left), total)

    save_and_report()
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir()) as states:
        # An idle card fills its cache faster than a disk could.
        states_dir = None if rig.cards else Path(states)
        Timer(rig, model, results.method, states_dir).run(results.arms, save_and_report)
