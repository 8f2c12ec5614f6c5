"""The `fitcheck` command: one small module a subcommand."""

import importlib
import io
import os
import pkgutil
import sys
import traceback
from contextlib import suppress
from typing import Annotated, Any, NoReturn, cast

import typer
from msgspec import Struct
from typer.core import TyperGroup

from fitcheck.base.errors import ErrorKind, FitcheckError, one_line, shown
from fitcheck.base.redaction import note_secrets
from fitcheck.base.typed import fault_in, not_utf8
from fitcheck.cli.options import (
    EXIT_BAD_INPUT,
    EXIT_CLOSED_PIPE,
    join_units,
    print_json,
    say,
    with_last_threads,
)
from fitcheck.programs.handover import unwind_on_signals

SUMMARY = """Run a model that is too large for your graphics card faster, on a patched llama.cpp.

Start with `fitcheck serve MODEL`. The other commands plan, measure and verify.
"""
_EXIT_BUG = 70  # EX_SOFTWARE; Python's own status is 1, which here means "no"
_HELPERS = ("machine", "measuring", "options", "planning", "version")
COMMANDS = [module.name for module in pkgutil.iter_modules(__path__) if module.name not in _HELPERS]


class Refusal(Struct, frozen=True, kw_only=True):
    """What any command prints with --json when it cannot give its result."""

    format: int = 1
    error: str  # one line for people, which also goes to stderr
    error_kind: ErrorKind


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Typer quotes the words that it refuses, and prints its errors itself."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(message := vars(error).get("message"), str):
                vars(error)["message"] = _with_cause(shown(message))
                _print_refusal(cast(typer.BadParameter, error).format_message(), "bad-input")
            raise


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from fitcheck.cli.version import version_lines

        for line in version_lines():
            print(line)
        raise typer.Exit


def _own_options(
    _: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            help="Show the version, and what this build holds.",
        ),
    ] = False,
) -> None:
    """They act as they are read."""


def build_app(names: list[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_Commands,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(help=SUMMARY)(_own_options)
    for name in names:
        module = importlib.import_module(f"fitcheck.cli.{name}")
        app.command(name, context_settings=getattr(module, "PARSING", {}))(module.command)
    return app


def main() -> None:
    unwind_on_signals()
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed, as by 2>&-
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115, PTH123
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # a file's name comes out as it went in
    note_secrets(sys.argv[1:])
    try:
        try:
            _run(join_units(sys.argv[1:]))
        finally:
            sys.stdout.flush()
    except (FitcheckError, OSError, SystemExit) as error:
        # Typer and rich answer a closed pipe with exit status 1, which here means "no".
        if any(isinstance(each, BrokenPipeError) for each in (error, error.__context__)):
            _leave(EXIT_CLOSED_PIPE)
        if isinstance(error, SystemExit):
            raise
        if isinstance(error, FitcheckError):
            _refuse(str(error), error.kind)
        _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error), "file")
    except Exception as error:
        if isinstance(error, UnicodeEncodeError) and error.encoding == "utf-8":
            _refuse(str(not_utf8(error.object[:200])), "bad-input")
        with suppress(OSError):
            sys.stderr.write(shown(traceback.format_exc()))
            _print_refusal(shown(f"a bug in fitcheck: {error!r}"), "bug")
        _leave(_EXIT_BUG)


def _run(words: list[str]) -> None:
    if words[-1:] == ["-h"] and len(words) <= 2:
        words[-1] = "--help"  # a real -h option would swallow llama.cpp's -hf
    if words[:1] != ["exec"]:
        words = with_last_threads(words)
    # Importing only the command that runs spares `plan` the charts' libraries.
    names = [name for name in words[:1] if name in COMMANDS] or COMMANDS
    app = build_app([] if words == ["--version"] else names)
    app(args=words, prog_name="fitcheck")


def _refuse(message: str, kind: ErrorKind) -> NoReturn:
    message = _with_cause(one_line(message))
    say(message)
    with suppress(OSError):
        _print_refusal(message, kind)
    _leave(EXIT_BAD_INPUT)


def _print_refusal(message: str, kind: ErrorKind) -> None:
    if "--json" in sys.argv and sys.argv[1] not in ("exec", "serve"):
        print_json(Refusal(error=message, error_kind=kind))


def _with_cause(message: str) -> str:
    """The word that a message quotes may look right, and hold what came with pasted text."""
    for word in sys.argv[1:]:
        is_quoted = word in message or repr(word)[1:-1] in message
        if is_quoted and (fault := fault_in(word)) and fault not in message:
            return f"{message} (that word {fault})"
    return message


def _leave(status: int) -> NoReturn:
    """Python would try again to write what could not be written, and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(status)
