"""What the speed model knows of ggml's tensor types."""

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
