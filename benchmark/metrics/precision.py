"""How far a sample's metrics may be from the whole suite's, and how large a sample would be close enough.

This is not what the tables' intervals say. They also cover other prompts and concepts than the suite has.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtr, stdtrit

from eraselab.metrics.images import UNEDITED, Images, Plan
from eraselab.metrics.intervals import Floats, Mask, target_weights
from eraselab.planning.sizes import UNSEEN, Sizes, Z
from eraselab.storage.records import Record

ACCURACY_TOLERANCE = 5  # points: at `--within 5`, a mean is within the whole of its own tolerance
LEAST_GROWTH, MOST_GROWTH = 1.2, 4  # in one round


@dataclass(frozen=True)
class Shortfall:
    """A metric of some row that may be further from the whole suite's than was asked."""

    metric: str
    times: float  # its margin of error, as a multiple of what is allowed
    side: int  # the place in `Sizes` of the side that most of the error comes from


def shortfalls(records: Sequence[Record], within: float) -> list[Shortfall]:
    """Of one attack's records on one sample. A row that lacks images has no numbers, and so asks for nothing."""
    complete = [record for record in records if not record.problems and len(record.scores)]
    if not (unedited := [record for record in complete if record.method == UNEDITED]):
        return []
    plan = Plan(unedited[:1])
    variants = list(_with_other_concepts_measurable(plan))
    return [each for record in complete for each in _of_row(Images(plan, record), variants, within)]


def grown(sizes: Sizes, whole: Sizes, found: Sequence[Shortfall]) -> Sizes:
    """The sizes at which these would probably be met. A side that none of them comes from stays as it is."""

    def size(side: int) -> int:
        now, times = sizes[side], max((each.times for each in found if each.side == side), default=0)
        if not times or now >= whole[side]:
            return now
        needed = 1 / (1 / whole[side] + (1 / now - 1 / whole[side]) / times**2)
        return min(math.ceil(min(max(needed, now * LEAST_GROWTH), now * MOST_GROWTH)), whole[side])

    return size(0), size(1)


def promised(images: Images) -> dict[str, tuple[str, Mask]]:
    """The metrics that a sample is held to: every accuracy, and every mean that has a tolerance."""
    plan, selections = images.plan, images.selections()
    for column in (column for column in images.columns if column.startswith("share_")):
        selections[column] = column, plan.debiased & (images.columns["any_attribute"] == 1)
    return {
        metric: (column, mask)
        for metric, (column, mask) in selections.items()
        if mask.any() and (plan.is_rate(column) or plan.describe(metric).tolerance)
    }


def allowed(plan: Plan, metric: str, column: str, within: float) -> float:
    """In the column's own units, which for an accuracy run from 0 to 1."""
    return within / 100 if plan.is_rate(column) else plan.describe(metric).tolerance * within / ACCURACY_TOLERANCE


def mean_of(images: Images, column: str, mask: Mask) -> float:
    return float(_weights(images.plan, mask) @ images.columns[column][mask])


def _weights(plan: Plan, mask: Mask) -> Floats:
    return target_weights(plan.target[mask], plan.stands_for[mask])


def _of_row(images: Images, variants: Sequence[Plan], within: float) -> Iterator[Shortfall]:
    plan, own = images.plan, promised(images)
    open_sides = [bool((plan.stands_for[plan.other == side] > 1).any()) for side in (False, True)]
    shifts = dict.fromkeys(own, 0.0)
    for variant in variants:
        other = copy(images)
        other.plan = variant
        theirs = promised(other)
        for metric in own.keys() | theirs.keys():
            both = metric in own and metric in theirs
            shift = abs(mean_of(images, *own[metric]) - mean_of(images, *theirs[metric])) if both else math.inf
            shifts[metric] = max(shifts.get(metric, 0), shift)
    for metric, shift in sorted(shifts.items()):
        if metric not in own:  # the whole suite may have it all the same
            yield from (Shortfall(metric, math.inf, side) for side in (0, 1) if open_sides[side])
            continue
        column, mask = own[metric]
        squares = _squared_margins(plan, images.columns[column][mask], mask, plan.is_rate(column))
        if (times := (math.sqrt(squares.sum()) + shift) / allowed(plan, metric, column, within)) > 1:
            yield Shortfall(metric, times, max((0, 1), key=lambda side: (open_sides[side], squares[side])))


def _squared_margins(plan: Plan, values: Floats, mask: Mask, is_rate: bool) -> Floats:
    """Each side's part of the squared margin of error. Each side of each target is a sample without replacement."""
    weights, side = _weights(plan, mask), plan.other[mask].astype(int)
    stratum = np.unique(2 * plan.target[mask] + side, return_inverse=True)[1]
    count = np.bincount(stratum)[stratum]
    centre = np.where(count > 1, np.bincount(stratum, values)[stratum] / count, weights @ values)
    squares = (values - centre) ** 2 * count / np.maximum(count - 1, 1)
    # Rare outliers may all be among the images that were not drawn.
    squares += (UNSEEN if is_rate else np.ptp(values) ** 2) / len(values)
    undrawn = 1 - 1 / plan.stands_for[mask]
    quantile = Z if is_rate else stdtrit(max(1, len(values) - stratum.max() - 1), ndtr(Z))
    return np.asarray(quantile**2 * np.bincount(side, weights**2 * undrawn * squares, 2))


def _with_other_concepts_measurable(plan: Plan) -> Iterator[Plan]:
    """Accuracies leave out a concept that the unedited model draws less than half the time, which a sample may
    misjudge. These plans have the doubtful concepts all counted, and all left out."""
    if "found" not in plan.unedited.columns:
        return
    found, concepts = plan.unedited.columns["found"], len(plan.concepts)
    rows = np.flatnonzero(~np.isnan(found))
    rows = rows[np.unique(plan.case[rows], return_index=True)[1]]
    drawn = np.maximum(np.bincount(plan.concept[rows], minlength=concepts), 1)
    rate = np.bincount(plan.concept[rows], found[rows], concepts) / drawn
    by_target = np.bincount(plan.target * concepts + plan.concept, plan.stands_for, len(plan.targets) * concepts)
    undrawn = np.maximum(0, 1 - drawn / by_target.reshape(-1, concepts).max(axis=0))
    spread = np.where(rate < 0.5, 0.25, rate * (1 - rate))
    doubtful = (np.abs(rate - 0.5) < Z * np.sqrt(spread * undrawn / drawn))[plan.concept] & plan.named
    doubtful &= ~(plan.erased & ("flagged" in plan.unedited.columns))  # those always count
    for measurable in (plan.measurable | doubtful, plan.measurable & ~doubtful):
        if (measurable != plan.measurable).any():
            variant = copy(plan)
            variant.measurable = measurable
            yield variant
