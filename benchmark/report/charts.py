"""The numbers behind the report's charts; the template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row

WIDTH, HEIGHT = 380, 320  # of the plot's axes; labels may reach into the margin on its right
LABEL_MARGIN, LETTER, LINE = 90, 7.8, 14
MOST_CONCEPTS = 40
Box = tuple[float, float, float, float]  # left, top, right, bottom


@dataclass(frozen=True)
class Point:
    """One method in the plot of erasure against retention."""

    method: str
    x: float
    y: float
    across: tuple[float, float]  # the intervals
    up: tuple[float, float]
    label: str
    box: Box
    on_front: bool


@dataclass(frozen=True)
class Plot:
    """The plot of erasure against retention, laid out for the page."""

    points: list[Point]
    x_ticks: dict[int, float]
    y_ticks: dict[int, float]


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """Whether no other point is at least as high on both axes."""
    return [not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points) for p in points]


def trade_off(rows: Sequence[Row]) -> Plot | None:
    """Retention against erasure."""
    rows = [row for row in rows if {"score", "erasure"} <= row.metrics.keys()]
    if not rows:
        return None
    pairs = [(row.metrics["erasure"], row.metrics["retention"]) for row in rows]
    lowest = np.nanmin([(kept.lo, kept.value) for _, kept in pairs])
    step = 5 if lowest > 75 else 10 if lowest > 40 else 20
    floor = min(math.floor(lowest / step) * step, 90)

    def x(percent: float) -> float:
        return round(WIDTH * percent / 100, 1)

    def y(percent: float) -> float:
        return round(HEIGHT * (100 - percent) / (100 - floor), 1)

    taken: list[Box] = [(x(e.value) - 6, y(r.value) - 6, x(e.value) + 6, y(r.value) + 6) for e, r in pairs]
    taken.append((0, -1, WIDTH, 1))  # the top edge, along which the front often runs
    front = pareto_front([(e.value, r.value) for e, r in pairs])
    points = []
    for row, (e, r), on_front in zip(rows, pairs, front, strict=True):
        name = row.record.method
        label = name if len(name) <= 20 else f"{name[:9]}…{name[-10:]}"
        taken.append(_free_box(x(e.value), y(r.value), LETTER * len(label), taken))
        across = (x(e.value),) * 2 if math.isnan(e.lo) else (x(e.lo), x(e.hi))
        up = (y(r.value),) * 2 if math.isnan(r.lo) else (y(r.lo), y(r.hi))
        points.append(Point(name, x(e.value), y(r.value), across, up, label, taken[-1], on_front))
    return Plot(points, {t: x(t) for t in range(0, 101, 20)}, {t: y(t) for t in range(floor, 101, step)})


def _free_box(x: float, y: float, width: float, taken: Sequence[Box]) -> Box:
    """The nearest place for a label that covers no point and no other label."""
    places = []
    for rise in range(-HEIGHT, HEIGHT, LINE // 2):
        for left in (x + 9, x - 9 - width, x + 28, x - 28 - width):
            top = y + rise
            if left > 0 and left + width < WIDTH + LABEL_MARGIN and -20 < top < HEIGHT - LINE:
                distance = math.hypot(max(left - x, x - left - width), rise + LINE / 2) + (left < x)
                places.append((distance, (left, top, left + width, top + LINE)))
    boxes = [box for _, box in sorted(places)]
    free = (b for b in boxes if not any(b[0] < t[2] and t[0] < b[2] and b[1] < t[3] and t[1] < b[3] for t in taken))
    return next(free, boxes[0])


@dataclass(frozen=True)
class Damage:
    """How much each method harms each of the other concepts, as a heat map."""

    unit: str
    concepts: list[str]  # the most damaged first
    left_out: int
    losses: dict[str, list[float]]  # by method
    full: float  # the loss that gets the darkest colour


def damage(rows: Sequence[Row]) -> Damage | None:
    """What each method cost each of the other concepts, on average over the targets."""
    plan = rows[0].images.plan
    edited = [row for row in rows if row.metrics and row.record.method != UNEDITED]
    for column, factor, unit, full in (
        ("found", -100, "accuracy lost, in points", 100),
        ("lpips", 100, "LPIPS × 100", 40),
    ):
        if not edited or column not in edited[0].images.columns:
            continue
        chosen = plan.other & plan.named & plan.measurable & ~np.isnan(edited[0].images.columns[column])
        if not chosen.any():
            continue
        codes, concept, counts = np.unique(plan.concept[chosen], return_inverse=True, return_counts=True)
        base = np.nan_to_num(plan.unedited.columns.get(column, 0.0))
        moves = ((row.images.columns[column] - base)[chosen] for row in edited)
        losses = np.array([factor * np.bincount(concept, move) / counts for move in moves])
        order = np.argsort(-losses.sum(axis=0).round(6), kind="stable")[:MOST_CONCEPTS]
        by_method = {row.record.method: loss[order].tolist() for row, loss in zip(edited, losses, strict=True)}
        return Damage(unit, [plan.concepts[code] for code in codes[order]], len(codes) - len(order), by_method, full)
    return None
