"""The few lines in which `serve` says what it has decided."""

from collections.abc import Iterator
from dataclasses import replace

from fitcheck.base.units import to_mib
from fitcheck.changes.text import context_cut, figure, listed
from fitcheck.changes.trials import AS_GIVEN, Trial, Trials
from fitcheck.fit.kernels import kernel_notes
from fitcheck.fit.ram import RamUse
from fitcheck.fit.spare_cards import too_full
from fitcheck.flags.command_line import CommandLine
from fitcheck.models.sources import Source
from fitcheck.programs.builds import lacks_architecture


def decision_lines(
    best: Trial,
    trials: Trials,
    given: CommandLine,
    added: CommandLine,
    ram: RamUse,
    *,
    is_fixed: bool,
) -> list[str]:
    """`is_fixed` means that the command states the placement, in place of the server's --fit."""
    return [
        *_change_lines(best, trials, added, is_fixed=is_fixed),
        *_lending_lines(best, trials),
        *_speed_lines(best, trials),
        *_warnings(best, given, ram),
    ]


def _change_lines(
    best: Trial, trials: Trials, added: CommandLine, *, is_fixed: bool
) -> Iterator[str]:
    ours = trials.baseline.ours
    changes = [change.text_with_flags for change in trials.in_order(best.changes - {AS_GIVEN})]
    if AS_GIVEN not in best.changes:
        changes += [f"leaving out {card.name}, which is full" for card in too_full(ours.loaded)]
    changes += ["a placement in place of --fit's"] if is_fixed else []
    if changes:
        named = CommandLine.parse([word for change in best.changes for word in change.flags])
        rest = added.without(*(each.flag for each in named.arguments)).arguments
        # The patterns of -ot fill lines, and --dry-run shows them.
        flags = " ".join("-ot ..." if a.is_any(["-ot"]) else " ".join(a.words) for a in rest)
        yield f"Changes: {listed(changes)}.{flags and f' That also takes {flags}.'}"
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
        yield f"No lending: {best.loan.obstacle}. `fitcheck plan` shows what would help."


def _speed_lines(trial: Trial, trials: Trials) -> Iterator[str]:
    """Beside stock's, where that starts and differs."""
    baseline, ends = trials.baseline, (0, trial.placed.chat_tokens)
    if _lacking(trial) or not (trial.starts and trial.placed.line.writes_text):
        return
    traced = replace(trials, depths=ends).priced(trial.placed, baseline.is_patched)
    empty, full = (figure(traced.speed(depth).tg) for depth in ends)
    line = f"Predicted: {empty} tokens/s with the context empty, {full} at {ends[-1]:,} tokens"
    if assumed := list(trial.assumptions):
        line += f", if {listed(assumed)}"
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
    for file in _lacking(trial):
        yield f"Warning: {file.label} {file.lack}, so the server cannot load it."
    yield from _ram_warning(ram)
    yield from kernel_notes(placed.line, placed.placement)
    bin_dir, header = placed.request.rig.bin_dir, placed.request.header
    if bin_dir and lacks_architecture(bin_dir, str(header.metadata["general.architecture"])):
        yield "Warning: your build is older than this model's architecture. Update llama.cpp."


def _lacking(trial: Trial) -> list[Source]:
    return trial.placed.request.sources.lacking(trial.placed.line)


def _ram_warning(ram: RamUse) -> Iterator[str]:
    if not (missing_bytes := ram.excess_bytes):
        return
    past_chats = (
        f"the server's cache of past chats ({to_mib(ram.prompt_cache_bytes):,.0f} MiB when full)"
    )
    if ram.left_bytes < 0:
        cause, missing_bytes = "the model's load beside the system", -ram.left_bytes
    elif missing_bytes <= ram.prompt_cache_bytes:
        cause = past_chats
    else:
        cause = "a long chat's context checkpoints"
        cause += f" and {past_chats}" if ram.prompt_cache_bytes else ""
    remedy = f"{' '.join(ram.flags)} would fit" if ram.flags else "`fitcheck advise` may help"
    yield (
        f"Warning: the RAM cannot hold {cause}. That needs {to_mib(missing_bytes):,.0f} MiB more "
        f"than the {to_mib(ram.installed_bytes):,.0f} MiB here. {remedy}."
    )
