"""Fitting a machine's rates to timings. A side that the timings say nothing about stays nominal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fitcheck.speed.coefficients import FITTED, Coefficients
from fitcheck.speed.hardware import RATES, RATES_OF, TEXT_RATES, Factor, Hardware
from fitcheck.speed.model import prefill_tps, token_seconds
from fitcheck.speed.work import Work

# How far a timing is trusted, as a share of itself. Prefill is modelled more coarsely.
_GENERATION_NOISE = 0.03
_PREFILL_NOISE = 0.1
# How far all of a machine's rates may be off together, and all those of its host or its card.
_MACHINE_SPREAD = 0.5
_SIDE_SPREAD = 0.3
_HOST_RATES = RATES_OF["ram"] + RATES_OF["threads"]
_SIDES = np.array(
    [rate if rate in TEXT_RATES else "host" if rate in _HOST_RATES else "card" for rate in RATES]
)
_STEPS = 40
_MAX_STEP = 0.25
_NUDGE = 1e-3

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Observation:
    work: Work
    depth: int
    tg: float
    pp: float | None = None
    threads: int | None = None  # where they are not the machine's
    is_host_share: bool = False  # timed on the idle card, so only the host's work took time
    coefficients: Coefficients = FITTED

    def token_s(self, hardware: Hardware, depth: int) -> float:
        parts = token_seconds(
            self.work, hardware.with_threads(self.threads), depth, self.coefficients
        )
        return parts.host + self.coefficients.batch_s if self.is_host_share else sum(parts)

    def predicted_tg(self, hardware: Hardware) -> float:
        return 1 / self.token_s(hardware, self.depth)

    def predicted_pp(self, hardware: Hardware) -> float:
        return prefill_tps(
            self.work, hardware.with_threads(self.threads), self.depth, self.coefficients
        )


def calibrate(hardware: Hardware, observations: Sequence[Observation]) -> Hardware:
    """The most probable rates, each held near nominal by its spread: Gauss-Newton on logarithms."""
    spreads = np.array([hardware.factor(rate).spread for rate in RATES])
    to_deviations = np.linalg.inv(np.linalg.cholesky(_covariance(spreads)))

    def scaled(logs: Vector) -> Hardware:
        factors = zip(RATES, np.exp(logs).tolist(), strict=True)
        return hardware.calibrated({rate: Factor(value, 0) for rate, value in factors})

    noises = [_GENERATION_NOISE] * len(observations)
    noises += [_PREFILL_NOISE for seen in observations if seen.pp]

    def misses(logs: Vector) -> Vector:
        errors = log_errors(scaled(logs), observations) / noises
        return np.concatenate([to_deviations @ logs, errors])

    logs: Vector = np.zeros(len(RATES))
    for _ in range(_STEPS):
        now, slopes = slopes_at(misses, logs)
        step = np.linalg.lstsq(slopes, -now, rcond=None)[0]
        logs = logs + step * _MAX_STEP / max(np.abs(step).max(), _MAX_STEP)
        if np.abs(step).max() < _NUDGE:
            break

    # A rate's spread with the others held: the timings fix what the rates come to together.
    evidence = np.linalg.norm(slopes[len(RATES) :], axis=0)
    narrowed = 1 / np.hypot(evidence, 1 / spreads)
    timed_sides = set(_SIDES[evidence > 0])
    return hardware.calibrated(
        {
            rate: Factor(float(f"{math.exp(logs[i]):.4g}"), round(float(narrowed[i]), 4))
            for i, rate in enumerate(RATES)
            if _SIDES[i] in timed_sides
        }
    )


def _covariance(spreads: Vector) -> Vector:
    """A machine that is slow at one thing is likely slow at the rest, above all on that side."""
    shared = _MACHINE_SPREAD**2 + (_SIDES[:, None] == _SIDES) * _SIDE_SPREAD**2
    is_of_machine = ~np.isin(RATES, TEXT_RATES)
    covariance: Vector = np.diag(spreads**2) + shared * np.outer(is_of_machine, is_of_machine)
    return covariance


def log_errors(hardware: Hardware, observations: Sequence[Observation]) -> Vector:
    """Of generation for each observation, then of prefill for those that have it."""
    ratios = [seen.predicted_tg(hardware) / seen.tg for seen in observations]
    ratios += [seen.predicted_pp(hardware) / seen.pp for seen in observations if seen.pp]
    return np.log(ratios)


def slopes_at(function: Callable[[Vector], Vector], point: Vector) -> tuple[Vector, Vector]:
    """The function's values, and a column of their slopes for each of its arguments."""
    now = function(point)
    nudged = [function(point + nudge) for nudge in np.eye(len(point)) * _NUDGE]
    return now, (np.array(nudged) - now).T / _NUDGE
