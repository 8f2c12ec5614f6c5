"""Tiny models of every architecture: fitted, then really loaded on a card with no slack."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fitcheck.base.cache import cached, digest, discard_other_versions
from fitcheck.base.errors import FitcheckError
from fitcheck.base.needs import announce
from fitcheck.base.units import GIB, MIB
from fitcheck.engine import Card, Engine, Inspection
from fitcheck.engine.installed import lib_dir
from fitcheck.engine.results import Run
from fitcheck.evidence.verify.judge import suite_command, sweep, vram_text
from fitcheck.evidence.verify.orders import WHOLE, stage_spans
from fitcheck.evidence.verify.probe import Probe
from fitcheck.evidence.verify.results import Finding, Outcome, RealLoad, Remarks
from fitcheck.programs.children import output_of

# A batch of 64 is large enough for the card to take over the CPU's products.
TINY_FLAGS = ("-fitt", "0", "-c", "256", "-b", "64", "-ub", "64", "-np", "1", "-t", "1")

# llama.cpp's own bound between a backend and the CPU, in test-llama-archs.
MAX_LOGITS_ERROR = 1e-4

_KIND = "architectures"  # in the cache
_ALL = "."
ALL_MODELS_BYTES = 1271 * MIB  # llama.cpp's generator cannot tell beforehand, so a test holds this


def tiny_models(architectures: str = _ALL) -> list[Path]:
    """Models with random weights, for the architectures that match a regular expression."""
    generator = lib_dir() / "test-llama-archs"
    build = digest(generator.read_bytes())

    def write(folder: Path) -> None:
        discard_other_versions(_KIND, build)
        if architectures == _ALL:
            announce(writes={"llama.cpp's test models (kept)": ALL_MODELS_BYTES})
        folder.mkdir()
        command: list[str | Path] = [generator, "-s", "1", "-a", architectures, "-o", folder]
        done = output_of(command)
        if done.returncode:
            raise FitcheckError(f"test-llama-archs failed: {done.stderr.strip()[-200:]}")

    return sorted(cached(f"{_KIND}-{build}", architectures, "models", write).glob("*.gguf"))


def check_architecture(path: Path, engine: Engine) -> Iterator[Outcome]:
    probe = Probe(engine, str(path), path, TINY_FLAGS)
    orders = ["ffn"] if path.stem.endswith("-moe") else ["ffn", "ffn-only", "weights"]
    yield from sweep("architectures", probe, orders)
    yield from check_real_loads("architectures", probe)


def check_real_loads(suite: str, probe: Probe) -> Iterator[Outcome]:
    """One load for each stage."""

    def finding(check: str, detail: str) -> Finding:
        return Finding(check, probe.name, detail, suite_command(suite))

    try:
        spans = stage_spans(probe)
        probe.engine.use_cards([Card(GIB)])
        reference = probe.engine.run([*probe.args, "-ngl", "all"])
    except FitcheckError as error:
        yield Remarks(suite, violations=[finding("does not run", str(error))])
        return
    for stage, span in spans.items():
        cards = probe.card(span.low_bytes if stage == WHOLE else span.at(0.5))
        worst_error = 0.0
        try:
            fit = probe.fit(cards, "ffn")
            planned = probe.load_on(cards, fit.flags)
            probe.engine.use_cards(cards)
            run = probe.engine.run([*probe.args, *fit.flags])
            worst_error = error_between(run, reference)
            faults = list(real_load_faults(planned, run, reference))
        except FitcheckError as error:
            faults = [("runs", str(error))]
        found = [finding(check, f"--vram {vram_text(cards)}: {text}") for check, text in faults]
        yield RealLoad(suite, worst_error, violations=found)


def real_load_faults(planned: Inspection, run: Run, reference: Run) -> Iterator[tuple[str, str]]:
    for card in planned.cards:
        if (taken := run.taken_bytes[card.name]) != card.total_bytes:
            yield "allocation", f"{taken:,} bytes were taken, and {card.total_bytes:,} planned"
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
