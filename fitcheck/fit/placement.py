"""One placement, summed up for people and for JSON."""

import math
from typing import Literal

from msgspec import Struct

from fitcheck.base.units import MIB, to_mib
from fitcheck.engine import HOST, Inspection, Memory, Tensor
from fitcheck.engine.results import size_bytes


class DeviceUse(Struct, frozen=True):
    name: str
    description: str
    free_mib: float
    margin_mib: float
    total_mib: float  # all that the plan puts there: the sum of the next five
    weights_mib: float
    cache_mib: float
    compute_mib: float
    draft_mib: float
    projector_mib: float
    missing_mib: int  # by how much it misses the target, which is free less margin
    state_mib: float = 0  # the part of cache_mib that is the slots' recurrent state


class Layer(Struct, frozen=True):
    device: str  # holds the layer's cache
    on_cpu: Literal["nothing", "ffn", "weights", "all"]  # ffn and weights: some or all of those


class Placement(Struct, frozen=True):
    """Where a model goes, and the memory that it takes there."""

    fits: bool  # whether each card keeps its margin; this says nothing of the RAM
    args: list[str]  # llama-server's flags that give this placement without --fit
    context: int  # in tokens, of all slots together
    devices: list[DeviceUse]  # the cards
    host_mib: float  # what the load takes of the RAM
    cpu_weights_mib: float  # without the input embeddings, which never leave the host
    cpu_kv_mib: float  # the part of the KV cache that is in RAM
    layers: list[Layer]
    output_device: str  # holds the output tensor
    stage: int  # the last stage of the ladder that the placement reaches; 0 if nothing moved
    flash_attention: bool
    test_loads: int  # that it took to find the placement


def summarise(loaded: Inspection, args: list[str], test_loads: int) -> Placement:
    on_cpu = [tensor for tensor in loaded.tensors if tensor.device == HOST]
    outputs = [t for t in loaded.tensors if t.role == "output" and t.is_matrix]
    output = max(outputs, key=lambda tensor: tensor.size_bytes, default=None)
    return Placement(
        fits=loaded.fits,
        args=args,
        context=loaded.context,
        devices=[_device_use(card, loaded) for card in loaded.cards],
        host_mib=to_mib(loaded.host.total_bytes),
        cpu_weights_mib=to_mib(size_bytes(t for t in on_cpu if t.role in ("layer", "output"))),
        cpu_kv_mib=to_mib(size_bytes(t for t in on_cpu if t.role == "kv")),
        layers=_layers(loaded),
        output_device=output.device if output else loaded.output_device,
        stage=stage_of(loaded),
        flash_attention=loaded.flash_attention,
        test_loads=test_loads,
    )


def layer_map(placement: Placement) -> str:
    """One character a layer, then one for the output tensor. Several cards show as digits."""
    names = [card.name for card in placement.devices]

    def card(device: str) -> str:
        return "#" if len(names) == 1 else f"{names.index(device):x}"

    def mark(device: str, on_cpu: str) -> str:
        if device == HOST:
            return "." if on_cpu == "all" else "k"
        return card(device) if on_cpu == "nothing" else on_cpu[0]

    output = "w" if placement.output_device == HOST else card(placement.output_device)
    return "".join(mark(layer.device, layer.on_cpu) for layer in placement.layers) + " " + output


def is_ffn(tensor: Tensor) -> bool:
    return ".ffn_" in tensor.name or ".channel_mix_" in tensor.name


def is_moved(tensor: Tensor) -> bool:
    """Whether it is a weight on the CPU that a larger card would hold."""
    return tensor.device == HOST and tensor.role in ("layer", "output")


def stage_of(loaded: Inspection) -> int:
    def stage(tensor: Tensor) -> int:
        if tensor.role == "output":
            return 3
        return 4 if tensor.layer >= loaded.main_layers else 1 if is_ffn(tensor) else 2

    if HOST in loaded.layer_devices:
        return 5
    return max(map(stage, filter(is_moved, loaded.tensors)), default=0)


def _device_use(card: Memory, loaded: Inspection) -> DeviceUse:
    states = (t for t in loaded.tensors if (t.role, t.device) == ("state", card.name))
    return DeviceUse(
        name=card.name,
        description=card.description,
        free_mib=to_mib(card.free_bytes),
        margin_mib=to_mib(card.margin_bytes),
        total_mib=to_mib(card.total_bytes),
        weights_mib=to_mib(card.weights_bytes),
        cache_mib=to_mib(card.cache_bytes),
        compute_mib=to_mib(card.compute_bytes),
        draft_mib=to_mib(card.draft_bytes),
        projector_mib=to_mib(card.projector_bytes),
        missing_mib=max(0, math.ceil(-card.room_bytes / MIB)),
        state_mib=to_mib(min(card.cache_bytes, size_bytes(states))),
    )


def _layers(loaded: Inspection) -> list[Layer]:
    moved = [t for t in loaded.tensors if t.device == HOST and t.role == "layer"]
    with_ffn = {tensor.layer for tensor in moved if is_ffn(tensor)}
    with_others = {tensor.layer for tensor in moved if not is_ffn(tensor)}
    cache_on_cpu = {t.layer for t in loaded.tensors if t.device == HOST and t.role == "kv"}

    def layer(index: int, device: str) -> Layer:
        if device == HOST:
            return Layer(HOST, "all")
        device = HOST if index in cache_on_cpu else device
        if index in with_others:
            return Layer(device, "weights")
        return Layer(device, "ffn" if index in with_ffn else "nothing")

    return [layer(index, device) for index, device in enumerate(loaded.layer_devices)]
