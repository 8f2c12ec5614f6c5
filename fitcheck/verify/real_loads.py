"""Placements that are really allocated and computed, on a card no larger than they planned."""

from collections.abc import Iterator, Sequence

import numpy as np

from fitcheck.engine import Card, Inspection
from fitcheck.engine.results import Run
from fitcheck.errors import FitcheckError
from fitcheck.units import GIB
from fitcheck.verify.bench import Bench
from fitcheck.verify.budgets import WHOLE, stage_spans
from fitcheck.verify.judge import suite_command, vram_text
from fitcheck.verify.results import Finding, Note, Outcome, RealLoad

# llama.cpp's own bound between a backend and the CPU, in test-llama-archs.
MAX_LOGITS_ERROR = 1e-4


def check_real_loads(suite: str, bench: Bench) -> Iterator[Outcome]:
    """One load for each stage."""

    def finding(check: str, detail: str) -> Finding:
        return Finding(check, bench.name, detail, suite_command(suite))

    try:
        spans = stage_spans(bench)
        bench.engine.use_cards([Card(GIB)])
        reference = bench.engine.run([*bench.args, "-ngl", "all"])
    except FitcheckError as error:
        yield Note(suite, violations=[finding("does not run", str(error))])
        return
    for stage, span in spans.items():
        cards = bench.card(span.low_bytes if stage == WHOLE else span.at(0.5))
        worst_error = 0.0
        try:
            fit = bench.fit(cards, "ffn")
            planned = bench.load_on(cards, fit.flags)
            bench.engine.use_cards(cards)
            run = bench.engine.run([*bench.args, *fit.flags])
            worst_error = error_between(run, reference)
            faults = list(real_load_faults(planned, run, reference))
        except FitcheckError as error:
            faults = [("runs", str(error))]
        found = [finding(check, f"--vram {vram_text(cards)}: {text}") for check, text in faults]
        yield RealLoad(suite, worst_error, violations=found)


def real_load_faults(planned: Inspection, run: Run, reference: Run) -> Iterator[tuple[str, str]]:
    card = planned.cards[0]
    if (taken_bytes := run.taken_bytes[card.name]) != card.total_bytes:
        yield "allocation", f"{taken_bytes:,} bytes were taken, and {card.total_bytes:,} planned"
    if (error := error_between(run, reference)) > MAX_LOGITS_ERROR:
        yield "logits", f"they differ from the run on the card alone by {error:.1e}"


def error_between(run: Run, reference: Run) -> float:
    return logits_error(run.logits, reference.logits)


def logits_error(logits: Sequence[float | None], reference: Sequence[float | None]) -> float:
    """Normalized mean squared error; 1 if the logits are not finite in the same places."""
    ours, theirs = (np.array(each, dtype=float) for each in (logits, reference))
    finite = np.isfinite(theirs)
    if not np.array_equal(np.isfinite(ours), finite):
        return 1.0
    squared_error = np.sum((ours - theirs)[finite] ** 2)
    return float(squared_error / np.sum(theirs[finite] ** 2)) if squared_error else 0.0
