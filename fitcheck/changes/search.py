"""Finds the best combination at one price, in far fewer test loads than there are combinations.

Every candidate has all that frees memory, and they differ in their trades. Each trial bounds the
time of its neighbours, and the one with the lowest bound is tried next, until none could gain.
Then the search takes back whatever change the speed does not need.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import product
from math import inf

from fitcheck.base.turn import Turn
from fitcheck.changes.bounds import BatchSizes, cpu_bytes, least_seconds
from fitcheck.changes.levers import Change, Cost, drafts_of
from fitcheck.changes.trials import AS_GIVEN, Combination, Trial, Trials

THRESHOLD = 1.03  # no change is offered or advised for a smaller gain

LOSSLESS: tuple[Cost, ...] = ("nothing", "convenience")
UNPAID: Sequence[Combination] = (frozenset(),)


@dataclass(frozen=True)
class ChangeSearch:
    trials: Trials
    turn: Turn  # whose time is to be least
    is_patched: bool
    is_thorough: bool = False  # then no bound spares a trial
    enough_s: float = 0  # a time that needs no bettering
    precision: float = 1.01  # what could gain less is not worth a test load

    def with_own_settings(self) -> list[Trial]:
        """The trials that change only the placement, and flags that waste memory."""
        alone = ([change] for change in self.trials.changes if change.role == "alone")
        known = [trial for changes in ([AS_GIVEN], *alone) for trial in self._try(changes)]
        return self.run(UNPAID, known, ("nothing",))

    def lossless(self) -> list[Trial]:
        return self.run(UNPAID, self.with_own_settings())

    def run(
        self,
        payments: Sequence[Combination],
        cheaper: Sequence[Trial],
        costs: Sequence[Cost] = LOSSLESS,
    ) -> list[Trial]:
        """The trials to choose from: the `cheaper` ones, and the best that make one of the
        `payments` and whatever changes have these `costs`.
        """
        if not self.trials.baseline.is_placeable:
            return list(cheaper)
        levers = [
            [c for c in lever if c.costs in costs and (self.is_patched or not c.needs_patches)]
            for lever in self.trials.levers
        ]
        added = [change for lever in levers for change in lever if change.role == "adds"]
        found = [*cheaper, *(self._try([AS_GIVEN, *added]) if added else ())]
        settled = self.choice(cheaper)
        bounds = dict.fromkeys(self._candidates(levers, payments, settled), 0.0)
        for trial in found:
            self._raise_bounds(bounds, trial)
        while bounds:
            changes = min(bounds, key=lambda changes: bounds[changes])
            if not self._is_worth_trying(bounds.pop(changes), found):
                break
            tried = self._try(changes)
            if tried and tried[0].runs:
                found += tried
                self._raise_bounds(bounds, tried[0])
            else:
                self._rule_out(bounds, changes)
        return self._trimmed(found, settled)

    def choice(self, trials: Iterable[Trial]) -> Trial | None:
        """Of those that are about as fast as the fastest, the one that asks least of the user."""
        running = [trial for trial in trials if trial.runs]
        limit_s = self._limit_s(running)
        return min(
            (trial for trial in running if trial.seconds(self.turn) <= limit_s),
            key=lambda trial: (_burden(trial), trial.seconds(self.turn)),
            default=None,
        )

    def _least_s(self, trials: Iterable[Trial]) -> float:
        return min((trial.seconds(self.turn) for trial in trials if trial.runs), default=inf)

    def _is_worth_trying(self, bound_s: float, found: list[Trial]) -> bool:
        if self.enough_s:
            return bound_s <= self.enough_s < self._least_s(found)
        return bound_s * self.precision < self._least_s(found)

    def _limit_s(self, trials: Iterable[Trial]) -> float:
        return self.enough_s or THRESHOLD * self._least_s(trials)

    def _try(self, changes: Iterable[Change]) -> list[Trial]:
        """Nothing where llama.cpp refuses them."""
        trial = self.trials.trial(changes, self.is_patched)
        return [trial] if isinstance(trial, Trial) else []

    def _candidates(
        self, levers: list[list[Change]], payments: Sequence[Combination], settled: Trial | None
    ) -> Iterator[Combination]:
        """Of each kind, first the tuning that is likely best, and then the leanest."""

        def alternatives(role: str) -> list[Combination]:
            each = ([None, *(c for c in lever if c.role == role)] for lever in levers)
            return [frozenset(filter(None, chosen)) for chosen in product(*each)]

        def tuned(changes: Combination) -> tuple[bool, BatchSizes]:
            return self._tuning(changes) != likely, self._tuning(changes)

        freeing = {c for lever in levers for c in lever[-1:] if c.role in ("frees", "adds")}
        usual = [c for lever in levers for c in lever if c.name == "mtp"]
        is_tuned = settled and any(payments)
        likely = self._tuning(settled.changes if settled and is_tuned else usual)
        tunings = sorted(alternatives("tunes"), key=tuned)
        for paid, traded, tuning in product(payments, alternatives("trades"), tunings):
            yield paid | traded | tuning | freeing

    def _tuning(self, changes: Iterable[Change]) -> BatchSizes:
        baseline = self.trials.baseline
        assert baseline.loaded.prefill
        drafts, batch = drafts_of(baseline.request), baseline.loaded.prefill.tokens
        for change in changes:
            drafts = drafts if change.drafts is None else change.drafts
            batch = change.batch or batch
        return BatchSizes(drafts, batch)

    def _raise_bounds(self, bounds: dict[Combination, float], trial: Trial) -> None:
        """A trial bounds its other tunings. With nothing on the CPU, more room gains nothing."""
        if self.is_thorough or not trial.runs:
            return
        bound = cache(partial(least_seconds, trial, self.turn, self._tuning(trial.changes)))
        has_all_room = not cpu_bytes(trial)
        for changes in bounds:
            others = [change for change in changes ^ trial.changes if change.role != "tunes"]
            if not others or (has_all_room and all(map(_only_makes_room, others))):
                bounds[changes] = max(bounds[changes], bound(self._tuning(changes)))

    def _rule_out(self, bounds: dict[Combination, float], failed: Combination) -> None:
        """What does not run would not run with a larger batch or more drafts either."""
        least = self._tuning(failed)
        for changes in bounds:
            tuning = self._tuning(changes)
            is_larger = tuning.drafts >= least.drafts and tuning.batch >= least.batch
            if is_larger and all(change.role == "tunes" for change in changes ^ failed):
                bounds[changes] = inf

    def _trimmed(self, found: list[Trial], settled: Trial | None) -> list[Trial]:
        """With the choice tried without each of its changes. Other payments were tried already."""
        kept: set[Change] = set()
        while choice := self.choice(found):
            spare = [c for c in self.trials.in_order(choice.changes - kept) if not c.loss]
            if not spare or AS_GIVEN in spare:
                break
            kept.add(change := spare[0])
            bounds = {choice.changes - {change}: 0.0}
            self._raise_bounds(bounds, choice)
            # What gained at a lower price still does, for as long as weights are on the CPU.
            is_needed = settled and change in settled.changes and _only_makes_room(change)
            if self.is_thorough or not (is_needed and cpu_bytes(choice) and change.role != "adds"):
                for changes, bound_s in bounds.items():
                    found += self._try(changes) if bound_s <= self._limit_s(found) else []
        return found


def _only_makes_room(change: Change) -> bool:
    """A smaller quant, or no --swa-full, also spares the card some reading."""
    is_freeing = change.role in ("frees", "adds") and change.costs != "nothing"
    return change is AS_GIVEN or (is_freeing and not change.quant)


def _burden(trial: Trial) -> tuple[int, bool, int]:
    """Keeping one's own placement is one change less than taking a new one."""
    count = len(trial.changes) - 1 if AS_GIVEN in trial.changes else len(trial.changes) + 1
    return loss_of(trial.changes), trial.placed.is_patched, count


def loss_of(changes: Iterable[Change]) -> int:
    return sum(change.loss for change in changes)
