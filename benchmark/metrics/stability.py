"""The ranking tested on itself: would other targets, or another seed, put the methods in the same order?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

import numpy as np
from scipy.stats import kendalltau

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.intervals import Floats
from eraselab.metrics.measure import Row
from eraselab.utils.files import digest

MOST_SPLITS = 2000


@dataclass(frozen=True)
class Stability:
    """Kendall's tau-b between rankings by the worst case. A split in which one side ties all methods gives 0."""

    methods: int
    half: int  # how many targets each half has
    halves: list[float]  # for each split of the targets
    seeds: list[float]  # for each pair of the seeds that all methods have

    def targets_needed(self, tau: float = 0.7) -> int | None:
        """How many targets each of two sets must have for their rankings to agree so well; None if no number would.

        Tau is turned into the correlation of normal scores, which Spearman and Brown's formula takes to other sizes.
        """
        if not self.halves or (measured := fmean(self.halves)) <= 0:
            return None
        now, wanted = (math.sin(math.pi / 2 * each) for each in (measured, tau))
        return max(1, math.ceil(round(self.half * wanted * (1 - now) / (now * (1 - wanted)), 8)))


def stability(worst: Sequence[Row]) -> Stability:
    """Of the ranked methods in a worst-case table. The unedited model is left out, as it is last on any target."""
    rows = [row for row in worst if row.rank and row.record.method != UNEDITED]
    if len(rows) < 2:
        return Stability(len(rows), 0, [], [])
    scores = np.array([[part.metrics["score"].value for part in row.targets.values()] for row in rows])
    halves = [
        _tau(scores[:, one].mean(axis=1), scores[:, other].mean(axis=1)) for one, other in _splits(scores.shape[1])
    ]
    shared = sorted(set.intersection(*(set(row.by_seed) for row in rows)))
    by_seed = [np.array([row.by_seed[seed].metrics["score"].value for row in rows]) for seed in shared]
    return Stability(len(rows), scores.shape[1] // 2, halves, [_tau(*pair) for pair in combinations(by_seed, 2)])


def _splits(targets: int) -> list[tuple[list[int], list[int]]]:
    """Every pair of disjoint halves, or a fixed sample where there are too many. An odd target sits out."""
    half, every = targets // 2, range(targets)
    if math.comb(targets, half) * (targets - half if targets % 2 else 1) > 2 * MOST_SPLITS:
        orders = [
            [target for _, target in sorted((digest(split, t), t) for t in every)] for split in range(MOST_SPLITS)
        ]
        return [(order[:half], order[half : 2 * half]) for order in orders]
    pairs = (
        (one, other) for one in combinations(every, half) for other in combinations(sorted({*every} - {*one}), half)
    )
    return [(list(one), list(other)) for one, other in pairs if one < other]


def _tau(first: Floats, second: Floats) -> float:
    return float(np.nan_to_num(kendalltau(first.round(8), second.round(8)).statistic))
