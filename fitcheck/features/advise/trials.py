"""Fits the model under each change, and predicts its speed."""

import math
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import TypeVar

from msgspec import structs

from fitcheck.engine import Card
from fitcheck.engine.cards import MAX_CARDS
from fitcheck.engine.client import Engine
from fitcheck.engine.flags import SPECULATION_FLAGS
from fitcheck.engine.pool import Pool
from fitcheck.errors import BadInputError
from fitcheck.features.advise.changes import (
    AS_GIVEN,
    SMALLER_QUANT_SHARE,
    Change,
    quants_below,
    weights_bytes,
)
from fitcheck.features.advise.results import Option, Speculation
from fitcheck.models.files import shards
from fitcheck.models.skeletons import requantized
from fitcheck.planning.placed import Loan, Placed, place
from fitcheck.planning.request import Request
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import speed_of
from fitcheck.speed.parts import parse_pcie_gb_s
from fitcheck.units import MIB

Result = TypeVar("Result")


@dataclass(frozen=True)
class Trials:
    request: Request  # with its context stated, so that every option has the same
    placed: Placed
    hardware: Hardware
    depth: int

    @cached_property
    def given(self) -> Option:
        return self._option(AS_GIVEN, self._lent(AS_GIVEN, self.placed), self.hardware)

    def start(self, pool: Pool, job: Callable[["Trials"], Result]) -> Future[Result]:
        def run(engine: Engine) -> Result:
            trials = replace(self, request=replace(self.request, engine=engine))
            vars(trials)["given"] = self.given
            return job(trials)

        return pool.start(run)

    def of(self, change: Change) -> Option:
        line = self.request.line.with_(*change.flags)
        if change.quant:
            line = line.without("-hf", "-hff").with_("-m", str(self._in_quant(change)))
        return self._tried(change, self.request.changed(line))

    def another_card(self) -> Iterator[Option]:
        """One more like the last, on the same link and in the x4 slot that many boards have."""
        cards = self.placed.loaded.cards
        line = self.request.line
        is_chosen = line.has("-dev") or line.value("-sm") == "none"
        if is_chosen or len(cards) >= MAX_CARDS or cards[-1].name in self.request.rig.integrated:
            return
        used = [Card(c.free_bytes, name=c.name, description=c.description) for c in cards]
        name = re.sub(r"\d*$", lambda n: str(int(n[0] or 0) + 1), cards[-1].name, count=1)
        with Engine([*used, replace(used[-1], name=name)]) as engine:
            placed = place(replace(self.request, engine=engine), trace=True)

        text = "a second card" if len(cards) == 1 else "another card"
        price = f"one more with {cards[-1].free_bytes // MIB:,} MiB free"
        yield self._option(
            Change("second-card", text, (), "hardware", price), placed, self.hardware
        )
        if (x4_gb_s := parse_pcie_gb_s("4.0x4")) < self.hardware.pcie_gb_s:
            price = "the same in a PCIe 4.0 x4 slot, with all copies priced at that link"
            change = Change("second-card-x4", f"{text}, x4", (), "hardware", price)
            yield self._option(change, placed, structs.replace(self.hardware, pcie_gb_s=x4_gb_s))

    def speculation(self) -> Speculation:
        """Switch it off where it is on, and on where it is off."""
        line = self.request.line.without(*SPECULATION_FLAGS)
        if kind := self.request.speculation:
            change = Change("speculation-off", f"{kind} off", (), "nothing", "")
        else:
            has_mtp = any(".nextn." in tensor.name for tensor in self.request.header.tensors)
            kind, value = ("MTP", "draft-mtp") if has_mtp else ("n-gram speculation", "ngram-mod")
            change = Change("speculation-on", f"{kind} on", ("--spec-type", value), "nothing", "")
        switched = self._tried(change, self.request.changed(line.with_(*change.flags)))
        is_on = not change.flags
        return Speculation(kind, is_on, switched, round(switched.gain ** (1 if is_on else -1), 3))

    def smaller_quants(self) -> list[Change]:
        """The next two that really are smaller: the rules cannot shrink every tensor."""
        header = self.request.header

        def is_smaller(change: Change) -> bool:
            its = self.request.engine.read_header(self._in_quant(change))
            return weights_bytes(its) < SMALLER_QUANT_SHARE * weights_bytes(header)

        return list(islice(filter(is_smaller, quants_below(header)), 2))

    def _in_quant(self, change: Change) -> Path:
        assert change.quant
        return requantized(
            self.request.engine, shards(Path(self.request.settings.model)), change.quant
        )

    def _tried(self, change: Change, request: Request) -> Option:
        placed = self._lent(change, place(request, trace=True))
        return self._option(change, placed, self.hardware)

    def _lent(self, change: Change, placed: Placed) -> Placed:
        """Where the command line lends, the placement as it is at this depth."""
        if not placed.request.asks_to_lend:
            return placed
        loan = Loan.of(placed, [self.depth])
        if not loan.lending.obstacle:
            return loan.placed_at(self.depth)
        if "--kv-lend" in change.flags:
            raise BadInputError(loan.lending.obstacle)
        return placed

    def _option(self, change: Change, placed: Placed, hardware: Hardware) -> Option:
        speed = speed_of(placed, hardware, self.depth)
        return Option(
            name=change.name,
            change=change.text,
            flags=list(change.flags),
            costs=change.costs,
            price=change.price,
            quant=change.quant,
            plan=placed.placement,
            host_missing_mib=math.ceil(placed.missing_ram_bytes / MIB),
            predicted=speed,
            gain=1.0 if change is AS_GIVEN else round(speed.tg / self.given.predicted.tg, 3),
        )
