from dataclasses import replace
from typing import Annotated

import typer

from fitcheck.base.console import console, progress_bar
from fitcheck.base.errors import BadInputError
from fitcheck.base.units import MIB, parse_size_bytes
from fitcheck.cli.machine import NO_PREDICTION, with_machine
from fitcheck.cli.measuring import print_command, read_command
from fitcheck.cli.options import EXIT_NO, LLAMA_FLAGS, Json, Words, print_json
from fitcheck.commands.headroom import DEFAULT_STEP_MIB, Headroom, find_headroom, headroom_section
from fitcheck.fit.request import open_request
from fitcheck.fit.rig import Machine
from fitcheck.flags.trials import with_inherited_flags

PARSING = LLAMA_FLAGS


OUTPUTS = (Headroom,)


@with_machine(NO_PREDICTION)
def command(
    stated: Machine,
    words: Words = None,
    step: Annotated[
        str, typer.Option(metavar="SIZE", help="How closely to search, and how much to spare.")
    ] = f"{DEFAULT_STEP_MIB}MiB",
    patience: Annotated[
        int,
        typer.Option(
            min=1, max=86400, metavar="SECONDS", help="How long a load or a fill may take."
        ),
    ] = 1800,
    unplanned: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="With --vram: what each card takes at the first large batch, as a driver does.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Find the smallest --fit-target with which llama-server survives a full context.

    It really runs the card out of memory, usually within 8 starts of the server.
    Exits 0 with a target, 1 if none is safe, 2 on bad input or any other failure of the server.

    \b
    Examples:
      fitcheck headroom model.gguf -c 60k --llama-bin ~/llama.cpp
      fitcheck headroom qwen3-14b-q4_k_m -c 16k --vram 8GB --unplanned 300MiB
    """
    step_mib = parse_size_bytes(step, "--step", MIB) // MIB
    if not 1 <= step_mib <= 1024:
        raise BadInputError(f"--step: {step} is not between 1MiB and 1GiB")
    unplanned_bytes = 0 if unplanned is None else parse_size_bytes(unplanned, "--unplanned", MIB)
    if unplanned_bytes < 0:
        raise BadInputError(f"--unplanned: {unplanned} is negative")
    rig, pasted = read_command(stated, words)
    if rig.devices and stated.vram is not None:
        raise BadInputError(
            "--vram does not apply with --llama-bin: servers would run on the whole card, and "
            "the target found would not be safe on a smaller one"
        )
    if unplanned is not None and (rig.devices or not rig.cards):
        remedy = "leave --llama-bin out, and pass --vram" if rig.bin_dir else "pass --vram too"
        raise BadInputError(f"--unplanned is for simulated cards; {remedy}")

    cards = tuple(replace(card, unplanned_bytes=unplanned_bytes) for card in rig.cards)
    line = with_inherited_flags(pasted.line)
    with open_request(replace(rig, cards=cards), line) as request, progress_bar() as progress:
        found = find_headroom(request, step_mib, patience, progress)

    if as_json:
        print_json(found)
    else:
        headroom_section(found).print(console())
        print_command(pasted, rig, found.command)
    if found.target_mib is None:
        raise typer.Exit(EXIT_NO)
