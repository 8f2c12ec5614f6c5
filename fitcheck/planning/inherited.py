"""An option's value as llama.cpp will have it: by flag, else by variable, else by config.ini."""

import configparser
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from fitcheck.engine.command_line import CommandLine
from fitcheck.engine.flags import ON, server_options
from fitcheck.engine.results import Option


def in_force(line: CommandLine, flag: str) -> str | None:
    """A switch gives "on" or "off"."""
    option = server_options()[flag]
    if line.has(flag):
        return line.value(flag) if option.n_values else "off" if line.is_off(flag) else "on"
    variables = [(name, os.environ[name]) for name in option.variables if name in os.environ]
    return [None, *_values(option, [*_configured(), *variables])][-1]


def _values(option: Option, entries: list[tuple[str, str]]) -> Iterator[str]:
    names = [*option.variables, *(flag.lstrip("-") for flag in option.flags)]
    negations = [*option.variables[1:], *(flag.lstrip("-") for flag in option.negations)]
    for name, value in entries:
        if name in names and option.n_values:
            yield value
        elif name in names:
            yield "on" if (value in ON) != (name in negations) else "off"


def _configured() -> Iterator[tuple[str, str]]:
    """Later entries override earlier ones. llama.cpp itself reports a file that is broken."""
    own = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    for folder in (Path("/etc"), own):
        parser = configparser.RawConfigParser(strict=False, delimiters="=")
        parser.optionxform = str  # type: ignore[assignment,method-assign]
        with suppress(OSError, configparser.Error):
            text = (folder / "llama.cpp" / "config.ini").read_text(errors="replace")
            parser.read_string(f"[default]\n{text}")
        for section in filter(parser.has_section, ("*", "default")):
            for name, value in parser.items(section):
                yield name, re.split("[;#]", value)[0].strip()
