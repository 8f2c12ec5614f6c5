"""What the speed model knows of ggml's tensor types."""

from bisect import bisect_left
from functools import cache
from typing import NamedTuple


class TensorType(NamedTuple):
    bits: float  # a weight
    core_speed: float  # weights a second on one core, where Q4_K is 1


# Timed by `fitcheck calibrate --types` on an AMD EPYC (Zen 3, AVX2).
TENSOR_TYPES = {
    "q4_K": TensorType(4.5, 1.00),
    "q8_0": TensorType(8.5, 0.58),
    "q6_K": TensorType(6.562, 0.76),
    "q5_K": TensorType(5.5, 0.78),
    "q3_K": TensorType(3.438, 1.01),
    "q2_K": TensorType(2.625, 1.52),
    "q4_0": TensorType(4.5, 0.81),
    "q4_1": TensorType(5, 0.75),
    "q5_0": TensorType(5.5, 0.60),
    "q5_1": TensorType(6, 0.58),
    "iq4_xs": TensorType(4.25, 0.82),
    "iq4_nl": TensorType(4.5, 0.77),
    "iq3_s": TensorType(3.438, 0.32),
    "iq3_xxs": TensorType(3.062, 0.38),
    "iq2_s": TensorType(2.562, 0.54),
    "iq2_xs": TensorType(2.312, 0.60),
    "iq2_xxs": TensorType(2.062, 0.47),
    "iq1_s": TensorType(1.562, 0.52),
    "iq1_m": TensorType(1.75, 0.47),
    "mxfp4": TensorType(4.25, 0.79),
    "f16": TensorType(16, 0.34),
    "bf16": TensorType(16, 0.30),
}
_UNTIMED = {"f32": TensorType(32, 0.17)}  # as many bytes a second as F16
_UNKNOWN = TensorType(8, 0.6)


def tensor_type(name: str) -> TensorType:
    return TENSOR_TYPES.get(name) or _UNTIMED.get(name, _UNKNOWN)


# Milliseconds for one 5120 x 17408 matrix from RAM on one such core: charts/kernel/zen3.csv.
_TIMED_TOKENS = (1, 2, 4, 8, 16, 31)
_GGML_MS: dict[str, tuple[float, ...]] = {
    "q4_K": (4.49, 7.2, 12.9, 34.4, 33.9, 60.7),
    "q8_0": (7.1, 7.4, 12, 21.6, 40.6, 79.3),
    "q6_K": (5.87, 9.99, 16.1, 48, 53.7, 80.9),
    "q5_K": (5.89, 10.3, 18.8, 37, 37.6, 61.8),
    "q3_K": (4.27, 8.03, 15.4, 44.2, 44.8, 76.8),
    "q2_K": (2.94, 5.53, 10.8, 35.9, 35.5, 62),
    "q4_0": (5.52, 8.65, 13.8, 25.9, 49.5, 96),
    "iq4_xs": (4.92, 9.26, 17.6, 40.7, 39.8, 68.8),
    "iq4_nl": (5.24, 8.61, 14.9, 29.2, 59.2, 106),
    "iq3_s": (12.9, 25.1, 49.9, 50.7, 50.8, 76.5),
    "iq3_xxs": (10.5, 20.4, 40, 50.5, 50.1, 91.9),
    "iq2_s": (6.74, 13.3, 26.5, 47.9, 49.8, 81.1),
    "iq2_xs": (7.73, 15.4, 30.7, 49.9, 50.1, 75.8),
    "iq2_xxs": (6.99, 13.8, 27.5, 51, 49.9, 79.4),
    "mxfp4": (5.17, 9.97, 19.6, 39, 76.9, 149),
}
_FEW_MS: dict[str, tuple[float, ...]] = {
    "q4_K": (3.23, 4.04, 5.72, 9.28, 16.9, 34),
    "q8_0": (6.51, 6.18, 8.28, 14.3, 26.9, 56.2),
    "q6_K": (5.08, 5.79, 8.31, 12.2, 21.9, 43.9),
    "q5_K": (4.05, 4.98, 7.04, 10.8, 18.1, 35.7),
    "q3_K": (3.96, 5.07, 7.33, 11.7, 20.1, 40),
    "q2_K": (2.93, 4.23, 6.5, 11, 20.6, 41),
    "q4_0": (3.74, 4.2, 5.39, 8.72, 16.6, 33.3),
    "iq4_xs": (3.91, 5.1, 7.83, 13.9, 26.2, 55.6),
    "iq4_nl": (3.63, 5.01, 7.88, 14.6, 26.9, 55.8),
    "iq3_s": (8.96, 9.86, 11.4, 14.9, 23, 38.5),
    "iq3_xxs": (8.67, 9.79, 11.8, 15.7, 23.6, 41.7),
    "iq2_s": (6.34, 7.57, 10.2, 15.4, 26, 50.3),
    "iq2_xs": (6.76, 8.35, 10.9, 15.8, 26.2, 49.1),
    "iq2_xxs": (5.93, 6.99, 9, 13.7, 22.1, 42.5),
    "mxfp4": (3.23, 4.32, 5.89, 9.51, 17.2, 33.9),
}


@cache
def batch_time(name: str, tokens: float, *, has_few_kernel: bool) -> float | None:
    """A core's time for a batch, where ggml's for one token is 1. None for an untimed type."""
    if name not in _GGML_MS:
        return None
    times_ms = (_FEW_MS if has_few_kernel and tokens <= _TIMED_TOKENS[-1] else _GGML_MS)[name]
    # On the line through the two counts around it, or else through the last two.
    above = min(bisect_left(_TIMED_TOKENS, tokens, lo=1), len(_TIMED_TOKENS) - 1)
    fewer, more = _TIMED_TOKENS[above - 1 : above + 1]
    low_ms, high_ms = times_ms[above - 1 : above + 1]
    return (low_ms + (high_ms - low_ms) * (tokens - fewer) / (more - fewer)) / _GGML_MS[name][0]
