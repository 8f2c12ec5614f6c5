"""The checker. Each invariant reads the evidence of one fit and yields what is wrong with it."""

import itertools
import re
from collections.abc import Callable, Iterator

from fitcheck.engine import HOST, Inspection
from fitcheck.engine.results import size_bytes
from fitcheck.evidence.verify.evidence import Evidence
from fitcheck.evidence.verify.orders import LAYERS, OUTPUT
from fitcheck.evidence.verify.shells import altering_shells

_CACHES = ("kv", "state")
_PADDING_BYTES = 1024  # the most that a card adds to one tensor
_OFFLOADED_BATCH = 32  # from here on the card fetches the CPU's weights, by design

Invariant = Callable[[Evidence], Iterator[str]]


def inventory(e: Evidence) -> Iterator[str]:
    """The list of tensors, which a patch exports, agrees with the GGUF and with upstream's totals.

    The other invariants read that list, so a tensor missing from it would escape them all.
    """
    card = e.loaded.cards[0]
    names = {t.name for t in e.loaded.tensors if t.device == card.name}
    sizes_bytes = [t.size_bytes for t in e.probe.header.tensors if t.name in names]
    if not 0 <= card.weights_bytes - sum(sizes_bytes) <= len(sizes_bytes) * _PADDING_BYTES:
        yield f"the card holds {card.weights_bytes:,} bytes of weights; {sum(sizes_bytes):,} listed"
    if more_bytes := e.loaded.host.cache_bytes - e.plain.host.cache_bytes:
        yield f"the host holds {more_bytes:,} bytes of cache more than -ngl explains"


def fits(e: Evidence) -> Iterator[str]:
    """It meets the target, or gives up at -ngl 0 where neither that nor upstream's result does."""
    if e.loaded.fits:
        return
    missing = f"{-e.loaded.cards[0].room_bytes:,} bytes over the target"
    if e.would_fit([], e.ladder.n_layers + 1):
        yield f"{missing}, though -ngl 0 fits"
    elif e.upstream_loaded.fits:
        yield f"{missing}, though upstream's -ngl {e.upstream.gpu_layers} fits"
    elif e.fit.gpu_layers != 0 or e.fit.overrides:
        yield f"{missing}, and not at plain -ngl 0"


def order(e: Evidence) -> Iterator[str]:
    """The moved weights are a prefix of the order, plus the output if that forced a refill."""
    if strays := e.moved - {name for step in e.taken for name in step.names}:
        yield f"{min(strays)} moved, which is no whole step of the order"
    # The stage in which the search ends may save little. The output never may.
    if e.stage == OUTPUT:
        expected = e.ladder.steps_below(OUTPUT + 1)
    else:
        expected = e.ladder.steps_below(e.stage) + [s for s in e.ladder.steps if s.stage == e.stage]
    if useless := [step for step in e.taken if step not in expected]:
        yield f"{useless[0].names[0]} moved, though its stage saves under half of its bytes"
        return
    remaining = [step for step in expected if step.layer >= e.dropped]
    taken = e.taken[:-1] if e.taken and e.taken[-1].stage == OUTPUT else e.taken
    for step, due in zip(taken, remaining, strict=False):
        if step != due:
            yield f"{step.names[0]} moved before {due.names[0]}"
            return


def least(e: Evidence) -> Iterator[str]:
    """The room left is too small for the next matrix, and the output moved only out of need."""
    if not e.loaded.fits:
        return
    small_steps = [step for step in e.taken if step.stage != OUTPUT]
    if small_steps and e.would_fit([s for s in e.taken if s != small_steps[-1]], e.dropped):
        room_bytes = e.loaded.cards[0].room_bytes
        yield f"{small_steps[-1].names[0]} could return: {room_bytes:,} bytes are unused"
    if small_steps != e.taken and e.would_fit(e.ladder.steps_below(OUTPUT), e.dropped):
        yield "the output moved, though the stages before it are enough"


def cache(e: Evidence) -> Iterator[str]:
    """A cache leaves the card only with its layer, and a layer only when no step is left."""
    for tensor in e.loaded.tensors:
        if tensor.role in _CACHES and tensor.device == HOST and tensor.layer >= e.dropped:
            yield f"{tensor.name} is on the CPU without its layer"
            return
    if e.dropped and e.loaded.fits:
        for fewer in sorted({0, e.dropped - 1}):
            if e.would_fit(e.ladder.steps_below(LAYERS), fewer):
                yield f"{e.dropped} layers left the card, though it fits with {fewer}"
                return


def graph(e: Evidence) -> Iterator[str]:
    """Fused operations survive, and no cache, state or moved weight crosses the bus per token.

    In stage 5 the measure is what the same -ngl gives with no matrix moved.
    """
    loaded, plain = e.loaded, e.plain
    assert loaded.decode and loaded.prefill and plain.decode and plain.prefill
    if plain.flash_attention and not loaded.flash_attention:
        yield "flash attention is lost"
    elif loaded.flash_attention == plain.flash_attention:
        for ours, theirs in ((loaded.decode, plain.decode), (loaded.prefill, plain.prefill)):
            if lost := sorted(theirs.operations.keys() - ours.operations.keys()):
                yield f"{', '.join(lost)} is gone from the graph of {ours.tokens} tokens"

    least_bytes = dict.fromkeys(_CACHES, 1)
    if e.moved and loaded.decode.tokens < _OFFLOADED_BATCH:
        # Less than any moved weight is a small one that a CPU operation reads: RoPE's factors.
        least_bytes["weights"] = min(t.size_bytes for t in loaded.tensors if t.name in e.moved)
    for kind, limit_bytes in least_bytes.items():
        more_bytes = loaded.decode.bus_bytes[kind] - plain.decode.bus_bytes[kind]
        if more_bytes >= limit_bytes:
            yield f"{more_bytes:,} bytes of {kind} cross the bus for each token"


def flags(e: Evidence) -> Iterator[str]:
    """The printed flags survive a shell, and a load with them moves just what they name."""
    for shell in altering_shells(tuple(e.fit.flags)):
        yield f"{shell} alters the flags"
    if len(e.fit.overrides) > 1 or any(re.search("[,;]", text) for text in e.fit.overrides):
        yield "-ot is not one pattern free of commas and semicolons"
    patterns = [re.compile(text.rpartition("=")[0]) for text in e.fit.overrides]
    named = {t.name for t in e.probe.header.tensors if any(p.search(t.name) for p in patterns)}
    if unequal := named ^ e.moved:
        yield f"the pattern and the load disagree on {min(unequal)}"


def stock(e: Evidence) -> Iterator[str]:
    """Beside upstream's own result, no more KV cache is on the CPU and flash attention is kept."""

    def cpu_kv_bytes(loaded: Inspection) -> int:
        return size_bytes(t for t in loaded.tensors if t.role == "kv" and t.device == HOST)

    theirs = f"upstream's -ngl {e.upstream.gpu_layers}"
    more_bytes = cpu_kv_bytes(e.loaded) - cpu_kv_bytes(e.upstream_loaded)
    if more_bytes > 0 and e.upstream_loaded.fits:
        yield f"the CPU holds {more_bytes:,} bytes of KV cache more than under {theirs}"
    if e.upstream_loaded.flash_attention and not e.loaded.flash_attention:
        yield f"flash attention is lost, which {theirs} keeps"


def effort(e: Evidence) -> Iterator[str]:
    """The search loads no more placements than its paths hold, beside stock's own first steps."""
    # The stages and two refills; then the layers, with the steps and without.
    limit = 3 * len(e.ladder.steps) + 2 * (e.ladder.n_layers + 1)
    if e.fit.test_loads > limit:
        e.probe.engine.use_cards(e.cards)
        limit += e.probe.engine.fit([*e.probe.args, "-ngl", "all"], upstream=True).test_loads
    if e.fit.test_loads > limit:
        yield f"{e.fit.test_loads} test loads are past the limit of {limit}"


def context(e: Evidence) -> Iterator[str]:
    """The context is the one that upstream chooses."""
    if e.fit.context != e.upstream.context:
        yield f"the context is {e.fit.context}, and upstream's is {e.upstream.context}"


def unchanged(e: Evidence) -> Iterator[str]:
    """Off the ladder, the result is that of upstream's unpatched fit.cpp."""
    if (e.fit.succeeded, e.fit.flags) != (e.upstream.succeeded, e.upstream.flags):
        yield f"{' '.join(e.fit.flags)} differs from upstream's {' '.join(e.upstream.flags)}"


def contiguous(e: Evidence) -> Iterator[str]:
    """Each card's layers are one block."""
    blocks = [device for device, _ in itertools.groupby(e.loaded.layer_devices)]
    if len(blocks) > len(set(blocks)):
        yield f"the layers run {', '.join(blocks)}"


ON_THE_LADDER: list[Invariant] = [
    inventory,
    fits,
    order,
    least,
    cache,
    graph,
    flags,
    stock,
    effort,
    context,
]
OFF_THE_LADDER: list[Invariant] = [unchanged, contiguous]


def violations(e: Evidence) -> list[tuple[str, str]]:
    """Each broken invariant's name, with what is wrong."""
    invariants = ON_THE_LADDER if e.is_ladders else OFF_THE_LADDER
    return [(check.__name__, detail) for check in invariants for detail in check(e)]


def stock_faults(e: Evidence) -> Iterator[tuple[str, str]]:
    """What is wrong with a result that is upstream's own."""
    if e.is_ladders or not e.fit.succeeded or e.probe.settings.user_placed:
        return
    if e.fit.flags != e.upstream.flags:
        return
    if not e.loaded.fits and e.fit.gpu_layers != 0:
        missing_bytes = -min(card.room_bytes for card in e.loaded.cards)
        step = "context step" if e.fit.gpu_layers < 0 else "layer search"
        yield f"{step} misses the target", f"{missing_bytes:,} bytes over"
    if e.ladder.whole.flash_attention and not e.loaded.flash_attention:
        yield "layer search loses flash attention", f"at -ngl {e.fit.gpu_layers}"
