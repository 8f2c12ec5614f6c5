from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from fitcheck.base.errors import BadInputError
from fitcheck.cli.machine import NO_PREDICTION, with_machine
from fitcheck.engine.installed import PROGRAMS, program_path, simulating
from fitcheck.fit.rig import Machine
from fitcheck.flags.table import spellings_of
from fitcheck.models.files import builtin_name, find_model
from fitcheck.programs.handover import become

PARSING = {"allow_interspersed_args": False}
_REFUSED = NO_PREDICTION | {
    "llama_bin": "it runs fitcheck's own programs",
    "cap": "fitcheck does not stay to hold the card",
    "threads": "pass -t after the program's name",
}


@with_machine(_REFUSED)
def command(
    stated: Machine,
    program: Annotated[str, typer.Argument(metavar="|".join(PROGRAMS))],
    args: Annotated[list[str] | None, typer.Argument(help="The program's own flags.")] = None,
    idle: Annotated[
        bool, typer.Option("--idle", help="The simulated cards store and compute nothing.")
    ] = False,
) -> None:
    """Run one of the patched programs. fitcheck's own options come before its name.

    \b
    Example:
      fitcheck exec llama-server -m model.gguf -c 61440
      fitcheck exec --vram 8GB llama-fit-params -m qwen3-14b-q4_k_m -c 16384
    """
    if program not in PROGRAMS:
        raise BadInputError(f"{program}: the programs are {', '.join(PROGRAMS)}")
    cards = [replace(card, idle=idle) for card in stated.cards()]
    if idle and not cards:
        raise BadInputError("--idle is for simulated cards; pass --vram too")
    # The other programs have flags that llama-server lacks, so their words are not parsed.
    model_flags = spellings_of(["-m", "-md"])
    words = list(args or [])
    for index, word in enumerate(words[1:], start=1):
        if words[index - 1] in model_flags:
            words[index] = ",".join(_file_for(model, program) for model in word.split(","))
    become(program_path(program, cards), words, simulating(cards))


def _file_for(model: str, program: str) -> str:
    if Path(model).exists() or not builtin_name(model):
        return model
    return str(find_model(model, vocabulary=program == "llama-server"))
