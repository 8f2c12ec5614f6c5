"""The `fitcheck` command: one small module a subcommand."""

import importlib
import pkgutil
import signal
import sys

import typer

from fitcheck.cli.options import EXIT_BAD_INPUT, join_units
from fitcheck.errors import FitcheckError

SUMMARY = "FFN-first --fit for llama.cpp: plan a placement, verify the ordering, measure it."
_HELPERS = ("machine", "measuring", "options")
COMMANDS = [module.name for module in pkgutil.iter_modules(__path__) if module.name not in _HELPERS]


def build_app(names: list[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    app.callback(help=SUMMARY)(lambda: None)
    for name in names:
        module = importlib.import_module(f"fitcheck.cli.{name}")
        app.command(name, context_settings=getattr(module, "PARSING", {}))(module.command)
    return app


def main() -> None:
    # Unwind as on Ctrl-C, so that the servers and workers that we started end with us.
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, lambda number, _: sys.exit(128 + number))
    words = join_units(sys.argv[1:])
    if words == ["--version"]:
        print(_version())
        return
    if words[-1:] == ["-h"] and len(words) <= 2:
        words[-1] = "--help"  # a real -h option would swallow llama.cpp's -hf
    # Importing only the command that runs spares `plan` the charts' libraries.
    app = build_app([name for name in words[:1] if name in COMMANDS] or COMMANDS)
    try:
        app(args=words, prog_name="fitcheck")
    except FitcheckError as error:
        _refuse(str(error))
    except OSError as error:
        _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))


def _version() -> str:
    from importlib.metadata import version

    from fitcheck.engine.patching import UPSTREAM_VERSION, series_digest

    return (
        f"fitcheck {version('fitcheck')}, llama.cpp {UPSTREAM_VERSION}, patches {series_digest()}"
    )


def _refuse(message: str) -> None:
    print("fitcheck:", " ".join(message.splitlines()), file=sys.stderr)
    sys.exit(EXIT_BAD_INPUT)
