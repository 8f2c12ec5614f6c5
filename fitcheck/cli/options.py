"""The options, exit codes and ways of printing that several commands have."""

import sys
from contextlib import suppress
from typing import Annotated

import msgspec
import typer

from fitcheck.base.errors import one_line
from fitcheck.base.units import is_size_unit

EXIT_NO = 1  # it does not fit, a check failed, or the patches conflict
EXIT_BAD_INPUT = 2
EXIT_CLOSED_PIPE = 141  # as a shell reports SIGPIPE

# Flags that fitcheck does not own stay among the words, for llama.cpp's parser.
LLAMA_FLAGS = {"ignore_unknown_options": True}
_SIZE_OPTIONS = ("--vram", "--cap", "--host-ram", "--step", "--unplanned")

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="MODEL [LLAMA-SERVER FLAGS]",
        help="A .gguf file or a name from `fitcheck models`, and any flags of llama-server.",
        show_default=False,
    ),
]
Depth = Annotated[
    str | None,
    typer.Option(metavar="TOKENS", help="How long your chats usually get, such as 20k."),
]
Quant = Annotated[
    str | None,
    typer.Option(metavar="TYPE", help="Plan the model as if requantized, such as to IQ4_XS."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(value)).decode())


def say(message: str) -> None:
    """One line on stderr. A log that cannot be written stops nothing."""
    with suppress(OSError):
        print("fitcheck:", one_line(message), file=sys.stderr, flush=True)


def join_units(words: list[str]) -> list[str]:
    """Mend `--vram 16 GiB`, which the shell has split."""
    joined: list[str] = []
    for word in words:
        if len(joined) > 1 and joined[-2] in _SIZE_OPTIONS and is_size_unit(word):
            joined[-1] += word
        else:
            joined.append(word)
    return joined


def with_last_threads(words: list[str]) -> list[str]:
    """Our --threads comes out after llama-server's flags, so before a -t it must be one of them."""
    flags = [word.partition("=")[0] for word in words]
    return [
        word.replace("--threads", "-t", 1) if flag == "--threads" and "-t" in flags[at:] else word
        for at, (word, flag) in enumerate(zip(words, flags, strict=True))
    ]
