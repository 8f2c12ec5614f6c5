"""The nearest command line with nothing wrong: ever larger changes, each test-loaded."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from msgspec import Struct, structs

from fitcheck.engine import HOST, Fit, Inspection
from fitcheck.engine.flags import PLACEMENT_FLAGS, SMALLEST_CONTEXT
from fitcheck.errors import FitcheckError
from fitcheck.features.plan.diagnosis import Problem, explained, symptoms
from fitcheck.features.plan.typos import Mended, mend_patterns
from fitcheck.planning.overrides import Override, overrides_of, pattern, with_overrides
from fitcheck.planning.placed import Placed, place
from fitcheck.planning.placement import Placement, is_ffn
from fitcheck.planning.ram import missing_ram_bytes
from fitcheck.planning.request import Request
from fitcheck.units import MIB

_REFITTED = "--fit chose the placement"

_MAX_FITS = 6


class Correction(Placement, frozen=True, kw_only=True):
    changes: list[str]
    unsolved: list[Problem]


class Diagnosis(Struct, frozen=True):
    problems: list[Problem]
    corrected: Correction | None  # None where nothing is wrong, or no change of flags helps


@dataclass(frozen=True)
class _Attempt:
    request: Request
    overrides: list[Override]
    changes: list[str]
    refits: bool = True

    def then(self, change: str, **fields: object) -> "_Attempt":
        return replace(self, changes=[*self.changes, change], **fields)  # type: ignore[arg-type]


def diagnose(placed: Placed) -> Diagnosis:
    """Judge a placement whose test load was traced. Only a problem costs further loads."""
    request, loaded = placed.request, placed.loaded
    mended = mend_patterns(request)
    found = symptoms(request, loaded)
    problems = [*mended.problems, *explained(found, request, loaded)]
    if not problems:
        return Diagnosis([], None)
    return Diagnosis(problems, _correct(request, loaded, mended, found))


def _correct(
    request: Request, loaded: Inspection, mended: Mended, found: list[Problem]
) -> Correction | None:
    """The smallest change that solves the most. One that does not fit is no correction."""
    best = None
    was_idle = any(problem.kind == "idle-card" for problem in found)
    n_unsolved = len(mended.problems) + len(found)
    for attempt in _attempts(request, loaded, mended, found):
        try:
            placed = _place(attempt, loaded)
        except FitcheckError:  # such as a quantized cache in a placement without flash attention
            continue
        # A mended pattern may idle the card, but it is what its author meant.
        unsolved = symptoms(attempt.request, placed.loaded)
        unsolved = [p for p in unsolved if p.kind != "idle-card" or was_idle]
        if placed.loaded.fits and len(unsolved) < n_unsolved:
            changes, n_unsolved = attempt.changes, len(unsolved)
            if attempt.refits:
                changes = [*changes, _REFITTED + " around your overrides" * bool(attempt.overrides)]
            best = Correction(
                **structs.asdict(placed.placement), changes=changes, unsolved=unsolved
            )
        if not n_unsolved:
            break
    return best


def _attempts(
    request: Request, loaded: Inspection, mended: Mended, found: list[Problem]
) -> Iterator[_Attempt]:
    kinds = {problem.kind for problem in found}
    if request.settings.context or not request.line.is_off("-fit"):  # else nobody chose it
        request = request.with_("-c", str(loaded.context))
    attempt = _Attempt(request, mended.overrides, mended.changes)
    if mended.problems and request.line.has("-ngl"):
        yield replace(attempt, refits=False)
    if mended.problems or request.settings.user_placed or kinds & {"over-budget", "lora"}:
        yield attempt

    if kinds & {"flash-attention-off", "cache-on-bus"}:
        if (narrowed := _only_ffn(attempt.overrides, loaded)) != attempt.overrides:
            yield attempt.then("your overrides move only FFN weights", overrides=narrowed)
        if request.line.is_off("-kvo"):
            on_card = request.without("-kvo")
            attempt = attempt.then("the cache is back on the card", request=on_card)
            yield attempt
    if attempt.overrides:
        attempt = attempt.then("your overrides are gone", overrides=[])
        yield attempt
    if "flash-attention-off" in kinds:
        yield attempt.then(
            "-fa on keeps flash attention", request=attempt.request.with_("-fa", "on")
        )

    if "over-budget" in kinds:
        shorter = attempt.request.without("-c")
        yield attempt.then("the context is as long as --fit allows", request=shorter)
    for context in _halved_contexts(loaded, missing_ram_bytes(request, loaded)):
        shorter = attempt.request.with_("-c", str(context))
        yield attempt.then("the context is shorter", request=shorter)


def _halved_contexts(loaded: Inspection, missing_bytes: int) -> Iterator[int]:
    """Those worth a fit: a context can give back no more than its share of the buffers."""
    buffers_bytes = sum(device.cache_bytes + device.compute_bytes for device in loaded.memory)
    context = loaded.context
    while missing_bytes and (context := context // 2) >= SMALLEST_CONTEXT:
        if buffers_bytes * (1 - context / loaded.context) >= missing_bytes:
            yield context


def _only_ffn(overrides: list[Override], loaded: Inspection) -> list[Override]:
    """Attention runs where the weights next to it are. An FFN's matrices draw nothing along."""
    weights = {t.name: t for t in loaded.tensors if t.role == "layer"}
    narrowed = []
    for override in overrides:
        matched = [weights[match.string] for match in override.matches(weights) or []]
        kept = [t.name for t in matched if is_ffn(t) and (t.is_matrix or "exps" in t.name)]
        if override.device != HOST or len(kept) == len(matched):
            narrowed.append(override)
        elif kept:
            narrowed.append(Override(pattern(kept), HOST))
    return narrowed


def _place(attempt: _Attempt, original: Inspection) -> Placed:
    request = attempt.request
    if not attempt.refits:
        return place(request.changed(with_overrides(request.line, attempt.overrides)), trace=True)

    return _refit(request, attempt.overrides, original)


def _refit(request: Request, overrides: Sequence[Override], original: Inspection) -> Placed:
    """Fit behind `overrides`, which --fit itself refuses to do, and with room for any LoRA.

    The fit does not know that the overrides free memory too, so it runs again with its margin
    lowered by what they were seen to free, until that no longer changes its answer.
    """

    def reserve(loaded: Inspection) -> list[int]:
        sizes_bytes = request.lora_bytes(loaded)
        return [sizes_bytes[card.name] for card in loaded.cards]

    def fit_with(offsets_bytes: list[int]) -> Fit:
        cards = zip(original.cards, offsets_bytes, strict=True)
        margins_mib = [math.ceil((card.margin_bytes + offset) / MIB) for card, offset in cards]
        return free.with_("-fitt", ",".join(map(str, margins_mib or [0]))).fit()

    def unused_bytes(placed: Placed) -> tuple[bool, int]:
        cards = zip(placed.loaded.cards, reserve(placed.loaded), strict=True)
        rooms_bytes = [card.room_bytes - kept_bytes for card, kept_bytes in cards]
        return min(rooms_bytes, default=0) < 0, abs(sum(rooms_bytes))

    free = request.without(*PLACEMENT_FLAGS)
    offsets_bytes = reserve(original)
    if free.settings.context == 0:  # only with -c does the fit test what it returns
        free = free.with_("-c", str(fit_with(offsets_bytes).context))

    tried: dict[tuple[str, ...], Placed] = {}
    for _ in range(_MAX_FITS):
        fit = fit_with(offsets_bytes)
        if tuple(fit.flags) in tried:
            break
        alone = free.pinned(fit)
        line = with_overrides(alone, [*overrides, *overrides_of(alone)]).with_("-fit", "off")
        loaded = free.inspect(line, trace=True)
        tried[tuple(fit.flags)] = Placed(request, line, loaded, fit.test_loads)

        unaided = free.inspect(alone) if overrides else loaded
        cards = zip(loaded.cards, unaided.cards, reserve(loaded), strict=True)
        latest_bytes = [kept + ours.total_bytes - its.total_bytes for ours, its, kept in cards]
        if latest_bytes == offsets_bytes:
            break
        offsets_bytes = latest_bytes
    return min(tried.values(), key=unused_bytes)
