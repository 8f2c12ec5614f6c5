"""The same request on fewer cards, or on one more."""

import re
from dataclasses import replace

from msgspec import structs

from fitcheck.engine import Card, Inspection, Memory
from fitcheck.engine.cards import MAX_CARDS
from fitcheck.planning.placed import Placed
from fitcheck.planning.request import Request
from fitcheck.speed.hardware import Hardware
from fitcheck.units import MIB

_SMALL_SHARE = 0.5  # of the roomiest card: a card with more is never left out


def roomiest(loaded: Inspection) -> Memory:
    return max(reversed(loaded.cards), key=_usable_bytes)


def too_full(loaded: Inspection) -> list[Memory]:
    """Those with less free than their margin, beside one with more."""
    full = [card for card in loaded.cards if _usable_bytes(card) <= 0]
    return full if len(full) < len(loaded.cards) else []


def smallest(loaded: Inspection) -> list[Memory]:
    """If it is small: it adds little, and with it go the ladder and lending."""
    card = min(loaded.cards, key=_usable_bytes)
    is_small = 0 < _usable_bytes(card) < _SMALL_SHARE * _usable_bytes(roomiest(loaded))
    return [card] * is_small


def without(spare: list[Memory], loaded: Inspection, request: Request) -> Request:
    kept = [index for index, card in enumerate(loaded.cards) if card not in spare]
    flags = ["-dev", ",".join(loaded.cards[index].name for index in kept)]
    # -fitt counts only the cards that are used.
    if len(margins := (request.line.value("-fitt") or "").split(",")) > 1:
        margins += [str(card.margin_bytes // MIB) for card in loaded.cards[len(margins) :]]
        flags += ["-fitt", ",".join(margins[index] for index in kept)]
    return request.without("-mg").with_(*flags)


def may_add_one(placed: Placed) -> bool:
    line, loaded = placed.line, placed.loaded
    is_chosen = line.has("-dev") or line.value("-sm") == "none"
    is_integrated = roomiest(loaded).name in placed.request.rig.integrated
    return not (is_chosen or is_integrated or len(loaded.cards) >= MAX_CARDS)


def with_another(loaded: Inspection, request: Request) -> Request:
    """One more like the roomiest."""
    used = [Card(c.free_bytes, name=c.name, description=c.description) for c in loaded.cards]
    name = re.sub(r"\d*$", lambda n: str(int(n[0] or 0) + 1), used[-1].name, count=1)
    another = replace(used[loaded.cards.index(roomiest(loaded))], name=name)
    request = request.on(replace(request.rig, cards=(*used, another)))
    chosen = request.line.value("-dev")
    return request.with_("-dev", f"{chosen},{name}") if chosen else request


def hardware_of(changed: Inspection, given: Inspection, hardware: Hardware) -> Hardware:
    """`hardware` lists the GPUs of `given`'s cards, and the result those of `changed`'s."""
    gpus = {
        c.name: hardware.gpus[min(n, len(hardware.gpus) - 1)] for n, c in enumerate(given.cards)
    }
    another = gpus[roomiest(given).name]
    return structs.replace(hardware, gpus=tuple(gpus.get(c.name, another) for c in changed.cards))


def _usable_bytes(card: Memory) -> int:
    return card.free_bytes - card.margin_bytes
