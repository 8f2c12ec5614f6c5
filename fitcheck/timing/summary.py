"""From samples to figures: medians with their spread, ratios, crossovers and costs."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, Self

from msgspec import Struct

from fitcheck.base.turn import AGENT_STEP, DEFAULT_DRAFTS, overtaking_depth, tokens_per_round
from fitcheck.timing.results import MTP, STOCK, Arm, Results, Sample, TimedLever

Phase = Literal["step", "generation", "prefill"]
Support = Literal["supported", "within noise", "contradicted"]
_OUTPUT_STAGE = 3


class Spread(Struct, frozen=True):
    """The median of the passes, and the lowest and highest of them."""

    median: float
    low: float
    high: float

    @classmethod
    def of(cls, values: Iterable[float]) -> Self | None:
        ordered = sorted(values)
        return cls(statistics.median(ordered), ordered[0], ordered[-1]) if ordered else None

    def overlaps(self, other: "Spread") -> bool:
        return self.low <= other.high and other.low <= self.high


class Ratio(Struct, frozen=True):
    times_as_fast: float
    within_noise: bool  # whether the two arms' passes overlap


class LeverCost(Struct, frozen=True):
    lever: TimedLever
    freed_mib: float
    us_per_token_mib: Spread | None  # None where an arm failed or the lever freed nothing
    speculates: bool  # if so, the figure rests on an assumed acceptance
    us_per_check_mib: Spread | None = None  # for a batch of four tokens


def time_ms(arm: Arm, depth: int, phase: Phase = "generation") -> Spread | None:
    """Of one token, or of an agent's whole step."""
    return Spread.of(_time_ms(s, phase) for s in arm.samples_at(depth))


def _time_ms(sample: Sample, phase: Phase = "generation") -> float:
    # Generated weights accept no drafts, so a round is timed and its yield is assumed.
    token_ms = sample.round_ms / tokens_per_round(drafts_per_round(sample))
    if phase == "step":
        return 1000 * AGENT_STEP.seconds(1000 / sample.prefill_token_ms, 1000 / token_ms)
    return sample.prefill_token_ms if phase == "prefill" else token_ms


def drafts_per_round(sample: Sample) -> int:
    if sample.drafted and not sample.rounds:
        return DEFAULT_DRAFTS
    return round(sample.drafted / max(1, sample.rounds))


def ratio(arm: Arm, other: Arm, depth: int, phase: Phase = "generation") -> Ratio | None:
    ours, theirs = time_ms(arm, depth, phase), time_ms(other, depth, phase)
    if not (ours and theirs):
        return None
    return Ratio(theirs.median / ours.median, ours.overlaps(theirs))


def crossover_depth(arm: Arm, other: Arm) -> int | None:
    """The depth from which `arm` stays the faster: 0 if it always is, None if it never gets there.

    Time per token is linear in depth, so the two measured depths around it are interpolated.
    """
    leads_ms = {
        depth: theirs.median - ours.median
        for depth in arm.depths
        if (ours := time_ms(arm, depth)) and (theirs := time_ms(other, depth))
    }
    return overtaking_depth(leads_ms.__getitem__, list(leads_ms)) if leads_ms else None


def stock_for(results: Results, arm: Arm) -> Arm | None:
    """Stock with MTP if the arm adds that and there is one, or else plain stock."""
    arms = {
        other.name: other
        for other in results.arms
        if results.kind != "context" or other.context == arm.context
    }
    with_mtp = arms.get(f"{STOCK}+{MTP}") if arm.adds_mtp else None
    stock = with_mtp or arms.get(STOCK)
    return None if stock is arm else stock


class Comparison(Struct, frozen=True):
    """One arm against stock."""

    arm: str
    context: int
    crossover_depth: int | None  # from here on the arm is faster; 0 if always, None if never
    generation: dict[int, Ratio | None]  # by depth
    prefill: dict[int, Ratio | None]  # null in the host's share, as prefill runs on the card
    step: dict[int, Ratio | None]  # an agent's: 875 tokens read and 214 written


def comparisons(results: Results) -> list[Comparison]:
    has_card = results.label == "measured"
    return [
        Comparison(
            arm.name,
            arm.context,
            crossover_depth(arm, stock),
            generation={depth: ratio(arm, stock, depth) for depth in arm.depths},
            prefill={d: ratio(arm, stock, d, "prefill") if has_card else None for d in arm.depths},
            step={depth: ratio(arm, stock, depth, "step") for depth in arm.depths},
        )
        for arm in results.arms
        if arm.samples and (stock := stock_for(results, arm))
    ]


def costs(results: Results) -> list[LeverCost]:
    """Each lever's cost, from the difference to its base within each pass."""
    arms = {arm.name: arm for arm in results.arms}

    def cost(lever: TimedLever) -> LeverCost:
        base, moved = arms[lever.base], arms[lever.moved]
        freed_mib = round(base.vram_mib - moved.vram_mib, 2)

        def us_per_mib(ms_of: Callable[[Sample], float | None]) -> Spread | None:
            base_ms = {s.pass_index: ms_of(s) for s in base.samples_at(lever.depth)}
            pairs = ((ms_of(s), base_ms.get(s.pass_index)) for s in moved.samples_at(lever.depth))
            added_ms = [ms - before for ms, before in pairs if ms and before and freed_mib > 0]
            return Spread.of(1000 * ms / freed_mib for ms in added_ms)

        # A prompt has logits for its last token alone, so it tells nothing of the output's check.
        check = None if lever.stage == _OUTPUT_STAGE else us_per_mib(lambda s: s.check_ms)
        speculates = any(s.drafted for s in moved.samples)
        return LeverCost(lever, freed_mib, us_per_mib(_time_ms), speculates, check)

    return [cost(lever) for lever in results.levers]


class OrderFinding(Struct, frozen=True):
    """Whether a lever that the ladder pulls earlier is the cheaper one."""

    earlier: str
    later: str
    verdict: Support


def findings(all_costs: Sequence[LeverCost]) -> list[OrderFinding]:
    """Each lever against each of a later stage, and -ngl with the context full.

    A token costs something else under speculation, so those levers meet only each other.
    """
    deepest = max((cost.lever.depth for cost in all_costs), default=0)
    ranked = sorted(
        (cost for cost in all_costs if cost.lever.stage < 5 or cost.lever.depth == deepest),
        key=lambda cost: cost.lever.stage,
    )
    return [
        OrderFinding(lever_name(a.lever), lever_name(b.lever), _verdict(earlier, later))
        for a, b in itertools.combinations(ranked, 2)
        if a.lever.stage < b.lever.stage and a.speculates == b.speculates
        if (earlier := a.us_per_token_mib) and (later := b.us_per_token_mib)
    ]


def lever_name(lever: TimedLever) -> str:
    return f"{lever.name} at depth {lever.depth:,}" if lever.stage == 5 else lever.name


def _verdict(earlier: Spread, later: Spread) -> Support:
    if earlier.overlaps(later):
        return "within noise"
    return "supported" if earlier.median < later.median else "contradicted"
