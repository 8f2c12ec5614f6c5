"""Fits that the patches must leave alone, beyond the matrix's MoE models and `layers` order."""

from collections.abc import Iterator

from fitcheck.engine import Card, Engine
from fitcheck.evidence.verify.judge import judge
from fitcheck.evidence.verify.probe import Cards, Probe
from fitcheck.evidence.verify.results import Outcome
from fitcheck.evidence.verify.shapes import MTP_FAMILY, cut_model

MODELS = ("llama-3.1-8b-q4_k_m", "gemma-3-4b-q4_k_m", MTP_FAMILY, "gpt-oss-20b-mxfp4")
CARD_SHARES = ((2, 1), (1, 3, 2), (4, 1, 3, 2))
USER_PLACEMENTS = (  # the flags, and the cards' shares
    (("-ngl", "5"), (1,)),
    (("-ngl", "all"), (1,)),
    (("-ot", r"blk\.[0-3]\.attn_q=CPU"), (1,)),
    (("-cmoe",), (1,)),
    (("-fit", "off"), (1,)),
    (("-ts", "3,1"), (2, 1)),
)
_CONTEXT = ("-c", "32768")
_LAYERS = 12


def check_several_cards(name: str, engine: Engine) -> Iterator[Outcome]:
    probe = _probe(engine, name, *_CONTEXT)
    for shares in CARD_SHARES:
        for of_whole in (0.5, 0.9, 1.4, 3):
            for order in ("auto", "ffn"):
                yield judge("unchanged", probe, _cards(probe, of_whole, shares), order)


def check_user_placements(name: str, engine: Engine) -> Iterator[Outcome]:
    unplaced = _probe(engine, name, *_CONTEXT)
    for flags, shares in USER_PLACEMENTS:
        probe = _probe(engine, name, *_CONTEXT, *flags)
        for order in ("auto", "ffn"):
            yield judge("unchanged", probe, _cards(unplaced, 2 / 3, shares), order)


def check_no_context(name: str, engine: Engine) -> Iterator[Outcome]:
    """With no -c, a fit passes through stock's context step, where the patch adds a line."""
    probe, shortest = _probe(engine, name), _probe(engine, name, "-c", "4096")
    for of_shortest in (0.6, 1.2):
        yield judge("unchanged", probe, _cards(shortest, of_shortest, (1,)), "layers")
        yield judge("unchanged", probe, _cards(shortest, of_shortest, (2, 1)), "ffn")


CHECKS = (check_several_cards, check_user_placements, check_no_context)


def _probe(engine: Engine, name: str, *flags: str) -> Probe:
    path = cut_model(name, _LAYERS)
    return Probe(engine, str(path), path, ("-fitt", "0", *flags))


def _cards(probe: Probe, of_whole: float, shares: tuple[int, ...]) -> Cards:
    """Cards that together hold this much of what the whole model takes."""
    total_bytes = of_whole * probe.load().cards[0].total_bytes
    return tuple(Card(int(total_bytes * share / sum(shares))) for share in shares)
