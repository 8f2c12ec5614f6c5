"""The -ngl, -ts and -ot that `plan` prints for several cards: inspected, then really loaded."""

from collections.abc import Iterator
from functools import partial

from fitcheck.base.units import GIB
from fitcheck.changes.spread import spread
from fitcheck.engine import HOST, Card, Engine, Inspection
from fitcheck.engine.results import size_bytes
from fitcheck.evidence.verify.architectures import (
    TINY_FLAGS,
    error_between,
    real_load_faults,
    tiny_models,
)
from fitcheck.evidence.verify.judge import suite_command, vram_text
from fitcheck.evidence.verify.results import Finding, Job, Outcome, RealLoad
from fitcheck.fit.placement import is_ffn, is_moved
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import PATCHED_FLAGS

SUITE = "several-cards"
ARCHITECTURES = ("llama", "qwen3", "gemma3", "qwen35", "qwen3moe")
_MOVED_SHARES = (0.3, 0.7)  # of each card's FFN weights, for which it has no room


def jobs() -> list[Job]:
    return [partial(check_spread, architecture) for architecture in ARCHITECTURES]


def check_spread(architecture: str, engine: Engine) -> Iterator[Outcome]:
    for path in tiny_models(f"^{architecture}$"):
        line = CommandLine.parse(["-m", str(path), *TINY_FLAGS])
        ample = Request.read(engine, line, Rig((Card(GIB), Card(GIB))))
        whole = ample.inspect(line.with_("-ngl", "all"))
        reference = engine.on([Card(GIB)]).run([*line.words, "-ngl", "all"])
        for share in _MOVED_SHARES:
            cards = tuple(_cards_short_of(whole, share))
            placed = spread(ample.on(Rig(cards)))
            faults, error = list(placement_faults(placed.loaded)), 0.0
            if placed.line.has(*PATCHED_FLAGS):
                faults.append(("any build", "its command needs the patches"))
            if placed.loaded.fits:
                run = engine.on(cards).run([*placed.line.words, "--kv-lend", "off"])
                error = error_between(run, reference)
                faults += real_load_faults(placed.loaded, run, reference)
            found = [
                Finding(
                    check, str(path), f"--vram {vram_text(cards)}: {text}", suite_command(SUITE)
                )
                for check, text in faults
            ]
            yield RealLoad(SUITE, error, violations=found)


def _cards_short_of(whole: Inspection, share: float) -> Iterator[Card]:
    for card in whole.cards:
        ffn_bytes = size_bytes(t for t in whole.tensors if t.device == card.name and is_ffn(t))
        yield Card(card.total_bytes - int(share * ffn_bytes))


def placement_faults(loaded: Inspection) -> Iterator[tuple[str, str]]:
    names = [card.name for card in loaded.cards]
    if not loaded.fits:
        yield "fits", "a card misses its margin"
    if HOST in loaded.layer_devices:
        yield "blocks", "a whole layer is on the CPU"
    elif loaded.layer_devices != sorted(loaded.layer_devices, key=names.index):
        yield "blocks", "a card's layers are not contiguous"
    if any(t.device == HOST for t in loaded.tensors if t.role in ("kv", "state")):
        yield "cache", "some of the cache is on the CPU"
    if others := [t.name for t in loaded.tensors if is_moved(t) and not is_ffn(t)]:
        yield "order", f"{others[0]} is on the CPU, and is no FFN weight"
