"""Time `plan` and `serve` for the 27B against stock's fit, and watch memory. Run it alone."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

from fitcheck import find_model
from fitcheck.base.units import MIB

MODEL = "qwen3.8-27b-ud-q4_k_m"
CARD = ["--vram", "15500MiB"]
CONTEXT = ["-c", "61440"]
FITCHECK = [sys.executable, "-P", "-m", "fitcheck"]
PASSES = 5


def wall_s(command: list[str], **variables: str) -> float:
    start_s = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, env=os.environ | variables)
    return time.perf_counter() - start_s


def peak_mib(command: list[str]) -> float:
    """The resident memory of the command and its workers together."""
    peak_bytes = 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
            time.sleep(0.005)
    return peak_bytes / MIB


def stocks_fit(args: list[str]) -> list[str]:
    return [*FITCHECK, "exec", *CARD, "llama-fit-params", *args, "--fit-order", "layers"]


def time_serve() -> None:
    """--dry-run does all that `serve` does before the server starts."""
    args = ["-m", str(find_model(MODEL, vocabulary=True)), *CONTEXT]
    serve = [*FITCHECK, "serve", "--dry-run", *CARD, *args]
    passes_s = []
    for _ in range(PASSES):
        with tempfile.TemporaryDirectory() as cache:
            first_s, again_s = (wall_s(serve, FITCHECK_CACHE=cache) for _ in range(2))
        passes_s.append((first_s, again_s, wall_s(stocks_fit(args))))
    first_s, again_s, stock_s = map(statistics.median, zip(*passes_s, strict=True))
    print(
        f"serve: first start {first_s:.2f} s, remembered {again_s:.2f} s; stock's fit "
        f"{stock_s:.2f} s; ratios {first_s / stock_s:.2f} and {again_s / stock_s:.2f}"
    )


def time_plan() -> None:
    for name, vocabulary in {"built in": False, "full-size vocabulary": True}.items():
        args = ["-m", str(find_model(MODEL, vocabulary=vocabulary)), *CONTEXT]
        plan = [*FITCHECK, "plan", *CARD, *args]
        stock = stocks_fit(args)
        plan_mib = peak_mib(plan)  # also the warm-up
        passes_s = [(wall_s(plan), wall_s(stock)) for _ in range(PASSES)]
        plan_s, stock_s = map(statistics.median, zip(*passes_s, strict=True))
        print(
            f"{name}: plan {plan_s:.2f} s in {plan_mib:.0f} MiB; "
            f"stock's fit {stock_s:.2f} s; ratio {plan_s / stock_s:.2f}"
        )


if __name__ == "__main__":
    time_plan()
    time_serve()
