"""Fitting the model's coefficients to the timings of several machines at once."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from msgspec import structs

from fitcheck.speed.coefficients import GUESSED, Coefficients
from fitcheck.speed.fitting import Observation, Vector, log_errors, slopes_at
from fitcheck.speed.hardware import RATES, Factor, Hardware

_GUESS_SPREAD = 0.7  # a guess is good to a factor of 2
# What the model leaves unexplained in a row, even with its machine's own rates.
_GENERATION_SCATTER = 0.05
_PREFILL_SCATTER = 0.15
_DEGREES_OF_FREEDOM = 4  # of Student's t: a machine far from all others counts for less
_STEPS = 12
_MAX_STEP = 0.5
_SETTLED_STEP = 0.03


@dataclass(frozen=True)
class TimedMachine:
    hardware: Hardware  # as described, with no calibration
    observations: list[Observation]

    def under(self, coefficients: Coefficients) -> list[Observation]:
        return [replace(seen, coefficients=coefficients) for seen in self.observations]


def refit(machines: Sequence[TimedMachine]) -> Coefficients:
    """The most probable coefficients. Only `GUESSED` and these timings go in, never `FITTED`."""
    logs: Vector = np.zeros(len(structs.astuple(GUESSED)))
    for _ in range(_STEPS):
        step = _step(machines, logs)
        logs = logs + np.clip(step, -_MAX_STEP, _MAX_STEP)
        if np.abs(step).max() < _SETTLED_STEP:
            break
    return Coefficients(*(float(f"{value:.3g}") for value in structs.astuple(_scaled(logs))))


def _step(machines: Sequence[TimedMachine], start: Vector) -> Vector:
    """One of Gauss-Newton, with the weights that the errors at `start` give."""
    weights = [_weights(machine, _scaled(start)) for machine in machines]

    def misses(logs: Vector) -> Vector:
        coefficients = _scaled(logs)
        errors = (log_errors(each.hardware, each.under(coefficients)) for each in machines)
        weighted = (weight @ error for weight, error in zip(weights, errors, strict=True))
        return np.concatenate([logs / _GUESS_SPREAD, *weighted])

    now, slopes = slopes_at(misses, start)
    return np.linalg.lstsq(slopes, -now, rcond=None)[0].astype(np.float64)


def _scaled(logs: Vector) -> Coefficients:
    return Coefficients(*(np.array(structs.astuple(GUESSED)) * np.exp(logs)).tolist())


def _weights(machine: TimedMachine, coefficients: Coefficients) -> Vector:
    """A machine's rows err together, as its rates differ from nominal, so many count as few."""
    observations, nominal = machine.under(coefficients), machine.hardware

    def errors(deviations: Vector) -> Vector:
        factors = {
            rate: Factor(math.exp(deviation * nominal.factor(rate).spread), 0)
            for rate, deviation in zip(RATES, deviations.tolist(), strict=True)
        }
        return log_errors(nominal.calibrated(factors), observations)

    now, slopes = slopes_at(errors, np.zeros(len(RATES)))
    scatter = [_GENERATION_SCATTER] * len(observations)
    scatter += [_PREFILL_SCATTER] * (len(now) - len(observations))
    weights = np.linalg.inv(np.linalg.cholesky(slopes @ slopes.T + np.diag(scatter) ** 2))
    trust = (_DEGREES_OF_FREEDOM + len(now)) / (_DEGREES_OF_FREEDOM + np.sum((weights @ now) ** 2))
    trusted: Vector = weights * math.sqrt(min(1, trust))
    return trusted
