"""The best choice at each price. `plan` offers the first two, and `advise` gives them all."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from math import inf
from typing import Literal

from fitcheck.base.turn import Turn
from fitcheck.changes.levers import Cost
from fitcheck.changes.search import THRESHOLD, UNPAID, ChangeSearch, loss_of
from fitcheck.changes.trials import Combination, Trial, Trials
from fitcheck.engine import Engine
from fitcheck.engine.pool import Pool

# The mildest first. The first four lose nothing, and the last reaches --min-tps.
Price = Literal[
    "own-settings",
    "own-settings-patched",
    "any-build",
    "nothing",
    "least-quality",
    "quality",
    "context",
    "quality-and-context",
    "hardware",
    "min-tps",
]
_ONLY_WRITING = Turn(1, 10**6)


def with_own_settings(trials: Trials, is_patched: bool) -> Trial | None:
    """The best placement, without the flags that only waste memory."""
    search = ChangeSearch(trials, trials.baseline.turn, is_patched)
    found = search.with_own_settings()
    if is_patched and not trials.baseline.is_patched:  # then the patches are a change too
        found += replace(search, is_patched=False).with_own_settings()
    return search.choice(found)


def payments(trials: Trials, *costs: Cost) -> list[Combination]:
    """Each way to pay all of these costs, the mildest first."""
    levers = ([None, *(c for c in lever if c.costs in costs)] for lever in trials.levers)
    ways = (frozenset(filter(None, chosen)) for chosen in product(*levers))
    return sorted((way for way in ways if {c.costs for c in way} == set(costs)), key=loss_of)


@dataclass(frozen=True)
class PriceList:
    """What costs something is for the user's own build, so that it compares with their speed."""

    trials: Trials
    pool: Pool
    is_thorough: bool = False

    def choices(self, min_tps: float | None = None) -> dict[Price, Trial]:
        trials, baseline = self.trials, self.trials.baseline
        may_patch = baseline.request.rig.can_lend is not False
        builds = (True, False) if may_patch else (False,)  # the slower search first
        started = {build: self.pool.start(partial(self._lossless, build)) for build in builds}
        own = started[baseline.is_patched].result()

        quality = payments(trials, "quality")
        mildest = self.pool.start(partial(self._paid, quality[:1], own))
        jobs: dict[Price, list[Combination]] = {
            "context": payments(trials, "context"),
            "hardware": payments(trials, "hardware"),
        }
        running = {price: self.pool.start(partial(self._paid, jobs[price], own)) for price in jobs}
        found: dict[Price, list[Trial]] = {"least-quality": mildest.result()}
        harsher = self.pool.start(partial(self._paid, quality[1:], found["least-quality"]))
        found |= {price: job.result() for price, job in {"quality": harsher, **running}.items()}
        search = self._search(baseline.is_patched, trials.engine)
        if not search.choice(found["quality"] + found["context"]):
            found["quality-and-context"] = search.run(payments(trials, "quality", "context"), [])

        lossless = {build: future.result() for build, future in started.items()}
        patched = lossless.get(True, [])
        choices: dict[Price, Trial | None] = {
            "own-settings": with_own_settings(trials, False),
            "own-settings-patched": with_own_settings(trials, True) if may_patch else None,
            "any-build": search.choice(lossless[False]),
            "nothing": search.choice(patched if baseline.is_patched else lossless[False] + patched),
        }
        # A command that takes some of its margin is no choice, but a price has to beat it.
        now_s = trials.given.seconds(baseline.turn) if trials.given.starts else inf
        for price, tried in found.items():
            choice = search.choice(tried)
            if (
                choice
                and loss_of(choice.changes)
                and choice.seconds(search.turn) * THRESHOLD < now_s
            ):
                choices[price] = choice
        if min_tps:
            choices["min-tps"] = next(self._reaching(min_tps, lossless), None)
        return {price: choice for price, choice in choices.items() if choice}

    def _search(self, is_patched: bool, engine: Engine) -> ChangeSearch:
        trials = self.trials.on(engine)
        return ChangeSearch(trials, trials.baseline.turn, is_patched, self.is_thorough)

    def _lossless(self, is_patched: bool, engine: Engine) -> list[Trial]:
        return self._search(is_patched, engine).lossless()

    def _paid(self, ways: list[Combination], cheaper: list[Trial], engine: Engine) -> list[Trial]:
        return self._search(self.trials.baseline.is_patched, engine).run(ways, cheaper)

    def _reaching(self, min_tps: float, lossless: dict[bool, list[Trial]]) -> Iterator[Trial]:
        """The least loss first. Where nothing is lost, a patched build counts too."""
        trials, own = self.trials, self.trials.baseline.is_patched
        costs: tuple[tuple[Cost, ...], ...] = (("quality",), ("context",), ("quality", "context"))
        paid = sorted((way for each in costs for way in payments(trials, *each)), key=loss_of)
        builds = [build for build in sorted(lossless) if build or not own]
        known = dict(lossless)
        for build, way in [*product(builds, UNPAID), *product([own], paid)]:
            enough_s = _ONLY_WRITING.seconds(inf, min_tps)
            search = ChangeSearch(trials, _ONLY_WRITING, build, self.is_thorough, enough_s)
            known[build] = search.run([way], known[build])
            if choice := search.choice(known[build]):
                yield choice
