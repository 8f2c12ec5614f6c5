"""A plan with its verdict, its predicted speed, and what would be faster."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct, structs

from fitcheck.base.notes import noted
from fitcheck.base.units import to_mib
from fitcheck.changes.baseline import Baseline
from fitcheck.changes.levers import FREE_LEVERS
from fitcheck.changes.search import ChangeSearch
from fitcheck.changes.text import figure
from fitcheck.changes.trials import Trial, Trials
from fitcheck.commands.plan.planner import Plan, plan_of
from fitcheck.commands.plan.remedies import (
    Diagnosis,
    LentTier,
    Offer,
    at_both_ends,
    diagnose,
    lent_tiers,
    offers,
    step_s,
)
from fitcheck.fit.placed import Answer, Placed, command_notes, place
from fitcheck.fit.ram import RamUse, keeps_idle_chats
from fitcheck.fit.request import Request
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import Speed, crossover_depth

Verdict = Literal["fits", "does not fit", "does not run well"]


class Choice(Struct, frozen=True):
    """Why --depth picked an order."""

    depth: int
    tg: dict[str, float]  # predicted generation, by order
    reason: str


class Prediction(Struct, frozen=True, kw_only=True):
    """What the plan's speeds stand on, and how they compare with stock's."""

    label: Literal["predicted"] = "predicted"
    hardware: Hardware
    stock: list[Speed]
    crossover_depth: int | None  # from here on the plan is ahead of stock; null if it never is
    choice: Choice | None


class PredictedLending(Struct, frozen=True):
    """The plan on a patched build."""

    args: list[str]
    tiers: list[LentTier]
    predicted: list[Speed]


class PredictedPlan(Plan, frozen=True, kw_only=True):
    """A plan with its verdict, predicted speeds, diagnosis and offers."""

    predicted: list[Speed]  # on an unpatched build
    prediction: Prediction
    diagnosis: Diagnosis
    lending: PredictedLending | None = None  # null where it cannot lend
    verdict: Verdict
    now: list[Speed]  # of your command on your build, empty and full; none if it cannot start
    depth: int  # of the agent's step by which offers are ranked
    now_step_s: float | None  # the predicted time of that step; null if your command cannot start
    now_is_patched: bool  # whether your build has the patches, by --llama-bin or by your flags
    offers: list[Offer]  # those that are faster than now, or than the correction
    build_lends: bool | None  # null without --llama-bin

    @property
    def is_yes(self) -> bool:
        return self.verdict == "fits"


def forecast(request: Request, depth: int | None = None) -> Answer[PredictedPlan]:
    """With a `depth` and no order among the flags, the plan takes the order fastest there."""
    baseline = Baseline.of(place(request, trace=True), depth)
    ours, stock = baseline.ours, baseline.ours.stock
    depths = sorted({*usual_depths(ours.chat_tokens), 0 if depth is None else baseline.depth})
    trials = Trials.of(baseline, FREE_LEVERS, depths)
    shown, order, choice = _in_fastest_order(trials) or (ours, None, None)
    diagnosis, corrected = diagnose(shown, trials)
    to_run = corrected.placed if corrected else shown
    now, patched = trials.given, trials.priced(ours.patched, is_patched=True)
    planned, unpatched = (trials.priced(each, is_patched=False) for each in (shown, stock))

    notes = [
        *command_notes(request, [to_run]),
        *noted("machine", _ram_notes(shown)),
        *noted("lending", _lending_notes(patched)),
        *noted("speed", _speed_notes(planned, depth)),
    ]
    plan = plan_of(shown, stock, notes)
    lending = None
    if patched.tiers:
        speeds = [patched.speed(each) for each in depths]
        lending = PredictedLending(patched.placed.placement.args, lent_tiers(patched), speeds)
    result = PredictedPlan(
        **structs.asdict(structs.replace(plan, order=order or plan.order)),
        predicted=[planned.speed(each) for each in depths],
        prediction=Prediction(
            hardware=baseline.hardware,
            stock=[unpatched.speed(each) for each in depths],
            crossover_depth=crossover_depth(planned.work, unpatched.work, baseline.hardware),
            choice=choice,
        ),
        diagnosis=diagnosis,
        lending=lending,
        verdict=_verdict(shown, diagnosis),
        now=at_both_ends(now) if now.starts else [],
        depth=baseline.depth,
        now_step_s=step_s(now, trials) if now.starts else None,
        now_is_patched=baseline.is_patched,
        offers=list(offers(trials, corrected)),
        build_lends=request.rig.can_lend,
    )
    return Answer(result, to_run)


def usual_depths(context: int) -> list[int]:
    """An empty context, a few round depths, and a full one."""
    round_depths = [2**power for power in range(11, 31, 2) if 2**power < context]
    return [0, *round_depths[-3:], context]


def _verdict(placed: Placed, diagnosis: Diagnosis) -> Verdict:
    if not placed.loaded.fits:
        return "does not fit"
    lacks_ram = any(problem.kind == "host-ram" for problem in diagnosis.problems)
    return "does not run well" if lacks_ram else "fits"


def _in_fastest_order(trials: Trials) -> tuple[Placed, str, Choice] | None:
    """For a build that cannot lend."""
    baseline = trials.baseline
    orders = {change.order: [change] for change in trials.changes if change.order}
    if not orders or baseline.ours is baseline.ours.stock:
        return None
    tried = {"ffn": trials.trial([], False)} | {o: trials.trial(orders[o], False) for o in orders}
    running = {
        order: each for order, each in tried.items() if isinstance(each, Trial) and each.runs
    }
    best = ChangeSearch(trials, baseline.turn, False).choice(running.values())
    placed = best and trials.placed(best.changes)
    if not isinstance(placed, Placed):
        return None
    order = next(order for order, trial in running.items() if trial is best)
    steps = ", ".join(f"{figure(step_s(trial, trials))} s with {o}" for o, trial in running.items())
    reason = f"At depth {baseline.depth:,}, the order is {order}: an agent's step takes {steps}."
    tg = {order: trial.speed(baseline.depth).tg for order, trial in running.items()}
    return placed, order, Choice(baseline.depth, tg, reason)


def _ram_notes(placed: Placed) -> Iterator[str]:
    further_bytes = RamUse.of(placed.request, placed.loaded).further_chat_bytes
    if further_bytes and placed.loaded.slots > 1:
        yield (
            "The RAM's budget is for one long chat. Each further slot that is in use adds up to "
            f"{to_mib(further_bytes):,.0f} MiB, and there are {placed.loaded.slots} slots."
        )


def _lending_notes(patched: Trial) -> Iterator[str]:
    """Only where weights are on the CPU. An obstacle names the flag that would lift it."""
    placed = patched.placed
    if placed.is_on_card or not placed.loaded.fits:
        return
    if not patched.loan:
        yield "No lending, as you asked with --kv-lend off."
    elif not patched.tiers:
        yield f"No lending in this plan: {patched.loan.obstacle}."
    elif keeps_idle_chats(placed.line) and placed.loaded.slots > 1:
        yield "With these flags idle chats stay in the KV cache, so lending's gain fades with use."


def _speed_notes(planned: Trial, depth: int | None) -> Iterator[str]:
    placed = planned.placed
    if (depth or 0) > placed.chat_tokens:
        yield f"--depth is past this context, so {placed.chat_tokens:,} stands in for it."
    yield from (f"The predicted speeds assume that {each}." for each in planned.assumptions)
    if (speculation := placed.request.speculation) not in (None, "MTP"):
        yield f"The predicted speeds leave out what {speculation} gains."
