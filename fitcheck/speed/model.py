"""The speed model. docs/speed-model.md gives each coefficient's source."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from fitcheck.crossover import overtaking_depth
from fitcheck.engine import HOST, Inspection
from fitcheck.engine.results import Read
from fitcheck.planning.placed import Placed
from fitcheck.speed.hardware import RATES, Factor, Hardware
from fitcheck.speed.tensor_types import tensor_type
from fitcheck.speed.work import Batch, Work

RAM_EFFICIENCY = 0.85
CORE_Q4_K_WEIGHTS_PER_S = 25e9
CORE_ATTENTION_FLOPS = 9e9
CORE_UNCACHED_KV_BYTES_PER_S = 0.4e9
CORE_STATE_BYTES_PER_S = 2e9
GPU_EFFICIENCY = 0.8
GPU_FLOPS_PER_FP32_FLOP = 1.7
GPU_OPERATION_S = 1.2e-6
PCIE_EFFICIENCY = 0.8
STAGING_BYTES_PER_S = 19e9
SPLIT_S = 20e-6

RANGE_DEVIATIONS = 1.645  # a range is meant to hold 9 machines in 10
_MODEL_SPREAD = 0.08  # what no calibration removes


class Seconds(NamedTuple):
    """The time of one batch, by cause. Nothing overlaps: each side waits for the other."""

    host_weights: float
    host_cache: float
    card: float
    bus: float
    splits: float

    @property
    def host(self) -> float:
        return self.host_weights + self.host_cache


class Speed(Struct, frozen=True):
    """Predicted tokens/s of generation (tg) and prefill (pp) with `depth` tokens in the cache."""

    depth: int
    tg: float
    pp: float
    tg_range: tuple[float, float]
    pp_range: tuple[float, float]


def predict(loaded: Inspection, hardware: Hardware, depth: int) -> Speed:
    """The speed of one chat under a placement that was test-loaded with `trace=True`."""
    work = Work.of(loaded)
    tg, *tg_range = with_range(lambda machine: generation_tps(work, machine, depth), hardware)
    pp, *pp_range = with_range(lambda machine: prefill_tps(work, machine, depth), hardware)
    return Speed(depth, tg, pp, (tg_range[0], tg_range[1]), (pp_range[0], pp_range[1]))


def speed_of(placed: Placed, hardware: Hardware, depth: int) -> Speed:
    """The speed of a placement under its own flags."""
    return predict(placed.loaded, hardware, depth)


def generation_tps(work: Work, hardware: Hardware, depth: int) -> float:
    return 1 / sum(seconds(work, work.decode, hardware, depth))


def prefill_tps(work: Work, hardware: Hardware, depth: int) -> float:
    return work.prefill.tokens / sum(seconds(work, work.prefill, hardware, depth))


def crossover_depth(ours: Work, stock: Work, hardware: Hardware) -> int | None:
    def lead(depth: int) -> float:
        return 1 / generation_tps(stock, hardware, depth) - 1 / generation_tps(
            ours, hardware, depth
        )

    return overtaking_depth(lead, ours.bends)


def seconds(work: Work, batch: Batch, hardware: Hardware, depth: int) -> Seconds:
    depth += batch.tokens
    host_weights = host_cache = 0.0
    card = batch.card_operations * GPU_OPERATION_S / hardware.scale("gpu")
    for read in batch.reads:
        cells = work.attended(read.cells, depth)
        fill = cells / read.cells if read.cells else 1
        if read.device != HOST:
            card += fill * card_seconds(read, hardware, work.cards.index(read.device))
        elif read.kind == "weights":
            host_weights += host_seconds(read, hardware)
        else:
            uncached_share = max(0, cells - work.cached_depth) / max(cells, 1)
            host_cache += fill * host_seconds(read, hardware, uncached_share)
    bus_bytes = batch.bus_bytes + batch.bus_bytes_when_full * min(1, depth / work.context)
    # Pageable memory is copied to a pinned buffer first, and then sent.
    bus_s_per_byte = 1 / STAGING_BYTES_PER_S + 1 / (hardware.pcie_gb_s * 1e9 * PCIE_EFFICIENCY)
    bus = bus_bytes * bus_s_per_byte / hardware.scale("bus")
    splits = batch.splits * SPLIT_S / hardware.scale("split")
    return Seconds(host_weights, host_cache, card, bus, splits)


def host_seconds(read: Read, hardware: Hardware, uncached_share: float = 0) -> float:
    """Memory or the cores set the pace, and where the two are close, both do."""
    memory_s = read.size_bytes / (hardware.ram_gb_s * 1e9 * RAM_EFFICIENCY * hardware.scale("ram"))
    if read.kind == "kv":
        core_s = read.flops / (CORE_ATTENTION_FLOPS * hardware.scale("attention"))
    elif read.kind == "state":
        core_s = read.size_bytes / (CORE_STATE_BYTES_PER_S * hardware.scale("core"))
    else:
        weights_per_s = CORE_Q4_K_WEIGHTS_PER_S * tensor_type(read.type).core_speed
        core_s = read.flops / 2 / (weights_per_s * hardware.scale("core"))
    # Attention strides through the KV cache: past the CPU's own, even a fast core waits each step.
    uncached_bytes_per_s = CORE_UNCACHED_KV_BYTES_PER_S * hardware.scale("deep_attention")
    waiting_s = read.size_bytes * uncached_share / uncached_bytes_per_s
    return math.hypot(memory_s, (core_s / hardware.core_speed + waiting_s) / hardware.threads)


def card_seconds(read: Read, hardware: Hardware, index: int = 0) -> float:
    gpu = hardware.gpus[min(index, len(hardware.gpus) - 1)]
    memory_s = read.size_bytes / (gpu.bandwidth_gb_s * 1e9 * GPU_EFFICIENCY)
    if read.kind == "kv":  # unpacking a quantized cache takes the time that its size saves
        memory_s *= max(1, 16 / tensor_type(read.type).bits) / hardware.scale("gpu_attention")
    else:
        memory_s /= hardware.scale("gpu")
    flops_per_s = gpu.tflops * 1e12 * GPU_FLOPS_PER_FP32_FLOP * hardware.scale("gpu_compute")
    return max(memory_s, read.flops / flops_per_s)


def with_range(tps: Callable[[Hardware], float], hardware: Hardware) -> tuple[float, float, float]:
    """A speed, then the low and the high end that the doubt about each rate leaves it."""
    middle = tps(hardware)
    shifts = [_MODEL_SPREAD]
    for rate in RATES:
        factor = hardware.factor(rate)
        slower, faster = (
            tps(hardware.calibrated({rate: Factor(factor.value * math.exp(step), 0)}))
            for step in (-factor.spread, factor.spread)
        )
        shifts.append(math.log(faster / slower) / 2)
    width = math.exp(RANGE_DEVIATIONS * math.hypot(*shifts))
    return rounded(middle), rounded(middle / width), rounded(middle * width)


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
