"""A plan as text."""

import shlex
from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from fitcheck.planning import Placement, Plan
from fitcheck.planning.diagnosis import Diagnosis
from fitcheck.planning.placement import layer_map
from fitcheck.predict.forecast import PredictedPlan
from fitcheck.report.console import table
from fitcheck.report.prediction import print_prediction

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


def print_plan(plan: Plan, out: Console, program: str = "llama-server") -> None:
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
        out.print(shlex.join([program, *plan.lending.args]), soft_wrap=True)
    if plan.fits or not diagnosis.corrected:
        out.print("\nThe same placement on any llama-server, patched or not:\n")
        out.print(shlex.join([program, *plan.args]), soft_wrap=True)
    print_diagnosis(diagnosis, out, program)


def print_notes(notes: list[str], out: Console) -> None:
    for note in notes:
        out.print(f"Note: {note}", soft_wrap=True)


def print_diagnosis(diagnosis: Diagnosis, out: Console, program: str) -> None:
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
    out.print("\n" + shlex.join([program, *corrected.args]), soft_wrap=True)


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
