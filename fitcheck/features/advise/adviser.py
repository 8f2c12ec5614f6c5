"""Puts advice together: the starting point, the ranked changes and the largest contexts."""

from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from math import ceil

from fitcheck.engine import Inspection
from fitcheck.engine.flags import PLACEMENT_FLAGS
from fitcheck.engine.pool import open_pool
from fitcheck.errors import BadInputError, FitcheckError
from fitcheck.features.advise import changes
from fitcheck.features.advise.contexts import Contexts
from fitcheck.features.advise.ranking import Ranking, rank
from fitcheck.features.advise.results import Advice, LargestContext, Speculation
from fitcheck.features.advise.trials import Trials
from fitcheck.planning.overrides import placement_flags
from fitcheck.planning.placed import Placed, command_notes, place
from fitcheck.planning.request import Request
from fitcheck.speed.machine import hardware_for
from fitcheck.units import MIB


def advise(request: Request, depth: int | None = None, min_tps: float | None = None) -> Advice:
    """Options are compared at `depth`: by default, half of one chat's context."""
    hardware = hardware_for(request)
    placed, notes = _starting_point(request, depth)
    ranked_depth = placed.loaded.sequence_context // 2 if depth is None else depth
    trials = Trials(placed.request, placed, hardware, ranked_depth)
    given = trials.given  # now, since it may need the engine, which the pool is about to take
    with open_pool(request.engine) as pool:
        keeping = trials.start(pool, lambda each: _keeping(each, min_tps))  # the longest first
        on_card = trials.start(pool, _on_card)
        switched = trials.start(pool, Trials.speculation)
        ranking = rank(trials, pool, with_stock_order=depth is not None)
        notes += command_notes(request, (option.plan for option in (given, *ranking.options)))
        return Advice(
            labels={"plan": "planned", "predicted": "predicted"},
            model=request.name,
            hardware=hardware,
            depth=ranked_depth,
            min_tps=min_tps,
            given=given,
            options=ranking.options,
            speculation=_speculation(switched, ranking),
            rejected=ranking.rejected,
            contexts=on_card.result() + keeping.result(),
            notes=[*notes, *request.rig.notes()],
        )


def _starting_point(request: Request, depth: int | None) -> tuple[Placed, list[str]]:
    """The command line as --fit would place it, with a context and a margin that hold."""
    notes = []
    if flags := placement_flags(request.line):
        notes.append(f"Advice lets --fit place the model, so it leaves out {' and '.join(flags)}.")
    request = request.without(*PLACEMENT_FLAGS)
    if request.settings.user_placed:
        raise BadInputError("llama.cpp's config.ini sets the placement, so --fit cannot advise")
    placed = place(request, trace=True)
    loaded = placed.loaded
    if not loaded.cards:
        raise BadInputError("-dev none leaves no card to advise on")

    chosen = []
    if (depth or 0) > loaded.sequence_context:
        if request.settings.context:
            limit = loaded.sequence_context
            raise BadInputError(f"--depth: {depth:,} is past one chat's context of {limit:,}")
        chosen = ["-c", str((depth or 0) * (loaded.context // loaded.sequence_context))]
    elif not request.settings.context:
        notes.append(
            f"Without -c, the context is the {loaded.sequence_context:,} tokens that --fit chose. "
            "Pass the one that you need, such as -c 32k."
        )
    if request.settings.loras:
        notes.append("--fit does not count a LoRA, so the margin here is larger by its size.")
        chosen += ["-fitt", _margins_with_loras(request, loaded)]
    request = request.with_("-c", str(loaded.context)).with_(*chosen)
    # --fit does not test a context that it has chosen itself.
    if chosen or not loaded.fits:
        placed = place(request, trace=True)
    return replace(placed, request=request), notes


def _margins_with_loras(request: Request, loaded: Inspection) -> str:
    size_bytes = request.lora_bytes(loaded).total()
    return ",".join(str(ceil((c.margin_bytes + size_bytes) / MIB)) for c in loaded.cards)


def _speculation(switched: Future[Speculation], ranking: Ranking) -> Speculation | None:
    try:
        if (speculation := switched.result()).switched.plan.fits:
            return speculation
        ranking.rejected["speculation"] = "does not fit"
    except FitcheckError as error:
        ranking.reject("speculation", error)
    return None


def _on_card(trials: Trials) -> list[LargestContext]:
    """As given, then with the two changes that leave most room for a cache."""
    loaded = trials.placed.loaded
    contexts = [Contexts(trials).on_card()]
    lean = ["-np", "1"] * (loaded.slots > 1)
    lean += [flag for change in changes.q8_cache(loaded, trials.depth) for flag in change.flags]
    if lean and not contexts[0].is_trained_limit:
        with suppress(FitcheckError):  # not every model takes a q8_0 cache
            contexts.append(Contexts(trials, lean).on_card())
    return contexts


def _keeping(trials: Trials, min_tps: float | None) -> list[LargestContext]:
    if min_tps is None:
        return []
    return [Contexts(trials).keeping(min_tps)]
