"""The input and the output of every export."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from fitcheck.engine.command_line import CommandLine
from fitcheck.engine.flags import MODEL_FLAGS, PLACEMENT_FLAGS
from fitcheck.features.plan.forecast import PredictedPlan
from fitcheck.planning.overrides import overrides_of

_ALL_LAYERS = "999"  # the one spelling that every program and version reads
_IN_EVERY_EXPORT = (*MODEL_FLAGS, "-c", "-fitt", *PLACEMENT_FLAGS)


@dataclass(frozen=True)
class Export:
    text: str
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Source:
    plan: PredictedPlan
    line: CommandLine  # the plan's args
    model: str  # the file, also where -hf named it
    program: Callable[[str], str]  # from a program's name to what starts it

    @property
    def gpu_layers(self) -> str:
        value = self.line.value("-ngl") or "all"
        return value if value.isdigit() else _ALL_LAYERS

    @property
    def overrides(self) -> list[str]:
        return [override.entry for override in overrides_of(self.line)]

    def renamed(self, flags: Mapping[str, str]) -> Iterator[str]:
        """The flags that take the same value under another name."""
        for ours, theirs in flags.items():
            if (value := self.line.value(ours)) is not None:
                yield from (theirs, value)

    def left_out(self, translated: Iterable[str], program: str) -> list[str]:
        rest = self.line.without(*_IN_EVERY_EXPORT, *translated).arguments
        flags = ", ".join(dict.fromkeys(argument.flag for argument in rest))
        return [f"Not carried over to {program}: {flags}."] if rest else []
