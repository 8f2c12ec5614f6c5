"""The fastest changes that lose nothing and leave each of the user's flags as it is."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from fitcheck.base.errors import RefusedError
from fitcheck.base.turn import DEFAULT_DRAFTS, MTP_ACCEPTANCE
from fitcheck.base.units import to_mib
from fitcheck.changes import levers
from fitcheck.changes.baseline import Baseline
from fitcheck.changes.levers import Change
from fitcheck.changes.search import THRESHOLD, ChangeSearch
from fitcheck.changes.text import context_cut, figure, listed
from fitcheck.changes.trials import AS_GIVEN, Trial, Trials
from fitcheck.commands.serve.remembered import JITTER_BYTES, Decision
from fitcheck.engine.installed import overlaid
from fitcheck.fit.placed import Placed, place, rooms_bytes
from fitcheck.fit.ram import RamUse
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Rig
from fitcheck.fit.spare_cards import too_full
from fitcheck.fit.spelling import with_layers_counted_as_before
from fitcheck.flags.command_line import CommandLine
from fitcheck.flags.table import FETCHING_FLAGS, PLACEMENT_FLAGS

_LEFT_TO_THE_USER = (levers.one_slot, levers.smaller_margin)
_COSTING = (levers.cache_type, levers.smaller_quant, levers.shorter_context, levers.second_card)
_LEVERS = [each for each in levers.LEVERS if each not in (*_LEFT_TO_THE_USER, *_COSTING)]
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
        chosen = (fitted or best).placed
        line = chosen.request.line.without(*_OF_A_FIT) if fitted else chosen.line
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
            lines=[
                *_change_lines(fitted or best, trials, is_fixed=not fitted),
                *_lending_lines(fitted or best, trials),
                *_speed_lines(fitted or best, trials),
                *_warnings(fitted or best, given),
            ],
            slack_bytes=JITTER_BYTES if fitted else _least_room_bytes(chosen),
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
    if ours.is_on_card or is_placed or loses_a_card or not _writes_text(given):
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


def _writes_text(line: CommandLine) -> bool:
    return not (line.is_on("--embedding") or line.is_on("--rerank"))


def _overrides(given: CommandLine, before: CommandLine, after: CommandLine) -> bool:
    flags = (argument.flag for argument in given.inherited + given.arguments)
    return any(before.only(flag) != after.only(flag) for flag in flags)


def _within_ram(found: list[Trial], trials: Trials, given: CommandLine) -> list[Trial]:
    """No change may be the reason why a long chat outgrows the RAM."""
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


def _change_lines(best: Trial, trials: Trials, *, is_fixed: bool) -> Iterator[str]:
    ours = trials.baseline.ours
    changes = [change.text_with_flags for change in trials.in_order(best.changes - {AS_GIVEN})]
    if AS_GIVEN not in best.changes:
        changes += [f"leaving out {card.name}, which is full" for card in too_full(ours.loaded)]
    changes += ["a placement in place of --fit's"] if is_fixed else []
    if changes:
        yield f"Changes: {listed(changes)}."
    elif not ours.loaded.cards:
        yield "No GPU is in use, so the model runs on the CPU, as given."
    elif ours.is_on_card:
        yield "The model fits whole, so it is served as given."
    elif ours.request.settings.user_placed:
        yield "Your flags set the placement, so the model is served as given."
    else:
        yield "No change would gain, so the model is served as given."


def _lending_lines(best: Trial, trials: Trials) -> Iterator[str]:
    ours = trials.baseline.ours
    if best.tiers:
        yield (
            f"Lending: the unused cache holds up to {to_mib(best.tiers[0].size_bytes):,.0f} MiB "
            "of the weights that do not fit the card."
        )
    elif not (ours.loaded.cards and best.runs) or best.placed.is_on_card:
        return
    elif not trials.baseline.is_patched:
        yield "No lending: your build lacks the patches. Without --llama-bin, fitcheck's own lends."
    elif best.loan and not any(change.place for change in best.changes):
        yield f"No lending: {best.loan.lending.obstacle}. `fitcheck plan` shows what would help."


def _speed_lines(trial: Trial, trials: Trials) -> Iterator[str]:
    """Beside stock's, where that starts and differs."""
    baseline, ends = trials.baseline, (0, trial.placed.chat_tokens)
    if not (trial.starts and _writes_text(trial.placed.line)):
        return
    traced = replace(trials, depths=ends).priced(trial.placed, baseline.is_patched)
    empty, full = (figure(traced.speed(depth).tg) for depth in ends)
    line = f"Predicted: {empty} tokens/s with the context empty, {full} at {ends[-1]:,} tokens"
    if trial.placed.request.speculation == "MTP":
        line += f", if {MTP_ACCEPTANCE:.0%} of MTP's drafts are accepted"
    stock = trials.priced(baseline.ours.stock, is_patched=False)
    is_split = stock.placed.loaded.cards and not stock.placed.is_on_card
    if is_split and stock.starts and stock.placed.chat_tokens == ends[-1]:
        empty, full = (figure(stock.speed(depth).tg) for depth in ends)
        line += f". Stock llama.cpp: {empty} and {full}"
    yield f"{line}."
    if baseline.hardware.assumed:
        yield "That assumes a typical desktop in part; `fitcheck calibrate` measures this one."


def _warnings(trial: Trial, given: CommandLine) -> Iterator[str]:
    placed = trial.placed
    if not given.has("-c", "--kv-unified-per-slot"):
        yield from context_cut(placed.loaded)
    if not placed.has_room:
        outcome = "takes some of its margin" if placed.loaded.is_held else "will run out of memory"
        yield f"Warning: this command {outcome}. `fitcheck plan` tells why, and how to mend it."
    ram = _ram_of(placed, given)
    if missing_bytes := ram.excess_bytes:
        remedy = f"{' '.join(ram.flags)} would fit" if ram.flags else "`fitcheck advise` may help"
        yield (
            f"Warning: the RAM cannot hold a long chat, which needs {to_mib(missing_bytes):,.0f} "
            f"MiB more than the {to_mib(ram.installed_bytes):,.0f} MiB here. {remedy}."
        )
