"""What a user could change, as flags. Each is offered only where it applies."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fitcheck.engine import Header, Inspection
from fitcheck.engine.flags import SMALLEST_CONTEXT, WITH_LENDING
from fitcheck.features.advise.results import Cost
from fitcheck.units import MIB

_SMALLEST_UBATCH = 128
_SMALL_MARGIN_MIB = 512

# The quants that are usually published, with about the bits that each spends on a weight.
_QUANT_BITS = {
    "Q8_0": 8.5,
    "Q6_K": 6.6,
    "Q5_K_M": 5.7,
    "Q4_K_M": 4.9,
    "IQ4_XS": 4.4,
    "Q3_K_M": 3.9,
    "IQ3_XXS": 3.2,
    "IQ2_M": 2.8,
    "IQ2_XXS": 2.2,
    "IQ1_M": 1.9,
}
SMALLER_QUANT_SHARE = 0.94  # a quant above this share of the size is not worth a download


@dataclass(frozen=True)
class Change:
    name: str
    text: str
    flags: tuple[str, ...]
    costs: Cost
    price: str
    quant: str | None = None


AS_GIVEN = Change("as-given", "as given", (), "nothing", "")
LEND = Change(
    "lend", "lending", WITH_LENDING, "convenience", "needs a llama-server with fitcheck's patches"
)
STOCK_ORDER = Change(
    "stock-order",
    "stock's order",
    ("--fit-order", "layers"),
    "convenience",
    "slows down as a chat grows past this depth",
)


def one_slot(loaded: Inspection, depth: int) -> Iterator[Change]:
    if loaded.slots > 1:
        flags = ["-np", "1"]
        if loaded.sequence_context < loaded.context:  # the slots had divided it
            flags += ["-c", str(loaded.sequence_context)]
        price = f"serves one request at a time, not {loaded.slots}"
        yield Change("one-slot", "one slot", tuple(flags), "convenience", price)


def q8_cache(loaded: Inspection, depth: int) -> Iterator[Change]:
    types = {t.type for t in loaded.tensors if t.role == "kv" and t.layer < loaded.main_layers}
    if types and types <= {"f32", "f16", "bf16"} and loaded.flash_attention:
        flags = ("-ctk", "q8_0", "-ctv", "q8_0")
        yield Change("q8-cache", "a q8_0 cache", flags, "quality", "rounds the cache to 8 bits")


def shorter_context(loaded: Inspection, depth: int) -> Iterator[Change]:
    """Just long enough for `depth`, so that its speed there compares with the others'."""
    tokens = max(SMALLEST_CONTEXT, 1024 * math.ceil(depth / 1024))
    if tokens < loaded.sequence_context:
        flags = ("-c", str(tokens * (loaded.context // loaded.sequence_context)))
        price = f"a chat ends at {tokens:,} tokens"
        yield Change("shorter-context", "a shorter context", flags, "context", price)


def smaller_batch(loaded: Inspection, depth: int) -> Iterator[Change]:
    assert loaded.prefill
    if (tokens := loaded.prefill.tokens // 2) >= _SMALLEST_UBATCH:
        flags = ("-ub", str(tokens))
        yield Change("smaller-ub", "a smaller batch", flags, "convenience", "slows prefill")


def smaller_margin(loaded: Inspection, depth: int) -> Iterator[Change]:
    margins_mib = [card.margin_bytes // MIB for card in loaded.cards]
    smaller_mib = [min(m, max(_SMALL_MARGIN_MIB, m - _SMALL_MARGIN_MIB)) for m in margins_mib]
    if smaller_mib != margins_mib:
        values = smaller_mib if len(set(smaller_mib)) > 1 else smaller_mib[:1]
        flags = ("-fitt", ",".join(map(str, values)))
        price = "may run out of memory; `fitcheck headroom` finds the least that is safe"
        yield Change("smaller-margin", "a smaller margin", flags, "convenience", price)


def weights_bytes(header: Header) -> int:
    return sum(tensor.size_bytes for tensor in header.tensors)


def quants_below(header: Header) -> list[Change]:
    """The next three below the file's own bits a weight."""
    weights = sum(math.prod(tensor.shape) for tensor in header.tensors)
    bits = 8 * weights_bytes(header) / weights
    quants = [name for name, its in _QUANT_BITS.items() if its < bits * SMALLER_QUANT_SHARE]
    price = "coarser weights, in another file"
    return [Change(f"quant-{q}", f"the {q} quant", (), "quality", price, q) for q in quants[:3]]


# Each lever offers its change where it applies, and frees memory on the card.
LEVERS = (one_slot, smaller_batch, smaller_margin, q8_cache, shorter_context)


def together(name: str, changes: Sequence[Change]) -> Change:
    costs: Cost = "quality" if any(c.costs == "quality" for c in changes) else "convenience"
    flags = tuple(flag for change in changes for flag in change.flags)
    text = " + ".join(change.text.split()[-1] for change in changes)
    return Change(name, text, flags, costs, "")
