"""Made-up timings, whose answers are known."""

from fitcheck.timing.results import Arm, Method, Platform, Results, Sample


def timed_arm(name, ms_by_depth, vram_mib=1000, drafted=0, args=(), stage=1):
    """`ms_by_depth` has a token's time in each pass."""
    samples = [
        Sample(index, depth, ms, prefill_token_ms=ms / 100, drafted=drafted)
        for depth, passes_ms in ms_by_depth.items()
        for index, ms in enumerate(passes_ms)
    ]
    depths = list(ms_by_depth)
    return Arm(name, list(args), 4096, 2000, vram_mib, True, stage, 0, 0, 0, "", depths, samples)


def results_of(arms, model="m", kind="depth", label="measured", levers=()):
    return Results(
        kind=kind,
        label=label,
        model=model,
        weights="generated",
        date="",
        request=[],
        machine=Platform("a CPU", 2, 8, "a card", "", ""),
        method=Method(3, 8, 64),
        arms=arms,
        levers=list(levers),
    )
