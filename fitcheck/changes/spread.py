"""The FFN order as flags: each card keeps a block of layers with all of their cache.

--fit moves whole layers off several cards, and takes ten slow test loads for a MoE model. Here
the sizes in one test load give an -ngl, a -ts and an -ot, and the next confirms or corrects them.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, pairwise

from fitcheck.engine import HOST, Fit, Inspection, Tensor
from fitcheck.engine.results import size_bytes
from fitcheck.fit.overrides import pattern
from fitcheck.fit.placed import Placed, rooms_bytes
from fitcheck.fit.placement import is_ffn, is_moved
from fitcheck.fit.request import Request

_MAX_TRIES = 5  # a moved matrix changes the compute buffers, which only a test load shows

Matrix = list[Tensor]  # with its bias


@dataclass(frozen=True)
class _Layers:
    """As -ts counts them, with an MTP layer even if it is not loaded, and the output last."""

    sizes_bytes: list[int]  # weights and cache
    matrices: list[Matrix]  # that may move, in the order in which they do

    def blocks(self, budgets_bytes: Sequence[int]) -> list[int]:
        """Where each card's layers begin, and the last one's end, so that the least must move."""
        movable: Counter[int] = Counter()
        for matrix in self.matrices:
            movable[matrix[0].layer] += size_bytes(matrix)
        count = len(self.sizes_bytes)
        all_before = [0, *accumulate(self.sizes_bytes)]
        movable_before = [0, *accumulate(movable[layer] for layer in range(count))]

        def cost(card: int, begin: int, end: int) -> tuple[float, ...]:
            """What cannot leave the card, what must, and how unevenly the cards are filled."""
            held_bytes = all_before[end] - all_before[begin]
            excess_bytes = max(0, held_bytes - max(0, budgets_bytes[card]))
            stuck_bytes = max(0, excess_bytes - (movable_before[end] - movable_before[begin]))
            return stuck_bytes, excess_bytes, held_bytes**2 / max(1, budgets_bytes[card])

        @cache
        def cheapest(card: int, begin: int) -> tuple[tuple[float, ...], list[int]]:
            if card == len(budgets_bytes) - 1:
                return cost(card, begin, count), [begin, count]
            ways = []
            for end in range(begin, count + 1):
                later_cost, later_bounds = cheapest(card + 1, end)
                total = tuple(map(sum, zip(cost(card, begin, end), later_cost, strict=True)))
                ways.append((total, [begin, *later_bounds]))
            return min(ways)

        return cheapest(0, 0)[1]

    def to_move(self, begin: int, end: int, budget_bytes: int) -> list[str]:
        names = []
        excess_bytes = sum(self.sizes_bytes[begin:end]) - budget_bytes
        for matrix in self.matrices:
            if excess_bytes > 0 and begin <= matrix[0].layer < end:
                names += [tensor.name for tensor in matrix]
                excess_bytes -= size_bytes(matrix)
        return names


def suits_spreading(request: Request) -> bool:
    """One card needs it only for experts. Remote and integrated GPUs keep llama.cpp's own way."""
    line, rig = request.line, request.rig
    is_chosen = request.settings.order == "layers" or line.value("-sm") == "row"
    has_other_cache = line.is_off("-kvo") or int(line.value("--moe-cache-mib") or 0) > 0
    is_remote = line.has("--rpc") or any(card.kind == "rpc" for card in rig.cards)
    if is_chosen or has_other_cache or is_remote or rig.integrated:
        return False
    return request.header.key("expert_count") > 0 or len(_cards_of_layers(request)) > 1


def spread(request: Request, *, may_move: bool = True) -> Placed:
    """It lacks room where more than FFN matrices or experts would have to leave the cards."""

    def load(counts: list[int], moved: list[str]) -> Placed:
        overrides = [f"{pattern(moved)}={HOST}"] if moved else []
        fit = Fit(True, request.settings.context, -1, counts, overrides, len(tried) + 1)
        line = request.pinned(fit)
        return Placed(request, line, request.inspect(line, trace=True), fit.test_loads)

    tried: dict[tuple[object, ...], Placed] = {}
    latest = tried[()] = load([], [])
    if latest.has_room:
        return latest
    layers = _layers_of(latest, may_move)
    names = _cards_of_layers(request)
    names = [card.name for card in latest.loaded.cards if card.name in names]
    ceilings_bytes: dict[str, int] = {}  # a budget that has proved too large is never raised again
    for _ in range(_MAX_TRIES):
        budgets = _budgets_bytes(latest) | ceilings_bytes
        blocks = list(pairwise(layers.blocks([budgets[name] for name in names])))
        moved = [
            tensor
            for name, (begin, end) in zip(names, blocks, strict=True)
            for tensor in layers.to_move(begin, end, budgets[name])
        ]
        counts = [end - begin for begin, end in blocks] if len(names) > 1 else []
        # With no override, llama.cpp runs several cards as a pipeline, in larger compute buffers.
        if not moved and (whole := tried.get(tuple(counts))) and not whole.has_room:
            moved = [tensor.name for matrix in layers.matrices[:1] for tensor in matrix]
        if (key := (*counts, *moved)) in tried:
            break
        tried[key] = load(counts, moved)
        if not moved and latest.line.has("-ot"):
            continue
        latest = tried[key]
        for card, room in zip(
            latest.loaded.cards, rooms_bytes(request, latest.loaded), strict=True
        ):
            if room < 0 and len(tried) > 2:  # the first guess knew nothing of moved matrices
                ceilings_bytes[card.name] = _budgets_bytes(latest)[card.name]
    return min(
        (placed for placed in tried.values() if placed.has_room),
        key=lambda placed: size_bytes(filter(is_moved, placed.loaded.tensors)),
        default=latest,
    )


def _cards_of_layers(request: Request) -> list[str]:
    """Another card may hold only a draft model or a projector."""
    chosen = request.line.value("-dev")
    names = chosen.split(",") if chosen else request.rig.card_names
    if request.line.value("-sm") == "none":
        return names[int(request.line.value("-mg") or 0) :][:1]
    return names


def _budgets_bytes(placed: Placed) -> dict[str, int]:
    """What each card can hold of weights and caches, beside all else in this test load."""
    loaded = placed.loaded
    return {
        card.name: room_bytes + size_bytes(t for t in loaded.tensors if t.device == card.name)
        for card, room_bytes in zip(loaded.cards, rooms_bytes(placed.request, loaded), strict=True)
    }


def _layers_of(whole: Placed, may_move: bool) -> _Layers:
    """From a test load with all on the cards. As in the ladder, the largest FFN moves first."""
    loaded = whole.loaded
    sizes_bytes = [0] * (whole.request.header.key("block_count") + 1)
    matrices: dict[str, Matrix] = defaultdict(list)
    ffn_bytes: Counter[int] = Counter()
    for tensor in (each for each in loaded.tensors if each.device != HOST):
        sizes_bytes[tensor.layer] += tensor.size_bytes  # the output's layer is -1
        if may_move and _is_movable(tensor, loaded):
            matrices[tensor.name.rpartition(".")[0]].append(tensor)
            ffn_bytes[tensor.layer] += tensor.size_bytes

    def turn(matrix: Matrix) -> tuple[bool, int, int, str]:
        layer = matrix[0].layer
        return layer >= loaded.main_layers, -ffn_bytes[layer], layer, matrix[0].name

    return _Layers(sizes_bytes, sorted(matrices.values(), key=turn))


def _is_movable(tensor: Tensor, loaded: Inspection) -> bool:
    if loaded.experts:
        return tensor.role == "layer" and "exps." in tensor.name
    return tensor.is_matrix and is_ffn(tensor)
