"""From a command line to advice."""

from concurrent.futures import Future
from contextlib import suppress
from math import ceil

from fitcheck.engine import Inspection
from fitcheck.errors import BadInputError, FitcheckError
from fitcheck.planning.extras import lora_bytes
from fitcheck.planning.overrides import PLACEMENT_FLAGS, placement_flags
from fitcheck.planning.planner import Placed, place
from fitcheck.planning.request import Request
from fitcheck.predict.advice import changes
from fitcheck.predict.advice.contexts import Contexts
from fitcheck.predict.advice.ranking import Ranking, rank
from fitcheck.predict.advice.results import Advice, LargestContext, Speculation
from fitcheck.predict.advice.trials import Trials
from fitcheck.predict.advice.workers import open_workers
from fitcheck.predict.forecast import card_name_notes
from fitcheck.predict.setup import Setup
from fitcheck.units import MIB


def advise(
    request: Request, setup: Setup, depth: int | None = None, min_tps: float | None = None
) -> Advice:
    """Options are compared at `depth`: by default, half of one chat's context."""
    hardware, host = setup.hardware(request), setup.host(request)
    request, placed, notes = _starting_point(request, depth)
    ranked_depth = placed[1].sequence_context // 2 if depth is None else depth
    trials = Trials(request, placed, hardware, host, ranked_depth)
    given = trials.given  # now, since it may need the engine, which a worker is about to take
    with open_workers(trials, setup) as workers:
        keeping = workers.start(lambda each: _keeping(each, min_tps))  # the longest comes first
        on_card = workers.start(_on_card)
        switched = workers.start(Trials.speculation)
        ranking = rank(trials, workers, with_stock_order=depth is not None)
        notes += card_name_notes(option.plan for option in (given, *ranking.options))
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
            notes=[*notes, *setup.notes()],
        )


def _starting_point(request: Request, depth: int | None) -> tuple[Request, Placed, list[str]]:
    """The command line as --fit would place it, with a context and a margin that hold."""
    notes = []
    if flags := placement_flags(request.line):
        notes.append(f"Advice lets --fit place the model, so it leaves out {' and '.join(flags)}.")
    request = request.changed(request.line.without(*PLACEMENT_FLAGS))
    if request.settings.user_placed:
        raise BadInputError("llama.cpp's config.ini sets the placement, so --fit cannot advise")
    placed = place(request, trace=True)
    loaded = placed[1]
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
    if request.is_builtin:
        notes.append("A built-in model is a header without weights: put your own file after -m.")
    return request, placed, notes


def _margins_with_loras(request: Request, loaded: Inspection) -> str:
    size_bytes = lora_bytes(request, loaded).total()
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
    loaded = trials.placed[1]
    contexts = [Contexts(trials).on_card()]
    lean = ["-np", "1"] * (loaded.slots > 1)
    lean += [flag for change in changes.q8_cache(loaded) for flag in change.flags]
    if lean and not contexts[0].is_trained_limit:
        with suppress(FitcheckError):  # not every model takes a q8_0 cache
            contexts.append(Contexts(trials, lean).on_card())
    return contexts


def _keeping(trials: Trials, min_tps: float | None) -> list[LargestContext]:
    if min_tps is None:
        return []
    return [Contexts(trials).keeping(min_tps)]
