"""A request once --fit has placed it, and what that placement lends while its cache is short."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Generic, Self, TypeVar

from msgspec import structs

from fitcheck.base.notes import Note, noted
from fitcheck.engine import HOST, Inspection
from fitcheck.engine.results import Lending
from fitcheck.fit.kernels import kernel_notes
from fitcheck.fit.placement import Placement, summarise
from fitcheck.fit.ram import RamUse
from fitcheck.fit.request import Request
from fitcheck.fit.rig_notes import rig_notes
from fitcheck.fit.spelling import with_layers_counted_as_before
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import LENDING_BACKENDS, PATCHED_FLAGS, WITH_LENDING
from fitcheck.programs.builds import lacks_architecture

Result = TypeVar("Result")


@dataclass(frozen=True)
class Placed:
    request: Request
    line: CommandLine  # gives this placement without fitting
    loaded: Inspection  # the test load of that very line
    test_loads: int
    is_patched: bool = False  # the build that its speed is predicted for

    def with_(self, *flags: str) -> Self:
        """With flags that change nothing in a test load."""
        if not flags:
            return self
        request = replace(self.request, line=self.request.line.with_(*flags))
        return replace(self, request=request, line=self.line.with_(*flags))

    @cached_property
    def placement(self) -> Placement:
        return summarise(self.loaded, spelt_for(self.request, self.line), self.test_loads)

    @cached_property
    def stock(self) -> "Placed":
        """What unpatched llama.cpp does. Where no order applies, that is this placement."""
        settings, loaded = self.request.settings, self.loaded
        is_stock = settings.user_placed or settings.order == "layers" or loaded.experts > 0
        flags = ["--fit-order", "layers"]
        if loaded.projector_in_ram:
            flags.append("--no-mmproj-ram")
        elif is_stock or len(loaded.cards) > 1 or self.placement.stage == 0:
            return self
        stock = place(self.request.with_(*flags), trace=loaded.decode is not None)
        return replace(stock, line=stock.line.without("--mmproj-ram", *PATCHED_FLAGS))

    @cached_property
    def patched(self) -> "Placed":
        """What a patched build does. It differs only where the projector gives way."""
        if self.is_on_card or self.loaded.projector_in_ram or not self.request.projector_gives_way:
            return self
        return place(self.request.with_("--mmproj-ram"), trace=self.loaded.decode is not None)

    @property
    def chat_tokens(self) -> int:
        """llama-server ends a chat at these limits too, whatever its cache would hold."""
        per_slot = int(self.request.line.value("--kv-unified-per-slot") or 0)
        limits = (self.loaded.sequence_context, self.loaded.trained_context, per_slot)
        return min(limit for limit in limits if limit > 0)

    @cached_property
    def has_room(self) -> bool:
        """Whether it fits with any LoRA too."""
        return min(rooms_bytes(self.request, self.loaded), default=0) >= 0

    @property
    def is_on_card(self) -> bool:
        weights = (tensor for tensor in self.loaded.tensors if tensor.role != "input")
        return self.loaded.fits and all(tensor.device != HOST for tensor in weights)

    @property
    def missing_ram_bytes(self) -> int:
        """Without the checkpoints and the prompt cache, which flags can shrink to nothing."""
        return max(0, -RamUse.of(self.request, self.loaded).left_bytes)


@dataclass(frozen=True)
class Answer(Generic[Result]):
    result: Result  # as --json prints it
    to_run: Placed  # as --to writes it


def rooms_bytes(request: Request, loaded: Inspection) -> list[int]:
    """What each card has left once any LoRA is on it too."""
    lora_bytes = request.lora_bytes(loaded)
    return [card.room_bytes - lora_bytes[card.name] for card in loaded.cards]


def spelt_for(request: Request, line: CommandLine) -> list[str]:
    """A placement that was planned for `request`, as its build takes and counts it."""
    # The user's own -ngl was meant for their build.
    if request.rig.counts_output_last and not request.settings.user_placed:
        line = with_layers_counted_as_before(line, request.header.key("block_count"))
    return request.rig.spelt(line.words)


def place(request: Request, *, trace: bool = False) -> Placed:
    """Fit, then test-load the very flags that the user is given."""
    fit = request.fit()
    line = request.pinned(fit)
    return Placed(request, line, request.inspect(line, trace=trace), fit.test_loads)


@dataclass(frozen=True)
class Loan:
    lending: Lending
    placed: Placed  # its line has --kv-lend on; its load is that of a full cache

    @classmethod
    def of(cls, placed: Placed, depths: Iterable[int] = ()) -> Self:
        """Test-load `placed` with lending on. `at` will serve these depths."""
        lending = placed.request.lending(placed.line, list(depths))
        # A simulated card stands in for the user's, and would lend under any name.
        if lending.tiers and not placed.loaded.cards[0].name.startswith(LENDING_BACKENDS):
            lending = Lending("only the CUDA, HIP and Vulkan backends support it", [], "backend")
        return cls(lending, replace(placed, line=placed.line.with_(*WITH_LENDING), is_patched=True))

    @property
    def obstacle(self) -> str:
        """Why it lends nothing. llama.cpp cannot tell a user's flags from those of a fit."""
        request, obstacle = self.placed.request, self.lending.obstacle
        is_fit_of_several = len(self.placed.loaded.cards) > 1 and not request.settings.user_placed
        if is_fit_of_several and self.lending.obstacle_kind == "whole-layers":
            return "on several cards, --fit moves only whole layers to the CPU"
        remedy = re.search(r" \(drop ([\w-]+).*\)", obstacle)
        if not remedy or request.given.has(remedy[1]):
            return obstacle
        is_stocks_order = request.settings.order == "layers" or request.rig.integrated
        rest = " (use --fit-order ffn)" if is_stocks_order and remedy[1] == "-ngl" else ""
        return obstacle[: remedy.start()] + rest

    def at(self, depth: int) -> Inspection:
        """The load, with the traces of the tier that serves this depth."""
        if not self.lending.tiers:
            return self.placed.loaded
        tier = self.lending.tier_at(depth)
        return structs.replace(self.placed.loaded, decode=tier.decode, prefill=tier.prefill)

    def placed_at(self, depth: int) -> Placed:
        return replace(self.placed, loaded=self.at(depth))


def command_notes(request: Request, placements: Iterable[Placed]) -> list[Note]:
    """What to know of the input, the model and the machine before running the printed commands."""
    placements = list(placements)
    return [
        *noted("input", request.line.notes),
        *noted("model", request.notes()),
        *noted("machine", rig_notes(request.rig)),
        *noted("placement", _naming_notes(placements)),
        *noted(
            "build", (n for each in placements for n in kernel_notes(each.line, each.placement))
        ),
        *noted("build", _build_notes(request, [each.placement for each in placements])),
    ]


def _naming_notes(placements: list[Placed]) -> Iterator[str]:
    for flag in ("-ot", "-dev"):
        cards = (each.line.only(flag).last_card for each in placements)
        if any(card and card[0] == "SIM" for card in cards):
            yield f"In {flag}, put your cards' names, such as CUDA1, for SIM1 and the like."


def _build_notes(request: Request, placements: list[Placement]) -> Iterator[str]:
    """Where the user's build cannot do just what was planned."""
    rig, architecture = request.rig, str(request.header.metadata["general.architecture"])
    if rig.bin_dir and lacks_architecture(rig.bin_dir, architecture):
        yield f"Your build is older than the architecture {architecture}: update llama.cpp first."
    if left_out := dict.fromkeys(rig.leaves_out(request.line.words)):
        yield f"Your build has no {', '.join(left_out)}, so the commands here do without."
    lacked = (flag for each in placements for flag in rig.lacks(each.args))
    if lacking := dict.fromkeys(flag for flag in lacked if flag not in PATCHED_FLAGS):
        yield f"Your build has no {', '.join(lacking)}: update llama.cpp for a command with that."
    is_partial = any(layer.on_cpu == "all" for each in placements for layer in each.layers)
    if is_partial and rig.counts_output_last:
        yield (
            "Your build puts the output layer on a card last, and today's first. "
            + (
                "Under your -ngl it holds one layer more than is shown, and not the output."
                if request.settings.user_placed
                else "So -ngl is one less here: the same layers, with the output on the CPU."
            )
        )
