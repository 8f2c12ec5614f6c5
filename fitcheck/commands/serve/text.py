"""The few lines in which `serve` says what it has decided."""

from collections.abc import Iterator
from dataclasses import replace

from fitcheck.base.turn import MTP_ACCEPTANCE
from fitcheck.base.units import to_mib
from fitcheck.changes.text import context_cut, figure, listed
from fitcheck.changes.trials import AS_GIVEN, Trial, Trials
from fitcheck.fit.ram import RamUse
from fitcheck.fit.spare_cards import too_full
from fitcheck.flags.command_line import CommandLine


def decision_lines(
    best: Trial, trials: Trials, given: CommandLine, ram: RamUse, *, is_fixed: bool
) -> list[str]:
    """`is_fixed` means that the command states the placement, in place of the server's --fit."""
    return [
        *_change_lines(best, trials, is_fixed=is_fixed),
        *_lending_lines(best, trials),
        *_speed_lines(best, trials),
        *_warnings(best, given, ram),
    ]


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
    if not (trial.starts and trial.placed.line.writes_text):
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


def _warnings(trial: Trial, given: CommandLine, ram: RamUse) -> Iterator[str]:
    placed = trial.placed
    if not given.has("-c", "--kv-unified-per-slot"):
        yield from context_cut(placed.loaded)
    if not placed.has_room:
        outcome = "takes some of its margin" if placed.loaded.is_held else "will run out of memory"
        yield f"Warning: this command {outcome}. `fitcheck plan` tells why, and how to mend it."
    if missing_bytes := ram.excess_bytes:
        remedy = f"{' '.join(ram.flags)} would fit" if ram.flags else "`fitcheck advise` may help"
        yield (
            f"Warning: the RAM cannot hold a long chat, which needs {to_mib(missing_bytes):,.0f} "
            f"MiB more than the {to_mib(ram.installed_bytes):,.0f} MiB here. {remedy}."
        )
