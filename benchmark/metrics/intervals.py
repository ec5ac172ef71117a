"""Estimates with 95% intervals, and the arithmetic that carries the intervals along."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]
Mask = NDArray[np.bool_]

DRAWS = 1000
TAIL = 0.025
NO_SPREAD = 1e-10  # below this, a spread is rounding error, which differs between machines
NO_NOISE = np.broadcast_to(0.0, DRAWS)


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, and the bootstrap draws that pair it with other estimates."""

    value: float
    lo: float = math.nan
    hi: float = math.nan
    noise: Floats = field(default_factory=lambda: NO_NOISE)  # each bootstrap draw minus the value

    def within(self, least: float, most: float = math.inf) -> "Estimate":
        value, lo, hi = (min(max(number, least), most) for number in (self.value, self.lo, self.hi))
        return Estimate(value, lo, hi, self.noise)

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.lo * factor, self.hi * factor, self.noise * factor)

    def moved_to(self, value: float) -> "Estimate":
        return Estimate(value, self.lo + value - self.value, self.hi + value - self.value, self.noise)


def exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


def target_weights(target: Codes, stands_for: Floats | None = None) -> Floats:
    """Weights of images that give the mean over targets of each target's own mean."""
    images = np.bincount(target, stands_for)
    return np.asarray((1 if stands_for is None else stands_for) / (images[target] * np.count_nonzero(images)))


def jeffreys(rate: float, images: float, tail: float = TAIL) -> tuple[float, float]:
    lo, hi = betaincinv(images * rate + 0.5, images * (1 - rate) + 0.5, [tail, 1 - tail])
    return min(lo, rate), max(hi, rate)


def spread(noise: Floats) -> float:
    return math.sqrt(noise @ noise / DRAWS)


def combine(function: Callable[..., Any], *parts: Estimate) -> Estimate:
    """A function of estimates, monotonic in each, by Zou and Donner's method of variance estimates recovery.

    Each part is moved to its own limits, and the effects are added with the correlations of the bootstrap draws.
    A part without variation, such as 0 of n, thus still widens the interval.
    """
    values = [part.value for part in parts]
    value = float(function(*values))
    effects = [
        [function(*values[:i], limit, *values[i + 1 :]) - value for limit in (part.lo, part.hi)]
        for i, part in enumerate(parts)
    ]
    return _recovered(value, parts, effects)


def _recovered(value: float, parts: Sequence[Estimate], effects: Sequence[Sequence[float]]) -> Estimate:
    """`effects` has, for each part, how far the value moves when that part goes to its lower and to its upper limit."""
    if any(math.isnan(part.lo) for part in parts):
        return Estimate(value)
    noise, fall, rise = (np.zeros(DRAWS) for _ in range(3))
    lone_fall = lone_rise = 0.0
    for part, (at_lo, at_hi) in zip(parts, effects, strict=True):
        down, up = min(at_lo, at_hi, 0), max(at_lo, at_hi, 0)
        if (size := spread(part.noise)) < NO_SPREAD:
            lone_fall, lone_rise = math.hypot(lone_fall, down), math.hypot(lone_rise, up)
        else:
            direction = part.noise * math.copysign(1 / size, at_hi - at_lo)
            fall += down * direction
            rise += up * direction
            noise += (at_hi - at_lo) / max(part.hi - part.lo, NO_SPREAD) * part.noise
    lo, hi = value - math.hypot(spread(fall), lone_fall), value + math.hypot(spread(rise), lone_rise)
    return Estimate(value, lo, hi, noise)


def difference(first: Estimate, second: Estimate) -> Estimate:
    return exactly(0) if first is second else combine(lambda a, b: a - b, first, second)


def average(parts: list[Estimate]) -> Estimate:
    values = [part.value for part in parts]
    effects = [((part.lo - part.value) / len(parts), (part.hi - part.value) / len(parts)) for part in parts]
    return _recovered(math.fsum(values) / len(values), parts, effects)


def harmonic_mean(first: Estimate, second: Estimate) -> Estimate:
    """Of two percentages."""

    def mean(a: float, b: float) -> float:
        return 2 * a * b / (a + b) if a + b else 0.0

    if first.value == second.value == 0:  # moving one part at a time would leave it at zero
        return Estimate(0, 0, mean(first.hi, second.hi))
    return combine(mean, first, second).within(0, 100)
