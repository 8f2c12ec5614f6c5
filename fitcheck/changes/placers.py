"""From a request that states its context to a traced placement, confirmed by a test load."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from fitcheck.base.errors import RefusedError
from fitcheck.base.units import MIB
from fitcheck.changes.spread import spread, suits_spreading
from fitcheck.engine import Fit, Inspection
from fitcheck.engine.results import size_bytes
from fitcheck.fit.overrides import Override, overrides_of, with_overrides
from fitcheck.fit.placed import Placed, place, rooms_bytes
from fitcheck.fit.placement import is_moved
from fitcheck.fit.request import Request
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import PLACEMENT_FLAGS

CONTEXT_STEP = 256  # llama.cpp rounds a chat's context up to this
_MAX_FITS = 8
_MAX_CACHE_SIZES = 3


def fitted(request: Request) -> Placed:
    """As a patched --fit places it, but with the FFN order on several cards too."""
    if suits_spreading(request) and (placed := spread(request)).has_room:
        return placed
    placed = place(request, trace=True)
    is_hopeless = not {card.name for card in placed.loaded.cards} & {*placed.loaded.layer_devices}
    return placed if placed.has_room or is_hopeless else refit(request, [], placed.loaded)


def as_typed(request: Request) -> Placed:
    """Under the request's own -ngl and -ot."""
    return place(request, trace=True)


def in_order(order: str, request: Request) -> Placed:
    return replace(fitted(request.with_("--fit-order", order)), request=request)


def cache_in_all_room(request: Request) -> Placed:
    """All experts on the CPU, and a MoE cache in the room that this leaves."""
    request = request.without("--moe-cache-mib").with_("-ngl", "all", "-cmoe")
    bare = request.inspect(request.line)
    rooms = rooms_bytes(request, bare)
    size_mib = sum(rooms) // MIB
    if size_mib * MIB >= size_bytes(filter(is_moved, bare.tensors)):
        raise RefusedError("all experts fit on the card")
    for tries in range(1, _MAX_CACHE_SIZES + 1):
        if min(rooms) < 0 or size_mib < 1:
            break
        cached = request.with_("--moe-cache-mib", str(size_mib))
        line = cached.pinned(Fit(True, bare.context, -1, [], [], tries + 1))
        placed = Placed(cached, line, cached.inspect(line, trace=True), tries + 1)
        if placed.has_room:
            return placed
        # Several cards share the cache as they share the layers, not as they have room.
        pairs = zip(rooms, rooms_bytes(cached, placed.loaded), strict=True)
        size_mib = int(size_mib * min(room / (room - left) for room, left in pairs if left < 0)) - 1
    raise RefusedError("the card has no room for a cache")


def refit(request: Request, overrides: Sequence[Override], original: Inspection) -> Placed:
    """Fit behind `overrides`, which --fit itself refuses to do, and with room for any LoRA.

    The fit does not know that the overrides free memory too, so it runs again with its margin
    lowered by what they were seen to free, until that no longer changes its answer. Where
    it misses its own target, as stock's can with MTP, the margin is raised until it does not.
    """

    def reserve(loaded: Inspection) -> list[int]:
        sizes_bytes = request.lora_bytes(loaded)
        return [sizes_bytes[card.name] for card in loaded.cards]

    def fit_with(offsets_bytes: list[int]) -> Fit:
        cards = zip(original.cards, offsets_bytes, strict=True)
        margins_mib = [math.ceil((card.margin_bytes + offset) / MIB) for card, offset in cards]
        return free.with_("-fitt", ",".join(map(str, margins_mib or [0]))).fit()

    def unused_bytes(placed: Placed) -> tuple[bool, int]:
        return not placed.has_room, abs(sum(rooms_bytes(request, placed.loaded)))

    free = request.without(*PLACEMENT_FLAGS)
    offsets_bytes = reserve(original)
    if free.settings.context == 0:  # only with -c does the fit test what it returns
        free = free.with_("-c", str(fit_with(offsets_bytes).context))

    tried: dict[tuple[str, ...], Placed] = {}
    missed_bytes = [0] * len(offsets_bytes)
    for _ in range(_MAX_FITS):
        fit = fit_with([sum(pair) for pair in zip(offsets_bytes, missed_bytes, strict=True)])
        if earlier := tried.get(tuple(fit.flags)):
            if earlier.loaded.fits or not any(missed_bytes):
                break
            missed_bytes = [2 * each for each in missed_bytes]
            continue
        alone = free.pinned(fit)
        line = with_overrides(alone, [*overrides, *overrides_of(alone)]).with_("-fit", "off")
        loaded = free.inspect(line, trace=True)
        tried[tuple(fit.flags)] = Placed(request, line, loaded, fit.test_loads)

        unaided = free.inspect(alone) if overrides else loaded
        cards = zip(loaded.cards, unaided.cards, reserve(loaded), strict=True)
        latest_bytes = [kept + ours.total_bytes - its.total_bytes for ours, its, kept in cards]
        if latest_bytes == offsets_bytes:
            if loaded.fits or fit.gpu_layers == 0:
                break
            shortfalls = zip(missed_bytes, loaded.cards, strict=True)
            missed_bytes = [missed + max(0, -card.room_bytes) for missed, card in shortfalls]
        offsets_bytes = latest_bytes
    return min(tried.values(), key=unused_bytes)


def least_room_bytes(request: Request, line: CommandLine) -> int:
    """On the fullest card, under the line's own placement."""
    try:
        return min(rooms_bytes(request, request.inspect(line)), default=0)
    except RefusedError:  # such as a quantized cache in a placement without flash attention
        return -1


def with_count(line: CommandLine, flag: str, count: int) -> CommandLine:
    """In the flag's own place and spelling, since the order of overrides matters."""
    arguments = (
        replace(a, values=(str(count),)) if a.is_any([flag]) else a for a in line.arguments
    )
    return replace(line, arguments=tuple(arguments))


def first_count(request: Request, flag: str, counts: range) -> int | None:
    """The first of `counts` with which the request's own placement fits."""

    def fits(count: int) -> bool:
        return least_room_bytes(request, with_count(request.line, flag, count)) >= 0

    index = bisect_left(counts, True, key=fits)
    return counts[index] if index < len(counts) else None


def longest_context(
    slack: Callable[[int], float], limit: int, step: int = CONTEXT_STEP, first: int = 0
) -> int:
    """The last multiple of `step` up to `limit` whose slack is not negative, or else 0.

    Slack falls about linearly, so tries interpolate, and bisect only where that gains little.
    """
    low, high = 0, limit // step + 1  # in steps: the one meets the goal, and the other does not
    slacks: dict[int, float] = {}
    widths: list[int] = []
    while high - low > 1:
        if not slacks:
            guess = first // step
        elif low not in slacks or high not in slacks:
            guess = high if low in slacks else low
        else:
            widths.append(high - low)
            is_slow = len(widths) > 2 and 2 * widths[-1] > widths[-3]
            share = 0.5 if is_slow else slacks[low] / (slacks[low] - slacks[high])
            guess = low + int(share * (high - low))
        guess = min(max(guess, low + 1), high - 1)
        slacks[guess] = slack(guess * step)
        low, high = (guess, high) if slacks[guess] >= 0 else (low, guess)
    return low * step
