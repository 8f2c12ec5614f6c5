"""What every writer takes and gives, and the one for the shells."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fitcheck.fit.overrides import overrides_of
from fitcheck.fit.placed import Placed
from fitcheck.fit.rig import Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import ALL_LAYERS, MODEL_FLAGS, PLACEMENT_FLAGS, server_options
from fitcheck.formats.pasted import Invocation, Pasted
from fitcheck.formats.script import Script
from fitcheck.formats.words import Word

_IN_EVERY_EXPORT = (*MODEL_FLAGS, "-c", "-fitt", *PLACEMENT_FLAGS)


@dataclass(frozen=True)
class Export:
    text: str
    notes: list[str] = field(default_factory=list)
    heading: str | None = None  # stands once above the texts of any number of models


@dataclass(frozen=True)
class Planned:
    placed: Placed
    pasted: Pasted

    @property
    def line(self) -> CommandLine:
        return self.placed.line

    @property
    def args(self) -> list[str]:
        """As the user's build takes them."""
        return self.placed.placement.args

    @property
    def rig(self) -> Rig:
        return self.placed.request.rig

    @property
    def name(self) -> str:
        """What a launcher calls the model."""
        alias = self.pasted.launch.value("--alias") or Word(self.line.value("--alias") or "")
        name = "" if alias.references else alias.partition(",")[0]
        name = name or Path(self.placed.request.name).name.removesuffix(".gguf")
        return self.pasted.launch.name or re.sub(r"[^\w./-]+", "-", name)

    @property
    def gpu_layers(self) -> str:
        value = self.line.value("-ngl") or "all"
        return value if value.isdigit() else ALL_LAYERS

    @property
    def overrides(self) -> list[str]:
        return [override.entry for override in overrides_of(self.line)]

    def renamed(self, flags: Mapping[str, str]) -> Iterator[str]:
        """The flags that take the same value under another name."""
        for ours, theirs in flags.items():
            if (value := self.line.value(ours)) is not None:
                yield from (theirs, self.pasted.restored(server_options()[ours], value))

    def not_carried(self, translated: Iterable[str], program: str) -> list[str]:
        rest = self.line.without(*_IN_EVERY_EXPORT, *translated).arguments
        flags = ", ".join(dict.fromkeys(argument.flag for argument in rest))
        return [f"Not carried over to {program}: {flags}."] if flags else []


def as_command(shell: type[Script], planned: Planned) -> Export:
    return command(
        shell, planned.pasted.for_shell(planned.rig, planned.args, "llama-server", shell)
    )


def command(shell: type[Script], spelt: Invocation, notes: Sequence[str] = ()) -> Export:
    text = shell.written(spelt.words, spelt.variables)
    return Export(text, [*notes, *shell.check_export(text, spelt.words), *unsaid(spelt)])


def unsaid(spelt: Invocation) -> Iterator[str]:
    if spelt.left_out:
        yield f"Add {', '.join(spelt.left_out)} yourself: this format cannot say that value."
