"""A plan as text: its verdict, memory, predicted speed, diagnosis and commands."""

from collections.abc import Iterator

from rich.console import Console
from rich.table import Table

from fitcheck.base.console import ToCommand, print_notes, table
from fitcheck.changes.search import THRESHOLD
from fitcheck.changes.text import card_lines, figure, generation_with_range, hardware_lines
from fitcheck.commands.plan.forecast import PredictedPlan
from fitcheck.commands.plan.opening import opening, speeds_text, way_text
from fitcheck.commands.plan.remedies import Diagnosis, LentTier
from fitcheck.fit.placement import DeviceUse, Placement, layer_map
from fitcheck.flags.table import PATCHED_ONLY_FLAGS

_LEGEND = {
    "#": "on the card",
    "f": "FFN weights on the CPU",
    "w": "other weights too",
    "k": "cache on the CPU",
    ".": "layer and cache on the CPU",
}


def print_plan(plan: PredictedPlan, out: Console, command: ToCommand) -> None:
    """The verdict, the detail, then the commands. Scripts read the last line."""
    columns: dict[str, Placement] = {"stock": plan.stock, f"fitcheck ({plan.order})": plan}
    if plan.order == "user":
        columns = {"your flags": plan}
    tiers = plan.lending.tiers if plan.lending else []
    if plan.offers and plan.offers[-1].plan.devices != plan.devices:
        columns["on offer"], tiers = plan.offers[-1].plan, plan.offers[-1].tiers

    first, *others = opening(plan)
    out.print(first, style="bold green" if plan.is_yes else "bold red", soft_wrap=True)
    out.print(*others, "", *card_lines(plan), sep="\n", soft_wrap=True)
    out.print(_memory_table(plan, columns, tiers))
    out.print("", *_layer_maps(columns), "", sep="\n", soft_wrap=True)
    if plan.now or plan.is_yes:  # what cannot start has no speed to tabulate
        _print_prediction(plan, out)
        is_tabulated = plan.offers and plan.lending and plan.offers[-1].args == plan.lending.args
        if "on offer" in columns and not is_tabulated:
            out.print("These speeds are without the offer, whose own are above.", soft_wrap=True)
    out.print(*hardware_lines(plan.prediction.hardware), sep="\n", soft_wrap=True)
    print_notes(plan.notes, out)
    corrected = plan.diagnosis.corrected
    ends_with_plan = plan.fits and not corrected
    if ends_with_plan:
        print_diagnosis(plan.diagnosis, out, command)

    commands = {}
    for offer in plan.offers:
        if not offer.needs_patches and offer.args != (corrected or plan).args:
            commands["The command on offer, for any llama-server"] = offer.args
        elif offer.needs_patches and plan.build_lends is not False:
            commands["The command on offer, for a patched llama-server"] = offer.args
    if plan.is_yes or not corrected:
        whose = "Your own placement" if plan.order == "user" else "The plan"
        is_patched = any(word in PATCHED_ONLY_FLAGS for word in plan.args)
        build = "a patched llama-server" if is_patched else "any llama-server, patched or not"
        commands[f"{whose}, on {build}"] = plan.args
    for heading, args in commands.items():
        out.print(f"\n{heading}:", command(args), sep="\n", soft_wrap=True)
    if not ends_with_plan:
        print_diagnosis(plan.diagnosis, out, command)


def unwritten_offers(plan: PredictedPlan) -> Iterator[str]:
    """Notes for an export, which holds the plan and not the faster command for the same build."""
    written = plan.diagnosis.corrected or plan
    for offer in plan.offers:
        if offer.needs_patches == plan.now_is_patched and offer.args != written.args:
            yield (
                f"A faster command is on offer, by {offer.change}: "
                f"{speeds_text(offer.predicted, offer.gains)}, predicted. "
                "`fitcheck advise --to` writes the fastest that loses nothing."
            )


def print_beside_export(plan: PredictedPlan, out: Console, command: ToCommand) -> None:
    print_notes(list(unwritten_offers(plan)), out)
    print_diagnosis(plan.diagnosis, out, command)


def print_diagnosis(diagnosis: Diagnosis, out: Console, command: ToCommand) -> None:
    if not diagnosis.problems:
        return
    out.print()
    for problem in diagnosis.problems:
        out.print(f"Problem: {problem.message}", style="yellow", soft_wrap=True)
    for way in diagnosis.ways_out:
        speeds = speeds_text(way.predicted)
        out.print(f"A way out: {way_text(way)} ({way.price}): {speeds}.", soft_wrap=True)
    if not (corrected := diagnosis.corrected):
        tried = f" Tried in vain: {', '.join(diagnosis.tried)}." if diagnosis.tried else ""
        out.print(f"\nNo correction was found.{tried}", soft_wrap=True)
        return
    out.print(f"\nCorrected: {'; '.join(corrected.changes)}.", soft_wrap=True)
    out.print(
        f"It fits with a context of {corrected.context:,}, and "
        f"{corrected.cpu_weights_mib:,.0f} MiB of weights and "
        f"{corrected.cpu_kv_mib:,.0f} MiB of KV cache on the CPU (planned): "
        f"{speeds_text(corrected.predicted)} (predicted).",
        soft_wrap=True,
    )
    for problem in corrected.unsolved:
        out.print(f"Still: {problem.message}", style="yellow", soft_wrap=True)
    out.print("\n" + command(corrected.args), soft_wrap=True)


def _memory_table(plan: Placement, columns: dict[str, Placement], tiers: list[LentTier]) -> Table:
    """What is lent is that of the last column, to one chat, on a patched build."""
    ends = {"lent, context empty": tiers[0], "lent, full": tiers[-1]} if tiers else {}
    result = table("MiB, planned", *columns, *ends)

    def add(heading: str, sizes_mib: list[float | None]) -> None:
        result.add_row(heading, *("" if size is None else f"{size:,.0f}" for size in sizes_mib))

    placements = list(columns.values())
    for card in plan.devices:
        uses = [next((d for d in each.devices if d.name == card.name), None) for each in placements]
        lent = [_lent_mib(tier, card.name) for tier in ends.values()]
        parts = [_parts_mib(use) if use else {} for use in uses]
        add(f"{card.name} in all", [use.total_mib if use else None for use in uses])
        for name in _parts_mib(card):
            if any(sizes_mib := [each.get(name) for each in (*parts, *lent)]):
                add(f"  {name}", sizes_mib)
    add("Host in all", [placement.host_mib for placement in placements])
    on_cpu_mib = placements[-1].cpu_weights_mib
    left_mib = [max(0, on_cpu_mib - tier.lent_mib) for tier in ends.values()]
    add("  weights on the CPU", [*(each.cpu_weights_mib for each in placements), *left_mib])
    add("  KV cache on the CPU", [placement.cpu_kv_mib for placement in placements])
    return result


def _parts_mib(use: DeviceUse) -> dict[str, float]:
    return {
        "weights": use.weights_mib,
        "KV cache": round(use.cache_mib - use.state_mib, 1),
        "slots' state": use.state_mib,
        "compute": use.compute_mib,
        "draft or MTP": use.draft_mib,
        "projector": use.projector_mib,
        "room left": use.free_mib - use.margin_mib - use.total_mib,
    }


def _lent_mib(tier: LentTier, card: str) -> dict[str, float]:
    parts = [part for part in tier.parts if part.device == card]
    return {
        "KV cache": sum(part.cache_mib for part in parts),
        "slots' state": sum(part.state_mib for part in parts),
    }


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


def _print_prediction(plan: PredictedPlan, out: Console) -> None:
    prediction = plan.prediction
    curves = {"stock": prediction.stock, "fitcheck": plan.predicted}
    if prediction.stock == plan.predicted:
        curves = {"stock" if plan.lending else "": plan.predicted}
    if plan.lending:
        curves["lending"] = plan.lending.predicted
    speeds = table(f"Tokens/s, {prediction.label}", *(name or "generation" for name in curves))
    for row in zip(*curves.values(), strict=True):
        speeds.add_row(f"at depth {row[0].depth:,}", *map(generation_with_range, row))
    for end in (0, -1):
        prefills = (figure(curve[end].pp) for curve in curves.values())
        speeds.add_row(f"prefill at {plan.predicted[end].depth:,}", *prefills)
    out.print(speeds)
    out.print()
    for line in _conclusions(plan):
        out.print(line, soft_wrap=True)


def _conclusions(plan: PredictedPlan) -> Iterator[str]:
    prediction = plan.prediction
    if prediction.choice:
        yield prediction.choice.reason
    if prediction.stock == plan.predicted:
        return
    is_level = plan.predicted[0].tg < THRESHOLD * prediction.stock[0].tg
    if prediction.crossover_depth is None:
        yield "Stock is predicted to be no slower with the context full: see --fit-order layers."
    elif prediction.crossover_depth == 0 and is_level:
        yield "The two start about level, and fitcheck gets ahead as the cache fills."
    elif prediction.crossover_depth == 0:
        yield "fitcheck is predicted to generate faster than stock at every depth."
    else:
        depth = int(float(f"{prediction.crossover_depth:.2g}"))
        unlent = " than fitcheck without lending" if plan.lending else ""
        yield f"They cross at about {depth:,} tokens: before that, stock is faster{unlent}."
