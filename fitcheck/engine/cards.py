"""Simulated cards, and which kind a real one is."""

import re
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal, get_args

from fitcheck.engine.results import Device
from fitcheck.errors import BadInputError
from fitcheck.units import GIB, parse_size_bytes

MAX_CARDS = 15  # llama.cpp schedules 16 backends, and one is the CPU

IDLE_CARD = "simulated card, idle"

_INTEGRATED = re.compile(
    r"\b(U?HD|Iris)\b.*Graphics|(Intel|Arc|Radeon)(\((R|TM)\))? Graphics|Radeon.* Vega \d+ Graphics"
    r"|Radeon(\(TM\))? (\d{3}M|\d{4}S)\b|Arc(\(TM\))? \d{3}[VT]\b|\b(GB10|Orin|Adreno|Mali)\b",
    re.IGNORECASE,
)

CardKind = Literal["discrete", "vulkan", "igpu", "metal", "rpc"]


@dataclass(frozen=True)
class Card:
    """A simulated card with `free_bytes` of memory.

    An idle card stores and computes nothing. `unplanned_bytes` are taken at the first large
    batch, as a driver takes memory that llama.cpp does not count. A `vulkan` card holds at most
    `block_bytes` in one buffer. With a `name` such as CUDA0, it stands in for that real card.
    """

    free_bytes: int
    _: KW_ONLY
    kind: CardKind = "discrete"
    idle: bool = False
    unplanned_bytes: int = 0
    block_bytes: int = GIB
    name: str = ""
    description: str = ""

    def __post_init__(self) -> None:
        if self.free_bytes <= 0:
            raise BadInputError("--vram: a card's free memory must be above zero")
        if self.kind not in get_args(CardKind):
            kinds = ", ".join(get_args(CardKind))
            raise BadInputError(f"--vram: {self.kind!r} is no kind of card; choose from {kinds}")


def parse_cards(text: str, *, idle: bool = False) -> list[Card]:
    """Read `16GB`, `24GB,12GB` or `8GB:igpu`."""
    if match := re.search(r"(?<![\d.])(\d{1,3}),(\d+ *[a-z]+)", text, re.IGNORECASE):
        raise BadInputError(
            f"--vram: a comma starts the next card, so {match[0]} is ambiguous; "
            "write one card as 15500MiB or 15.5GB, and two as 24GB,12GB"
        )
    cards = []
    for entry in text.split(","):
        size, _, kind = entry.lower().partition(":")
        free_bytes = parse_size_bytes(size, "--vram")
        cards.append(Card(free_bytes, kind=kind.strip() or "discrete", idle=idle))  # type: ignore[arg-type]
    return cards


def named(cards: Sequence[Card]) -> list[Card]:
    """The cards with the names and descriptions that llama.cpp will report."""
    return [
        replace(
            card,
            name=card.name or f"SIM{index}",
            description=card.description or (IDLE_CARD if card.idle else "simulated card"),
        )
        for index, card in enumerate(cards)
    ]


def backend_setting(cards: Sequence[Card]) -> str:
    """The value of FITCHECK_SIM_CARDS that the simulated backend reads."""
    if len(cards) > MAX_CARDS:
        raise BadInputError(f"--vram: {len(cards)} cards are past the limit of {MAX_CARDS}")
    return "\n".join(
        f"{card.free_bytes:.0f} {card.kind} {card.idle:d} {card.unplanned_bytes} "
        f"{card.block_bytes if card.kind == 'vulkan' else 0} {card.name} {card.description}"
        for card in named(cards)
    )


def kind_of(device: Device) -> CardKind:
    """--list-devices does not print a device's type, so this goes by what it is called."""
    if device.name.startswith(("MTL", "Metal")):
        return "metal"
    if device.name.startswith("RPC"):
        return "rpc"
    return "igpu" if _INTEGRATED.search(device.description) else "discrete"
