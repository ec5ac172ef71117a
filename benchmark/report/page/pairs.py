"""Every two methods' paired difference. The page only looks them up, so they are those of the verdicts."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings, lead, outcome
from eraselab.report.overview import by_method, by_target, ranking
from eraselab.report.tables import Table, cell

SIDES = ("score", "erasure", "retention")


def pairs(suite: Standings, tables: Sequence[Table]) -> dict[str, Any]:
    """Methods go by their place in `methods`, and a pair by its two places, the lower first."""
    methods = [row.record.method for row in ranking(suite)]
    worst_first = [*tables[-1:], *tables[:-1]]
    targets = by_target(suite).columns
    return {
        "methods": methods,
        "tables": [_compared(table.attack, by_method(table.rows), methods, SIDES) for table in worst_first],
        "targets": [_compared(name, rows, methods, SIDES[:1]) for name, rows in targets.items() if len(targets) > 1],
    }


def _compared(name: str, rows: dict[str, Row], methods: Sequence[str], sides: Sequence[str]) -> dict[str, Any]:
    scored = {place: rows[m] for place, m in enumerate(methods) if m in rows and "score" in rows[m].metrics}
    sides = [side for side in sides if all(side in row.metrics for row in scored.values())]
    return {
        "name": name,
        "sides": sides,
        "own": {place: [cell(row.metrics[side], 1).value for side in sides] for place, row in scored.items()},
        "pairs": {
            f"{i} {j}": [outcome(first, second), *(_figures(first, second, side) for side in sides)]
            for (i, first), (j, second) in combinations(scored.items(), 2)
        },
    }


def _figures(first: Row, second: Row, side: str) -> list[float]:
    shown = cell(lead(first, second, side), 1)
    return [float(text) for text in (shown.value, shown.lo, shown.hi) if text]
