"""The speed model. docs/speed-model.md explains it and gives its errors."""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec import Struct

from fitcheck.base.turn import AGENT_STEP, Turn, overtaking_depth, tokens_per_round
from fitcheck.engine import HOST, Inspection
from fitcheck.engine.results import Read
from fitcheck.fit.placed import Placed
from fitcheck.speed.coefficients import FITTED, Coefficients
from fitcheck.speed.hardware import RATES, Factor, Hardware
from fitcheck.speed.settings import work_of
from fitcheck.speed.tensor_types import batch_time, tensor_type
from fitcheck.speed.work import Batch, Work

_VECTOR_TOKENS = 8  # up to here, a card multiplies a matrix by each token in turn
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
    tg_range: tuple[float, float]  # meant to hold 9 machines in 10
    pp_range: tuple[float, float]


def predict(loaded: Inspection, hardware: Hardware, depth: int) -> Speed:
    """The speed of one chat under a placement that was test-loaded with `trace=True`."""
    return _speed(Work.of(loaded), hardware, depth)


def speed_of(placed: Placed, hardware: Hardware, depth: int) -> Speed:
    """The speed of a placement under its own flags.

    It prices MTP at an assumed acceptance, the MoE cache's misses, pinned weights and `-ub`, for
    a prompt that fills its batches. A draft model and n-gram speculation are left unpriced: their
    speed is that without speculation.
    """
    return _speed(work_of(placed), hardware, depth)


def gain_range(
    ours: Placed, stock: Placed, hardware: Hardware, depth: int
) -> tuple[float, float, float]:
    """How many times as fast `ours` generates, then the low and the high end of that.

    Both run on one machine, so a rate that slows them alike does not widen the range.
    """
    our_work, their_work = work_of(ours), work_of(stock)
    if our_work == their_work:
        return 1.0, 1.0, 1.0

    def gain(machine: Hardware) -> float:
        return generation_tps(our_work, machine, depth) / generation_tps(their_work, machine, depth)

    # The model's own error is shared too, as far as the two do the same work.
    return with_range(gain, hardware, min(_MODEL_SPREAD, abs(math.log(gain(hardware))) / 2))


def _speed(work: Work, hardware: Hardware, depth: int) -> Speed:
    tg, *tg_range = with_range(lambda machine: generation_tps(work, machine, depth), hardware)
    pp, *pp_range = with_range(lambda machine: prefill_tps(work, machine, depth), hardware)
    return Speed(depth, tg, pp, (tg_range[0], tg_range[1]), (pp_range[0], pp_range[1]))


def generation_tps(work: Work, hardware: Hardware, depth: int) -> float:
    return 1 / sum(token_seconds(work, hardware, depth))


def missed_share(work: Work, hardware: Hardware, k: Coefficients = FITTED) -> float:
    """Of the experts that are looked for in a MoE cache. It is assumed: the text decides."""
    exponent = k.expert_reuse * hardware.scale("expert_reuse")
    return float((1 - work.expert_cache.held_share) ** exponent)


def prefill_tps(work: Work, hardware: Hardware, depth: int, k: Coefficients = FITTED) -> float:
    return work.prefill.tokens / sum(seconds(work, work.prefill, hardware, depth, k))


def step_seconds(work: Work, hardware: Hardware, depth: int, turn: Turn = AGENT_STEP) -> float:
    """The time to read a prompt that ends at `depth` and to write the reply: an agent's step."""
    depth = max(depth, turn.prompt_tokens)
    full_batches, rest = divmod(turn.prompt_tokens, work.prefill.tokens)
    middle = depth - (turn.prompt_tokens + work.prefill.tokens) // 2
    reading_s = full_batches * sum(seconds(work, work.prefill, hardware, middle))
    if rest:
        reading_s += sum(seconds(work, work.prefill.narrowed(rest), hardware, depth - rest))
    return reading_s + turn.reply_tokens / generation_tps(work, hardware, depth)


def crossover_depth(ours: Work, stock: Work, hardware: Hardware) -> int | None:
    def lead(depth: int) -> float:
        return 1 / generation_tps(stock, hardware, depth) - 1 / generation_tps(
            ours, hardware, depth
        )

    return overtaking_depth(lead, ours.bends)


def token_seconds(work: Work, hardware: Hardware, depth: int, k: Coefficients = FITTED) -> Seconds:
    """The time of a generated token, which under MTP is its share of a round."""
    if work.round is None:
        return seconds(work, work.decode, hardware, depth, k)
    weighted = work.round.acceptance * hardware.scale("acceptance")  # a factor on the odds
    acceptance = weighted / (weighted + 1 - work.round.acceptance)
    tokens = tokens_per_round(work.round.drafts, acceptance)
    batches = [seconds(work, batch, hardware, depth, k) for batch in work.round.batches]
    return Seconds(*(sum(cause) / tokens for cause in zip(*batches, strict=True)))


def seconds(
    work: Work, batch: Batch, hardware: Hardware, depth: int, k: Coefficients = FITTED
) -> Seconds:
    depth += batch.tokens
    host_weights = host_cache = 0.0

    def on_host(read: Read, uncached_share: float = 0) -> float:
        return host_seconds(
            read, hardware, uncached_share, batch.tokens, k, has_few_kernel=work.has_few_kernel
        )

    card = batch.card_operations * k.gpu_operation_s / hardware.scale("gpu")
    for read in batch.reads:
        cells = work.attended(read.cells, depth)
        fill = cells / read.cells if read.cells else 1
        if read.device != HOST:
            card += fill * card_seconds(
                read, hardware, work.cards.index(read.device), batch.tokens, k
            )
        elif read.kind == "weights":
            host_weights += on_host(read)
        else:
            uncached_share = max(0, cells - work.cached_depth) / max(cells, 1)
            host_cache += fill * on_host(read, uncached_share)

    cache = work.expert_cache
    missed = missed_share(work, hardware, k)
    weights_bytes = batch.weights_bus_bytes
    for read in batch.lookups:
        card += card_seconds(read, hardware, work.cards.index(read.device), batch.tokens, k)
        host_weights += missed * cache.cpu_share * on_host(read)
        weights_bytes += missed * (1 - cache.cpu_share) * read.size_bytes

    other_bytes = batch.bus_bytes + batch.bus_bytes_when_full * min(1, depth / work.context)
    # Pageable memory is copied to a pinned buffer by one core, and then sent.
    pageable_bytes = other_bytes + max(0, weights_bytes - work.pinned_bytes)
    staging_s = pageable_bytes / k.staging_bytes_per_s
    # llama.cpp sends the CPU's weights to the first card. All else is priced at the slowest link.
    weights_gb_s = hardware.first_pcie_gb_s or hardware.pcie_gb_s
    link_ns = other_bytes / hardware.pcie_gb_s + weights_bytes / weights_gb_s
    link_s = link_ns / (1e9 * k.pcie_efficiency)
    bus = (staging_s / hardware.core_speed + link_s) / hardware.scale("bus")
    splits = k.batch_s + batch.splits * k.split_s / (hardware.core_speed * hardware.scale("split"))
    return Seconds(host_weights, host_cache, card, bus, splits)


def host_seconds(
    read: Read,
    hardware: Hardware,
    uncached_share: float = 0,
    tokens: int = 1,
    k: Coefficients = FITTED,
    *,
    has_few_kernel: bool = False,
) -> float:
    """Memory or the cores set the pace, and where the two are close, both do."""
    ram_bytes_per_s = hardware.ram_gb_s * 1e9 * k.ram_efficiency * hardware.scale("ram")
    if read.kind == "kv":
        core_s = read.flops / (k.core_attention_flops * hardware.scale("attention"))
    elif read.kind == "state":
        core_s = read.size_bytes / (k.core_state_bytes_per_s * hardware.scale("core"))
    else:
        bits, core_speed = tensor_type(read.type)
        # An expert serves only those tokens of a batch that chose it.
        served = min(tokens, max(1, round(read.flops / 2 * bits / 8 / max(1, read.size_bytes), 1)))
        weights_per_s = k.core_weights_per_s * core_speed * hardware.scale("core")
        timed = batch_time(read.type, served, has_few_kernel=has_few_kernel)
        times = timed or 1 + (served - 1) * k.further_token_share
        core_s = read.flops / 2 / served / weights_per_s * times
    # Attention strides through the KV cache: past the CPU's own, even a fast core waits each step.
    uncached_flops = k.core_uncached_flops * hardware.scale("deep_attention")
    waiting_s = read.flops * uncached_share / uncached_flops
    cores_s = (core_s / hardware.core_speed + waiting_s) / hardware.threads
    return math.hypot(read.size_bytes / ram_bytes_per_s, cores_s)


def card_seconds(
    read: Read, hardware: Hardware, index: int = 0, tokens: int = 1, k: Coefficients = FITTED
) -> float:
    gpu = hardware.gpus[min(index, len(hardware.gpus) - 1)]
    memory_s = read.size_bytes / (gpu.bandwidth_gb_s * 1e9 * k.gpu_efficiency)
    if read.kind == "kv":  # unpacking a quantized cache takes the time that its size saves
        memory_s *= max(1, 16 / tensor_type(read.type).bits) / hardware.scale("gpu_attention")
    else:
        memory_s /= hardware.scale("gpu")
    if tokens <= _VECTOR_TOKENS and read.kind == "weights":
        flops_share = k.gpu_vector_flops_share * hardware.scale("gpu")
    else:
        flops_share = k.gpu_matrix_flops_share * hardware.scale("gpu_compute")
    return math.hypot(memory_s, read.flops / (gpu.tflops * 1e12 * flops_share))


def with_range(
    figure: Callable[[Hardware], float], hardware: Hardware, model_spread: float = _MODEL_SPREAD
) -> tuple[float, float, float]:
    """A figure, then the low and the high end that the doubt about each rate leaves it."""
    middle = figure(hardware)
    shifts = [-RANGE_DEVIATIONS * model_spread, RANGE_DEVIATIONS * model_spread]
    for rate in RATES:
        factor = hardware.factor(rate)
        for deviations in (-RANGE_DEVIATIONS, RANGE_DEVIATIONS):
            value = factor.value * math.exp(deviations * factor.spread)
            shifts.append(math.log(figure(hardware.calibrated({rate: Factor(value, 0)})) / middle))
    down = math.hypot(*(shift for shift in shifts if shift < 0))
    up = math.hypot(*(shift for shift in shifts if shift > 0))
    return rounded(middle), rounded(middle / math.exp(down)), rounded(middle * math.exp(up))


def rounded(value: float) -> float:
    return float(f"{value:.4g}")
