from dataclasses import replace
from typing import Annotated

import typer
from msgspec import Struct

from fitcheck.base.console import console, progress_bar
from fitcheck.base.errors import BadInputError
from fitcheck.base.units import GIB
from fitcheck.cli.machine import NO_PREDICTION, with_machine
from fitcheck.cli.options import Json, print_json
from fitcheck.commands.calibrate import (
    is_busy,
    measure_profile,
    measure_types,
    print_profile,
    print_types,
)
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.table import MAX_THREADS
from fitcheck.speed.profile import Profile, profile_path, save_profile
from fitcheck.timing.campaign import label_of
from fitcheck.timing.results import Label

_ROOMY_CARD_BYTES = 64 * GIB
_REAL = "it times the real card; pass --host-only to leave that out"
_BUSY = "Other programs are using the CPU, so the timings will be too slow: repeat when idle."

Threads = Annotated[
    int | None,
    typer.Option("--threads", "-t", min=1, max=MAX_THREADS, help="By default, llama.cpp's choice."),
]
HostOnly = Annotated[bool, typer.Option("--host-only", help="Leave a real card out.")]
Types = Annotated[
    bool, typer.Option("--types", help="Time one core on each tensor type instead. Saves nothing.")
]


class TypeRates(Struct, frozen=True):
    """What --types finds."""

    label: Label
    weights_per_s: dict[str, float]  # of one core, by tensor type


OUTPUTS = Profile, TypeRates


@with_machine(NO_PREDICTION | dict.fromkeys(("vram", "gpu"), _REAL))
def command(
    stated: Machine,
    threads: Threads = None,
    host_only: HostOnly = False,
    types: Types = False,
    as_json: Json = False,
) -> None:
    """Time this machine and save a profile, which narrows the range of predictions.

    It first says how much time and disk it takes. Keep the machine otherwise idle.

    \b
    Example:
      fitcheck calibrate --threads 6
    """
    if (host_only or types) and stated != Machine():
        raise BadInputError("--host-only and --types use no card, so no --llama-bin or --cap")
    rig = Rig.of(replace(stated, threads=str(threads) if threads else None))
    if host_only or types or not rig.has_card:
        rig = replace(rig, devices=()).with_card(_ROOMY_CARD_BYTES)
    if is_busy():
        console(stderr=True).print(_BUSY, soft_wrap=True)
    if types:
        with progress_bar() as progress:
            rates = measure_types(rig, progress)
        report = TypeRates(label_of(rig), rates)
        return print_json(report) if as_json else print_types(rates, console())
    with progress_bar() as progress:
        profile = measure_profile(rig, progress)
    save_profile(profile, profile_path())
    return print_json(profile) if as_json else print_profile(profile, profile_path(), console())
