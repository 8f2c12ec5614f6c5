"""`plan`: the patched llama-server's placement for a command line, beside stock's."""

from collections.abc import Iterator, Sequence
from typing import Literal

import msgspec

from fitcheck.base.notes import Note, NoteKind, note_fields, noted
from fitcheck.base.units import GIB
from fitcheck.changes.text import context_cut
from fitcheck.engine import Inspection
from fitcheck.fit.placed import Placed, command_notes
from fitcheck.fit.placement import Placement
from fitcheck.fit.request import Request


class Plan(Placement, frozen=True, kw_only=True):
    """The placement that the patched llama-server chooses."""

    format: int = 1
    label: Literal["planned"] = "planned"
    model: str
    simulated: bool  # whether the cards are
    order: str  # "user" where the command line sets the placement
    stock: Placement  # what unpatched llama.cpp does
    notes: list[str]  # for people; programs go by note_kinds
    note_kinds: list[NoteKind] = msgspec.field(default_factory=list)  # of each note

    def to_json(self) -> str:
        return msgspec.json.format(msgspec.json.encode(self)).decode()


def plan_of(ours: Placed, stock: Placed, notes: Sequence[Note] = ()) -> Plan:
    request = ours.request
    return Plan(
        **msgspec.structs.asdict(ours.placement),
        model=request.name,
        simulated=bool(request.rig.cards),
        order="user" if request.settings.user_placed else request.settings.order,
        stock=stock.placement,
        **note_fields(
            [
                *command_notes(request, [ours]),
                *noted("placement", _notes(request, ours.loaded)),
                *notes,
            ]
        ),
    )


def _notes(request: Request, loaded: Inspection) -> Iterator[str]:
    if request.settings.context == 0:
        yield from context_cut(loaded)
    if request.settings.context and loaded.sequence_context > loaded.trained_context + 256:
        yield (
            f"This model was trained for {loaded.trained_context:,} tokens, and llama-server ends "
            "a chat there. Unless you extend it or serve several chats, a larger -c wastes memory."
        )
    if request.settings.user_placed:
        yield "Your flags set the placement, so --fit leaves it alone and this plan evaluates it."
    rig = request.rig
    is_stated = rig.stated.vram is not None or not (rig.stated.gpu or rig.devices)
    for card in [card for card in rig.cards if is_stated and card.free_bytes % GIB == 0][:1]:
        size_gib = card.free_bytes // GIB
        yield (
            f"--vram is free memory, and a card of {size_gib} GB never has {size_gib} GiB free: "
            "the driver and the desktop take their share. See `llama-server --list-devices`."
        )
    if any(card.margin_bytes < 0 for card in loaded.cards):
        yield "A negative --fit-target plans for more memory than the card reports as free."
