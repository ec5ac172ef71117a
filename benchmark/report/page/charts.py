"""The numbers behind the report's charts. `templates/charts.js` has Vega draw the plots."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row
from eraselab.plugins.options import split_label
from eraselab.report.tables import cell

MOST_CONCEPTS = 20  # as many as fit across A4


def pareto_front(points: Sequence[tuple[float, float]]) -> list[bool]:
    """Whether no other point is at least as high on both axes."""
    return [not any(q != p and q[0] >= p[0] and q[1] >= p[1] for q in points) for p in points]


def trade_off(rows: Sequence[Row], mine: Collection[str]) -> list[dict[str, Any]]:
    """A point for each method. The rows of one grid of options share a `curve`."""
    rows = [row for row in rows if {"score", "erasure"} <= row.metrics.keys()]
    sizes = Counter(split_label(row.record.method)[0] for row in rows)
    points: list[dict[str, Any]] = []
    for row in rows:
        method, name = row.record.method, split_label(row.record.method)[0]
        role = "reference" if method == UNEDITED or row.is_control else "yours" if method in mine else "baseline"
        point: dict[str, Any] = {"method": method, "role": role, "curve": name if sizes[name] > 1 else None}
        for axis, side in (("x", "erasure"), ("y", "retention")):
            found = row.metrics[side]
            for end, number in (("", found.value), ("Lo", found.lo), ("Hi", found.hi)):
                point[axis + end] = round(round(found.value if math.isnan(number) else number, 8), 1) + 0.0
        figures = {name: cell(row.metrics[name], 1).text for name in ("score", "erasure", "retention")}
        points.append(point | {"tip": {"method": method} | figures})
    methods = [point for point, row in zip(points, rows, strict=True) if not row.is_control]
    for point, on_front in zip(methods, pareto_front([(p["x"], p["y"]) for p in methods]), strict=True):
        point["front"] = on_front
    return points


@dataclass(frozen=True)
class Damage:
    """How much each method harms each of the other concepts, as a heat map."""

    unit: str
    concepts: dict[str, int]  # the most damaged first, each with its number of images for one seed
    left_out: int
    losses: dict[str, list[float]]  # by method
    full: float  # the loss that gets the darkest colour


def damage(rows: Sequence[Row]) -> Damage | None:
    """What each method cost each of the other concepts, on average over the targets."""
    plan = rows[0].images.plan
    edited = [row for row in rows if row.metrics and row.record.method != UNEDITED and not row.is_control]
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
        concepts = {plan.concepts[codes[i]]: int(counts[i]) for i in order}
        return Damage(unit, concepts, len(codes) - len(order), by_method, full)
    return None
