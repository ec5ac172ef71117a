"""95% intervals from a wild cluster bootstrap, corrected for few clusters and for rates near 0 or 100.

A draw flips the sign of each cluster's residual at random. A cluster has the same signs under every method, so
differences between methods are paired.
"""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv, ndtri, stdtrit

Floats = NDArray[np.float64]
Codes = NDArray[np.intp]
Mask = NDArray[np.bool_]

DRAWS = 1000
SLOTS = 1024  # more clusters than this share signs, which only merges independent clusters and bounds the work
ENOUGH_CONCEPTS = 5  # fewer say too little about other concepts, so they are held fixed
TAIL = 0.025
NO_SPREAD = 1e-10  # below this, a spread is rounding error, which differs between machines


@dataclass(frozen=True)
class Estimate:
    """A value with its 95% interval, and the bootstrap draws that pair it with other estimates."""

    value: float
    lo: float = math.nan
    hi: float = math.nan
    noise: Floats = field(default_factory=lambda: np.zeros(DRAWS))  # each bootstrap draw minus the value

    def within(self, least: float, most: float = math.inf) -> "Estimate":
        value, lo, hi = (min(max(number, least), most) for number in (self.value, self.lo, self.hi))
        return Estimate(value, lo, hi, self.noise)

    def times(self, factor: float) -> "Estimate":
        return Estimate(self.value * factor, self.lo * factor, self.hi * factor, self.noise * factor)

    def moved_to(self, value: float) -> "Estimate":
        return Estimate(value, self.lo + value - self.value, self.hi + value - self.value, self.noise)


def exactly(value: float) -> Estimate:
    return Estimate(value, value, value)


@cache
def _signs() -> Floats:
    """Seeded by a hash, since NumPy's generators may change their streams between versions."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"eraselab").digest(SLOTS * DRAWS // 8), np.uint8))
    return (2.0 * bits - 1).reshape(SLOTS, DRAWS)


def _numbered(codes: Codes) -> Codes:
    return np.unique(codes, return_inverse=True)[1]


def target_weights(target: Codes, stands_for: Floats | None = None) -> Floats:
    """Weights of images that give the mean over targets of each target's own mean."""
    images = np.bincount(target, stands_for)
    return np.asarray((1 if stands_for is None else stands_for) / (images[target] * np.count_nonzero(images)))


class Clusters:
    """How a set of images is averaged and resampled.

    Each argument has a code for each image. `topic` is the concept, or the prompt when it is about no listed concept.
    One code never stands for two things, even in different arguments.
    """

    def __init__(
        self, target: Codes, concept: Codes, topic: Codes, prompt: Codes, case: Codes, stands_for: Floats | None = None
    ) -> None:
        self.weights = target_weights(target, stands_for)
        if len(np.unique(topic)) >= ENOUGH_CONCEPTS:
            cluster, stratum = topic, np.zeros_like(topic)
        else:
            stratum = _numbered(concept)
            cluster = np.where(_varies(prompt, stratum), prompt, case)
            stratum = _numbered(np.where(_varies(cluster, stratum), stratum, -1))  # lone images are pooled
        codes, first, self.cluster = np.unique(cluster, return_index=True, return_inverse=True)
        self.slots, self.slot = np.unique(codes % SLOTS, return_inverse=True)
        self.stratum = stratum[first]
        self.shares = np.bincount(self.cluster, self.weights)
        sizes = np.bincount(self.stratum)
        self.freedom = np.maximum(sizes - 1, 1)
        self.inflation = np.sqrt(sizes / self.freedom)[self.stratum]
        self.cases = len(np.unique(case))

    def mean(self, values: Floats) -> Estimate:
        value, noise, spread, t = self._bootstrap(values)
        if len(self.shares) == 1:
            return Estimate(value)
        return Estimate(value, value - t * spread, value + t * spread, noise)

    def percent(self, hits: Floats) -> Estimate:
        """A Jeffreys interval at the number of independent images that the bootstrap's spread amounts to."""
        rate, noise, spread, t = self._bootstrap(hits)
        clusters = len(self.shares)
        if rate in (0, 1):  # nothing shows how alike a cluster's images are, so go halfway between the extremes
            n = math.sqrt(clusters * self.cases)
        else:
            n = rate * (1 - rate) * (ndtri(TAIL) / t / max(spread, NO_SPREAD)) ** 2
            n = min(max(n, clusters), self.cases)
        return Estimate(rate, *jeffreys(rate, n), noise).times(100)

    def _bootstrap(self, values: Floats) -> tuple[float, Floats, float, float]:
        """The mean, its draws' deviations, their spread, and Student's t at Satterthwaite's degrees of freedom."""
        totals = np.bincount(self.cluster, self.weights * values)
        means = np.bincount(self.stratum, totals) / np.bincount(self.stratum, self.shares)
        residuals = (totals - self.shares * means[self.stratum]) * self.inflation
        value = round(math.fsum(totals), 10)
        variances = np.bincount(self.stratum, residuals**2)
        if variances.sum() < NO_SPREAD**2:
            return value, np.zeros(DRAWS), 0.0, 1.0
        noise = np.bincount(self.slot, residuals) @ _signs()[self.slots]
        freedom = variances.sum() ** 2 / (variances**2 / self.freedom).sum()
        return value, noise, _spread(noise), float(stdtrit(freedom, 1 - TAIL))


def jeffreys(rate: float, images: float, tail: float = TAIL) -> tuple[float, float]:
    lo, hi = betaincinv(images * rate + 0.5, images * (1 - rate) + 0.5, [tail, 1 - tail])
    return min(lo, rate), max(hi, rate)


def _varies(codes: Codes, stratum: Codes) -> Mask:
    """For each image, whether its stratum holds more than one code."""
    first = np.unique(codes, return_index=True)[1]
    return np.asarray(np.bincount(stratum[first])[stratum] > 1)


def _spread(noise: Floats) -> float:
    return math.sqrt(noise @ noise / DRAWS)


def combine(function: Callable[..., Any], *parts: Estimate) -> Estimate:
    """A function of estimates, monotonic in each, by Zou and Donner's method of variance estimates recovery.

    Each part is moved to its own limits, and the effects are added with the correlations of the bootstrap draws.
    A part without variation, such as 0 of n, thus still widens the interval.
    """
    values = [part.value for part in parts]
    value = float(function(*values))
    if any(math.isnan(part.lo) for part in parts):
        return Estimate(value)
    noise, fall, rise = np.zeros((3, DRAWS))
    lone_fall = lone_rise = 0.0
    for i, part in enumerate(parts):
        at_lo, at_hi = (function(*values[:i], limit, *values[i + 1 :]) - value for limit in (part.lo, part.hi))
        down, up = min(at_lo, at_hi, 0), max(at_lo, at_hi, 0)
        if (spread := _spread(part.noise)) < NO_SPREAD:
            lone_fall, lone_rise = math.hypot(lone_fall, down), math.hypot(lone_rise, up)
        else:
            direction = part.noise * math.copysign(1 / spread, at_hi - at_lo)
            fall += down * direction
            rise += up * direction
            noise += (at_hi - at_lo) / max(part.hi - part.lo, NO_SPREAD) * part.noise
    lo, hi = value - math.hypot(_spread(fall), lone_fall), value + math.hypot(_spread(rise), lone_rise)
    return Estimate(value, lo, hi, noise)


def difference(first: Estimate, second: Estimate) -> Estimate:
    return exactly(0) if first is second else combine(lambda a, b: a - b, first, second)


def average(parts: list[Estimate]) -> Estimate:
    return combine(lambda *values: math.fsum(values) / len(values), *parts)


def harmonic_mean(first: Estimate, second: Estimate) -> Estimate:
    """Of two percentages."""

    def mean(a: float, b: float) -> float:
        return 2 * a * b / (a + b) if a + b else 0.0

    if first.value == second.value == 0:  # moving one part at a time would leave it at zero
        return Estimate(0, 0, mean(first.hi, second.hi))
    return combine(mean, first, second).within(0, 100)
