"""What every change starts from and is compared with: the command as the user's build runs it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from fitcheck.base.errors import BadInputError, RefusedError
from fitcheck.base.turn import AGENT_STEP, Turn
from fitcheck.engine import Inspection, Memory
from fitcheck.fit.placed import Placed
from fitcheck.fit.request import Request
from fitcheck.fit.spare_cards import too_full, without_cards
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import PATCHED_ONLY_FLAGS, PLACEMENT_FLAGS
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.machine import hardware_for


@dataclass(frozen=True)
class Baseline:
    ours: Placed  # as a patched build places the command
    given: Placed  # as the user's build does
    request: Request  # at that context, without its placement, on the cards that have room
    is_patched: bool  # the user's build; one that nobody named counts as stock
    hardware: Hardware
    depth: int
    is_depth_stated: bool
    turn: Turn

    @classmethod
    def of(cls, ours: Placed, depth: int | None = None, turn: Turn | None = None) -> Self:
        """Changes are ranked by the time of a `turn` at `depth`, by default half the context."""
        ours = without_vocabulary(ours)
        request, loaded = ours.request, ours.loaded
        if (depth or 0) > ours.chat_tokens and request.settings.context:
            raise BadInputError(
                f"--depth: {depth:,} is past one chat's context of {ours.chat_tokens:,}"
            )
        free = request.without(*PLACEMENT_FLAGS).with_("-c", str(loaded.context))
        if full := too_full(loaded):
            free = without_cards(full, loaded.cards, free)
        can_lend = request.rig.can_lend
        is_patched = request.line.has(*PATCHED_ONLY_FLAGS) if can_lend is None else can_lend
        ours = ours.patched if is_patched else ours
        return cls(
            ours=ours,
            given=ours if is_patched else replace(ours.stock, request=request),
            request=free,
            is_patched=is_patched,
            hardware=hardware_for(request),
            depth=ours.chat_tokens // 2 if depth is None else min(depth, ours.chat_tokens),
            is_depth_stated=depth is not None,
            turn=turn or AGENT_STEP,
        )

    @property
    def loaded(self) -> Inspection:
        return self.ours.loaded

    @property
    def cards(self) -> list[Memory]:
        """Those that `request` uses."""
        return [card for card in self.loaded.cards if card not in too_full(self.loaded)]

    @cached_property
    def published_quants(self) -> dict[str, Request]:
        return self.request.published_quants()

    @property
    def is_placeable(self) -> bool:
        """Not without a card, nor where llama.cpp's config.ini sets the placement."""
        return bool(self.cards) and not self.request.settings.user_placed


class _WithoutVocabulary(Request):
    def words_for(self, line: CommandLine) -> list[str]:
        tokens = next(t.shape[1] for t in self.header.tensors if t.name == "token_embd.weight")
        size = f"{self.header.metadata['general.architecture']}.vocab_size=int:{tokens}"
        overrides = f"tokenizer.ggml.model=str:no_vocab,{size}"
        return [*super().words_for(line), "--override-kv", overrides]


def without_vocabulary(placed: Placed) -> Placed:
    """A vocabulary takes most of a test load's time, and none of a card's memory.

    The result's request loads without it, if that gives the very same test load.
    """
    header = placed.request.header
    has_one = header.metadata.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")
    if not (has_one and any(tensor.name == "token_embd.weight" for tensor in header.tensors)):
        return placed
    request = _WithoutVocabulary(**vars(placed.request))
    try:
        is_same = request.inspect(placed.line, trace=True) == placed.loaded
    except RefusedError:
        return placed
    return replace(placed, request=request) if is_same else placed
