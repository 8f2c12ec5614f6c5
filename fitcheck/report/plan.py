"""A plan as text: its memory, its predicted speed and its diagnosis."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from fitcheck.features.plan.correction import Diagnosis
from fitcheck.features.plan.forecast import PredictedPlan
from fitcheck.features.plan.planner import Plan
from fitcheck.planning.placement import Placement, layer_map
from fitcheck.report.console import ToCommand, table
from fitcheck.speed.hardware import Hardware, Part
from fitcheck.speed.model import Speed

_LEGEND = {
    "#": "on the card",
    "f": "FFN weights on the CPU",
    "w": "other weights too",
    "k": "cache on the CPU",
    ".": "layer and cache on the CPU",
}
_PARTS = {
    "weights": "weights_mib",
    "cache": "cache_mib",
    "compute": "compute_mib",
    "draft or MTP": "draft_mib",
    "projector": "projector_mib",
}

_LEVEL = 1.1  # a smaller lead is within the model's error
_FLAGS: dict[Part, str] = {"gpu": "--gpu", "ram": "--ram", "threads": "--threads", "pcie": "--pcie"}


def print_plan(plan: Plan, out: Console, command: ToCommand) -> None:
    columns: dict[str, Placement] = {"stock": plan.stock, f"fitcheck ({plan.order})": plan}
    if plan.order == "user":
        columns = {"your flags": plan}

    out.print(f"{plan.model}, context {plan.context:,}", style="bold", soft_wrap=True)
    for line in card_lines(plan):
        out.print(line, soft_wrap=True)
    out.print()
    out.print(_memory_table(plan, columns))
    out.print()
    for line in _layer_maps(columns):
        out.print(line, soft_wrap=True)
    out.print()
    if isinstance(plan, PredictedPlan):
        print_prediction(plan, out)
        out.print()
    out.print(verdict(plan), style="green" if plan.fits else "red", soft_wrap=True)
    print_notes(plan.notes, out)
    diagnosis = plan.diagnosis if isinstance(plan, PredictedPlan) else Diagnosis([], None)
    if isinstance(plan, PredictedPlan) and plan.lending:
        out.print("\nWith lending, on a patched llama-server:\n")
        out.print(command(plan.lending.args), soft_wrap=True)
    if plan.fits or not diagnosis.corrected:
        out.print("\nThe same placement on any llama-server, patched or not:\n")
        out.print(command(plan.args), soft_wrap=True)
    print_diagnosis(diagnosis, out, command)


def print_notes(notes: list[str], out: Console) -> None:
    for note in notes:
        out.print(f"Note: {note}", soft_wrap=True)


def print_diagnosis(diagnosis: Diagnosis, out: Console, command: ToCommand) -> None:
    if not diagnosis.problems:
        return
    out.print()
    for problem in diagnosis.problems:
        out.print(f"Problem: {problem.message}", style="yellow", soft_wrap=True)
    if not (corrected := diagnosis.corrected):
        out.print("\nNo other placement mends this. `fitcheck advise` tries smaller quants too.")
        return
    out.print(f"\nCorrected: {'; '.join(corrected.changes)}.", soft_wrap=True)
    out.print(
        f"It fits with a context of {corrected.context:,}, and "
        f"{corrected.cpu_weights_mib:,.0f} MiB of weights and "
        f"{corrected.cpu_kv_mib:,.0f} MiB of KV cache on the CPU (planned).",
        soft_wrap=True,
    )
    for problem in corrected.unsolved:
        out.print(f"Still: {problem.message}", style="yellow", soft_wrap=True)
    out.print("\n" + command(corrected.args), soft_wrap=True)


def card_lines(placement: Placement) -> Iterator[str]:
    for card in placement.devices:
        yield (
            f"{card.name} ({card.description}): "
            f"{card.free_mib:,.0f} MiB free, margin {card.margin_mib:,.0f} MiB"
        )


def verdict(plan: Placement) -> str:
    if not plan.fits:
        return "Does not fit: " + "; ".join(
            f"{card.name} is {card.missing_mib:,} MiB short, "
            f"counting its margin of {card.margin_mib:,.0f} MiB (--fit-target)"
            for card in plan.devices
            if card.missing_mib
        )
    if plan.stage == 0 and not plan.cpu_kv_mib:
        return "Fits, with nothing moved to the CPU."
    if plan.cpu_kv_mib:
        return f"Fits, with {plan.cpu_kv_mib:,.0f} MiB of KV cache on the CPU."
    return "Fits, with no KV cache on the CPU."


def _memory_table(plan: Plan, columns: dict[str, Placement]) -> Table:
    result = table(f"MiB, {plan.label}", *columns)

    def add(heading: str, sizes_mib: list[float]) -> None:
        result.add_row(heading, *(f"{size_mib:,.0f}" for size_mib in sizes_mib))

    placements = list(columns.values())
    for index, card in enumerate(plan.devices):
        uses = [placement.devices[index] for placement in placements]
        add(f"{card.name} in all", [use.total_mib for use in uses])
        for heading, field in _PARTS.items():
            if any(sizes_mib := [getattr(use, field) for use in uses]):
                add(f"  {heading}", sizes_mib)
        add("  room left", [use.free_mib - use.margin_mib - use.total_mib for use in uses])
    add("Host in all", [placement.host_mib for placement in placements])
    add("  weights on the CPU", [placement.cpu_weights_mib for placement in placements])
    add("  KV cache on the CPU", [placement.cpu_kv_mib for placement in placements])
    return result


def _layer_maps(columns: dict[str, Placement]) -> Iterator[str]:
    maps = {name.split(" (")[0]: layer_map(placement) for name, placement in columns.items()}
    marks = "".join(maps.values())
    legend = [f"{mark} {meaning}" for mark, meaning in _LEGEND.items() if mark in marks]
    if "0" in marks or "1" in marks:
        legend.insert(0, "0, 1, ... on that card")
    yield "Layers, first to last, then the output:"
    for name, text in maps.items():
        yield f"{name:<10} {text}"
    yield " " * 11 + "   ".join(legend)


def print_prediction(plan: PredictedPlan, out: Console) -> None:
    prediction = plan.prediction
    curves = {"stock": prediction.stock, "fitcheck": plan.predicted}
    if prediction.stock == plan.predicted:
        curves = {"stock" if plan.lending else "": plan.predicted}
    if plan.lending:
        curves["lending"] = plan.lending.predicted
    # Side by side, three curves of both would not fit 80 columns.
    for phases in [["generation"], ["prefill"]] if len(curves) > 2 else [["generation", "prefill"]]:
        headings = [f"{phase}\n{name}".strip() for phase in phases for name in curves]
        speeds = table(f"Tokens/s, {prediction.label}", *headings)
        for row in zip(*curves.values(), strict=True):
            cells = [_cell(speed, phase) for phase in phases for speed in row]
            speeds.add_row(f"at depth {row[0].depth:,}", *cells)
        out.print(speeds)
        out.print()
    for line in [*_conclusions(plan), *_lending_lines(plan), *hardware_lines(prediction.hardware)]:
        out.print(line, soft_wrap=True)


def _cell(speed: Speed, phase: str) -> str:
    return generation_with_range(speed) if phase == "generation" else tokens_per_s(speed.pp)


def _lending_lines(plan: PredictedPlan) -> Iterator[str]:
    if plan.lending:
        first = plan.lending.tiers[0]
        pairs = zip(plan.lending.predicted, plan.prediction.stock, strict=True)
        gains = [ours.tg / stock.tg for ours, stock in pairs]
        yield (
            f"With lending, {first.lent_mib:,.0f} MiB of the CPU's weights run on the card up to "
            f"{first.cells:,} tokens (planned), and generation is predicted at {min(gains):.2f} "
            f"to {max(gains):.2f} times stock's."
        )


def tokens_per_s(value: float) -> str:
    return f"{value:,.{0 if value >= 20 else 1 if value >= 1 else 2}f}"


def generation_with_range(speed: Speed) -> str:
    low, high = map(tokens_per_s, speed.tg_range)
    return f"{tokens_per_s(speed.tg)} ({low}-{high})"


def hardware_lines(hardware: Hardware) -> Iterator[str]:
    """What a prediction stands on, and how to firm it up."""
    parts = hardware.describe()
    if stated := [text for part, text in parts.items() if part not in hardware.assumed]:
        calibrated = ", calibrated on this machine" if hardware.calibration else ""
        yield f"Predicted for {', '.join(stated)}{calibrated}."
    if hardware.assumed:
        assumed = ", ".join(parts[part] for part in hardware.assumed)
        flags = ", ".join(_FLAGS[part] for part in hardware.assumed)
        calibrate = "" if hardware.calibration else ", or run `fitcheck calibrate`"
        yield f"Assumed, as in a typical desktop: {assumed}. Pass {flags}{calibrate}."


def _conclusions(plan: PredictedPlan) -> Iterator[str]:
    prediction = plan.prediction
    if prediction.choice:
        yield prediction.choice.reason
    if prediction.stock == plan.predicted:
        return
    if prediction.crossover_depth is None:
        yield "Stock is predicted to be no slower with the context full: see --fit-order layers."
    elif prediction.crossover_depth == 0 and plan.predicted[0].tg < _LEVEL * prediction.stock[0].tg:
        yield "The two start about level, and fitcheck gets ahead as the cache fills."
    elif prediction.crossover_depth == 0:
        yield "fitcheck is predicted to generate faster than stock at every depth."
    else:
        depth = int(float(f"{prediction.crossover_depth:.2g}"))
        unlent = " than fitcheck without lending" if plan.lending else ""
        yield f"They cross at about {depth:,} tokens: before that, stock is faster{unlent}."
