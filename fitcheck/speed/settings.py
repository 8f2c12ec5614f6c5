"""What a placement's flags add to its trace: MTP's rounds, the MoE cache and pinned memory."""

import math
from collections.abc import Iterable

from msgspec import structs

from fitcheck.base.turn import DEFAULT_DRAFTS, MTP_ACCEPTANCE
from fitcheck.base.units import MIB
from fitcheck.engine import HOST, Inspection
from fitcheck.engine.results import Read, Tensor, size_bytes
from fitcheck.fit.placed import Placed
from fitcheck.fit.ram import pinned_bytes
from fitcheck.flags.command_line import CommandLine
from fitcheck.speed.tensor_types import tensor_type
from fitcheck.speed.work import Batch, ExpertCache, Round, Work

_PINNING_LOAD_MODES = ("none", "mlock", "dio")
# Experts' popularity follows a gamma distribution of this shape. A batch of 512 tokens then uses
# 4 in 5 of Qwen3 30B's.
_POPULARITY_SHAPE = 0.35


def work_of(placed: Placed, is_patched: bool | None = None) -> Work:
    """A patched build has our CPU kernel, and pins moved matrices. By default, `placed` tells."""
    loaded, line = placed.loaded, placed.line
    if is_patched is None:
        is_patched = placed.is_patched or line.has("--kv-lend")
    pinned: float = pinned_bytes(placed.request, loaded) if is_patched else 0
    if line.value("--load-mode") in _PINNING_LOAD_MODES and not line.has("--no-host"):
        pinned = math.inf
    work = structs.replace(Work.of(loaded), pinned_bytes=pinned, has_few_kernel=is_patched)
    chosen = placed.request.header.key("expert_used_count") / max(1, loaded.experts)
    experts = [t for t in loaded.tensors if _is_expert(t) and t.layer < loaded.main_layers]
    if experts and chosen:
        work = _with_experts(work, loaded, line, experts, chosen)
    drafts = int(line.value("--spec-draft-n-max") or DEFAULT_DRAFTS)
    if placed.request.speculation == "MTP" and drafts > 0:
        check = _widened(work.decode, drafts + 1, experts, chosen)
        batches = [check, *_drafting(work, loaded, drafts, chosen)]
        work = structs.replace(work, round=Round(drafts, MTP_ACCEPTANCE, batches))
    return work


def _is_expert(tensor: Tensor) -> bool:
    return tensor.name.endswith("_exps.weight")


def _used_share(chosen: float, tokens: int) -> float:
    """The share of a layer's experts that a batch uses, if each token chooses this share."""
    unused: float = (1 + (tokens - 1) * chosen / _POPULARITY_SHAPE) ** -_POPULARITY_SHAPE
    return 1 - (1 - chosen) * unused


def _with_experts(
    work: Work, loaded: Inspection, line: CommandLine, experts: list[Tensor], chosen: float
) -> Work:
    """The trace counts every expert as copied for prefill, and none as read from a MoE cache."""
    on_host = [tensor for tensor in experts if tensor.device == HOST]
    cached = [tensor for tensor in on_host if loaded.layer_devices[tensor.layer] != HOST]
    cache_bytes = int(line.value("--moe-cache-mib") or 0) * MIB
    held_bytes = min(cache_bytes, size_bytes(cached))

    unused = 1 - _used_share(chosen, work.prefill.tokens)
    spared_bytes = held_bytes + (size_bytes(on_host) - held_bytes) * unused
    copied_bytes = max(0, work.prefill.weights_bus_bytes - spared_bytes)
    work = structs.replace(
        work, prefill=structs.replace(work.prefill, weights_bus_bytes=copied_bytes)
    )
    if not held_bytes:
        return work
    lookups = _merged(weights_read(t, chosen, loaded.layer_devices[t.layer]) for t in cached)
    cpu_share = float(line.value("--moe-cache-cpu-share") or 0)
    return structs.replace(
        work,
        decode=structs.replace(work.decode, lookups=lookups),
        expert_cache=ExpertCache(held_bytes / size_bytes(cached), cpu_share),
    )


def _widened(batch: Batch, tokens: int, experts: list[Tensor], chosen: float) -> Batch:
    """One token's batch for several. Each weight is read once, but they choose more experts."""
    growth = _used_share(chosen, tokens) / chosen if chosen else 1
    further_experts = [
        structs.replace(weights_read(tensor, chosen * (growth - 1)), flops=0)
        for tensor in experts
        if not (batch.lookups and tensor.device == HOST)
    ]

    def scaled(read: Read, growth: float) -> Read:
        grown_bytes = round(read.size_bytes * growth)
        return structs.replace(read, size_bytes=grown_bytes, flops=read.flops * tokens)

    # Recurrent state is kept after each token, to go back to if the next one is refused.
    reads = [scaled(read, tokens if read.kind == "state" else 1) for read in batch.reads]
    return structs.replace(
        batch,
        tokens=tokens,
        reads=_merged([*reads, *further_experts]),
        lookups=[scaled(read, growth) for read in batch.lookups],
    )


def _drafting(work: Work, loaded: Inspection, drafts: int, chosen: float) -> list[Batch]:
    """The MTP layer takes in the checked tokens, then drafts one at a time through the output."""
    first = loaded.main_layers
    tensors = [t for t in loaded.tensors if t.layer == first and not _is_copy_of_main(t)]
    reads = [weights_read(t, chosen if _is_expert(t) else 1) for t in tensors if t.role == "layer"]
    if main := next((read for read in work.decode.reads if read.kind == "kv"), None):
        for cache in (tensor for tensor in tensors if tensor.role == "kv"):
            flops = (
                weights_read(cache).flops * main.flops / _weight_flops(main.size_bytes, main.type)
            )
            reads.append(
                Read(cache.device, "kv", cache.type, work.context, cache.size_bytes, flops)
            )
    output = [weights_read(tensor) for tensor in loaded.tensors if tensor.role == "output"]
    layer = Batch(
        tokens=1,
        reads=_merged(reads),
        splits=2 * len({read.device for read in reads + output}),
        card_operations=work.decode.card_operations / first,
    )
    draft = structs.replace(layer, reads=_merged(reads + output))
    experts = [tensor for tensor in tensors if _is_expert(tensor)]
    return [_widened(layer, drafts + 1, experts, chosen), *[draft] * drafts]


def _is_copy_of_main(tensor: Tensor) -> bool:
    """Some MTP layers have their own embeddings and output, which cost what the model's do."""
    return tensor.name.endswith(("nextn.embed_tokens.weight", "nextn.shared_head_head.weight"))


def weights_read(tensor: Tensor, share: float = 1, device: str | None = None) -> Read:
    read_bytes = round(tensor.size_bytes * share)
    flops = _weight_flops(read_bytes, tensor.type)
    return Read(device or tensor.device, "weights", tensor.type, 0, read_bytes, flops)


def _weight_flops(read_bytes: int, type_name: str) -> float:
    return 2 * 8 * read_bytes / tensor_type(type_name).bits


def _merged(reads: Iterable[Read]) -> list[Read]:
    totals: dict[Read, tuple[int, float]] = {}
    for read in reads:
        key = structs.replace(read, size_bytes=0, flops=0)
        size_bytes, flops = totals.get(key, (0, 0))
        totals[key] = size_bytes + read.size_bytes, flops + read.flops
    return [structs.replace(key, size_bytes=size, flops=n) for key, (size, n) in totals.items()]
