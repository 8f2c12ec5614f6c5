"""The fastest changes that lose nothing and leave each of the user's flags as it is."""

import os
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from fitcheck.base.errors import RefusedError
from fitcheck.base.turn import DEFAULT_DRAFTS
from fitcheck.changes import levers
from fitcheck.changes.baseline import Baseline
from fitcheck.changes.levers import Change
from fitcheck.changes.search import THRESHOLD, ChangeSearch
from fitcheck.changes.trials import Trial, Trials
from fitcheck.commands.serve.remembered import JITTER_BYTES, Decision, sizes_bytes
from fitcheck.commands.serve.text import decision_lines
from fitcheck.engine.installed import overlaid
from fitcheck.fit.placed import Placed, place, rooms_bytes
from fitcheck.fit.ram import RamUse
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.fit.spelling import with_layers_counted_as_before
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import FETCHING_FLAGS, PLACEMENT_FLAGS

# `lossless` goes by a change's costs, but some conveniences are the user's to give, such as slots.
_LEVERS = (
    *levers.FREE_LEVERS,
    *(levers.batch, levers.mtp, levers.fewer_cards, levers.moe_cache, levers.pinned_memory),
)
_OF_A_FIT = (*PLACEMENT_FLAGS, "-c", "--mmproj-ram")
# A trial has these. But `auto` knows better where lending pays, and the others lose something.
_NEVER_ADDED = ("--kv-lend", "--ctx-checkpoints", "--cache-ram")
_STOP_AUTO_LENDING = {  # as in the patches' common/kv-lend.cpp
    "GGML_CUDA_ENABLE_UNIFIED_MEMORY",
    "GGML_VK_ALLOW_SYSMEM_FALLBACK",
    "GGML_VK_PREFER_HOST_MEMORY",
}


def decide(rig: Rig, given: CommandLine, depth: int | None) -> Decision:
    with rig.engine() as engine:
        request = Request.read(engine, given, rig)
        baseline = Baseline.of(place(_with_lending_stated(request), trace=True), depth)
        trials = _trials_for(baseline, given)
        search = ChangeSearch(trials, baseline.turn, baseline.is_patched, precision=THRESHOLD)
        best = search.choice(_within_ram(search.lossless(), trials, given)) or trials.given
        fitted = _left_to_fit(best, trials, given)
        if not fitted and given.has(*PLACEMENT_FLAGS):
            best = fitted = trials.given
        chosen = fitted or best
        placed, ram = chosen.placed, _ram_of(chosen.placed, given)
        line = placed.request.line.without(*_OF_A_FIT) if fitted else placed.line
        if rig.counts_output_last:
            line = with_layers_counted_as_before(line, request.header.key("block_count"))
        added = CommandLine(
            tuple(each for each in line.arguments if not given.has(each.flag))
        ).without(*_NEVER_ADDED)
        login_file = request.sources.login_file
        return Decision(
            added=added.words,
            replaced=[f for f in FETCHING_FLAGS if given.has(f) and not request.line.has(f)],
            login_file=str(login_file) if login_file else None,
            lines=decision_lines(chosen, trials, given, added, ram, is_fixed=not fitted),
            files_bytes=sizes_bytes(request.settings),
            slack_bytes=JITTER_BYTES if fitted else _least_room_bytes(placed),
        )


def _with_lending_stated(request: Request) -> Request:
    """The flag tells the search that the build is patched, and what its default comes to."""
    rig = request.rig
    if rig.can_lend is False or request.line.has("--kv-lend"):
        return request
    is_stopped = rig.integrated or _STOP_AUTO_LENDING & overlaid(os.environ, rig.variables).keys()
    return request.with_("--kv-lend", "off" if is_stopped else "auto")


def _trials_for(baseline: Baseline, given: CommandLine) -> Trials:
    """A model that fits, a placement of the user's, and a server that writes no text stay."""
    ours, start = baseline.ours, baseline.request.line
    is_placed = ours.request.settings.user_placed or given.has("-ts")
    loses_a_card = _overrides(given.only("-dev", "-mg", "-fitt"), ours.request.line, start)
    if ours.is_on_card or is_placed or loses_a_card or not given.writes_text:
        # The search does not move what a user has placed.
        settings = structs.replace(baseline.request.settings, user_placed=True)
        baseline = replace(baseline, request=replace(baseline.request, settings=settings))
    trials = Trials.of(baseline, _LEVERS)

    def is_allowed(change: Change) -> bool:
        assert ours.loaded.prefill
        if (change.drafts or 0) > DEFAULT_DRAFTS:
            return False  # more pay only where drafts are accepted as often as is assumed
        if change.place and given.has("--moe-cache-mib", *PLACEMENT_FLAGS):
            return False
        if ours.request.settings.projector and 0 < (change.batch or 0) < ours.loaded.prefill.tokens:
            return False  # some models must take a whole image in one batch
        if change.role == "adds" and RamUse.of(ours.request, ours.loaded).excess_bytes:
            return False  # pinned weights could not be paged out
        with suppress(RefusedError):
            return not _overrides(given, start, trials.changed([change]).line)
        return False

    return replace(trials, levers=[list(filter(is_allowed, lever)) for lever in trials.levers])


def _overrides(given: CommandLine, before: CommandLine, after: CommandLine) -> bool:
    flags = (argument.flag for argument in given.inherited + given.arguments)
    return any(before.only(flag) != after.only(flag) for flag in flags)


def _within_ram(found: list[Trial], trials: Trials, given: CommandLine) -> list[Trial]:
    """No change may be the reason why the server outgrows the RAM."""
    if _ram_of(trials.given.placed, given).excess_bytes:
        return found
    return [trial for trial in found if not _ram_of(trial.placed, given).excess_bytes]


def _ram_of(placed: Placed, given: CommandLine) -> RamUse:
    line = placed.line.without(*_NEVER_ADDED).plus(*given.only(*_NEVER_ADDED).words)
    return RamUse.of(replace(placed.request, line=line), placed.loaded)


def _left_to_fit(best: Trial, trials: Trials, given: CommandLine) -> Trial | None:
    """The same changes under the server's own --fit, if that is about as fast."""
    baseline, rig = trials.baseline, trials.baseline.request.rig
    if not baseline.is_placeable:
        return best
    # Another build's --fit goes by its real free memory, and may be older than ours or absent.
    if rig.bin_dir and (rig.stated.vram or not baseline.is_patched):
        return None
    if any(change.place for change in best.changes):
        return None
    own = baseline.ours.request
    flags = best.placed.request.line.without(*_OF_A_FIT, *_NEVER_ADDED)
    words = [word for each in flags.arguments if not own.line.has(each.flag) for word in each.words]
    words += [word for each in best.changes if each.order for word in ("--fit-order", each.order)]
    placed = place(own.with_(*words), trace=True) if words else baseline.given
    fitted = trials.priced(placed, True, best.changes)
    rival = trials.given if given.has(*PLACEMENT_FLAGS) else best  # as with -fit on
    is_as_fast = fitted.seconds(baseline.turn) <= THRESHOLD * rival.seconds(baseline.turn)
    return fitted if (fitted.runs and is_as_fast) or not best.runs else None


def _least_room_bytes(placed: Placed) -> int:
    return max(0, min(JITTER_BYTES, *rooms_bytes(placed.request, placed.loaded)))
