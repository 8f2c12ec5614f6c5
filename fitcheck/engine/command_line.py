"""A llama-server command line, split by llama.cpp's own table of options."""

import difflib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import PurePath
from typing import Self

from fitcheck.engine.flags import (
    BACKENDS,
    DEVICE_FLAGS,
    OFF,
    PRINTING_FLAGS,
    RETIRED_LOAD_MODES,
    SPECULATION_FLAGS,
    server_options,
)
from fitcheck.engine.results import Option
from fitcheck.errors import BadInputError
from fitcheck.units import MIB, is_size_unit, parse_count, parse_size_bytes

_CARD_NAME = re.compile(rf"(?<![^=,])({'|'.join(BACKENDS)}|SIM)(\d\d?)(?=,|$)")


@dataclass(frozen=True)
class Argument:
    option: Option
    flag: str  # as it was spelt
    values: tuple[str, ...]

    def is_any(self, flags: Iterable[str]) -> bool:
        return any(flag in self.option.flags for flag in flags)


@dataclass(frozen=True)
class CommandLine:
    """Its methods take any spelling of a flag and act on all spellings."""

    arguments: tuple[Argument, ...]
    notes: tuple[str, ...] = ()  # on flags that were brought up to date

    @classmethod
    def parse(cls, words: Sequence[str]) -> Self:
        """A word that belongs to no flag is the model. Suffixes such as 64k are spelt out."""
        # Lines pasted from a script keep their continuations.
        pending, notes = _updated([word for word in words if word.strip() != "\\"])
        if pending and PurePath(pending[0]).name in ("llama-server", "llama-server.exe"):
            pending.pop(0)
        arguments = []
        while pending:
            if not pending[0].startswith("-"):
                pending.insert(0, "-m")
            arguments.append(_take_argument(server_options(), pending))
        models = [argument.values[0] for argument in arguments if argument.is_any(["-m"])]
        if len(set(models)) > 1:
            raise BadInputError(f"{models[1]!r} belongs to no flag, or is a second model")
        return cls(tuple(arguments), tuple(notes))

    @property
    def words(self) -> list[str]:
        return [word for a in self.arguments for word in (a.flag, *a.values)]

    @property
    def for_engine(self) -> list[str]:
        """The words for a test load. The parser would empty a log file on reading its flag."""
        return self.without("--log-file").words

    def has(self, *flags: str) -> bool:
        return any(argument.is_any(flags) for argument in self.arguments)

    def values(self, flag: str) -> list[str]:
        return [value for a in self.arguments if a.is_any([flag]) for value in a.values]

    def value(self, flag: str) -> str | None:
        """The value that counts, which is the last."""
        return next(reversed(self.values(flag)), None)

    def is_off(self, flag: str) -> bool:
        """Whether the last word on a switch was a no, as in -nkvo or -fit off."""
        last = self.only(flag).arguments[-1:]
        return any(a.flag in a.option.negations or (*a.values, "")[0] in OFF for a in last)

    @property
    def speculation_types(self) -> set[str]:
        return set(",".join(self.values("--spec-type")).split(",")) - {"", "none"}

    @property
    def speculates(self) -> bool:
        return bool(self.speculation_types) or self.without("--spec-type").has(*SPECULATION_FLAGS)

    @property
    def last_card(self) -> tuple[str, int] | None:
        """The backend and the number of the last card that a flag names, such as CUDA and 1."""
        values = ",".join(value for flag in DEVICE_FLAGS for value in self.values(flag))
        cards = [(backend, int(number)) for backend, number in _CARD_NAME.findall(values)]
        return max(cards, key=lambda card: card[1], default=None)

    def with_card_names(self, names: Mapping[str, str]) -> Self:
        def renamed(argument: Argument) -> Argument:
            if not argument.is_any(DEVICE_FLAGS):
                return argument
            value = _CARD_NAME.sub(lambda name: names.get(name[0], name[0]), argument.values[0])
            return replace(argument, values=(value,))

        return replace(self, arguments=tuple(map(renamed, self.arguments)))

    def only(self, *flags: str) -> Self:
        return replace(self, arguments=tuple(a for a in self.arguments if a.is_any(flags)))

    def without(self, *flags: str) -> Self:
        return replace(self, arguments=tuple(a for a in self.arguments if not a.is_any(flags)))

    def with_(self, *words: str) -> Self:
        """These flags in place of any that set the same options."""
        added = self.parse(words).arguments
        kept = self.without(*(argument.flag for argument in added)).arguments
        # The model reads best in front.
        ordered = sorted(kept + added, key=lambda argument: not argument.is_any(["-m"]))
        return replace(self, arguments=tuple(ordered))


def _updated(words: list[str]) -> tuple[list[str], list[str]]:
    """Today's spelling of flags that llama.cpp now refuses, and a note on each."""
    changes = {}
    if found := [retired for retired in RETIRED_LOAD_MODES if set(retired) <= set(words)]:
        mode = ["--load-mode", RETIRED_LOAD_MODES[found[-1]]]
        words = [*(word for word in words if (word,) not in found), *mode]
        changes[" ".join(found[-1])] = " ".join(mode)
    updated = []
    for word, following in pairwise([*words, "--"]):
        updated.append(word)
        if word in ("-fa", "--flash-attn") and re.match(r"-\D", following):
            updated.append("on")
            changes[f"a bare {word}"] = f"{word} on"
    return updated, [
        f"llama.cpp no longer takes {old}, so the commands here say {new}."
        for old, new in changes.items()
    ]


def _take_argument(options: dict[str, Option], pending: list[str]) -> Argument:
    flag, equals, attached = pending.pop(0).partition("=")
    flag = flag.replace("_", "-") if flag.startswith("--") else flag
    if flag not in options:
        nearest = difflib.get_close_matches(flag, options, n=1, cutoff=0.8)
        hint = f"; did you mean {nearest[0]}?" if nearest else ""
        raise BadInputError(f"{flag}: neither fitcheck nor llama-server has this flag{hint}")
    option = options[flag]
    if any(name in option.flags for name in PRINTING_FLAGS):
        raise BadInputError(f"{flag} loads no model; try `fitcheck exec llama-server {flag}`")
    if equals and not option.n_values:
        raise BadInputError(f"{flag} takes no value")
    if equals:
        pending.insert(0, attached)
    if len(pending) < option.n_values:
        raise BadInputError(f"{flag} needs a value")
    values = [pending.pop(0) for _ in range(option.n_values)]
    if "-fitt" in option.flags and pending and is_size_unit(pending[0]):
        values[0] += pending.pop(0)
    if "-ot" in option.flags:
        _check_overrides(values[0])
    return Argument(option, flag, tuple(_spell_out(option, flag, value) for value in values))


def _spell_out(option: Option, flag: str, value: str) -> str:
    """llama.cpp stops reading at the first letter: to it, 100k is 100 and 1G is 1 MiB."""
    if "-fitt" in option.flags:
        margins_bytes = [parse_size_bytes(part, flag, MIB) for part in re.split("[,/]", value)]
        return ",".join(str(round(margin_bytes / MIB)) for margin_bytes in margins_bytes)
    if option.is_integer or ("-ngl" in option.flags and value not in ("auto", "all")):
        count = parse_count(value, flag)
        if count < 0 and any(name in option.flags for name in ("-c", "-b", "-ub", "-fitc")):
            raise BadInputError(f"{flag}: {value} is negative")
        if count == 0 and "-b" in option.flags:
            raise BadInputError(f"{flag}: a batch holds at least one token")
        return str(count)
    return value


def _check_overrides(value: str) -> None:
    """Of all these, llama.cpp says only "invalid value" or "unknown buffer type"."""
    for entry in value.split(","):
        _, equals, device = entry.partition("=")
        if not equals:
            cause = "write PATTERN=CPU, and no comma inside the pattern: a comma starts the next"
        elif ";" in device:
            cause = "llama-server parts its entries by commas; the semicolon is llama-bench's"
        elif not re.fullmatch(r"CPU|OpenCL|[A-Z][A-Za-z]*\d\S*", device):
            cause = f"{device!r} is no device; write CPU, or a card's name such as CUDA0"
        else:
            continue
        raise BadInputError(f"-ot {entry!r}: {cause}")
