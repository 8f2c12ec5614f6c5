"""The phrases that `plan` and `advise` share."""

from collections.abc import Iterator, Sequence

from fitcheck.engine import Inspection
from fitcheck.fit.placement import Placement
from fitcheck.speed.hardware import Hardware, Part
from fitcheck.speed.model import Speed

_FLAGS: dict[Part, str] = {"gpu": "--gpu", "ram": "--ram", "threads": "--threads", "pcie": "--pcie"}


def figure(value: float) -> str:
    """Tokens/s or seconds, with no more digits than a prediction has."""
    return f"{value:,.{0 if value >= 20 else 1 if value >= 1 else 2}f}"


def listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(parts[:-1]), parts[-1]]))


def generation_with_range(speed: Speed) -> str:
    low, high = map(figure, speed.tg_range)
    return f"{figure(speed.tg)} ({low}-{high})"


def context_cut(loaded: Inspection) -> Iterator[str]:
    """For a command without -c."""
    if loaded.sequence_context < loaded.trained_context:
        yield (
            f"--fit cut the context from {loaded.trained_context:,} to "
            f"{loaded.sequence_context:,} tokens, as it does before moving any weight. "
            "Pass -c to choose it, such as -c 32k."
        )


def card_lines(placement: Placement) -> Iterator[str]:
    for card in placement.devices:
        yield (
            f"{card.name} ({card.description}): "
            f"{card.free_mib:,.0f} MiB free, margin {card.margin_mib:,.0f} MiB"
        )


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
