"""Which of llama-server's settings bear on a result. Only they reach a trial or a saved file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

from fitcheck.engine.results import Option
from fitcheck.flags.command_line import Argument, CommandLine, split
from fitcheck.flags.resolve import configured
from fitcheck.flags.table import (
    CONFIG_ADDING_FLAGS,
    LOG_FLAGS,
    MODEL_FLAGS,
    PATCHED_FLAGS,
    PRINTING_FLAGS,
    SERVING_FLAGS,
    TRIAL_TEXT_FLAGS,
    server_options,
    spellings_of,
)


def bears_on_result(option: Option) -> bool:
    if option.n_values and not option.is_integer:
        return option.is_any(TRIAL_TEXT_FLAGS)
    return not option.is_any(SERVING_FLAGS)


def trial_line(line: CommandLine) -> CommandLine:
    """A count such as -t $(nproc) is for the user's shell to fill in, and a trial has none."""

    def counts(argument: Argument) -> bool:
        is_unfilled = argument.option.is_integer and not argument.values[0].lstrip("-").isdigit()
        return bears_on_result(argument.option) and not is_unfilled

    return replace(line, arguments=tuple(filter(counts, line.arguments)))


def trial_arguments(words: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """Each flag that counts, with its values. The words may be those of another version."""
    for option, argument in split(words):
        if option and bears_on_result(option):
            yield tuple(argument)


def is_for_serving(key: str) -> bool:
    """Whether a variable, or a key of config.ini, sets what a trial goes without."""
    return key in _options_by_key() and not bears_on_result(_options_by_key()[key])


def sets_any(key: str, flags: Sequence[str]) -> bool:
    return key in _options_by_key() and _options_by_key()[key].flags[0] in spellings_of(flags)


def config_line() -> CommandLine:
    """What llama.cpp's config files set that bears on a result, as flags."""
    last = {argument.option.flags[0]: argument for argument in configured()}
    return trial_line(CommandLine(tuple(last.values()))).without(*MODEL_FLAGS, *PRINTING_FLAGS)


def with_inherited_flags(line: CommandLine) -> CommandLine:
    """What it inherits becomes flags: results record those, and any build obeys them.

    A trial's server reads config.ini too, so what adds up is left to that.
    """
    from_config = CommandLine(line.from_config).without(*CONFIG_ADDING_FLAGS, *PATCHED_FLAGS)
    last = {a.option.flags[0]: a for a in from_config.arguments + line.from_variables}
    inherited = trial_line(CommandLine(tuple(last.values())))
    inherited = inherited.without(*PRINTING_FLAGS, *LOG_FLAGS, "--offline")
    typed = CommandLine(line.arguments).without(*CONFIG_ADDING_FLAGS)
    added = tuple(argument for argument in inherited.arguments if not typed.has(argument.flag))
    left = tuple(argument for argument in line.from_variables if argument not in added)
    return replace(line, arguments=line.arguments + added, from_variables=left)


@cache
def _options_by_key() -> dict[str, Option]:
    return {
        key: option
        for flag, option in server_options().items()
        for key in (flag.lstrip("-"), *option.variables)
    }
