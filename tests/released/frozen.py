"""How strictly each released field is held, and the results that were corrected since."""

import json

from fitcheck.speed.coefficients import FITTED
from tests.released.comparison import Rules, differences
from tests.released.samples import FIXTURES

_WORDING = (
    "*.notes",
    "*.change",
    "*.price",
    "*.rejected",
    "*.message",
    "*.changes",
    "*.reason",
    "*.detail",
    "*.stock_faults*.command",
    "*.failure",
    "*.out_of_memory",
)
_EFFORT = ("*test_loads",)
_PREDICTED = (
    "*.predicted",
    "*.prediction.stock",
    "*.choice.tg",
    "*.crossover_depth",
    "*.gain",
    "*.break_even",
)
_MACHINE = ("*.machine", "*.date", "*.build", "*.patches", "*.shells")
_TIMED = ("*.samples", "*.us_per_token_mib", "*.findings", "*.generation", "*].prefill")

# Beyond those, by fixture. "*" holds a whole document to its shape.
_SHAPE_ONLY = {
    # The RAM of the machine that runs the test.
    "api": ("*.host.free_bytes", "*.host.room_bytes", "*[CPU].free_bytes", "*[CPU].room_bytes"),
    "advice_format_1": (".contexts[min-tps*].*",),
    "validation_format_1": (
        "*error",
        "*.predicted_*",
        "*.uncalibrated_*",
        "*.rows_in_range",
        "*.calibration",
        "*.crossover_agrees",
        "*.named_correctly*",
    ),
    "plan_by_depth": ("*",),  # a prediction chooses its order
    "tune": (".arms", ".verdict", ".command"),
    "profile_format_1": ("*",),  # as `calibrate` prints it
}

# By fixture and path: the difference as the comparison words it. Give the reason above each.
CORRECTED: dict[str, dict[str, str]] = {
    # A profile's factors multiply the speed model's coefficients, which were refitted.
    # tests/speed/test_profile.py shows that it gives the same times.
    "plan_with_profile": {
        f".prediction.hardware.calibration.{rate}.value": f"{then!r} became {then * ratio!r}"
        for rate, then, ratio in (
            ("ram", 1.0, 0.85 / FITTED.ram_efficiency),
            ("core", 0.5063, 25e9 / FITTED.core_weights_per_s),
            ("attention", 0.6807, 9e9 / FITTED.core_attention_flops),
            ("deep_attention", 0.2993, 1.6e9 / FITTED.core_uncached_flops),
        )
    },
    # A virtual machine has only a share of its host's RAM bandwidth.
    "validation_format_1": {
        ".tables[NVIDIA H200, Intel(R) Xeon(R) Processor].hardware.ram_gb_s": "204.8 became 89.1"
    },
}


def rules_for(name):
    return Rules(
        shape_only=(
            *_WORDING,
            *_EFFORT,
            *_PREDICTED,
            *_MACHINE,
            *_TIMED,
            *_SHAPE_ONLY.get(name, ()),
        ),
        may_be_empty=("*crossover_depth", "*predicted_crossover", "*.shells", "*.us_per_token_mib"),
        any_keys=("*.rejected",),
        any_number=("*.median", "*.worst_logits_error"),
    )


def released(name):
    return json.loads((FIXTURES / f"{name}.json").read_text(encoding="utf-8"))


def broken(name, today):
    """Where `today` breaks with the fixture, beyond the listed corrections."""
    found = differences(released(name), today, rules_for(name))
    corrected = CORRECTED.get(name, {})
    undone = {path: "is as released again" for path in corrected if path not in found}
    return undone | {path: how for path, how in found.items() if corrected.get(path) != how}
