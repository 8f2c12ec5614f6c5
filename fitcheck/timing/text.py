"""Saved results as tables."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

from fitcheck.base.sections import Section
from fitcheck.base.turn import AGENT_STEP, CHECK_TOKENS, MTP_ACCEPTANCE, tokens_per_round
from fitcheck.timing.results import HOST_SHARE, STOCK, Arm, Results
from fitcheck.timing.summary import (
    OrderFinding,
    Phase,
    Spread,
    costs,
    crossover_depth,
    drafts_per_round,
    findings,
    ratio,
    stock_for,
    time_ms,
)

STEP_TITLE = (
    f"an agent's step ({AGENT_STEP.prompt_tokens} tokens read, {AGENT_STEP.reply_tokens} written)"
)
_HOST_SHARE_NOTE = (
    "The host's share prices the card, graph splits and the bus at nothing, and with them nearly "
    "all of prefill. It is no real machine's speed, and no ground for reordering the ladder."
)
_BUSY_SPREAD = 2
_NOISE_NOTE = "~ marks a difference within noise: the passes overlap. Try more --passes."


def is_host_share(results: Results) -> bool:
    return results.label == HOST_SHARE


def phases_of(results: Results) -> tuple[Phase, ...]:
    """Prefill runs on the card, so the host's share of it says nothing of its speed."""
    return ("generation",) if is_host_share(results) else ("generation", "prefill")


def arm_name(arm: Arm) -> str:
    return f"{arm.name} (stock)" if arm.base_name == STOCK else arm.name


def caption(results: Results) -> str:
    """The label and the hardware, which go with every table and chart."""
    machine = results.machine
    if results.label == "planned":
        return "planned: llama.cpp's own accounting on simulated cards"
    # tune varies the threads.
    threads = "" if results.kind == "tune" else f", {_counted(machine.threads, 'thread')}"
    parts = [f"{results.label}: {machine.gpu}", machine.cpu + threads]
    if results.kind != "cost" and results.arms:
        parts.append(f"{results.arms[0].free_mib:,.0f} MiB free")
        parts += _shared_setup(results.arms)
    parts.append(f"{results.weights} weights")
    if results.kind != "memory":
        parts.append(_method_text(results))
    if any(sample.drafted for arm in results.arms for sample in arm.samples):
        parts.append(f"each draft assumed accepted {MTP_ACCEPTANCE:.0%} of the time")
    return "; ".join(parts)


def _setup(arm: Arm) -> list[str]:
    """What sets it apart from one slot on one card."""
    parts = {
        f"{arm.cards} cards": arm.cards > 1,
        f"one chat on {arm.slots} slots": arm.slots > 1,
        "an idle projector": arm.has_projector,
    }
    return [part for part, applies in parts.items() if applies]


def _shared_setup(arms: Sequence[Arm]) -> list[str]:
    return [part for part in _setup(arms[0]) if all(part in _setup(arm) for arm in arms)]


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _method_text(results: Results) -> str:
    method = results.method
    text = f"median and range of {method.passes} passes"
    if method.one_start:
        text += " on one server"
    rounds = {sample.rounds for arm in results.arms for sample in arm.samples}
    if method.sample_s and len(rounds) > 1:
        text += f", of {min(rounds)} to {max(rounds)} tokens or rounds of drafts"
    else:
        text += f" of {_counted(max(rounds, default=0) or method.generated_tokens, 'token')}"
    return text


def unit(results: Results, phase: Phase = "generation") -> str:
    if phase == "step":
        return "host seconds" if is_host_share(results) else "seconds"
    return "host ms per token" if is_host_share(results) else "tokens/s"


def speed(results: Results, arm: Arm, depth: int, phase: Phase) -> Spread | None:
    """In `unit(results, phase)`. The host's share stays a time, lest it be taken for a speed."""
    ms = time_ms(arm, depth, phase)
    if ms and phase == "step":
        return Spread(ms.median / 1000, ms.low / 1000, ms.high / 1000)
    if ms is None or is_host_share(results):
        return ms
    return Spread(1000 / ms.median, 1000 / ms.high, 1000 / ms.low)


def sections(results: Results) -> list[Section]:
    if results.kind == "cost":
        return [_cost(results)]
    if results.kind == "memory":
        return [_memory(results)]
    if results.kind == "map":
        return [_map(results)]
    step = [_speeds(results, "step")] if results.times_step else []
    return [_placements(results), *step, *(_speeds(results, each) for each in phases_of(results))]


def figure_text(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def spread_text(spread: Spread | None) -> str:
    if spread is None:
        return "-"
    return f"{figure_text(spread.median)} ({figure_text(spread.low)} to {figure_text(spread.high)})"


def caveats(results: Results) -> Iterator[str]:
    for arm in results.arms:
        if arm.failure:
            yield f"{arm_name(arm)} failed: {arm.failure}"
    timed = [arm for arm in results.arms if not arm.failure]
    if any(len(arm.samples) < len(arm.depths) * results.method.passes for arm in timed):
        yield "This run is unfinished. The same command resumes it."
    spreads = [time_ms(arm, depth) for arm in timed for depth in arm.depths]
    if any(spread and spread.high > _BUSY_SPREAD * spread.low for spread in spreads):
        yield "Passes of one arm differ over twofold: the machine was busy. Measure again."
    drafts = {drafts_per_round(sample) for arm in results.arms for sample in arm.samples}
    for count in sorted(drafts - {0}):
        yield (
            f"A round of {count} drafts and their check is timed, and taken to yield "
            f"{tokens_per_round(count):.2f} tokens. That is assumed and not measured: each draft "
            f"is accepted {MTP_ACCEPTANCE:.0%} of the time if the one before it was."
        )
    if is_host_share(results):
        yield _HOST_SHARE_NOTE


def _cost(results: Results) -> Section:
    all_costs = costs(results)
    rows = [
        [
            cost.lever.name,
            str(cost.lever.stage),
            f"{cost.lever.depth:,}",
            f"{cost.freed_mib:,.0f}",
            spread_text(cost.us_per_token_mib),
            spread_text(cost.us_per_check_mib),
            cost.lever.published or "-",
        ]
        for cost in sorted(all_costs, key=lambda cost: cost.lever.stage)
    ]
    notes = list(_order_notes(findings(all_costs)))
    notes.append(f"A check is a batch of {CHECK_TOKENS} tokens, as when MTP's drafts are checked.")
    notes.append("Published: llama.cpp PR 29027, for Qwen3.8 27B UD-Q4_K_M at 60k context.")
    return Section(
        f"{results.model}: µs per token per MiB of VRAM freed, and per check",
        caption(results),
        ["Moved to the CPU", "Stage", "Depth", "MiB freed", "A token", "A check", "Published"],
        rows,
        [*notes, *caveats(results)],
    )


def _order_notes(found: list[OrderFinding]) -> Iterator[str]:
    counts = Counter(finding.verdict for finding in found)
    yield (
        f"Of {len(found)} pairs of levers, the costs support the ladder's order in "
        f"{counts['supported']} and contradict it in {counts['contradicted']}; "
        f"{counts['within noise']} are within noise."
    )
    for finding in found:
        if finding.verdict == "contradicted":
            yield f"Contradicted: {finding.earlier} moves first, and {finding.later} is cheaper."


def _placements(results: Results) -> Section:
    return Section(
        f"{results.model}: the placements compared",
        "planned, in MiB",
        ["Arm", "Context", "Stage", "VRAM", "Weights on the CPU", "KV cache on the CPU"],
        [
            [
                arm_name(arm) + ("" if arm.fits else " (over the target)"),
                f"{arm.context:,}",
                "-" if arm.base_name == STOCK else str(arm.stage),
                *(f"{mib:,.0f}" for mib in (arm.vram_mib, arm.cpu_weights_mib, arm.cpu_kv_mib)),
            ]
            for arm in results.arms
        ],
        list(_placement_notes(results.arms)),
    )


def _placement_notes(arms: Sequence[Arm]) -> Iterator[str]:
    for arm in arms:
        if arm.lent_mib:
            lent = f"{arm.lent_mib:,.0f} MiB of those run on the card"
            yield f"{arm.name}: with the cache empty, {lent}."
        if own := [part for part in _setup(arm) if part not in _shared_setup(arms)]:
            yield f"{arm.name} runs with {' and '.join(own)}."
    if names := dict.fromkeys(arm.name for arm in arms if arm.kernel_off):
        yield f"With ggml's CPU kernel, as in an unpatched build: {', '.join(names)}."


def _speeds(results: Results, phase: Phase) -> Section:
    """A row for each arm's name, a column for each depth, and each cell against stock's."""
    depths = sorted({depth for arm in results.arms for depth in arm.depths})
    cells: dict[str, dict[int, str]] = {arm_name(arm): {} for arm in results.arms}
    notes = []
    for arm in results.arms:
        stock = stock_for(results, arm)
        for depth in arm.depths:
            text = spread_text(speed(results, arm, depth, phase))
            if stock and (against := ratio(arm, stock, depth, phase)):
                text += f" {'~' if against.within_noise else ''}{against.times_as_fast:.2f}x"
            cells[arm_name(arm)][depth] = text
        if stock and stock.samples and arm.samples and results.kind == "depth":
            notes += [_crossover(arm, stock)] if phase == "generation" else []
    rows = [[name, *(row.get(depth, "-") for depth in depths)] for name, row in cells.items()]
    if any("~" in cell for row in rows for cell in row[1:]):
        notes.append(_NOISE_NOTE)
    if phase == "step":
        notes.append(f"The tokens that were timed are scaled to {AGENT_STEP.reply_tokens}.")
    what = STEP_TITLE if phase == "step" else phase
    view = "as the cache fills" if results.kind == "depth" else "refitted, with each context full"
    return Section(
        f"{results.model}: {what} {view}, in {unit(results, phase)} and times stock's speed",
        caption(results),
        ["Arm", *(f"Depth {depth:,}" for depth in depths)],
        rows,
        [*notes, *(caveats(results) if phase == phases_of(results)[-1] else [])],
    )


def _crossover(arm: Arm, stock: Arm) -> str:
    depth = crossover_depth(arm, stock)
    if depth is None:
        return f"{arm.name} is no faster than stock at the greatest depth measured."
    if depth == 0:
        return f"{arm.name} is faster than stock at every depth measured."
    return f"{arm.name} overtakes stock at a depth of about {round(depth, -2):,}."


def _memory(results: Results) -> Section:
    rows = [
        [
            arm_name(arm),
            *(f"{mib:,.0f}" for mib in (arm.free_mib, real.simulated_mib, arm.vram_mib)),
            *(f"{mib:,.0f}" for mib in (real.allocated_mib, real.taken_mib)),
            "yes" if real.same_placement else "no",
        ]
        for arm in results.arms
        if (real := arm.real_memory)
    ]
    return Section(
        f"{results.model}: planned against real memory, in MiB",
        caption(results),
        ["Arm", "Free", "Simulated plan", "Plan", "Allocated", "Taken", "Same flags as simulated"],
        rows,
        [
            "Allocated: llama.cpp's own buffers after a real load and one full batch. "
            "Taken: the fall in the card's free memory, which includes the driver's.",
            *caveats(results),
        ],
    )


def _map(results: Results) -> Section:
    """Only the cards at which an arm enters another stage; the chart shows them all."""
    by_arm = sorted(results.arms, key=lambda arm: arm.name)
    runs = itertools.groupby(by_arm, key=lambda arm: (arm.name, arm.stage))
    firsts = [next(run) for _, run in runs]
    return Section(
        f"{results.model}: placements as VRAM shrinks",
        caption(results),
        ["Arm", "Free MiB", "Stage", "KV cache on the CPU", "Layers"],
        [
            [arm_name(a), f"{a.free_mib:,.0f}", str(a.stage), f"{a.cpu_kv_mib:,.0f}", a.layer_map]
            for a in firsts
        ],
    )
