"""A plan's predicted speed as text."""

from collections.abc import Iterator

from rich.console import Console

from fitcheck.predict.forecast import PredictedPlan
from fitcheck.predict.hardware import Hardware, Part
from fitcheck.predict.model import Speed
from fitcheck.report.console import table

_LEVEL = 1.1  # a smaller lead is within the model's error
_FLAGS: dict[Part, str] = {"gpu": "--gpu", "ram": "--ram", "threads": "--threads", "pcie": "--pcie"}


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
