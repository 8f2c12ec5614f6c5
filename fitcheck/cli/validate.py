from pathlib import Path
from typing import Annotated

import typer

from fitcheck.cli.options import Json, print_json
from fitcheck.engine import Engine
from fitcheck.features.validate.scores import validate
from fitcheck.features.validate.tables import PUBLISHED, read_tables
from fitcheck.report.console import console
from fitcheck.report.validation import print_validation

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="Tables of speeds, results of `fitcheck bench`, or folders of them. "
        "By default, the built-in published tables.",
        show_default=False,
    ),
]


def command(files: Files = None, as_json: Json = False) -> None:
    """Score the speed model on measured speeds.

    It is fitted to the rows marked `calibrate` and scored on the rest, and also scored
    uncalibrated. Among results from one machine, the first model calibrates.

    \b
    Examples:
      fitcheck validate
      fitcheck validate charts/data --json
    """
    tables = read_tables(files or [PUBLISHED])
    with Engine() as engine:
        validation = validate(engine, tables)
    if as_json:
        print_json(validation)
    else:
        print_validation(validation, console())
