"""The ordering matrix: each model, in every stage that it has, under every order."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from fitcheck.base.console import Progress, silent
from fitcheck.base.errors import BadInputError, FitcheckError
from fitcheck.base.needs import announce_cpu_time
from fitcheck.base.units import GIB
from fitcheck.engine import Card, Engine
from fitcheck.engine.pool import gather
from fitcheck.evidence.verify.judge import judge
from fitcheck.evidence.verify.orders import MTP, ORDERS, stage_spans
from fitcheck.evidence.verify.probe import Cards, Probe
from fitcheck.evidence.verify.results import Job, Outcome, Remarks, Verdict, verdict_of
from fitcheck.fit.limits import check_counts
from fitcheck.fit.request import Request
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import MODEL_FLAGS, WITH_MTP
from fitcheck.models import builtin_names, builtin_spec, check_model, find_model
from fitcheck.models.files import other_kind, read_gguf, shard_names

FLAGS = ("-c", "32768")
MODEL_CPU_MINUTES = 0.1

Tell = Callable[[str], None]


def matrix_names() -> list[str]:
    return [name for name in builtin_names() if builtin_spec(name).in_matrix]


def run_matrix(
    models: Sequence[str | os.PathLike[str]] = (),
    progress: Progress = silent,
    *,
    flags: Sequence[str] = (),
    cards: Sequence[Card] = (),
    tell: Tell = lambda _: None,
) -> Verdict:
    """Check files, folders or built-in names; given none, the built-in matrix.

    `flags` are llama-server's. `cards` replace the budgets that would reach each stage.
    `tell` is given a note on each file of a folder that is no model.
    """
    jobs = matrix_jobs(models, flags, tuple(cards), tell)
    announce_cpu_time(len(jobs) * MODEL_CPU_MINUTES)
    return verdict_of(gather(jobs, "checking models", progress))


def matrix_jobs(
    models: Sequence[str | os.PathLike[str]] = (),
    flags: Sequence[str] = (),
    cards: Cards = (),
    tell: Tell = lambda _: None,
) -> list[Job]:
    names = [os.fspath(model) for model in models] or matrix_names()
    with Engine([Card(GIB)]) as engine:
        line = CommandLine.parse(flags)
        if line.has(*MODEL_FLAGS, "--fit-order"):
            raise BadInputError("--flags: the matrix sets the model and the order itself")
        engine.resolve(line.for_engine)
        check_counts(line)
        files = []
        for name in names:
            if name and Path(name).is_dir():
                files += _models_in(engine, Path(name), tell)
            else:  # refuse what the user named before any work starts
                check_model(engine, find_model(name))
                files.append(name)
    if not (cards or line.has("-c")):
        line = line.with_(*FLAGS)
    return [partial(_check, name, line, cards) for name in dict.fromkeys(files)]


def _files_in(folder: Path) -> list[str]:
    """Of a split model, the first shard that is there. A file counts once, however it is linked."""
    first_files: dict[Path, str] = {}
    seen: set[str] = set()

    def is_new(path: Path) -> bool:
        count = len(seen)
        seen.add(os.path.realpath(path))
        return len(seen) > count

    is_new(folder)
    for parent, below, names in os.walk(folder, followlinks=True):
        below[:] = [name for name in sorted(below) if is_new(Path(parent, name))]
        for path in sorted(Path(parent, name) for name in names):
            if path.suffix.lower() == ".gguf" and is_new(path):
                first_files.setdefault(path.with_name(shard_names(path.name)[0]), str(path))
    if not first_files:
        raise BadInputError(f"{folder}: this folder holds no .gguf file")
    return sorted(first_files.values())


def _models_in(engine: Engine, folder: Path, tell: Tell) -> list[str]:
    """A broken file passes for a model, so that its check reports it."""
    kinds: dict[str, str | None] = dict.fromkeys(_files_in(folder))
    for name in kinds:
        with suppress(BadInputError):
            kinds[name] = other_kind(read_gguf(engine, Path(name)))
    if all(kinds.values()):
        others = " and ".join(sorted(set(filter(None, kinds.values()))))
        raise BadInputError(f"{folder}: this folder holds no model, only {others}")
    for name in filter(kinds.get, kinds):
        tell(f"Skipped {name}, which is {kinds[name]}.")
    return [name for name, kind in kinds.items() if not kind]


def _check(name: str, line: CommandLine, cards: Cards, engine: Engine) -> Iterator[Outcome]:
    try:
        probe = open_probe(engine, name, line, cards)
        budgets = [(None, probe, cards)] if cards else stage_budgets(probe)
    except FitcheckError as error:
        yield Remarks(
            "matrix", bad_files=[str(error) if name in str(error) else f"{name}: {error}"]
        )
        return
    for stage, stage_probe, stage_cards in budgets:
        for order in ORDERS:
            yield judge("matrix", stage_probe, stage_cards, order, stage)


def open_probe(engine: Engine, name: str, line: CommandLine, cards: Cards = ()) -> Probe:
    """A probe for what a user typed, once the model is known to load."""
    request = Request.read(engine, line.with_("-m", name))
    request.require_weights()
    words = tuple(request.line.without("-m").for_engine)
    # llama.cpp uses an iGPU only where there is no other card.
    kind = min(cards, key=lambda card: card.kind == "igpu").kind if cards else "discrete"
    probe = Probe(engine, name, Path(request.settings.model), words, kind)
    if not probe.load().cards:
        raise BadInputError("--flags: these flags leave the model no card")
    return probe


def stage_budgets(probe: Probe) -> list[tuple[int, Probe, Cards]]:
    """The middle of each stage. Stage 4 exists only while the MTP layer is loaded."""
    budgets = {stage: (probe, span) for stage, span in stage_spans(probe).items()}
    if probe.header.has_mtp_layer and MTP not in budgets and not probe.load().experts:
        drafting = Probe(probe.engine, probe.name, probe.path, probe.flags + WITH_MTP)
        # llama.cpp cannot draft with every architecture, and moving the layer may save nothing.
        with suppress(BadInputError, KeyError):
            budgets[MTP] = (drafting, stage_spans(drafting)[MTP])
    return [(stage, b, b.card(span.at(0.5))) for stage, (b, span) in sorted(budgets.items())]
