"""The ordering matrix: each model, in every stage that it has, under every order."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from fitcheck.engine import Card, Engine
from fitcheck.engine.command_line import CommandLine
from fitcheck.engine.flags import WITH_MTP
from fitcheck.engine.pool import gather
from fitcheck.errors import BadInputError, FitcheckError
from fitcheck.features.verify.bench import Bench, Cards
from fitcheck.features.verify.judge import judge
from fitcheck.features.verify.orders import MTP, ORDERS, stage_spans
from fitcheck.features.verify.results import Job, Note, Outcome, Verdict, verdict_of
from fitcheck.models import builtin_names, builtin_spec, check_model, find_model
from fitcheck.planning.request import Request
from fitcheck.progress import Progress, silent
from fitcheck.units import GIB

FLAGS = ("-c", "32768")


def matrix_names() -> list[str]:
    return [name for name in builtin_names() if builtin_spec(name).in_matrix]


def run_matrix(
    models: Sequence[str | os.PathLike[str]] = (),
    progress: Progress = silent,
    *,
    flags: Sequence[str] = (),
    cards: Sequence[Card] = (),
) -> Verdict:
    """Check files, folders or built-in names; given none, the built-in matrix.

    `flags` are llama-server's. `cards` replace the budgets that would reach each stage.
    """
    return verdict_of(gather(matrix_jobs(models, flags, tuple(cards)), "checking models", progress))


def matrix_jobs(
    models: Sequence[str | os.PathLike[str]] = (), flags: Sequence[str] = (), cards: Cards = ()
) -> list[Job]:
    names = [os.fspath(model) for model in models] or matrix_names()
    with Engine([Card(GIB)]) as engine:
        line = CommandLine.parse(flags)
        if line.has("-m", "-hf", "--fit-order"):
            raise BadInputError("--flags: the matrix sets the model and the order itself")
        engine.resolve(line.for_engine)
        files = []
        for name in names:
            if name and Path(name).is_dir():
                files += _models_in(Path(name))
            else:  # refuse what the user named before any work starts
                check_model(engine, find_model(name))
                files.append(name)
    if not (cards or line.has("-c")):
        line = line.with_(*FLAGS)
    return [partial(_check, name, line, cards) for name in dict.fromkeys(files)]


def _models_in(folder: Path) -> list[str]:
    """One file for each model: of a split model, the first shard that is there."""
    first_files: dict[str, str] = {}
    for path in sorted(folder.rglob("*.[gG][gG][uU][fF]")):
        if not path.is_dir():
            first_files.setdefault(re.sub(r"-\d{5}(?=-of-\d{5}\.)", "", str(path)), str(path))
    if not first_files:
        raise BadInputError(f"{folder}: this folder holds no .gguf file")
    return list(first_files.values())


def _check(name: str, line: CommandLine, cards: Cards, engine: Engine) -> Iterator[Outcome]:
    try:
        bench = open_bench(engine, name, line, cards)
        budgets = [(None, bench, cards)] if cards else stage_budgets(bench)
    except FitcheckError as error:
        yield Note("matrix", bad_files=[str(error) if name in str(error) else f"{name}: {error}"])
        return
    for stage, stage_bench, stage_cards in budgets:
        for order in ORDERS:
            yield judge("matrix", stage_bench, stage_cards, order, stage)


def open_bench(engine: Engine, name: str, line: CommandLine, cards: Cards = ()) -> Bench:
    """A bench for what a user typed, once the model is known to load."""
    request = Request.read(engine, line.with_("-m", name))
    words = tuple(request.line.without("-m").for_engine)
    # llama.cpp uses an iGPU only where there is no other card.
    kind = min(cards, key=lambda card: card.kind == "igpu").kind if cards else "discrete"
    bench = Bench(engine, name, Path(request.settings.model), words, kind)
    if not bench.load().cards:
        raise BadInputError("--flags: these flags leave the model no card")
    return bench


def stage_budgets(bench: Bench) -> list[tuple[int, Bench, Cards]]:
    """The middle of each stage. Stage 4 exists only while the MTP layer is loaded."""
    budgets = {stage: (bench, span) for stage, span in stage_spans(bench).items()}
    has_mtp = any(".nextn." in tensor.name for tensor in bench.header.tensors)
    if has_mtp and MTP not in budgets and not bench.load().experts:
        drafting = Bench(bench.engine, bench.name, bench.path, bench.flags + WITH_MTP)
        # llama.cpp cannot draft with every architecture, and moving the layer may save nothing.
        with suppress(BadInputError, KeyError):
            budgets[MTP] = (drafting, stage_spans(drafting)[MTP])
    return [(stage, b, b.card(span.at(0.5))) for stage, (b, span) in sorted(budgets.items())]
