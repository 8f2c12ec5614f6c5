"""What is wrong with a command line: the symptoms in its test load, and their causes."""

import math
from collections.abc import Iterator
from typing import Literal, Self

from msgspec import Struct

from fitcheck.base.units import MIB
from fitcheck.engine import Inspection, Memory
from fitcheck.engine.results import size_bytes
from fitcheck.fit.overrides import placement_flags
from fitcheck.fit.placement import is_moved
from fitcheck.fit.ram import RamUse
from fitcheck.fit.request import Request
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import OVERRIDE_FLAGS, SPECULATION_FLAGS

Kind = Literal[
    "pattern-matches-nothing",
    "pattern-matches-more",
    "over-budget",
    "speculation",
    "projector",
    "lora",
    "flash-attention-off",
    "cache-on-bus",
    "host-ram",
    "idle-card",
]

STOPPING = frozenset({"over-budget", "lora", "host-ram"})  # the others only slow it

_TOO_MUCH_ON_BUS_BYTES = 16 * MIB  # a millisecond a token, on a usual link
_WORTH_RETURNING_BYTES = 256 * MIB


class Problem(Struct, frozen=True):
    kind: Kind
    message: str
    missing_mib: int = 0  # the shortfall, where there is one

    @classmethod
    def short(cls, kind: Kind, message: str, missing_bytes: int) -> Self:
        return cls(kind, message, math.ceil(missing_bytes / MIB))


def mib(size_bytes: int) -> str:
    return f"{size_bytes / MIB:,.{0 if size_bytes >= MIB else 2}f} MiB"


def symptoms(request: Request, loaded: Inspection) -> list[Problem]:
    return [
        *_over_budget(request, loaded),
        *_lora(request, loaded),
        *_flash_attention(request, loaded),
        *_bus(request, loaded),
        *_host_ram(request, loaded),
        *_idle(request, loaded),
    ]


def _over_budget(request: Request, loaded: Inspection) -> Iterator[Problem]:
    for card in loaded.cards:
        if card.room_bytes < 0:
            message = f"{_why_unfitted(request, loaded, card)} {_shortfall(card)}"
            yield Problem.short("over-budget", message, -card.room_bytes)


def _why_unfitted(request: Request, loaded: Inspection, card: Memory) -> str:
    if card.margin_bytes >= card.free_bytes:
        return "The margin (--fit-target) alone is more than the card has free."
    if flags := placement_flags(request.line):
        return f"{' and '.join(flags)} kept --fit from placing the model."
    if request.settings.user_placed:
        return "The environment or llama.cpp's config.ini kept --fit from placing the model."
    if card.name not in loaded.layer_devices:
        return "Even with the layers on the CPU, what has to stay on the card is too much."
    if request.settings.context == 0 and not any(is_moved(tensor) for tensor in loaded.tensors):
        return "--fit cut the context by interpolation, and did not test the result."
    if request.speculation == "MTP":
        return "--fit missed its margin: it sizes MTP's buffers before it moves any weight."
    return "--fit missed its margin."


def _shortfall(card: Memory) -> str:
    left_bytes = card.free_bytes - card.total_bytes
    needs = f"The load takes {mib(card.total_bytes)} of the {mib(card.free_bytes)} on {card.name}"
    if left_bytes < 0:
        return f"{needs}, so it runs out of memory."
    return (
        f"{needs}: it may start, but leaves {mib(left_bytes)} of a {mib(card.margin_bytes)} margin."
    )


def _lora(request: Request, loaded: Inspection) -> Iterator[Problem]:
    sizes_bytes = request.lora_bytes(loaded)
    for card in loaded.cards:
        if (size_bytes := sizes_bytes[card.name]) > max(0, card.room_bytes):
            message = (
                f"--fit does not count a LoRA, and this one puts {mib(size_bytes)} on {card.name}. "
                "That comes out of the margin."
            )
            yield Problem.short("lora", message, size_bytes - max(0, card.room_bytes))


def _flash_attention(request: Request, loaded: Inspection) -> Iterator[Problem]:
    is_automatic = request.line.value("-fa") in (None, "auto", "-1")
    has_cache = any(tensor.role == "kv" for tensor in loaded.tensors)
    if is_automatic and has_cache and not loaded.flash_attention:
        compute_bytes = sum(card.compute_bytes for card in loaded.cards)
        yield Problem(
            "flash-attention-off",
            "This placement turns flash attention off in every layer, "
            f"and the compute buffer grows to {mib(compute_bytes)}.",
        )


def _bus(request: Request, loaded: Inspection) -> Iterator[Problem]:
    assert loaded.decode
    crossing = loaded.decode.bus_bytes
    token_bytes = (crossing["kv"] + crossing["state"]) // loaded.decode.tokens
    if token_bytes >= _TOO_MUCH_ON_BUS_BYTES:
        cause = "-nkvo" if request.line.is_off("-kvo") else "This placement"
        yield Problem(
            "cache-on-bus",
            f"{cause} parts a cache from the operations that read it, "
            f"so up to {mib(token_bytes)} of it cross the bus for every token.",
        )


def _host_ram(request: Request, loaded: Inspection) -> Iterator[Problem]:
    ram = RamUse.of(request, loaded)
    if not (missing_bytes := ram.excess_bytes):
        return
    needs = ", ".join(f"{mib(size)} for {part}" for part, size in ram.parts_bytes.items() if size)
    when = "once it has been in use for a while, " if ram.left_bytes >= 0 else ""
    whose = "that its launcher allows" if ram.is_limited else "(--host-ram)"
    message = (
        f"It takes {needs}. That is {mib(missing_bytes)} more than the "
        f"{mib(ram.installed_bytes)} of RAM {whose}, so {when}the server would read from "
        "disk for every token, or be killed."
    )
    yield Problem.short("host-ram", message, missing_bytes)


def _idle(request: Request, loaded: Inspection) -> Iterator[Problem]:
    room_bytes = sum(card.room_bytes for card in loaded.cards)
    usable_bytes = sum(card.free_bytes - card.margin_bytes for card in loaded.cards)
    moved = [t for t in loaded.tensors if is_moved(t)]
    moved_bytes = size_bytes(moved)
    flags = placement_flags(request.line)
    is_idle = 2 * room_bytes > usable_bytes and loaded.fits
    if flags and is_idle and min(room_bytes, moved_bytes) >= _WORTH_RETURNING_BYTES:
        what = "experts" if all("exps" in tensor.name for tensor in moved) else "weights"
        yield Problem(
            "idle-card",
            f"Most of the card sits idle: {mib(room_bytes)} are unused, while "
            f"{' and '.join(flags)} left {mib(moved_bytes)} of {what} on the CPU.",
        )


def explained(found: list[Problem], request: Request, loaded: Inspection) -> Iterator[Problem]:
    """The symptoms that are the command line's doing, then what took the card's memory."""
    for problem in found:
        if problem.kind != "flash-attention-off" or _can_flash(request):
            yield problem
    if not loaded.fits and request.settings.user_placed:
        yield from _extras(request, loaded)


def _can_flash(request: Request) -> bool:
    """Some models, and some backends, have no flash attention under any placement."""
    line = request.line.without(*OVERRIDE_FLAGS, "-kvo").with_("-ngl", "all")
    return request.inspect(line).flash_attention


def _extras(request: Request, loaded: Inspection) -> Iterator[Problem]:
    line = request.line.with_("-c", str(loaded.context))
    extras: list[tuple[Kind, str, CommandLine]] = []
    if name := request.speculation:
        extras.append(("speculation", name, line.without(*SPECULATION_FLAGS)))
    if request.settings.projector:
        extras.append(("projector", "the projector", line.without("--mmproj").with_("--no-mmproj")))
    for kind, name, without in extras:
        bare = request.inspect(without)
        if (taken_bytes := _on_cards_bytes(loaded) - _on_cards_bytes(bare)) > 0:
            verdict = "; without it, these flags fit" if bare.fits else ""
            yield Problem(kind, f"Of that load, {name} takes {mib(taken_bytes)}{verdict}.")


def _on_cards_bytes(loaded: Inspection) -> int:
    return sum(card.total_bytes for card in loaded.cards)
