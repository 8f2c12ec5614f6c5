"""A search for the placement that the speed model likes best, with the context full.

It tries every -ngl, with and without the output tensor, and frees the rest by the matrices that
cost least for their size. Prices only guide it: what it returns has been test-loaded and traced.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fitcheck.base.errors import BadInputError
from fitcheck.base.units import MIB
from fitcheck.engine import HOST, Inspection, Tensor
from fitcheck.engine.results import size_bytes
from fitcheck.fit.moves import Weights
from fitcheck.fit.placement import is_ffn
from fitcheck.fit.request import Request
from fitcheck.speed.coefficients import FITTED
from fitcheck.speed.hardware import Hardware
from fitcheck.speed.model import card_seconds, host_seconds, seconds
from fitcheck.speed.settings import weights_read
from fitcheck.speed.work import Work

_MAX_TEST_LOADS = 3  # for each machine
_GOOD_ROOM_BYTES = 32 * MIB


class Priced(NamedTuple):
    tensor: Tensor
    seconds: float  # that moving it adds to a token


class Move(NamedTuple):
    seconds: float
    dropped_layers: int
    tensors: list[Tensor]


@dataclass
class PlacementSearch:
    request: Request
    weights: Weights
    ladder: Inspection  # tells how much must be freed
    stock: Inspection  # tells what a cache on the CPU costs

    def run(self, machines: Sequence[Hardware]) -> list[Work]:
        """The placements that were found for any of these machines and fit."""
        loads: dict[tuple[str, ...], Inspection] = {}
        for hardware in machines:
            needed_bytes = self._needed_bytes(self.ladder)
            for _ in range(_MAX_TEST_LOADS):
                moves = self._moves(hardware, needed_bytes)
                best = min(moves, key=lambda move: move.seconds, default=None)
                if best is None:
                    break
                flags = tuple(self.weights.flags(best.tensors, best.dropped_layers))
                try:
                    loaded = loads[flags] = loads.get(flags) or self._load(flags)
                except BadInputError:  # a quantized cache in a placement without flash attention
                    break
                if 0 <= loaded.cards[0].room_bytes < _GOOD_ROOM_BYTES:
                    break
                needed_bytes = self._needed_bytes(loaded)
        return [Work.of(loaded) for loaded in loads.values() if loaded.fits]

    def _load(self, flags: Sequence[str]) -> Inspection:
        return self.request.inspect(self.request.line.with_(*flags), trace=True)

    def _needed_bytes(self, loaded: Inspection) -> int:
        """What must leave the card if the compute buffer stays as it is in `loaded`."""
        whole, card = self.weights.loaded.cards[0], loaded.cards[0]
        freed = whole.weights_bytes + whole.cache_bytes - card.weights_bytes - card.cache_bytes
        return freed - card.room_bytes

    def _moves(self, hardware: Hardware, needed_bytes: int) -> Iterator[Move]:
        tensors = self.weights.loaded.tensors
        matrices = [_priced(t, hardware) for t in tensors if t.role == "layer" and t.is_matrix]
        matrices.sort(key=lambda each: round(1e15 * each.seconds / each.tensor.size_bytes))
        output = self.weights.output
        output_s = sum(_weight_seconds(tensor, hardware) for tensor in output)
        cache_s_per_byte = self._cache_s_per_byte(hardware)

        layers_s = 0.0
        for dropped in range(self.weights.loaded.main_layers + 1):
            left = [each for each in matrices if each.tensor.layer >= dropped]
            for extra, extra_s in (([], 0.0), (output, output_s)):
                if (chosen := _cheapest(left, needed_bytes - size_bytes(extra))) is not None:
                    total_s = layers_s + extra_s + sum(each.seconds for each in chosen)
                    yield Move(total_s, dropped, [*extra, *(each.tensor for each in chosen)])
            if needed_bytes <= 0:
                return
            for tensor in (t for t in tensors if t.layer == dropped):
                needed_bytes -= tensor.size_bytes
                is_cache = tensor.role != "layer"
                cache_s = tensor.size_bytes * cache_s_per_byte
                layers_s += cache_s if is_cache else _weight_seconds(tensor, hardware)

    def _cache_s_per_byte(self, hardware: Hardware) -> float:
        work = Work.of(self.stock)
        parts = seconds(work, work.decode, hardware, work.context)
        caches = [t for t in self.stock.tensors if t.device == HOST and t.role in ("kv", "state")]
        return (parts.host_cache + parts.bus) / max(1, size_bytes(caches))


def _weight_seconds(tensor: Tensor, hardware: Hardware) -> float:
    read = weights_read(tensor, device=HOST)
    return host_seconds(read, hardware) - card_seconds(read, hardware)


def _priced(matrix: Tensor, hardware: Hardware) -> Priced:
    splits = 2 / 3 if is_ffn(matrix) else 2  # an FFN's matrices share a trip to the CPU and back
    return Priced(matrix, _weight_seconds(matrix, hardware) + splits * FITTED.split_s)


def _cheapest(by_price: list[Priced], needed_bytes: int) -> list[Priced] | None:
    """The first that free enough, the last of them swapped for the cheapest that does as well."""
    if needed_bytes <= 0:
        return []
    for index, each in enumerate(by_price):
        if each.tensor.size_bytes >= needed_bytes:
            enough = (last for last in by_price[index:] if last.tensor.size_bytes >= needed_bytes)
            return [*by_price[:index], min(enough, key=lambda last: last.seconds)]
        needed_bytes -= each.tensor.size_bytes
    return None
