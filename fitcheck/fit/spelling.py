"""Today's flags as another build of llama.cpp takes them, going by its --help."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

from fitcheck.fit.overrides import overrides_of, with_overrides
from fitcheck.flags.command_line import Argument, CommandLine
from fitcheck.flags.table import (
    ALL_LAYERS,
    NEEDED_FLAGS,
    OFF,
    PATH_FLAGS,
    SCALED_FLAGS,
    spellings_of,
)
from fitcheck.programs.builds import Help, windows_path

_SHORTHANDS = ("-cmoe", "-ncmoe", "-ncffn")
# A pinned command fits nothing, so these say nothing.
_FIT_FLAGS = ("-fit", "-fitt", "-fitc", "--fit-order")
# The help lists the values that these take.
_CHOICE_FLAGS = ("-ctk", "-ctv", "-ctkd", "-ctvd", "-sm", "--spec-type", "--reasoning-format")
_OLDER_NAMES = {
    f"--spec-{kind}-n-{bound}": f"--draft-{bound}"
    for kind in ("draft", "ngram-mod")
    for bound in ("max", "min")
}
_LOAD_MODES = {
    "auto": [],
    "mmap": [],
    "none": ["--no-mmap"],
    "mlock": ["--no-mmap", "--mlock"],
    "mmap+mlock": ["--mlock"],
    "dio": ["-dio"],
}
_BENCH_LOAD_MODES = {"auto": [], "mmap": [], "none": ["-mmp", "0"], "dio": ["-dio", "1"]}
_BENCH_UNNEEDED = ("-lm", "--repack", "--no-host", "--poll", "--numa")


@dataclass
class Spelt:
    words: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # the build lacks them, and can do without
    # The build lacks them, and cannot. They stay in `words`, so that it stops and names them.
    lacking: list[str] = field(default_factory=list)


def for_server(line: CommandLine, build: Help) -> Spelt:
    if any(a.is_any(_SHORTHANDS) and not _flag_for(a, build) for a in line.arguments):
        line = with_overrides(line, (replace(each, shorthand=()) for each in overrides_of(line)))
    spelt = Spelt()
    for argument in (*line.arguments, *_todays_defaults(line, build).arguments):
        is_switch = argument.option.negations or argument.is_any(["-fa"])
        if is_switch and argument not in (line.only(argument.flag).arguments[-1:] or [argument]):
            continue  # the build may lack the later flag that undid it
        if (words := _respelt(argument, build)) is not None:
            spelt.words += words
        elif argument.is_any(NEEDED_FLAGS):
            spelt.words += argument.words
            is_choice = argument.is_any(_CHOICE_FLAGS)
            spelt.lacking.append(" ".join(argument.words) if is_choice else argument.flag)
        else:
            spelt.left_out.append(argument.flag)
    return spelt


def for_bench(words: list[str], build: Help) -> Spelt:
    """Each of these flags has one value. The program may stand in front."""
    start = len(words) % 2
    pairs = list(zip(words[start::2], words[start + 1 :: 2], strict=True))
    wants_digits = "<0|1>" in build.get("-fa", "")  # it reads `on` as 0, which is also its default
    if wants_digits and "-fa" not in dict(pairs):
        pairs.append(("-fa", "auto"))
    spelt = Spelt(words[:start])
    for flag, value in pairs:
        older = _BENCH_LOAD_MODES.get(value) if flag == "-lm" else None
        if flag == "-fa" and wants_digits:
            spelt.words += [flag, "0" if value in OFF else "1"]
        elif flag in build:
            spelt.words += [flag, value]
        elif older is not None and all(word in build for word in older[:1]):
            spelt.words += older
        elif flag in _BENCH_UNNEEDED:
            spelt.left_out.append(flag)
        else:
            spelt.words += [flag, value]
            spelt.lacking.append(flag)
    return spelt


def with_windows_paths(words: list[str]) -> list[str]:
    flags = spellings_of(PATH_FLAGS)
    return [
        windows_path(word) if before in flags else word for before, word in pairwise(["", *words])
    ]


def counts_output_last(build: Help) -> bool:
    """Until December 2025, -ngl N meant N layers, and the output only once all were placed.

    Since llama.cpp PR 18148 it means the output and N - 1 layers. `all` came after that, and a
    build from between is given one layer fewer than it could hold.
    """
    return "-ngl" in build and "'all'" not in build["-ngl"]


def with_layers_counted_as_before(line: CommandLine, layers: int) -> CommandLine:
    """The same layers on the cards, where -ngl counts the output last."""
    count = line.value("-ngl") or ""
    is_partial = count.isdigit() and 0 < int(count) <= layers
    return line.with_("-ngl", str(int(count) - 1)) if is_partial else line


def _todays_defaults(line: CommandLine, build: Help) -> CommandLine:
    """The flags that the plan took for granted, where this build has other defaults."""

    def defaults() -> Iterator[tuple[str, str]]:
        if "default: 4096" in build.get("-c", ""):
            yield "-c", "0"
        if "-fa" in build and not _takes_value(build["-fa"]):
            yield "-fa", "auto"
        for flag in ("-ngl", "-ngld") if line.has("-md", "-hfd") else ("-ngl",):
            if "default" not in build.get(flag, "default"):  # it offloads nothing unless told
                yield flag, "all"

    return line.parse([word for pair in defaults() if not line.has(pair[0]) for word in pair])


def _respelt(argument: Argument, build: Help) -> list[str] | None:
    """No words where the build does that anyway, and None where it cannot be told to."""
    value = argument.values[0] if argument.values else ""
    if not (flag := _flag_for(argument, build)):
        return _in_other_words(argument, value, build)
    entry = build[flag]
    if argument.values and not _takes_value(entry):  # it was a plain switch
        return [] if value in OFF else [flag]
    if argument.is_any(["-ngl", "-ngld"]) and not value.isdigit() and "'all'" not in entry:
        return [flag, ALL_LAYERS]
    if argument.is_any(["-np"]) and value == "-1" and "auto" not in entry:
        return []
    if argument.is_any(SCALED_FLAGS) and "FNAME SCALE" in entry:
        return [word for each in value.split(",") for word in (flag, *each.rsplit(":", 1))]
    choices = set(re.findall(r"[\w-]+", entry))
    if argument.is_any(_CHOICE_FLAGS) and not set(value.split(",")) <= choices:
        return None
    return [flag, *argument.values]


def _in_other_words(argument: Argument, value: str, build: Help) -> list[str] | None:
    """For an option that the build has under none of today's spellings."""
    older = None
    if argument.is_any(["-lm"]):
        older = _LOAD_MODES.get(value)
    elif argument.flag in _OLDER_NAMES:
        older = [_OLDER_NAMES[argument.flag], value]
    if older is not None:
        return older if all(word in build for word in older if word.startswith("-")) else None
    is_so_anyway = (
        argument.is_any(_FIT_FLAGS)
        or argument.flag == "--no-mmproj-ram"
        or any(flag in build for flag in argument.option.flags)  # it has only the opposite
        or (argument.is_any(["--spec-type"]) and value in ("none", "draft-simple"))
        or (argument.is_any(["--kv-lend", "--moe-cache-mib", "-cram", "-ctxcp"]) and value in OFF)
    )
    return [] if is_so_anyway else None


def _flag_for(argument: Argument, build: Help) -> str | None:
    """The typed spelling if the build has it, or else another of the same meaning."""
    option = argument.option
    is_negation = argument.flag in option.negations
    alike = (flag for flag in option.flags if (flag in option.negations) == is_negation)
    return next((flag for flag in (argument.flag, *alike) if flag in build), None)


def _takes_value(entry: str) -> bool:
    return bool(re.match(r" \S", entry))
