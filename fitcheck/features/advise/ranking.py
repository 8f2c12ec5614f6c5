"""Which changes are tried, alone and together, and which of them are worth showing."""

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from math import inf

from fitcheck.engine.pool import Pool
from fitcheck.errors import FitcheckError
from fitcheck.features.advise import changes
from fitcheck.features.advise.changes import Change
from fitcheck.features.advise.results import Option
from fitcheck.features.advise.trials import Trials

_WORTHWHILE_GAIN = 1.01
# What goes into `together`, and from what gain. Half the batch can halve the prefill.
_COMBINED_FROM = {"one-slot": 1.0, "smaller-margin": 1.0, "smaller-ub": 1.05}


@dataclass
class Ranking:
    given: Option
    options: list[Option] = field(default_factory=list)
    rejected: dict[str, str] = field(default_factory=dict)

    def add(self, option: Option) -> None:
        is_relief = option.host_missing_mib < self.given.host_missing_mib
        if not option.plan.fits:
            self.rejected[option.name] = "does not fit"
        elif option.gain < _WORTHWHILE_GAIN and self.given.plan.fits and not is_relief:
            self.rejected[option.name] = "no faster"
        else:
            self.options.append(option)
            self.options.sort(key=lambda each: (not each.runs, -each.predicted.tg))

    def reject(self, name: str, error: FitcheckError) -> None:
        """Not every model takes a q8_0 cache, or every quant."""
        self.rejected.setdefault(name, str(error).rpartition(".gguf: ")[2])

    def collect(self, started: dict[str, Future[Option]]) -> None:
        for name, future in started.items():
            try:
                self.add(future.result())
            except FitcheckError as error:
                self.reject(name, error)


def rank(trials: Trials, pool: Pool, *, with_stock_order: bool) -> Ranking:
    def start(each: Iterable[Change]) -> dict[str, Future[Option]]:
        return {
            change.name: trials.start(pool, partial(Trials.of, change=change)) for change in each
        }

    ranking = Ranking(trials.given)
    loaded = trials.placed.loaded
    quants = []
    try:
        if not (quants := trials.start(pool, Trials.smaller_quants).result()):
            ranking.rejected["quant"] = "none is much smaller"
    except FitcheckError as error:
        ranking.reject("quant", error)
    freeing = [change for lever in changes.LEVERS for change in lever(loaded, trials.depth)]
    if trials.placed.is_on_card and trials.given.runs:
        ranking.rejected |= {change.name: "all is on the card already" for change in freeing}
        ranking.collect(start(quants))
        return ranking

    has_ladder = with_stock_order and not loaded.experts and len(loaded.cards) == 1
    may_lend = not trials.request.line.has("--kv-lend")  # else that is decided
    others = [*quants, *[changes.STOCK_ORDER] * has_ladder, *[changes.LEND] * may_lend]
    alone, later = start(freeing), start(others)
    cards = trials.start(pool, lambda each: list(each.another_card()))
    ranking.collect(alone)
    gains = {option.name: option.gain for option in ranking.options}
    combined = [c for c in freeing if gains.get(c.name, 0) >= _COMBINED_FROM.get(c.name, inf)]
    if len(combined) > 1:
        later |= start([changes.together("together", combined)])
    if combined and may_lend:
        later |= start([changes.together("together-lend", [*combined, changes.LEND])])
    if combined and "q8-cache" in gains:
        later |= start(
            [changes.together("together-q8", [*combined, *changes.q8_cache(loaded, trials.depth)])]
        )
    ranking.collect(later)
    try:
        for option in cards.result():
            ranking.add(option)
    except FitcheckError as error:
        ranking.reject("second-card", error)
    return ranking
