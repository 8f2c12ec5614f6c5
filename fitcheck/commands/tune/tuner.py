"""Timing one sweep of settings after another, then the winner against the user's own."""

from dataclasses import replace
from typing import Literal, get_args

from msgspec import structs

from fitcheck.base.console import Progress
from fitcheck.base.errors import BadInputError
from fitcheck.base.needs import announce
from fitcheck.base.turn import Turn
from fitcheck.commands.tune.sweeps import Sweeps
from fitcheck.fit.request import Request
from fitcheck.fit.rig import Machine, Rig
from fitcheck.flags.command_line import CommandLine
from fitcheck.programs.server import ServerError
from fitcheck.timing.arms import command_for, trial_arm
from fitcheck.timing.campaign import Campaign, Question, label_of, machine_of
from fitcheck.timing.results import Arm, Results, Sweep, TunedSetting, Tuning
from fitcheck.timing.summary import Spread, time_ms
from fitcheck.timing.timer import full_depth, turns

SWEEPS: tuple[Sweep, ...] = get_args(Sweep)

# How the tuned settings did against the user's own, in the fresh run.
TuneVerdict = Literal["faster", "within noise", "slower", "unchanged", "yours fails", "failed"]


def tune(
    question: Question, turn: Turn, request: Request, confirm_bin: str | None, progress: Progress
) -> tuple[Results, list[str] | None]:
    """The results, resumed from their file if it holds some, and the command if it is confirmed."""
    second = _second_build(confirm_bin, request.rig) if confirm_bin else None
    with Campaign.open(question, request, progress) as campaign:
        return _tune(campaign, turn, second)


def _tune(campaign: Campaign, turn: Turn, second: Rig | None) -> tuple[Results, list[str] | None]:
    request, asked = campaign.request, campaign.results
    full = full_depth(trial_arm("", request)[0].context, asked.method)
    prompt_tokens = min(turn.prompt_tokens, full)
    sweeps = Sweeps(request, min(max(turn.depth, prompt_tokens), full), prompt_tokens)
    asked.method = structs.replace(asked.method, prefill_tokens=prompt_tokens)
    second_build = machine_of(replace(request, rig=second)) if second else None
    asked.tuning = Tuning(sweeps.depth, turn.reply_tokens, sweeps.has_experts, second_build)
    campaign.resume()

    results, best = campaign.results, sweeps.first
    if not arms_of(results, SWEEPS[-1]):
        announce(f"Tuning usually takes 35 to 50 starts of llama-server, in {len(SWEEPS)} rounds.")
    for sweep in SWEEPS:
        rig = second if second and sweep == "confirmation" else request.rig
        _drop_if_outdated(results, sweep, best)
        if not arms_of(results, sweep):
            campaign.progress(f"planning the {sweep} runs", 0, 1)
            # One card may be CUDA0 to one build and Vulkan0 to the other.
            names = dict(zip(request.rig.card_names, rig.card_names, strict=False))
            for arm in sweeps.arms(sweep, best):
                arm.args = CommandLine.parse(arm.args).with_card_names(names).words
                results.arms.append(arm)
            campaign.save()
        _finish(sweep, campaign, rig)
        if not ((won := winner(results, sweep)) and won.setting):
            break
        best = won.setting
    if verdict(results) in ("failed", "slower"):
        return results, None
    return results, command_for(replace(request, rig=rig), results.arms[-1].args)


def _drop_if_outdated(results: Results, sweep: Sweep, best: TunedSetting) -> None:
    """Where more passes have changed a winner, the later sweeps start from the new one."""
    if sweep != SWEEPS[0] and (arms := arms_of(results, sweep)):
        base = arms[-1 if sweep == "confirmation" else 0]
        if base.setting != structs.replace(best, sweep=sweep):
            del results.arms[results.arms.index(arms[0]) :]


def _finish(sweep: Sweep, campaign: Campaign, rig: Rig) -> None:
    """A crash is a result where other settings run; else a run could never get past it."""
    arms, passes = arms_of(campaign.results, sweep), campaign.results.method.passes
    while any(turns(arms, passes)):
        try:
            campaign.take_turns(rig, arms)
        except ServerError as error:
            if not any(arm.samples for arm in arms):
                raise
            next(turns(arms, passes))[1].failure = str(error.__cause__ or error)
            campaign.save()


def _second_build(bin_dir: str, first: Rig) -> Rig:
    """It runs the placements that were planned for the first."""
    try:
        second = Rig.of(Machine(llama_bin=bin_dir))
        is_alike = label_of(second) == label_of(first)
    except BadInputError as error:
        raise error.reworded(lambda text: text.replace("--llama-bin", "--confirm-bin")) from error
    if not is_alike:
        raise BadInputError(f"--confirm-bin runs on {second.gpu}, and the sweeps on {first.gpu}")
    return second


def arms_of(results: Results, sweep: Sweep) -> list[Arm]:
    return [arm for arm in results.arms if arm.setting and arm.setting.sweep == sweep]


def turn_s(results: Results, arm: Arm) -> Spread | None:
    """The time to read the prompt and write the reply. None until the arm has all its passes."""
    assert results.tuning
    depth, reply_tokens = results.tuning.depth, results.tuning.reply_tokens
    reading, writing = time_ms(arm, depth, "prefill"), time_ms(arm, depth)
    if not (reading and writing) or arm.failure or len(arm.samples) < results.method.passes:
        return None

    def seconds(read_ms: float, write_ms: float) -> float:
        return (results.method.prefill_tokens * read_ms + reply_tokens * write_ms) / 1000

    return Spread(
        seconds(reading.median, writing.median),
        seconds(reading.low, writing.low),
        seconds(reading.high, writing.high),
    )


def winner(results: Results, sweep: Sweep) -> Arm | None:
    """The fastest of the arms that beat the first beyond noise, or else the first."""
    arms = arms_of(results, sweep)
    timed = [(arm, seconds) for arm in arms if (seconds := turn_s(results, arm))]
    if timed and (to_beat := turn_s(results, arms[0])):
        timed = [(arm, s) for arm, s in timed if s.high < to_beat.low] or timed[:1]
    return min(timed, key=lambda pair: pair[1].median)[0] if timed else None


def verdict(results: Results) -> TuneVerdict:
    times = [turn_s(results, arm) for arm in arms_of(results, "confirmation")]
    if not times or not (tuned := times[-1]):
        return "failed"
    if len(times) == 1:
        return "unchanged"
    if not (yours := times[0]):
        return "yours fails"
    if tuned.overlaps(yours):
        return "within noise"
    return "faster" if tuned.median < yours.median else "slower"
