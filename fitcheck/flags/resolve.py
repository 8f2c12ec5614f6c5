"""Where flags, `LLAMA_ARG_*` variables and config.ini meet. The first of them wins."""

import re
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from fitcheck.base.errors import RefusedError, naming
from fitcheck.base.typed import fault_in
from fitcheck.base.units import GIB
from fitcheck.engine import Card, Engine, config
from fitcheck.engine.results import Option, Preset
from fitcheck.flags.command_line import Argument, CommandLine, split
from fitcheck.flags.numbers import check_read_rightly
from fitcheck.flags.table import (
    INERT_FLAGS,
    MEMORY_FLAGS,
    MODEL_FLAGS,
    MODEL_SOURCE_FLAGS,
    OFF,
    ON,
    server_options,
)

_COMPANION_FLAGS = ("-mmu", "-hfd")


def resolve(words: Sequence[str], variables: Mapping[str, str]) -> CommandLine:
    """Variables that bear on memory become flags, so that a correction can change them."""
    typed = CommandLine.parse(words)
    spelt_out: list[Argument] = []
    others: list[Argument] = []
    for name, argument in variable_arguments(variables).items():
        if not argument.is_any(MEMORY_FLAGS):
            others.append(_as_llama_cpp_reads(argument, name))
            continue
        with naming(name):
            spelt_out += CommandLine.parse(argument.words).arguments
    line = replace(
        typed,
        arguments=(*spelt_out, *typed.arguments),
        from_variables=tuple(others),
        from_config=tuple(configured()),
    )
    return _with_model_named(line)


def variable_arguments(variables: Mapping[str, str]) -> dict[str, Argument]:
    """What each of llama-server's variables stands for, in the order in which it reads them."""
    arguments = {}
    for flag, option in server_options().items():
        names = [name for name in option.variables if name in variables]
        if flag != option.flags[0] or not names:
            continue
        name = names[-1]
        # LLAMA_ARG_NO_KV_OFFLOAD and the like switch off, whatever their value.
        value = variables[name] if name == option.variables[0] else "off"
        if option.n_values and not value:
            _check_may_be_empty(option, name)
        elif option.n_values:
            arguments[name] = Argument(option, flag, (value,))
        elif option.negations and value not in ON + OFF:
            raise RefusedError(f"{name}: {value!r} is neither on nor off")
        elif value in ON:
            arguments[name] = Argument(option, flag, ())
        elif option.negations:
            arguments[name] = Argument(option, option.negations[0], ())
    return arguments


def configured() -> Iterator[Argument]:
    """What the system's config.ini and the user's set. Their other sections are for a router."""
    for path, option, flag, value in _config_entries():
        if option.n_values:
            yield _as_llama_cpp_reads(Argument(option, flag, (value,)), path)
        elif value in ON or not option.negations:  # without a negation, any value is a yes
            yield Argument(option, flag, ())
        else:
            yield Argument(option, option.negations[0], ())


def check_configured_numbers() -> None:
    """llama-server reads these files itself, so nothing can spell their numbers out."""
    for path, option, flag, value in _config_entries():
        with naming(path):
            check_read_rightly(option, flag, value)


def _config_entries() -> Iterator[tuple[Path, Option, str, str]]:
    for path in (config.SYSTEM_FILE, config.users_file()):
        if not (text := config.text_of(path)):
            continue
        with naming(path):
            sections = {each.name: each.values for each in _presets(text, skips_unknown_keys=True)}
        for flag, value in (*sections["*"].items(), *sections.get("default", {}).items()):
            if option := server_options().get(flag):
                yield path, option, flag, value


def read_preset(text: str) -> dict[str, list[Argument]]:
    """What llama.cpp's router makes of each section. `*` is always there, and is not merged in."""
    return {
        preset.name: [
            Argument(option, flag, tuple(values))
            for option, (flag, *values) in split(preset.args)
            if option
        ]
        for preset in _presets(text, skips_unknown_keys=False)
    }


@lru_cache(maxsize=2)  # each reading starts a worker
def _presets(text: str, *, skips_unknown_keys: bool) -> list[Preset]:
    lines = text.split("\n")
    with Engine([Card(GIB)]) as engine, tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)

        def read(n_lines: int) -> list[Preset] | RefusedError:
            path.write_text("\n".join(lines[:n_lines]), "utf-8", "surrogateescape")
            try:
                return engine.read_preset(path, skips_unknown_keys=skips_unknown_keys)
            except RefusedError as error:
                return error

        def is_refused(n_lines: int) -> bool:
            return isinstance(read(n_lines), RefusedError)

        if isinstance(presets := read(len(lines)), list):
            return presets
        # llama.cpp names no line, but takes every beginning that stops short of the bad one.
        number = bisect_left(range(len(lines)), True, key=is_refused)
        cause = str(read(number))
    if str(path) in cause:
        line = lines[number - 1]
        fault = fault_in(line.partition("=")[0]) or ("is indented" if line[:1].isspace() else None)
        cause = f"it {fault or 'is neither [name] nor key = value'}"
    raise RefusedError(f"llama-server cannot parse line {number}: {cause}")


def _check_may_be_empty(option: Option, name: str) -> None:
    """An empty path is no path, but an empty number or cache type stops the server."""
    refusal = RefusedError(f"{name} is empty, which llama-server refuses; unset it, or fill it in")
    if option.is_integer:
        raise refusal
    if not option.is_any(INERT_FLAGS) and name.startswith("LLAMA_ARG_"):
        with Engine([Card(GIB)]) as engine:
            try:
                engine.resolve([option.flags[0], ""])
            except RefusedError as error:
                raise refusal from error


def _as_llama_cpp_reads(argument: Argument, origin: object) -> Argument:
    """A count ends at its first letter, and no command of ours will spell this one out."""
    if not argument.option.is_integer:
        return argument
    if not (number := re.match(r"\s*[-+]?\d{1,18}", argument.values[0])):
        raise RefusedError(f"{origin}: {argument.flag} needs a whole number")
    return replace(argument, values=(str(int(number[0])),))


def _with_model_named(line: CommandLine) -> CommandLine:
    """A printed command names its model, wherever that came from. A typed one stands alone."""
    has_own = CommandLine(line.arguments).has(*MODEL_SOURCE_FLAGS)
    named = _COMPANION_FLAGS if has_own else (*MODEL_FLAGS, *_COMPANION_FLAGS)
    last = {a.option.flags[0]: a for a in line.inherited if a.is_any(named) and all(a.values)}
    line = replace(line, arguments=(*last.values(), *line.arguments))
    return line.without_inherited(*named, *MODEL_SOURCE_FLAGS)
