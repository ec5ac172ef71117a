"""95% intervals from a wild cluster bootstrap over targets, seeds and prompts.

A draw flips the sign of each cluster's residual at random. A target, a concept or a prompt has the same signs under
every method, so differences between methods are paired. A method's seeds have signs of their own.
"""

import hashlib
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from scipy.special import ndtri, stdtrit

from eraselab.metrics.intervals import (
    DRAWS,
    NO_SPREAD,
    TAIL,
    Codes,
    Estimate,
    Floats,
    Mask,
    average,
    jeffreys,
    spread,
    target_weights,
)

SLOTS = 1024  # more clusters than this share signs, which only merges independent clusters and bounds the work
# Fewer say too little about other targets or concepts, so they are held fixed.
ENOUGH_TARGETS, ENOUGH_CONCEPTS = 3, 5


@cache
def _signs(kind: str) -> Floats:
    """Seeded by a hash, since NumPy's generators may change their streams between versions."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(kind.encode()).digest(SLOTS * DRAWS // 8), np.uint8))
    return (2.0 * bits - 1).reshape(SLOTS, DRAWS)


@dataclass(frozen=True)
class Variation:
    """What one source of chance does to a mean."""

    noise: Floats  # each draw minus the mean
    variance: float
    freedom: float

    @classmethod
    def among(cls, kind: str, codes: Codes, means: Floats) -> "Variation":
        """Of equally weighted means, one for each target or seed."""
        residuals = (means - means.mean()) / math.sqrt(len(means) * (len(means) - 1))
        return cls(residuals @ _signs(kind)[codes % SLOTS], float(residuals @ residuals), len(means) - 1)


def _among_seeds(means: Floats, method: str) -> list[Variation]:
    """Each mean is over all targets, so whatever a seed does to all of them alike is not averaged away."""
    codes = zlib.crc32(method.encode()) + np.arange(len(means))
    return [Variation.among("seeds", codes, means)] if len(means) > 1 else []


def _total(sources: Sequence[Variation]) -> tuple[Floats, float]:
    """The draws of all sources together, and Student's t at Satterthwaite's degrees of freedom."""
    if (variance := sum(source.variance for source in sources)) < NO_SPREAD**2:
        return np.zeros(DRAWS), -float(ndtri(TAIL))
    freedom = variance**2 / sum(source.variance**2 / source.freedom for source in sources)
    return np.sum([source.noise for source in sources], axis=0), float(stdtrit(freedom, 1 - TAIL))


def _independent(rate: float, noise: Floats, t: float) -> float:
    """How many independent images would leave a rate as uncertain as these draws do."""
    return float(rate * (1 - rate) * (ndtri(TAIL) / t / max(spread(noise), NO_SPREAD)) ** 2)


def _with_an_unlike_target(images: float, targets: int) -> float:
    """A few targets that agree do not show that all do: the next may go all the way to 0 or 100%.

    So the variance counts one more target, as unlike the others as their rate allows.
    """
    unlike = (stdtrit(targets - 1, TAIL) / ndtri(TAIL) / targets) ** 2
    return float(1 / ((1 - 1 / targets) / images + unlike))


def _numbered(codes: Codes) -> Codes:
    return np.unique(codes, return_inverse=True)[1]


def _varies(codes: Codes, stratum: Codes) -> Mask:
    """For each image, whether its stratum holds more than one code."""
    first = np.unique(codes, return_index=True)[1]
    return np.asarray(np.bincount(stratum[first])[stratum] > 1)


class Clusters:
    """How a set of images is averaged and resampled.

    Each argument has a code for each image. `topic` is the concept, or the prompt when it is about no listed concept.
    Apart from `target`, one code never stands for two things, even in different arguments. The values to average have
    a line for each seed of the method.
    """

    def __init__(
        self, target: Codes, concept: Codes, topic: Codes, prompt: Codes, case: Codes, stands_for: Floats | None = None
    ) -> None:
        self.weights = target_weights(target, stands_for)
        self.targets, self.target = np.unique(target, return_inverse=True)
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
        self.draws_targets = len(self.targets) >= ENOUGH_TARGETS
        # An erased concept's images belong to one target, and go with it. Other concepts are drawn for every target.
        self.go_with_targets = self.draws_targets and bool((target[first][self.cluster] == target).all())

    def mean(self, values: Floats, method: str = "") -> Estimate:
        value, noise, t = self._bootstrap(np.atleast_2d(values), method)
        if len(self.shares) == 1:
            return Estimate(value)
        return Estimate(value, value - t * spread(noise), value + t * spread(noise), noise)

    def percent(self, hits: Floats, method: str = "") -> Estimate:
        """A Jeffreys interval at the number of independent images that the bootstrap's spread amounts to."""
        rate, noise, t = self._bootstrap(hits := np.atleast_2d(hits), method)
        fewest = len(self.targets) if self.go_with_targets else len(self.shares)
        # At 0 or 100% nothing shows how alike a cluster's images are, so go halfway between the extremes.
        n = math.sqrt(len(self.shares) * self.cases) if rate in (0, 1) else _independent(rate, noise, t)
        if self.go_with_targets:
            n = _with_an_unlike_target(self.cases if rate in (0, 1) else n, len(self.targets))
        if self.draws_targets:
            fewest = min(fewest, len(self.targets))
        if len(hits) > 1 and np.ptp(hits @ self.weights) > NO_SPREAD:
            fewest = min(fewest, len(hits))
        return Estimate(rate, *jeffreys(rate, min(max(n, fewest), self.cases)), noise).times(100)

    def _bootstrap(self, values: Floats, method: str) -> tuple[float, Floats, float]:
        """The mean, its draws' deviations, and Student's t."""
        weighted = self.weights * values.mean(axis=0)
        sources = _among_seeds(values @ self.weights, method)
        if self.draws_targets:
            means = (np.bincount(self.target, weighted) * len(self.targets)).astype(float)
            sources.append(Variation.among("targets", self.targets, means))
        totals = np.bincount(self.cluster, weighted).astype(float)
        if not self.go_with_targets:
            sources.append(self._among_clusters(totals))
        return round(math.fsum(totals), 10), *_total(sources)

    def _among_clusters(self, totals: Floats) -> Variation:
        means = np.bincount(self.stratum, totals) / np.bincount(self.stratum, self.shares)
        residuals = (totals - self.shares * means[self.stratum]) * self.inflation
        variances = np.bincount(self.stratum, residuals**2)
        if (variance := float(variances.sum())) < NO_SPREAD**2:
            return Variation(np.zeros(DRAWS), 0, 1)
        noise = np.bincount(self.slot, residuals) @ _signs("eraselab")[self.slots]
        return Variation(noise, variance, variance**2 / (variances**2 / self.freedom).sum())


def _within_models(fixed: Estimate) -> Variation:
    """The chance in the images. Its degrees of freedom are already in the interval of `fixed`."""
    return Variation(fixed.noise, spread(fixed.noise) ** 2, DRAWS)


def over_seeds(seeds: Sequence[Estimate], method: str) -> Estimate:
    """The mean of a figure that each seed's model has for itself, and that is no mean of images."""
    fixed = average(list(seeds))
    noise, t = _total([_within_models(fixed), *_among_seeds(np.array([each.value for each in seeds]), method)])
    reach = t * spread(noise)
    return Estimate(fixed.value, min(fixed.lo, fixed.value - reach), max(fixed.hi, fixed.value + reach), noise)


def over_models(models: Sequence[Sequence[Estimate]], targets: Codes, method: str) -> Estimate:
    """The mean of a percentage that each edited model has for itself, given by seed and then by target."""
    fixed = average([average(list(seed)) for seed in models])
    rates, rate = np.array([[each.value / 100 for each in seed] for seed in models]), round(fixed.value / 100, 10)
    sources = _among_seeds(rates.mean(axis=1), method)
    if draws_targets := len(targets) >= ENOUGH_TARGETS:
        sources.append(Variation.among("targets", targets, rates.mean(axis=0)))
    if not sources or math.isnan(fixed.lo):
        return fixed.within(0, 100)
    noise, t = _total([_within_models(fixed.times(0.01)), *sources])
    n = _independent(rate, noise, t) if 0 < rate < 1 else 1 / NO_SPREAD
    if draws_targets:
        n = _with_an_unlike_target(n, len(targets))
    fewest = min(source.freedom for source in sources) + 1
    lo, hi = jeffreys(rate, min(max(n, fewest), 1e6))
    return Estimate(fixed.value, min(fixed.lo, 100 * lo), max(fixed.hi, 100 * hi), 100 * noise).within(0, 100)
