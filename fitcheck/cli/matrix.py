import sys
from typing import Annotated

import typer

from fitcheck.base.console import console, progress_bar
from fitcheck.base.errors import one_line
from fitcheck.base.typed import words_of
from fitcheck.cli.machine import NO_PREDICTION, with_machine
from fitcheck.cli.options import EXIT_BAD_INPUT, EXIT_NO, Json, print_json, say
from fitcheck.evidence.verify.matrix import run_matrix
from fitcheck.evidence.verify.results import Verdict
from fitcheck.evidence.verify.text import print_verdict
from fitcheck.fit.rig import Machine

_OWN_FIT = dict.fromkeys(("llama_bin", "cap"), "it checks fitcheck's own fit, on simulated cards")


OUTPUTS = (Verdict,)


@with_machine(NO_PREDICTION | _OWN_FIT)
def command(
    stated: Machine,
    models: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="FILES OR FOLDERS",
            help="Your own models, or built-in names. Default: the 18 of the matrix.",
            show_default=False,
        ),
    ] = None,
    flags: Annotated[
        str,
        typer.Option(
            metavar="TEXT", help="llama-server's flags, in one pair of quotes.", show_default=False
        ),
    ] = "",
    as_json: Json = False,
) -> None:
    """Check every order on each model, at a budget in every stage or at --vram.

    Exits 0 if all is well, 1 on a violation, 2 on bad input.

    \b
    Example:
      fitcheck matrix
      fitcheck matrix ~/models --flags "-c 64k -ctk q8_0"
    """
    words = words_of(flags, "--flags")
    words += ["--threads", stated.threads] if stated.threads else []
    with progress_bar(by_tenths=True) as progress:
        verdict = run_matrix(models or [], progress, flags=words, cards=stated.cards(), tell=_tell)
    conclude(verdict, as_json)


def _tell(note: str) -> None:
    print(one_line(note), file=sys.stderr)


def conclude(verdict: Verdict, as_json: bool) -> None:
    for line in verdict.bad_files:
        say(line)
    if as_json:
        print_json(verdict)
    elif verdict.fits or verdict.lending or not verdict.bad_files:
        print_verdict(verdict, console())
    if verdict.violations or verdict.bad_files:
        raise typer.Exit(EXIT_NO if verdict.violations else EXIT_BAD_INPUT)
