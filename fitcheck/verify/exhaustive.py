"""The search against trying every placement, on models with few enough layers for that."""

import random
from collections.abc import Iterator

from fitcheck.engine import Engine
from fitcheck.verify.bench import Bench, Cards
from fitcheck.verify.budgets import WHOLE, stage_spans
from fitcheck.verify.evidence import Evidence
from fitcheck.verify.generated import generated_bench
from fitcheck.verify.judge import judge, reproduction
from fitcheck.verify.orders import FFN, LAYERS, OUTPUT, Ladder, Step
from fitcheck.verify.results import Comparison, Finding, Outcome

_BUDGETS_A_STAGE = 10

Placement = tuple[list[Step], int]  # the steps taken, and the layers dropped


def check_tiny_seed(seed: int, engine: Engine) -> Iterator[Outcome]:
    bench = generated_bench(engine, seed, tiny=True)
    rng = random.Random(f"budgets {seed}")
    for stage, span in stage_spans(bench).items():
        for _ in range(0 if stage == WHOLE else _BUDGETS_A_STAGE):
            cards = bench.card(span.at(rng.random()))
            cell = judge("exhaustive", bench, cards, "auto")
            yield cell
            if cell.stage is not None:
                yield compare(bench, cards)


def compare(bench: Bench, cards: Cards) -> Comparison:
    e = Evidence(bench, cards, "auto", bench.fit(cards, "auto"))
    nothing: Placement = ([], e.ladder.n_layers + 1)
    best = next((each for each in placements(e.ladder) if e.would_fit(*each)), nothing)
    if best == (e.taken, e.dropped):
        return Comparison("exhaustive")

    def described(steps: list[Step], dropped: int) -> str:
        card = bench.load(e.ladder.flags(steps, dropped)).cards[0]
        return (
            f"{dropped} layers and {len(steps)} steps, for {card.weights_bytes:,} bytes of weights "
            f"on the card and {card.compute_bytes + card.draft_bytes:,} of compute buffer and draft"
        )

    detail = f"it moved {described(e.taken, e.dropped)}; the best is {described(*best)}"
    return Comparison(
        "exhaustive", Finding("least", bench.name, detail, reproduction(bench, cards))
    )


def placements(ladder: Ladder) -> Iterator[Placement]:
    """All that the manual allows, the best first: the fewest layers, then the shortest prefix."""
    kept = ladder.steps_below(LAYERS)
    for stage in range(FFN, LAYERS):
        # The stage in which the search ends may save little. The output never may.
        own = [step for step in (kept if stage == OUTPUT else ladder.steps) if step.stage == stage]
        before = ladder.steps_below(stage)
        yield from ((steps, 0) for steps in _prefixes(before + own, len(before)))
    for dropped in range(1, ladder.n_layers + 2):
        yield [], dropped
        left = [step for step in kept if step.layer >= dropped]
        yield from ((steps, dropped) for steps in _prefixes(left, 0))


def _prefixes(steps: list[Step], first: int) -> Iterator[list[Step]]:
    """Those that end at `first` or later. The output may follow any shorter prefix."""
    for last in range(first, len(steps)):
        for before in range(0 if steps[last].stage == OUTPUT else last, last + 1):
            yield [*steps[:before], steps[last]]
