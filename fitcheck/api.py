"""The path from words to a plan or advice: a launch, a request, an answer, then its writer."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Generic, Self, TypeVar

from fitcheck.base.console import ToCommand
from fitcheck.base.errors import BadInputError
from fitcheck.base.turn import Turn
from fitcheck.base.typed import words_of
from fitcheck.base.units import parse_depth, parse_tps
from fitcheck.commands.advise import adviser
from fitcheck.commands.advise.results import Advice
from fitcheck.commands.plan import forecast as forecaster
from fitcheck.commands.plan.forecast import PredictedPlan
from fitcheck.commands.plan.planner import Plan, plan_of
from fitcheck.commands.plan.text import unwritten_offers
from fitcheck.engine import Card
from fitcheck.fit.placed import Answer, Placed, place
from fitcheck.fit.placement import Placement
from fitcheck.fit.ram import SYSTEM_BYTES, RamUse
from fitcheck.fit.request import Request, open_request
from fitcheck.fit.rig import Machine, Rig, Share
from fitcheck.formats import (
    Export,
    Launch,
    Pasted,
    Planned,
    chosen,
    exporter,
    launches,
    read_launch,
    read_launcher,
)
from fitcheck.models import builtin_names, find_model

__all__ = ["Advice", "Export", "Machine", "Placement", "Plan", "PredictedPlan"]
__all__ += ["advise", "builtin_names", "export", "find_model", "forecast", "launcher_names", "plan"]

Result = TypeVar("Result")
_Path = str | os.PathLike[str]


def forecast(
    model: _Path | None,
    args: Sequence[str] = (),
    *,
    machine: Machine | None = None,
    depth: int | None = None,
    quant: str | None = None,
    launcher: _Path | None = None,
) -> PredictedPlan:
    """The plan with its verdict, predicted speeds and diagnosis, as `fitcheck plan` gives it.

    `args` are llama-server's flags, or a whole pasted command, which may name the model instead.
    With a `launcher`, `model` is a name in that file, and `args` replace its flags.
    """
    return _query(model, args, machine, quant, launcher).only_reply(planning(depth)).result


def export(
    model: _Path | None,
    args: Sequence[str] = (),
    *,
    to: str,
    machine: Machine | None = None,
    depth: int | None = None,
    quant: str | None = None,
    launcher: _Path | None = None,
) -> Export:
    """The plan as `fitcheck plan --to` prints it. Whether it fits is `forecast`'s to say."""
    reply = _query(model, args, machine, quant, launcher, to).only_reply(planning(depth))
    assert reply.export
    text = "\n".join(filter(None, (reply.export.heading, reply.export.text)))
    problems = [problem.message for problem in reply.result.diagnosis.problems]
    notes = [*problems, *reply.export.notes, *reply.result.notes, *unwritten_offers(reply.result)]
    return replace(reply.export, text=text, notes=notes)


def advise(
    model: _Path | None,
    args: Sequence[str] = (),
    *,
    machine: Machine | None = None,
    depth: int | None = None,
    quant: str | None = None,
    min_tps: float | None = None,
    turn: tuple[int, int] | None = None,
    thorough: bool = False,
    launcher: _Path | None = None,
) -> Advice:
    """What `fitcheck advise` finds. A `turn` is the tokens of a typical prompt and of its reply."""
    work = advising(depth, min_tps, turn and Turn(*turn), thorough)
    return _query(model, args, machine, quant, launcher).only_reply(work).result


def launcher_names(launcher: _Path) -> list[str]:
    """The names of the models that a launcher's file starts."""
    return [launch.name for launch in read_launcher(Path(launcher), os.environ)[0]]


def plan(
    model: _Path | None, args: Sequence[str] = (), *, vram: str | Sequence[Card] | None = None
) -> Plan:
    """Plan `model` under llama-server's `args`, which may name the model instead.

    `vram` gives simulated cards, such as "15500MiB" or "24GB,12GB". None means the real ones.
    """

    def work(request: Request) -> Answer[Plan]:
        placed = place(request)
        return Answer(plan_of(placed, placed.stock), placed)

    if vram is None or isinstance(vram, str):
        query = _query(model, args, Machine(vram=vram), None, None)
    else:
        query = replace(_query(model, args, None, None, None), cards=tuple(vram))
    return query.only_reply(work).result


def planning(depth: int | str | None) -> Callable[[Request], Answer[PredictedPlan]]:
    return partial(forecaster.forecast, depth=parse_depth(_text(depth)))


def advising(
    depth: int | str | None, min_tps: float | str | None, turn: Turn | None, thorough: bool
) -> Callable[[Request], Answer[Advice]]:
    wanted = parse_depth(_text(depth)), parse_tps(_text(min_tps)), turn
    return lambda request: adviser.advise(request, *wanted, thorough=thorough)


@dataclass(frozen=True)
class Reply(Generic[Result]):
    result: Result
    command: ToCommand
    export: Export | None


@dataclass
class Query:
    """Launches to answer for, on one machine."""

    asked: list[Launch]
    others: list[Launch]  # of the same file, which may stay loaded beside them
    replacing: Sequence[str]
    notes: list[str]  # on the file as a whole
    machine: Machine
    quant: str | None = None
    to: str | None = None
    cards: tuple[Card, ...] = ()  # simulated, in place of the machine's
    _rigs: dict[tuple[tuple[str, str | None], ...], Rig] = field(default_factory=dict)
    _alone: dict[str, Share | None] = field(default_factory=dict)
    _answered: dict[str, Share] = field(default_factory=dict)

    @classmethod
    def read(
        cls,
        words: Sequence[str],
        launcher: Path | None,
        machine: Machine,
        quant: str | None = None,
        to: str | None = None,
    ) -> Self:
        if to is not None:
            exporter(to)
        if launcher is None:
            return cls(launches(words, os.environ), [], [], [], machine, quant, to)
        found, notes = read_launcher(launcher, os.environ)
        if not words or words[0].startswith("-"):
            return cls(found, [], words, notes, machine, quant, to)
        launch = chosen(found, words[0])
        others = [each for each in found if each is not launch]
        return cls([launch], others, words[1:], [], machine, quant, to)

    @property
    def only_launch(self) -> Launch:
        if len(self.asked) > 1:
            names = ", ".join(launch.name for launch in self.asked[:20])
            raise BadInputError(f"the file has {len(self.asked)} models; name one, of {names}")
        return self.asked[0]

    def only_reply(self, work: Callable[[Request], Answer[Result]]) -> Reply[Result]:
        return self.reply(self.only_launch, work)

    def in_turn(self) -> list[Launch]:
        """Of models that stay loaded together, the small ones come first, and so stay whole."""
        self.rig()  # a mistake in the machine's options is said once

        def alone_bytes(launch: Launch) -> int:
            share = self._share_alone(launch) if launch.loaded_with else None
            return sum(share.cards_bytes.values()) if share else 0

        return sorted(self.asked, key=alone_bytes)

    def reply(self, launch: Launch, work: Callable[[Request], Answer[Result]]) -> Reply[Result]:
        """It gets what is left by those beside it that were answered for, or were not asked."""
        pasted = read_launch(launch, os.environ, self.replacing)
        rig, on_others = self._beside_others(launch, self.rig(pasted))
        notes = [*(self.notes if len(self.asked) == 1 else ()), *pasted.notes, *on_others]
        with open_request(rig, replace(pasted.line, notes=tuple(notes)), self.quant) as request:
            answer = work(request)
            pasted = replace(pasted, login_file=request.sources.login_file)
            self._answered[launch.name] = _share_of(answer.to_run)
            written = exporter(self.to)(Planned(answer.to_run, pasted)) if self.to else None
        return Reply(pasted.concealed(answer.result), partial(pasted.command, rig), written)

    def rig(self, pasted: Pasted | None = None) -> Rig:
        variables = pasted.variables if pasted else {}
        if (key := tuple(variables.items())) not in self._rigs:
            self._rigs[key] = (
                Rig(self.cards, variables=variables)
                if self.cards
                else Rig.of(self.machine, variables)
            )
        return self._rigs[key].limited_to(pasted.ram_limit if pasted else None)

    def _beside_others(self, launch: Launch, rig: Rig) -> tuple[Rig, list[str]]:
        names = {name for together in launch.loaded_with for name in together}
        beside = (each for each in (*self.asked, *self.others) if each.name in names)
        known = {each.name: share for each in beside if (share := self._share_alone(each))}
        waiting = {each.name for each in self.asked} - self._answered.keys()

        def shares(together: frozenset[str]) -> Iterator[Share]:
            """One that has no answer yet keeps its load, and an equal part of the spare RAM."""
            loads = [*(known.get(name) for name in together), self._share_alone(launch)]
            spare_bytes = rig.ram_bytes - SYSTEM_BYTES - sum(s.ram_bytes for s in loads if s)
            for name in together & known.keys():
                cache_bytes = min(known[name].cache_bytes, max(0, spare_bytes) // len(loads))
                cards_bytes = Counter() if name in waiting else known[name].cards_bytes
                yield self._answered.get(name) or Share(
                    cards_bytes, known[name].ram_bytes, cache_bytes
                )

        notes = []
        if known:
            notes.append(
                f"The launcher keeps {', '.join(sorted(known))} loaded beside this model, so it "
                "is planned in its share of the memory."
            )
        if unknown := sorted(names - known.keys()):
            notes.append(f"{', '.join(unknown)} cannot be planned, and will take memory too.")
        return rig.less([list(shares(together)) for together in launch.loaded_with]), notes

    def _share_alone(self, launch: Launch) -> Share | None:
        """What it takes as its file starts it, with the flags that were given for it."""
        if launch.name not in self._alone:
            self._alone[launch.name] = None
            replacing = self.replacing if launch in self.asked else ()
            with suppress(BadInputError):
                pasted = read_launch(launch, os.environ, replacing)
                with open_request(self.rig(pasted), pasted.line) as request:
                    self._alone[launch.name] = _share_of(place(request))
        return self._alone[launch.name]


def _share_of(placed: Placed) -> Share:
    ram, rig = RamUse.of(placed.request, placed.loaded), placed.request.rig
    load_bytes = ram.load_bytes + ram.shared_bytes + ram.parked_bytes
    cache_bytes = min(ram.cache_bytes, max(0, ram.left_bytes))
    return Share(rig.taken_by(placed.loaded), load_bytes, cache_bytes)


def _query(
    model: _Path | None,
    args: Sequence[str],
    machine: Machine | None,
    quant: str | None,
    launcher: _Path | None,
    to: str | None = None,
) -> Query:
    if model is not None:
        words = [os.fspath(model), *_split(args)]
    else:
        words = [args] if isinstance(args, str) and launcher is None else _split(args)
    options = {name: _text(value) for name, value in asdict(machine or Machine()).items()}
    return Query.read(
        words, None if launcher is None else Path(launcher), Machine(**options), quant, to
    )


def _split(args: Sequence[str]) -> list[str]:
    return words_of(args, "args") if isinstance(args, str) else [str(word) for word in args]


def _text(value: object) -> str | None:
    return None if value is None else str(value)
