"""What a user could change. A lever yields its alternatives where they apply, mildest first."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Literal

from fitcheck.base.turn import DEFAULT_DRAFTS, MTP_ACCEPTANCE
from fitcheck.base.units import MIB
from fitcheck.changes import placers, quants
from fitcheck.changes.baseline import Baseline
from fitcheck.engine import HOST, Card
from fitcheck.engine.cards import MAX_CARDS
from fitcheck.fit.placed import Placed
from fitcheck.fit.request import Request
from fitcheck.fit.spare_cards import roomiest, usable_bytes, without_cards
from fitcheck.flags.table import DEFAULT_BATCH, SMALLEST_CONTEXT, SPECULATION_FLAGS, WITH_MTP

_BATCHES = (256, 512, 1024, 2048, 4096)
_MOST_DRAFTS = 5  # at the assumed acceptance, a sixth is kept too seldom to gain
_MOE_CACHE = "--moe-cache-mib"
_SMALL_MARGIN_MIB = 512
_LEAST_MARGIN_MIB = 128  # a driver takes about 90
_SMALL_CARD_SHARE = 0.5  # of the roomiest: a card with more is never left out

# The dearest last.
Cost = Literal["nothing", "convenience", "margin", "speed", "context", "quality", "hardware"]
# How the search treats a change:
#   frees   It leaves more room on the card, so the search starts with it.
#   adds    It needs no new placement, and the search starts with it too.
#   trades  It may gain or lose, so the search tries each combination with and without it.
#   tunes   It trades by a `batch` or a number of `drafts`, whose effect is guessed before a try.
#   alone   It is tried with no other change.
Role = Literal["frees", "adds", "trades", "tunes", "alone"]


@dataclass(frozen=True, eq=False)
class Change:
    name: str
    text: str
    flags: tuple[str, ...]
    costs: Cost
    price: str = ""
    role: Role = "frees"
    _: KW_ONLY
    loss: int = 0  # a judgement, by which the search prefers the milder of two ways to a speed
    drops: tuple[str, ...] = ()  # flags
    needs_patches: bool = False
    edit: Callable[[Request], Request] | None = None  # for what flags cannot say
    place: Callable[[Request], Placed] | None = None  # in place of `fitted`
    # What it sets these to, if it does.
    quant: str | None = None
    order: str | None = None
    batch: int | None = None
    drafts: int | None = None

    @property
    def text_with_flags(self) -> str:
        return f"{self.text} ({' '.join(self.flags)})" if self.flags else self.text


Lever = Callable[[Baseline], Iterator[Change]]


def windowed_cache(baseline: Baseline) -> Iterator[Change]:
    if baseline.request.line.only("--swa-full").arguments and baseline.loaded.sliding_window:
        price = "the server returns to an earlier turn through its checkpoints"
        yield Change("no-swa-full", "no --swa-full", (), "nothing", price, drops=("--swa-full",))


def flash_attention(baseline: Baseline) -> Iterator[Change]:
    """It shrinks the compute buffer, and lending needs it."""
    if baseline.request.line.is_off("-fa"):
        yield Change("flash-attention", "flash attention", ("-fa", "on"), "nothing", role="trades")


def shared_cache(baseline: Baseline) -> Iterator[Change]:
    """Lending needs it."""
    loaded = baseline.loaded
    if loaded.sequence_context < loaded.context and not baseline.ours.is_on_card:
        text, price = "one cache for all slots", "one chat may take the room of the others"
        yield Change("shared-cache", text, ("-kvu",), "nothing", price, "trades")


def plain_matrices(baseline: Baseline) -> Iterator[Change]:
    """Without the card's host buffers, llama.cpp repacks matrices so that no card can read them."""
    line = baseline.request.line
    if line.has("--no-host") and not line.is_off("--repack") and not baseline.ours.is_on_card:
        yield Change("no-repack", "no repacking", ("--no-repack",), "nothing", role="trades")


def work_on_card(baseline: Baseline) -> Iterator[Change]:
    """The card reads prompts far faster, also where it must upload the weights first."""
    if baseline.request.line.is_off("--op-offload") and not baseline.ours.is_on_card:
        text, drops = "no --no-op-offload", ("--op-offload",)
        yield Change("op-offload", text, (), "nothing", role="trades", drops=drops)


def cache_on_card(baseline: Baseline) -> Iterator[Change]:
    """Lending needs it."""
    if baseline.request.line.is_off("-kvo"):
        yield Change("cache-on-card", "no -nkvo", (), "nothing", role="trades", drops=("-kvo",))


def no_moe_cache(baseline: Baseline) -> Iterator[Change]:
    """Lending needs it gone, and whole layers of experts may use its room better."""
    if int(baseline.request.line.value(_MOE_CACHE) or 0):
        text = f"no {_MOE_CACHE}"
        yield Change("no-moe-cache", text, (), "nothing", role="trades", drops=(_MOE_CACHE,))


def projector_in_ram(baseline: Baseline) -> Iterator[Change]:
    """A patched --fit does this by itself on one card, but not under a placement given as flags."""
    request = baseline.request
    is_chosen = request.line.has("--mmproj-ram", "--mmproj-offload")
    on_cards = (card for card in baseline.loaded.cards if card.name not in request.rig.integrated)
    has_room_to_give = any(card.projector_bytes for card in on_cards)
    if has_room_to_give and not (is_chosen or baseline.ours.is_on_card):
        text, price = "the projector in RAM", "the card uploads its weights for each image"
        flags = ("--mmproj-ram",)
        yield Change("projector-in-ram", text, flags, "nothing", price, needs_patches=True)


def one_slot(baseline: Baseline) -> Iterator[Change]:
    loaded = baseline.loaded
    if loaded.slots > 1:
        price = f"serves one request at a time, not {loaded.slots}"
        tokens = baseline.ours.chat_tokens
        if baseline.request.settings.context > tokens:
            price += f", and -c shrinks to the {tokens:,} tokens that one chat can use"
        edit = partial(_with_chats_of, tokens)
        yield Change("one-slot", "one slot", ("-np", "1"), "convenience", price, edit=edit)


def trained_context(baseline: Baseline) -> Iterator[Change]:
    """A trade, since a larger cache may be lent to a matrix that a smaller cannot hold."""
    tokens = baseline.loaded.trained_context
    if tokens + placers.CONTEXT_STEP <= baseline.loaded.sequence_context:
        text, edit = f"the trained context of {tokens:,}", partial(_with_chats_of, tokens)
        price = "llama-server ends a chat there anyway"
        yield Change("trained-context", text, (), "nothing", price, "trades", edit=edit)


def shorter_context(baseline: Baseline) -> Iterator[Change]:
    """Just long enough for the depth, so that its speed there compares with the others'."""
    needed = max(baseline.depth, baseline.turn.prompt_tokens) + baseline.turn.reply_tokens
    tokens = max(SMALLEST_CONTEXT, 1024 * math.ceil(needed / 1024))
    if tokens < baseline.ours.chat_tokens:
        text, price = f"a context of {tokens:,}", f"a chat ends at {tokens:,} tokens"
        edit = partial(_with_chats_of, tokens)
        yield Change("shorter-context", text, (), "context", price, loss=10, edit=edit)


def _with_chats_of(tokens: int, request: Request) -> Request:
    """Only slots that were asked for keep room for a chat each."""
    chats = max(1, int(request.line.value("-np") or 1))
    is_longer = request.settings.context > tokens * chats
    return request.with_("-c", str(tokens * chats)) if is_longer else request


def smaller_margin(baseline: Baseline) -> Iterator[Change]:
    margins_mib = [card.margin_bytes // MIB for card in baseline.cards]
    smaller_mib = [min(m, max(_SMALL_MARGIN_MIB, m - _SMALL_MARGIN_MIB)) for m in margins_mib]
    if smaller_mib != margins_mib:
        values = smaller_mib if len(set(smaller_mib)) > 1 else smaller_mib[:1]
        flags = ("-fitt", ",".join(map(str, values)))
        price = "may run out of memory; `fitcheck headroom` finds the least that is safe"
        yield Change("smaller-margin", "a smaller margin", flags, "convenience", price)


def batch(baseline: Baseline) -> Iterator[Change]:
    """Up to the first size that holds the turn's whole prompt."""
    assert baseline.loaded.prefill
    now = baseline.loaded.prefill.tokens
    limit = min(2 * baseline.turn.prompt_tokens - 1, baseline.ours.chat_tokens)
    for tokens in (each for each in _BATCHES if each != now and each <= max(now, limit)):
        flags = ["-ub", str(tokens)]
        if tokens > int(baseline.request.line.value("-b") or DEFAULT_BATCH):
            flags += ["-b", str(tokens)]
        price = "takes room on the card from weights" if tokens > now else "reads more slowly"
        name, text = f"batch-{tokens}", f"a batch of {tokens:,}"
        yield Change(name, text, tuple(flags), "convenience", price, "tunes", batch=tokens)


def mtp(baseline: Baseline) -> Iterator[Change]:
    request = baseline.request
    now = drafts_of(request)
    if not now and (request.speculation or not request.header.has_mtp_layer):
        return
    if now:
        drops = (*SPECULATION_FLAGS, "--spec-draft-n-max")
        yield Change("no-mtp", "no MTP", (), "convenience", role="tunes", drops=drops, drafts=0)
    price = f"assumes that {MTP_ACCEPTANCE:.0%} of drafts are accepted, which your text decides"
    for count in (each for each in range(1, _MOST_DRAFTS + 1) if each != now):
        flags = (*(() if now else WITH_MTP), "--spec-draft-n-max", str(count))
        name = "mtp" if count == DEFAULT_DRAFTS else f"mtp-{count}"
        text = "MTP with one draft" if count == 1 else f"MTP with {count} drafts"
        yield Change(name, text, flags, "convenience", price, "tunes", drafts=count)


def drafts_of(request: Request) -> int:
    """MTP's, or 0 without it."""
    if request.speculation != "MTP":
        return 0
    return int(request.line.value("--spec-draft-n-max") or DEFAULT_DRAFTS)


def cache_type(baseline: Baseline) -> Iterator[Change]:
    loaded = baseline.loaded
    types = {t.type for t in loaded.tensors if t.role == "kv" and t.layer < loaded.main_layers}
    unrounded = {"f32", "f16", "bf16"}
    for bits, finer, loss in ((8, unrounded, 1), (4, unrounded | {"q8_0", "q5_1", "q5_0"}, 3)):
        if types and types <= finer:
            kind, price = f"q{bits}_0", f"rounds the cache to {bits} bits"
            flags = ("-ctk", kind, "-ctv", kind)
            yield Change(f"q{bits}-cache", f"a {kind} cache", flags, "quality", price, loss=loss)


def smaller_quant(baseline: Baseline) -> Iterator[Change]:
    """The next two of the repo's, or else of llama-quantize's."""
    others = baseline.published_quants or quants.requantized_below(baseline.request)
    for step, quant in enumerate(quants.next_two_below(baseline.request, others), start=1):
        yield replace(quant_change(quant, others[quant]), loss=2 * step)


def quant_change(quant: str, its: Request) -> Change:
    name, text, price = f"quant-{quant}", f"the {quant} quant", "coarser weights, in another file"
    edit = partial(Request.with_model_of, other=its)
    return Change(name, text, (), "quality", price, edit=edit, quant=quant)


def fewer_cards(baseline: Baseline) -> Iterator[Change]:
    """A small card adds little room, and every token has to pass through it."""
    loaded, card = baseline.loaded, min(baseline.cards, key=usable_bytes)
    if 0 < usable_bytes(card) < _SMALL_CARD_SHARE * usable_bytes(roomiest(loaded)):
        text = f"leaving out {card.name}"
        price = f"gives up {card.free_bytes // MIB:,} MiB of free memory"
        edit = partial(without_cards, [card], baseline.cards)
        yield Change("fewer-cards", text, (), "convenience", price, "trades", edit=edit)


def second_card(baseline: Baseline) -> Iterator[Change]:
    """One more like the roomiest."""
    line, cards, model = baseline.ours.line, baseline.loaded.cards, roomiest(baseline.loaded)
    is_chosen = line.has("-dev") or line.value("-sm") == "none"
    if is_chosen or model.name in baseline.request.rig.integrated or len(cards) >= MAX_CARDS:
        return
    used = [Card(card.free_bytes, name=card.name, description=card.description) for card in cards]
    name = re.sub(r"\d*$", lambda number: str(int(number[0] or 0) + 1), cards[-1].name, count=1)

    def with_another(request: Request) -> Request:
        another = replace(used[cards.index(model)], name=name)
        request = request.on(replace(request.rig, cards=(*used, another)))
        chosen = request.line.value("-dev")  # by an earlier change
        return request.with_("-dev", f"{chosen},{name}") if chosen else request

    text = "a second card" if len(cards) == 1 else "another card"
    price = f"one more with {model.free_bytes // MIB:,} MiB free"
    yield Change("second-card", text, (), "hardware", price, loss=100, edit=with_another)


def other_order(baseline: Baseline) -> Iterator[Change]:
    """Only where the user has said how long chats get. Stock's slows down past that depth."""
    request = baseline.request
    is_open = request.settings.order == "auto" and not request.line.has("--fit-order")
    if baseline.is_depth_stated and is_open and not baseline.loaded.experts:
        price = "slows down as a chat grows past this depth"
        yield Change(
            "order-layers", "stock's order", (), "nothing", price, "trades", order="layers"
        )
        for order in ("ffn-only", "weights") if len(baseline.cards) == 1 else ():
            yield Change(
                f"order-{order}", f"the order {order}", (), "nothing", "", "alone", order=order
            )


def moe_cache(baseline: Baseline) -> Iterator[Change]:
    is_possible = baseline.loaded.experts and not baseline.request.rig.lacks([_MOE_CACHE, "1"])
    if is_possible and not baseline.ours.is_on_card:
        price = f"-cmoe, and {_MOE_CACHE} for the room that is left; your text decides its hits"
        place = placers.cache_in_all_room
        yield Change("moe-cache", "the MoE cache", (), "convenience", price, "trades", place=place)


def pinned_memory(baseline: Baseline) -> Iterator[Change]:
    if baseline.request.line.value("--load-mode") in (None, "auto", "mmap"):
        price = "starts more slowly, and the weights in RAM cannot be paged out"
        flags = ("--load-mode", "none")
        yield Change("pinned", "pinned memory", flags, "convenience", price, "adds")


def margin_left(baseline: Baseline) -> Iterator[Change]:
    clear_mib = min(card.free_bytes - card.total_bytes for card in baseline.loaded.cards) // MIB
    if clear_mib >= _LEAST_MARGIN_MIB:
        price = "the same placement; `fitcheck headroom` tells if that margin is enough"
        flags = ("-fitt", str(clear_mib))
        yield Change("margin-left", "the margin that is left", flags, "margin", price, "alone")


def context_that_fits(baseline: Baseline) -> Iterator[Change]:
    request = baseline.ours.request

    def room_bytes(tokens: int) -> int:
        return placers.least_room_bytes(request, request.line.with_("-c", str(tokens)))

    if tokens := placers.longest_context(room_bytes, baseline.loaded.context):
        text, flags = f"a context of {tokens:,}", ("-c", str(tokens))
        yield Change("context-that-fits", text, flags, "context", "shorter chats", "alone")


def fewer_layers(baseline: Baseline) -> Iterator[Change]:
    """For a user who counts layers."""
    request = baseline.ours.request.with_("-c", str(baseline.loaded.context))
    counts = range(request.header.key("block_count"), -1, -1)
    is_counted = HOST in baseline.loaded.layer_devices
    if is_counted and (count := placers.first_count(request, "-ngl", counts)) is not None:
        price = "more layers and their cache go to the CPU"
        yield Change("fewer-layers", "fewer layers", ("-ngl", str(count)), "speed", price, "alone")


# A combination takes at most one change from each, and applies them in this order. The first
# keep the user's settings and cost nothing, and `plan` searches those alone.
FREE_LEVERS: tuple[Lever, ...] = (
    *(windowed_cache, trained_context, projector_in_ram, other_order, work_on_card),
    *(flash_attention, shared_cache, plain_matrices, cache_on_card, no_moe_cache),
)
LEVERS: tuple[Lever, ...] = (
    *FREE_LEVERS,
    *(one_slot, smaller_margin, batch, mtp, fewer_cards, moe_cache, pinned_memory),
    *(cache_type, smaller_quant, shorter_context, second_card),
)
# The first change of each may make the user's own placement fit.
WAYS_OUT: tuple[Lever, ...] = (
    *(windowed_cache, trained_context, margin_left, one_slot),
    *(cache_type, context_that_fits, fewer_layers),
)
