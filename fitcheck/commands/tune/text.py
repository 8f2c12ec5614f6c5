"""A tuning run as tables."""

from collections.abc import Iterator

from msgspec.structs import replace

from fitcheck.base.sections import Section
from fitcheck.commands.tune.tuner import SWEEPS, arms_of, turn_s, verdict, winner
from fitcheck.timing.results import Arm, Results, Sweep
from fitcheck.timing.text import (
    caption,
    caveats,
    is_host_share,
    phases_of,
    speed,
    spread_text,
    unit,
)
from fitcheck.timing.timer import turns

_STEADY_RATIO = 1.25  # of a setting's slowest pass to its fastest
_RULE = (
    "* won its sweep, and the next starts from it. A setting replaces the one before it only if "
    "its slowest pass beats that one's fastest; ~ marks those within noise of the winner."
)


def in_order(results: Results, sweep: Sweep) -> list[Arm]:
    """By the value that the sweep varies, after --fit's own placement."""

    def value(arm: Arm) -> tuple[int, int, int]:
        assert arm.setting
        count = arm.setting.cpu_layers
        return arm.setting.ubatch, arm.setting.threads, -1 if count is None else count

    return sorted(arms_of(results, sweep), key=value)


def why_untimed(arm: Arm) -> str:
    if arm.failure:
        return "failed"
    if arm.depths:
        return "unfinished"
    return "ruled out: RAM" if arm.fits else "ruled out: VRAM"


def tuning_sections(results: Results) -> list[Section]:
    assert results.tuning
    headings = [
        "Setting",
        "MiB left free",
        "MiB on the CPU",
        *(f"{phase.capitalize()}, {unit(results)}" for phase in phases_of(results)),
        "Turn, host s" if is_host_share(results) else "Turn, s",
    ]
    rows: list[list[str]] = []
    for sweep in SWEEPS[:-1]:
        best = winner(results, sweep)
        arms = in_order(results, sweep)
        rows += [[]] if rows and arms else []
        rows += [_row(results, arm, _mark(results, arm, best)) for arm in arms]
    turn = (
        f"A turn reads {results.method.prefill_tokens:,} tokens, to a depth of "
        f"{results.tuning.depth:,}, and writes {results.tuning.reply_tokens:,}. Memory is planned."
    )
    sweeps = Section(
        f"{results.model}: the placement, then threads, then -ub",
        caption(results),
        headings,
        [row or [""] * len(headings) for row in rows],
        [turn, _RULE, *_unsteady(results), *caveats(results)],
    )
    machine = results.tuning.second_build or results.machine
    confirmation = Section(
        f"A fresh run on {'the second build, ' if results.tuning.second_build else ''}"
        f"llama.cpp {machine.build}",
        caption(replace(results, machine=machine)),
        headings,
        [_row(results, arm) for arm in arms_of(results, "confirmation")],
        [_conclusion(results)],
    )
    return [
        sweeps,
        confirmation if confirmation.rows else Section("No result", _conclusion(results)),
    ]


def _unsteady(results: Results) -> Iterator[str]:
    times = [seconds for arm in results.arms if (seconds := turn_s(results, arm))]
    if (widest := max((s.high / s.low for s in times), default=1)) > _STEADY_RATIO:
        yield (
            f"Warning: passes of one setting differ by a factor of up to {widest:.1f}, which hides "
            "real differences. Close other programs, and measure again with another --out."
        )


def _mark(results: Results, arm: Arm, best: Arm | None) -> str:
    ours, theirs = turn_s(results, arm), best and turn_s(results, best)
    return " *" if arm is best else " ~" if ours and theirs and ours.overlaps(theirs) else ""


def _row(results: Results, arm: Arm, mark: str = "") -> list[str]:
    planned = [f"{arm.free_mib - arm.vram_mib:,.0f}", f"{arm.cpu_weights_mib:,.0f}"]
    if not (seconds := turn_s(results, arm)):
        return [arm.name, *planned, *("-" for _ in phases_of(results)), why_untimed(arm)]
    speeds = [speed(results, arm, arm.depths[0], phase) for phase in phases_of(results)]
    return [arm.name + mark, *planned, *map(spread_text, (*speeds, seconds))]


def _conclusion(results: Results) -> str:
    if any(turns(results.arms, results.method.passes)):
        return "Not confirmed yet."
    times = [s.median for a in arms_of(results, "confirmation") if (s := turn_s(results, a))]
    ratio = f"{times[0] / times[-1]:.2f} times as fast as yours" if times else ""
    return {
        "faster": f"Confirmed: the tuned settings are {ratio}.",
        "within noise": f"The tuned settings are {ratio}, which is within noise.",
        "slower": f"Not confirmed: the tuned settings are {ratio}. Keep yours.",
        "unchanged": "Nothing beat your settings beyond noise.",
        "yours fails": "The tuned settings run, and yours do not fit.",
        "failed": "No setting could be confirmed. Lower -c, or check -fitt with fitcheck headroom.",
    }[verdict(results)]
