from functools import partial
from typing import Annotated

import msgspec
import typer

from fitcheck.cli.machine import with_machine
from fitcheck.cli.options import EXIT_NO, LLAMA_FLAGS, Depth, Json, Quant, Words, parse_depth
from fitcheck.engine.command_line import CommandLine
from fitcheck.errors import BadInputError
from fitcheck.features.plan.forecast import PredictedPlan, forecast
from fitcheck.planning.pasted import read_pasted
from fitcheck.planning.request import open_request
from fitcheck.planning.rig import Rig, Stated
from fitcheck.report.console import ToCommand, console
from fitcheck.report.exports import EXPORTS, Export, Source
from fitcheck.report.plan import print_diagnosis, print_notes, print_plan

PARSING = LLAMA_FLAGS

To = Annotated[
    str | None,
    typer.Option(metavar="|".join(EXPORTS), help="Print just that command or router preset."),
]


@with_machine({})
def command(
    stated: Stated,
    words: Words = None,
    depth: Depth = None,
    quant: Quant = None,
    to: To = None,
    as_json: Json = False,
) -> None:
    """Show where llama-server would put a model, and how fast it would run, beside stock.

    Paste a command that fails, and it names the cause and corrects it.
    With --depth and no --fit-order, the plan takes the order predicted fastest at that depth.
    Exits 0 if it fits, 1 if it does not, 2 on bad input.

    \b
    Examples:
      fitcheck plan qwen3.8-27b-ud-q4_k_m --vram 15500MiB -c 60k
      fitcheck plan qwen3-32b-q4_k_m --gpu "RTX 3090" --ram DDR4-3200 -c 32k --depth 2k
      fitcheck plan --llama-bin ~/llama.cpp/build/bin llama-server -m model.gguf -ngl 99
      fitcheck plan model.gguf --vram 15500MiB -c 60k --to preset >> models.ini
    """
    if to is not None and (to := to.strip().lower()) not in EXPORTS:
        raise BadInputError(f"--to: {to!r} is none of {', '.join(EXPORTS)}")
    if to and as_json:
        raise BadInputError("--to and --json each choose the output; pass one of them")
    pasted = read_pasted(words or [])
    with open_request(Rig.of(stated), pasted.line, quant) as request:
        plan = forecast(request, parse_depth(depth))
    plan = msgspec.structs.replace(plan, notes=pasted.notes + plan.notes)

    program = request.rig.program if request.rig.bin_dir else pasted.program
    server = partial(pasted.command, request.rig)
    if to:
        line = CommandLine.parse(plan.args)
        export = EXPORTS[to](Source(plan, line, request.settings.model, program))
        _print_export(export, plan, server)
    elif as_json:
        print(plan.to_json())
    else:
        print_plan(plan, console(), server)
    if not plan.fits:
        raise typer.Exit(EXIT_NO)


def _print_export(export: Export, plan: PredictedPlan, server: ToCommand) -> None:
    """Only the export goes to stdout, so that a shell or a file can take it."""
    print(export.text, flush=True)
    errors = console(stderr=True)
    print_notes([*export.notes, *plan.notes], errors)
    print_diagnosis(plan.diagnosis, errors, server)
