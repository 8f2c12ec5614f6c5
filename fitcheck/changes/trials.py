"""A combination of changes, placed and priced for one build. Each is test-loaded only once."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeVar

from msgspec import structs

from fitcheck.base.errors import RefusedError
from fitcheck.base.turn import MTP_ACCEPTANCE, Turn
from fitcheck.changes import placers
from fitcheck.changes.baseline import Baseline
from fitcheck.changes.levers import Change, Lever
from fitcheck.changes.spread import suits_spreading
from fitcheck.engine import HOST, Engine
from fitcheck.engine.results import Tier
from fitcheck.fit.placed import Loan, Placed
from fitcheck.fit.ram import RamUse
from fitcheck.fit.request import Request
from fitcheck.fit.spare_cards import gpus_of, too_full
from fitcheck.flags.table import MODEL_FLAGS, PATCHED_FLAGS, PATCHED_ONLY_FLAGS, WITH_LENDING
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import (
    Speed,
    gain_range,
    generation_tps,
    missed_share,
    speed_of,
    step_seconds,
)
from fitcheck.speed.settings import work_of
from fitcheck.speed.work import Work

Result = TypeVar("Result")
Combination = frozenset[Change]

# With it, a combination keeps the command's own placement. Without it, `fitted` places it anew.
AS_GIVEN = Change("as-given", "as given", (), "nothing", role="alone")
# The search tries none of these. They only name what a placer or a patched build did.
_PATCHES_PRICE = "needs a llama-server with fitcheck's patches"
_LENDING = Change("lend", "lending", WITH_LENDING, "nothing", _PATCHES_PRICE)
_UNPATCHED = Change("unpatched", "an unpatched build", (), "nothing")
_PATCHES = Change("patches", "the patches", (), "nothing", _PATCHES_PRICE)
_FFN_FIRST = Change("ffn-first", "the FFN order", (), "nothing", "keeps the KV cache on the card")
_REFIT = Change("refit", "a new placement", (), "nothing")
_PROJECTOR_ON_CARD = Change("projector-on-card", "", (), "nothing", drops=PATCHED_ONLY_FLAGS)


@dataclass(frozen=True)
class Trial:
    changes: Combination
    placed: Placed  # within the RAM, and for its build
    loan: Loan | None
    hardware: Hardware
    depth: int
    _seconds: dict[Turn, float] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def runs(self) -> bool:
        return self.placed.has_room and not self.placed.missing_ram_bytes

    @property
    def starts(self) -> bool:
        """Also where it takes some of its margin."""
        return self.placed.loaded.is_held and not self.placed.missing_ram_bytes

    @property
    def tiers(self) -> list[Tier]:
        return self.loan.lending.tiers if self.loan else []

    @property
    def lent_bytes(self) -> int:
        return self.loan.lending.tier_at(self.depth).size_bytes if self.loan and self.tiers else 0

    def at(self, depth: int) -> Placed:
        return replace(self.placed, loaded=self.loan.at(depth)) if self.loan else self.placed

    def speed(self, depth: int) -> Speed:
        return speed_of(self.at(depth), self.hardware, depth)

    def gain_over(self, other: Self, depth: int) -> tuple[float, tuple[float, float]]:
        """How many times as fast it generates, and the range of that. Their cards may differ."""
        ours, theirs = (
            generation_tps(work_of(each.at(depth)), each.hardware, depth) for each in (self, other)
        )
        middle, *ends = gain_range(self.at(depth), other.at(depth), self.hardware, depth)
        low, high = (round(end / middle * ours / theirs, 3) for end in ends)
        return round(ours / theirs, 3), (low, high)

    @cached_property
    def work(self) -> Work:
        return work_of(self.at(self.depth))

    @property
    def assumptions(self) -> Iterator[str]:
        """What its speed takes for granted, though the user's text decides it."""
        if self.placed.request.speculation == "MTP":
            yield f"{MTP_ACCEPTANCE:.0%} of MTP's drafts are accepted"
        if self.work.expert_cache.held_share:
            hit_share = 1 - missed_share(self.work, self.hardware)
            yield f"{hit_share:.1%} of the experts in use are found in the MoE cache"

    def seconds(self, turn: Turn) -> float:
        if turn not in self._seconds:
            self._seconds[turn] = step_seconds(self.work, self.hardware, self.depth, turn)
        return self._seconds[turn]


@dataclass(frozen=True)
class Trials:
    """Threads may share what it knows, each through `on` with an engine of its own."""

    baseline: Baseline
    levers: list[list[Change]]  # the alternatives of each, in the order in which they apply
    rejected: dict[str, str]  # by name, why a lever or a change is not among them
    depths: Sequence[int]  # beside the baseline's, at which a trial's speed will be asked for
    engine: Engine
    _known: dict[Hashable, Any] = field(default_factory=dict)
    _locks: dict[Hashable, threading.Lock] = field(default_factory=dict)

    @classmethod
    def of(cls, baseline: Baseline, levers: Iterable[Lever], depths: Sequence[int] = ()) -> Self:
        rig, found, rejected = baseline.request.rig, [], {}
        for lever in levers if baseline.is_placeable else ():
            try:
                changes = list(lever(baseline))
            except RefusedError as refusal:
                rejected[lever.__name__.replace("_", "-")] = refusal.cause
                continue
            for change in changes:
                flags = list(change.flags)
                if lacking := rig.lacks(rig.spelt(flags)) or rig.leaves_out(flags):
                    rejected[change.name] = f"your build has no {lacking[0]}"
            found.append([change for change in changes if change.name not in rejected])
        return cls(baseline, list(filter(None, found)), rejected, depths, baseline.request.engine)

    def on(self, engine: Engine) -> Self:
        return replace(self, engine=engine)

    @property
    def changes(self) -> list[Change]:
        return [change for lever in self.levers for change in lever]

    def in_order(self, changes: Iterable[Change]) -> list[Change]:
        ranks = {change: rank for rank, change in enumerate(self.changes)}
        return sorted(changes, key=lambda change: ranks.get(change, -1))

    @property
    def given(self) -> Trial:
        """What the user runs now."""
        return self.priced(self.baseline.given, self.baseline.is_patched, frozenset([AS_GIVEN]))

    def trial(self, changes: Iterable[Change], is_patched: bool) -> Trial | RefusedError:
        """Not every model takes every cache type or quant."""
        changes = frozenset(changes)
        placing = frozenset(change for change in changes if change.role != "adds")
        placed = self.placed(placing)
        if isinstance(placed, Placed) and placed.loaded.projector_in_ram and not is_patched:
            placed = self.placed(placing | {_PROJECTOR_ON_CARD})
        if isinstance(placed, RefusedError):
            return placed
        added = [flag for change in changes - placing for flag in change.flags]
        return self.priced(placed, is_patched, changes, added)

    def placed(self, changes: Combination) -> Placed | RefusedError:
        return self._once(changes, lambda: self._place(changes))

    def fitted(self, request: Request) -> Placed:
        key = "fitted", *request.line.words, request.rig.cards
        return self._once(key, lambda: placers.fitted(request))

    def priced(
        self,
        placed: Placed,
        is_patched: bool,
        changes: Combination = frozenset(),
        added: Sequence[str] = (),
    ) -> Trial:
        baseline, loan = self.baseline, None
        placed = replace(placed, request=replace(placed.request, engine=self.engine))
        if is_patched and (loan := self.loan(placed)) and loan.lending.tiers:
            placed = replace(placed, line=loan.placed.line)
        elif not (is_patched or placed.loaded.projector_in_ram):
            placed = replace(placed, line=placed.line.without(*PATCHED_FLAGS))
        placed = replace(placed.with_(*added), is_patched=is_patched)
        gpus = baseline.hardware.gpus
        if placed.loaded.cards:
            gpus = gpus_of(placed.loaded, baseline.loaded, gpus)
        hardware = structs.replace(baseline.hardware, gpus=gpus)
        placed = placed.with_(*RamUse.of(placed.request, placed.loaded).flags)
        return Trial(changes, placed, loan, hardware, baseline.depth)

    def loan(self, placed: Placed) -> Loan | None:
        """None where there is nothing to lend to, or the user has turned lending off."""
        is_off = placed.request.settings.kv_lend == "off"
        if is_off or placed.is_on_card or not placed.loaded.is_held:
            return None
        key = "loan", *placed.line.words, placed.request.rig.cards, *self.depths
        return self._once(key, lambda: Loan.of(placed, [self.baseline.depth, *self.depths]))

    def changed(self, changes: Iterable[Change]) -> Request:
        baseline, changes = self.baseline, self.in_order(changes)
        request = baseline.request
        if AS_GIVEN in changes:
            request = baseline.ours.request.with_("-c", str(baseline.loaded.context))
        request = replace(request, engine=self.engine)
        line = request.line
        for change in changes:
            line = line.without(*change.drops).with_(*change.flags)
            if change.edit:
                request = change.edit(request.changed(line))
                line = request.line
        return request if line == request.line else request.changed(line)

    def added_flags(self, request: Request) -> list[str]:
        """What it has that the user's command has not."""
        own = self.baseline.ours.request.line.with_("-c", str(self.baseline.loaded.context))
        line = request.line.without(*MODEL_FLAGS)
        return [word for each in line.arguments if each not in own.arguments for word in each.words]

    def describe(self, trial: Trial) -> list[Change]:
        """All that sets it apart from what the user runs now."""
        baseline, placed = self.baseline, trial.placed
        changes = self.in_order(trial.changes - {AS_GIVEN})
        if AS_GIVEN not in trial.changes:
            if not any(change.place or change.order for change in changes):
                changes = [*_placing(placed, baseline, is_alone=not changes), *changes]
            if full := " and ".join(card.name for card in too_full(baseline.loaded)):
                price = "it has less free than its margin"
                changes.insert(0, Change("full-card", f"leaving out {full}", (), "nothing", price))
        if placed.is_patched and not baseline.is_patched:
            changes.append(_LENDING if trial.tiers else _PATCHES)
        elif baseline.is_patched and not placed.is_patched:
            changes.append(_UNPATCHED)
        return changes or [AS_GIVEN]

    def _place(self, changes: Combination) -> Placed | RefusedError:
        ours = self.baseline.ours
        if changes == {AS_GIVEN}:
            return self.baseline.given
        is_own_fit = not ours.request.settings.user_placed and ours.has_room
        moved_only_experts = ours.loaded.experts and HOST not in ours.loaded.layer_devices
        is_best_fit = ours.is_on_card or moved_only_experts or not suits_spreading(ours.request)
        if not changes and is_own_fit and is_best_fit:
            return ours
        default = placers.as_typed if AS_GIVEN in changes else self.fitted
        place = next((change.place for change in changes if change.place), default)
        if order := next((change.order for change in changes if change.order), None):
            place = partial(placers.in_order, order)
        try:
            return place(self.changed(changes))
        except RefusedError as refusal:
            return refusal

    def _once(self, key: Hashable, make: Callable[[], Result]) -> Result:
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._known:
                self._known[key] = make()
            known: Result = self._known[key]
            return known


def _placing(placed: Placed, baseline: Baseline, *, is_alone: bool) -> list[Change]:
    """That other flags get another placement goes without saying, unless the user had set one."""
    if baseline.given.placement.cpu_kv_mib > placed.placement.cpu_kv_mib and not placed.is_on_card:
        return [_FFN_FIRST]
    is_same = placed.placement.args == baseline.given.placement.args
    is_news = baseline.ours.request.settings.user_placed or (is_alone and not is_same)
    return [_REFIT] if is_news else []
