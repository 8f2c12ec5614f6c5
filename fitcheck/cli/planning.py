"""What `plan` and `advise` have in common: launchers in, and text, JSON or an export out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Generic, Literal, TypeVar

import typer
from msgspec import Struct
from rich.console import Console
from rich.table import Table

from fitcheck.api import Advice, PredictedPlan, Query, Reply
from fitcheck.base.console import ToCommand, console, print_notes
from fitcheck.base.errors import BadInputError, ErrorKind, FitcheckError, one_line
from fitcheck.cli.options import EXIT_BAD_INPUT, EXIT_NO, print_json, say
from fitcheck.fit.placed import Answer
from fitcheck.fit.request import Request
from fitcheck.formats import EXPORTS

Result = TypeVar("Result", bound=PredictedPlan | Advice)

To = Annotated[
    str | None,
    typer.Option(metavar="FORMAT", help=f"Print just what to run, for {', '.join(EXPORTS)}."),
]
From = Annotated[
    Path | None,
    typer.Option(
        "--from",
        metavar="FILE",
        help="A preset, llama-swap config, compose file, systemd unit, script or .kcpps. Takes "
        "each model in it, or the one that MODEL names. Flags given here replace the file's.",
    ),
]


class ModelEntry(Struct, frozen=True, kw_only=True):
    """One of a launcher's models."""

    name: str  # in the launcher
    error: str | None = None  # why it has no result
    error_kind: ErrorKind | None = None  # as in a refusal


class LauncherOutput(Struct, frozen=True, kw_only=True):
    """What is said of a launcher with several models."""

    format: int = 1
    label: Literal["planned"] = "planned"
    notes: list[str]  # on the file as a whole


@dataclass(frozen=True)
class Printer(Generic[Result]):
    """How one command shows its results."""

    text: Callable[[Result, Console, ToCommand], None]
    beside_export: Callable[[Result, Console, ToCommand], None]
    entry: Callable[..., ModelEntry]  # from a result or None, and the fields of ModelEntry
    output: Callable[..., LauncherOutput]
    summary: Callable[[Sequence[tuple[str, Result | None]]], Table]


def answer(
    query: Query,
    work: Callable[[Request], Answer[Result]],
    printer: Printer[Result],
    as_json: bool,
) -> None:
    """Print each model's result, and exit with the worst of their codes."""
    if query.to and as_json:
        raise BadInputError("--to and --json each choose the output; pass one of them")
    if len(query.asked) > 1:
        results = _answer_each(query, work, printer, as_json)
    else:
        reply = query.only_reply(work)
        if as_json:
            print_json(reply.result)
        else:
            _print(reply, printer, is_first=True)
        results = [reply.result]
    if len(results) < len(query.asked):
        raise typer.Exit(EXIT_BAD_INPUT)
    if not all(result.is_yes for result in results):
        raise typer.Exit(EXIT_NO)


def _answer_each(
    query: Query,
    work: Callable[[Request], Answer[Result]],
    printer: Printer[Result],
    as_json: bool,
) -> list[Result]:
    """A model that cannot be planned stops no other."""
    out = console(stderr=bool(query.to))
    results: dict[str, Result] = {}
    entries = {}
    for launch in query.in_turn():
        try:
            reply = query.reply(launch, work)
        except FitcheckError as error:
            message = one_line(str(error))
            say(f"{launch.name}: {message}")
            entries[launch.name] = printer.entry(
                None, name=launch.name, error=message, error_kind=error.kind
            )
            continue
        if not as_json:
            out.print(f"[{launch.name}]", style="bold", soft_wrap=True)
            _print(reply, printer, is_first=not results)
            out.print()
        results[launch.name] = reply.result
        entries[launch.name] = printer.entry(reply.result, name=launch.name)
    names = [launch.name for launch in query.asked]
    if as_json:
        print_json(printer.output(models=[entries[name] for name in names], notes=query.notes))
    else:
        out.print(printer.summary([(name, results.get(name)) for name in names]))
        print_notes(query.notes, out)
    return list(results.values())


def _print(reply: Reply[Result], printer: Printer[Result], is_first: bool) -> None:
    """Of an export, only the text goes to stdout, so that a shell or a file can take it."""
    if not (export := reply.export):
        printer.text(reply.result, console(), reply.command)
        return
    if export.heading and is_first:
        print(export.heading)
    print(export.text, flush=True)
    errors = console(stderr=True)
    print_notes([*export.notes, *reply.result.notes], errors)
    printer.beside_export(reply.result, errors, reply.command)
