"""Placements by hand, as -ngl and -ot flags: the levers of `cost` and the rivals of `bench`."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from typing import Self

from fitcheck.engine import Inspection, Tensor
from fitcheck.engine.results import size_bytes
from fitcheck.fit.overrides import pattern
from fitcheck.fit.placement import is_ffn
from fitcheck.fit.request import Request

Steps = list[list[Tensor]]


@dataclass(frozen=True)
class Weights:
    """A dense model's weights, in the groups that get moved."""

    loaded: Inspection  # with every layer on the card
    ngl_all: int

    @classmethod
    def of(cls, request: Request) -> Self:
        # MTP layers count in -ngl whether they are loaded or not.
        ngl_all = request.header.key("block_count") + 1
        return cls(request.inspect(request.line.with_("-ngl", "all")), ngl_all)

    def layer(self, index: int) -> list[Tensor]:
        return [t for t in self.loaded.tensors if t.role == "layer" and t.layer == index]

    def ffn(self, index: int) -> list[Tensor]:
        return [t for t in self.layer(index) if t.is_matrix and is_ffn(t)]

    def other_matrices(self, index: int) -> list[Tensor]:
        return [t for t in self.layer(index) if t.is_matrix and not is_ffn(t)]

    def remainder(self, index: int) -> list[Tensor]:
        """All but the FFN's matrices, norms included: what PR 29027 moves in its second stage."""
        return [t for t in self.layer(index) if not (t.is_matrix and is_ffn(t))]

    @property
    def output(self) -> list[Tensor]:
        return [t for t in self.loaded.tensors if t.role == "output" and t.is_matrix]

    @property
    def largest_ffn_first(self) -> list[int]:
        return sorted(range(self.loaded.main_layers), key=lambda i: -size_bytes(self.ffn(i)))

    @property
    def mtp_layers(self) -> range:
        return range(self.loaded.main_layers, len(self.loaded.layer_devices))

    def flags(self, moved: Iterable[Tensor], dropped_layers: int = 0) -> list[str]:
        flags = ["-ngl", str(max(0, self.ngl_all - dropped_layers))]
        names = {t.name for t in moved if not 0 <= t.layer < dropped_layers}
        return [*flags, "-ot", f"{pattern(names)}=CPU"] if names else flags


def _output_and_mtp(weights: Weights) -> Steps:
    parts = (weights.ffn, weights.remainder)
    return [weights.output, *(part(i) for i in weights.mtp_layers for part in parts)]


def _pr_ladder(weights: Weights) -> Steps:
    """PR 29027: FFNs, then whole remainders, with no refill after a large step."""
    layers = weights.largest_ffn_first
    ffn_matrices = [[matrix] for i in layers for matrix in weights.ffn(i)]
    return [*ffn_matrices, *map(weights.remainder, layers), *_output_and_mtp(weights)]


def _first_n(weights: Weights) -> Steps:
    """What --n-cpu-ffn N moves, spelt as -ot for builds that lack the flag."""
    return [weights.ffn(i) for i in range(weights.loaded.main_layers)]


def _layer_by_layer(weights: Weights) -> Steps:
    """Each layer's FFN and then its remainder, before the next layer's FFN."""
    parts = (weights.ffn, weights.remainder)
    steps = [part(i) for i in weights.largest_ffn_first for part in parts]
    return [*steps, *_output_and_mtp(weights)]


def _output_first(weights: Weights) -> Steps:
    """The output tensor in place of the matrices that the ladder moves last."""
    parts = (weights.ffn, weights.other_matrices)
    matrices = (matrix for part in parts for i in weights.largest_ffn_first for matrix in part(i))
    return [weights.output, *([matrix] for matrix in matrices)]


# Other people's orders.
RIVALS: dict[str, Callable[[Weights], Steps]] = {
    "pr-ladder": _pr_ladder,
    "n-cpu-ffn": _first_n,
    "layer-by-layer": _layer_by_layer,
    "output-first": _output_first,
}


def rival_flags(name: str, request: Request) -> list[str]:
    """The fewest of the rival's steps that fit, so that all meet at equal VRAM; then -ngl."""
    weights = Weights.of(request)
    steps = RIVALS[name](weights)

    def flags(count: int) -> list[str]:
        return weights.flags(chain(*steps[:count]), max(0, count - len(steps)))

    def fits(count: int) -> bool:
        return request.inspect(request.line.with_(*flags(count))).fits

    return flags(bisect_left(range(len(steps) + weights.ngl_all), True, key=fits))
