"""What `fitcheck advise` answers. docs/reference.md lists the fields."""

from typing import Literal

from msgspec import Struct

from fitcheck.planning.placement import Placement
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import Speed

FORMAT = 1

Cost = Literal["nothing", "convenience", "context", "quality", "hardware"]


class Option(Struct, frozen=True, kw_only=True):
    name: str
    change: str  # for people
    flags: list[str]  # what it adds to the command line
    costs: Cost
    price: str  # for people
    quant: str | None = None  # then the plan's -m is a header without weights
    plan: Placement
    host_missing_mib: int
    predicted: Speed
    gain: float  # generation, against the command line as given

    @property
    def runs(self) -> bool:
        return self.plan.fits and not self.host_missing_mib


class Speculation(Struct, frozen=True):
    """The speed model cannot know how many drafts are accepted, so this is not ranked."""

    kind: str
    is_on: bool  # as given
    switched: Option
    break_even: float  # it pays where it makes generation this many times faster


class LargestContext(Struct, frozen=True):
    goal: Literal["on-card", "min-tps"]
    flags: list[str]
    tokens: int  # of one chat; 0 if no context meets the goal
    is_trained_limit: bool
    plan: Placement | None
    predicted: Speed | None  # with that context full


class Advice(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    labels: dict[str, str]
    model: str
    hardware: Hardware
    depth: int
    min_tps: float | None
    given: Option
    options: list[Option]  # the fastest first
    rejected: dict[str, str]  # by name: why it is not among the options
    speculation: Speculation | None
    contexts: list[LargestContext]
    notes: list[str]

    @property
    def best(self) -> Option | None:
        """The fastest that runs on this hardware and build, at no cost in quality or context."""
        return self._fastest_free(adds_lending=False)

    @property
    def best_lending(self) -> Option | None:
        """The same for a patched build, where that is faster."""
        lent, best = self._fastest_free(adds_lending=True), self.best
        return None if lent and best and lent.predicted.tg <= best.predicted.tg else lent

    def _fastest_free(self, *, adds_lending: bool) -> Option | None:
        free = [
            option
            for option in (self.given, *self.options)
            if option.runs and option.costs in ("nothing", "convenience")
            if ("--kv-lend" in option.flags) == adds_lending
        ]
        return max(free, key=lambda option: option.predicted.tg, default=None)

    @property
    def has_answer(self) -> bool:
        options = [option for option in (self.given, *self.options) if option.runs]
        return any(option.predicted.tg >= (self.min_tps or 0) for option in options) or any(
            context.tokens for context in self.contexts if context.goal == "min-tps"
        )
