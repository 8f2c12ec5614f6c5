"""Pictures of saved results. Nothing here runs a model."""

import io
import re
import textwrap
from collections.abc import Iterator, Sequence

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter

from fitcheck.base.turn import AGENT_STEP
from fitcheck.commands.tune.text import in_order, why_untimed
from fitcheck.commands.tune.tuner import SWEEPS, winner
from fitcheck.timing.results import LEND, MTP, STOCK, Arm, Results, Sweep
from fitcheck.timing.summary import Phase, Spread, costs, crossover_depth, lever_name, stock_for
from fitcheck.timing.text import (
    STEP_TITLE,
    arm_name,
    caption,
    figure_text,
    is_host_share,
    phases_of,
    speed,
    unit,
)

_OURS, _LEND, _STOCK, _NEUTRAL = "#0072b2", "#009e73", "#d55e00", "#8a8a8a"
_CURVES = (LEND, "ffn", STOCK)
_PLAIN_NAMES = {
    LEND: "fitcheck",
    "ffn": "fitcheck without lending",
    STOCK: "stock llama.cpp",
    "pr-ladder": "an earlier proposal (PR 29027)",
}
_HOST_STEP_TITLE = (
    f"the CPU's part of an agent's step, which writes {AGENT_STEP.reply_tokens} tokens\n"
    "The card's part is left out, and with it nearly all reading of the prompt"
)
_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.prop_cycle": "cycler(color=['#cc79a7', '#e69f00', '#56b4e9', 'k'])",  # for other arms
    "grid.alpha": 0.3,
    "legend.frameon": False,
    "text.parse_math": False,  # a file's name may hold a dollar sign
}
_MARKS = {
    "#": ("on the card", "#dddddd"),
    "f": ("FFN on the CPU", "#56b4e9"),
    "w": ("other weights too", _OURS),
    ".": ("layer and its cache on the CPU", _STOCK),
}
_WINNER, _OTHER = "#0072b2", "#bbbbbb"


def pictures(results: Results) -> dict[str, bytes]:
    """PNG files by the suffix of their names. A table says all there is about memory."""
    with mpl.rc_context(_STYLE):  # type: ignore[arg-type]
        return {suffix: as_png(figure) for suffix, figure in figures(results)}


def as_png(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110, metadata={"Software": None})
    return file.getvalue()


def figures(results: Results) -> Iterator[tuple[str, Figure]]:
    if results.kind == "map" and results.arms:
        yield "", _placement_map(results)
    elif not any(arm.samples for arm in results.arms):
        return
    elif results.kind == "tune":
        yield "", draw_sweeps(results)
    elif results.kind == "cost":
        yield "", _costs(results)
    else:
        yield "", _curves(results)
        if results.kind == "depth" and len({arm.base_name for arm in results.arms} - {LEND}) > 2:
            yield "-orders", _orders(results)
        if results.kind == "depth" and results.times_step:
            yield "-step", _step(results)


def _frame(results: Results, title: str, panels: int) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(10, 4.8), layout="constrained")
    figure.suptitle(f"{results.model}: {title}", fontweight="bold")
    figure.supxlabel(textwrap.fill(caption(results), 150), fontsize="small", color="#444444")
    return figure, [figure.add_subplot(1, panels, index + 1) for index in range(panels)]


def _colour(name: str) -> str | None:
    colours = {"ffn": _OURS, LEND: _LEND, STOCK: _STOCK, "pr-ladder": _NEUTRAL}
    return colours.get(name.removesuffix(f"+{MTP}"))


def _axis_label(results: Results, phase: Phase = "generation") -> str:
    is_time = phase == "step" or is_host_share(results)
    return f"{unit(results, phase)}, {'lower' if is_time else 'higher'} is better"


def _bars(axes: Axes, bars: Sequence[tuple[str, Spread, str]]) -> None:
    for row, (_, spread, colour) in enumerate(bars):
        whiskers = [[spread.median - spread.low], [spread.high - spread.median]]
        drawn = axes.barh(row, spread.median, xerr=whiskers, color=colour, capsize=3, height=0.6)
        axes.bar_label(drawn, [f"{spread.median:,.1f}"], padding=4, fontsize="small")
    axes.set_yticks(range(len(bars)), [name for name, _, _ in bars])
    axes.invert_yaxis()
    axes.margins(x=0.12)
    axes.grid(axis="x")


def _costs(results: Results) -> Figure:
    figure, (axes,) = _frame(results, "what a MiB of freed VRAM costs", 1)
    bars, published = [], []
    for cost in sorted(costs(results), key=lambda cost: cost.lever.stage):
        if cost.us_per_token_mib:
            lever = cost.lever
            colour = _STOCK if lever.stage == 5 else _OURS
            bars.append((f"{lever_name(lever)}  [{lever.stage}]", cost.us_per_token_mib, colour))
            published.append([float(x) for x in re.findall(r"\d+(?:\.\d+)?", lever.published)])
    _bars(axes, bars)
    for row, values in enumerate(published):
        axes.plot(values, [row + 0.42] * len(values), "^-", color="black", markersize=4)
    axes.plot([], "^-", color="black", markersize=4, label="published: PR 29027, another machine")
    axes.legend(loc="upper right")
    axes.set_xlabel("µs per token per MiB, lower is better; [stage of the ladder]")
    return figure


def _curves(results: Results) -> Figure:
    by_depth = results.kind == "depth"
    title = "speed as the cache fills" if by_depth else "speed with the context full, refitted"
    phases = phases_of(results)
    figure, panels = _frame(results, title, len(phases))
    names = list(dict.fromkeys(arm.name for arm in results.arms))
    if by_depth and {"ffn", STOCK} <= set(names):
        names = [name for name in _CURVES if name in names]  # the others have a chart of their own
    for axes, phase in zip(panels, phases, strict=True):
        for name in names:
            _curve(axes, results, [arm for arm in results.arms if arm.name == name], phase)
        _finish_curves(axes, results, phase.capitalize(), phase)
    for arm in results.arms:
        stock = stock_for(results, arm)
        if by_depth and arm.name == "ffn" and stock and (depth := crossover_depth(arm, stock)):
            label = f"ffn overtakes stock at {round(depth, -2):,}"
            panels[0].axvline(depth, color=_NEUTRAL, linestyle=":", label=label)
    panels[0].legend()
    return figure


def _step(results: Results) -> Figure:
    """The arms that add MTP get a panel of their own, on the same scale."""
    groups = [[arm for arm in results.arms if arm.adds_mtp == mtp] for mtp in (False, True)]
    titles = ["Without MTP", "With MTP, which drafts tokens ahead"] if all(groups) else [""]
    is_share = is_host_share(results)
    figure, panels = _frame(results, _HOST_STEP_TITLE if is_share else STEP_TITLE, len(titles))
    for axes, title, arms in zip(panels, titles, filter(None, groups), strict=True):
        for arm in arms:
            _curve(axes, results, [arm], "step", plain_name(arm))
        _finish_curves(axes, results, title, "step")
        axes.set_xlabel("length of the chat, in tokens")
        axes.set_ylabel(f"seconds{' on the CPU' if is_share else ''}, lower is better")
        if axes.lines:
            axes.legend(loc="upper left")
    top = max(axes.get_ylim()[1] for axes in panels)
    for axes in panels:
        axes.set_ylim(0, top)
    return figure


def plain_name(arm: Arm) -> str:
    """For a reader who knows none of the arms' names. MTP is in the panel's title."""
    base, *suffixes = arm.name.split("+")
    return ", ".join([_PLAIN_NAMES.get(base, base), *(each for each in suffixes if each != MTP)])


def _finish_curves(axes: Axes, results: Results, title: str, phase: Phase) -> None:
    axes.set(title=title, ylabel=_axis_label(results, phase))
    axes.set_xlabel("tokens in the cache" if results.kind == "depth" else "context size, in tokens")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: f"{tokens / 1000:g}k"))
    axes.set_xlim(left=0)
    axes.set_ylim(0, axes.get_ylim()[1] * 1.08)
    axes.grid()


def _curve(
    axes: Axes, results: Results, arms: Sequence[Arm], phase: Phase, label: str = ""
) -> None:
    points = [
        (depth if results.kind == "depth" else arm.context, spread, arm)
        for arm in arms
        for depth in arm.depths
        if (spread := speed(results, arm, depth, phase))
    ]
    if not points:
        return
    tokens = [x for x, _, _ in points]
    medians = [spread.median for _, spread, _ in points]
    style, colour = "o--" if arms[0].adds_mtp else "o-", _colour(arms[0].name)
    (line,) = axes.plot(tokens, medians, style, color=colour, label=label or arm_name(arms[0]))
    lows, highs = [s.low for _, s, _ in points], [s.high for _, s, _ in points]
    axes.fill_between(tokens, lows, highs, color=line.get_color(), alpha=0.2, linewidth=0)
    if results.kind == "context" and arms[0].name == "ffn" and phase == "generation":
        last_by_stage = {arm.stage: (x, spread.median) for x, spread, arm in points}
        for stage, point in last_by_stage.items():
            text = f"{f'stage {stage}' if stage else 'fits whole'} up to here"
            axes.annotate(text, point, (0, 10), textcoords="offset points", ha="right")


def _orders(results: Results) -> Figure:
    figure, panels = _frame(results, "generation under each order, at equal VRAM", 2)
    depths = sorted({depth for arm in results.arms for depth in arm.depths})
    for axes, depth in zip(panels, (depths[0], depths[-1]), strict=True):
        bars = [
            (arm_name(arm), spread, _colour(arm.name) or _NEUTRAL)
            for arm in results.arms
            if (spread := speed(results, arm, depth, "generation"))
        ]
        _bars(axes, bars)
        axes.set(title=f"{depth:,} tokens in the cache", xlabel=_axis_label(results))
    return figure


def _placement_map(results: Results) -> Figure:
    names = list(dict.fromkeys(arm.name for arm in results.arms))
    title = f"where each layer goes as VRAM shrinks, context {results.arms[0].context:,}"
    figure, panels = _frame(results, title, len(names))
    colours = ListedColormap([colour for _, colour in _MARKS.values()])
    codes = {mark: code for code, mark in enumerate(_MARKS)} | {"k": 3}
    for axes, name in zip(panels, names, strict=True):
        arms = [arm for arm in results.arms if arm.name == name]
        rows = [[codes.get(mark, 0) for mark in arm.layer_map.replace(" ", "")] for arm in arms]
        free_gib = [arm.free_mib / 1024 for arm in arms]
        axes.pcolormesh(range(len(rows[0])), free_gib, rows, cmap=colours, vmin=0, vmax=3)
        axes.set(title=arm_name(arms[0]), ylabel="free VRAM, GiB")
        axes.set_xlabel("layer; the last column is the output tensor")
    handles = [Patch(color=colour, label=label) for label, colour in _MARKS.values()]
    figure.legend(handles=handles, loc="outside right center", fontsize="small")
    return figure


def draw_sweeps(results: Results) -> Figure:
    assert results.tuning
    moved = "--n-cpu-moe" if results.tuning.has_experts else "FFNs on the CPU"
    titles = {"placement": f"1. {moved}", "threads": "2. threads", "ubatch": "3. -ub"}
    sweeps = [sweep for sweep in SWEEPS[:-1] if in_order(results, sweep)]
    phases = phases_of(results)
    figure = Figure(figsize=(10, 2 + 2 * len(phases)), layout="constrained")
    better = "lower" if is_host_share(results) else "higher"
    figure.suptitle(f"{results.model}: tuning, {better} is better", fontweight="bold")
    footer = (
        f"Blue: chosen, by the time to read {results.method.prefill_tokens:,} tokens and write "
        f"{results.tuning.reply_tokens:,}. A change must win beyond noise.\n"
    )
    figure.supxlabel(footer + textwrap.fill(caption(results), 135), fontsize="small")
    widths = [len(in_order(results, sweep)) for sweep in sweeps]
    rows = figure.subplots(
        len(phases), len(sweeps), sharey="row", width_ratios=widths, squeeze=False
    )
    for phase, panels in zip(phases, rows, strict=True):
        for sweep, axes in zip(sweeps, panels, strict=True):
            _sweep_panel(axes, results, sweep, phase)
            axes.set_title(titles[sweep] if phase == phases[0] else "")
        panels[0].set_ylabel(f"{phase.capitalize()}\n{unit(results)}")
    return figure


def _sweep_panel(axes: Axes, results: Results, sweep: Sweep, phase: Phase) -> None:
    arms, best = in_order(results, sweep), winner(results, sweep)
    for x, arm in enumerate(arms):
        spread = arm.depths and not arm.failure and speed(results, arm, arm.depths[0], phase)
        if not spread:
            where = axes.get_xaxis_transform()
            axes.text(x, 0.04, why_untimed(arm), transform=where, rotation=90, ha="center")
            continue
        whiskers = [[spread.median - spread.low], [spread.high - spread.median]]
        colour = _WINNER if arm is best else _OTHER
        bar = axes.bar(x, spread.median, yerr=whiskers, color=colour, capsize=3, width=0.6)
        axes.bar_label(bar, [figure_text(spread.median)], padding=2, fontsize="small")
    values = [next((w for w in arm.name.split() if w.isdigit()), arm.name) for arm in arms]
    axes.set_xticks(range(len(arms)), values)
    axes.set_xlim(-0.6, len(arms) - 0.4)
    axes.margins(y=0.15)
    axes.grid(axis="y")
