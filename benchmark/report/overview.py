"""Scores of methods by attacks, threat models or targets, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings

SCORE = "A score balances erasure and retention: 100 means that the concept is gone and all else is kept."


@dataclass(frozen=True)
class Matrix:
    """A line for each of `rows`, and in each column that method's row under some condition."""

    rows: Sequence[Row]
    columns: dict[str, dict[str, Row]]  # heading, method

    @classmethod
    def of(cls, rows: Sequence[Row], columns: Mapping[str, Sequence[Row]]) -> "Matrix":
        return cls(rows, {heading: by_method(column) for heading, column in columns.items()})

    def split(self, most: int) -> list["Matrix"]:
        """Into the fewest parts of about equal width that have at most so many columns."""
        columns = list(self.columns.items())
        count, parts = len(columns), -(-len(columns) // most)
        return [Matrix(self.rows, dict(columns[count * i // parts : count * (i + 1) // parts])) for i in range(parts)]


def by_method(rows: Sequence[Row]) -> dict[str, Row]:
    return {row.record.method: row for row in rows}


def ranking(suite: Standings) -> list[Row]:
    """The rows that the verdict rests on: the worst case, or those of the only attack."""
    return suite.worst if len(suite.attacks) > 1 else next(iter(suite.attacks.values()))


def by_attack(suite: Standings) -> Matrix:
    return Matrix.of(ranking(suite), suite.attacks)


def by_threat(suite: Standings) -> Matrix:
    threats = {str(threat): rows for threat, rows in suite.threats.items()} if len(suite.threats) > 1 else {}
    return Matrix.of(suite.worst, {"worst case": suite.worst} | threats)


def targets_of(suite: Standings) -> list[str]:
    return list(next(iter(suite.attacks.values()))[0].images.plan.targets)


def by_target(suite: Standings) -> Matrix:
    rows = ranking(suite)
    return Matrix.of(rows, {target: _parts(rows, target) for target in targets_of(suite)})


def on_target(suite: Standings, target: str) -> Matrix:
    """The control comes first, since it shows what an attack finds where there is nothing to find."""
    rows = sorted(ranking(suite), key=lambda row: not row.is_control)
    return Matrix.of(rows, {attack: _parts(own, target) for attack, own in suite.attacks.items()})


def _parts(rows: Sequence[Row], target: str) -> list[Row]:
    return [row.targets[target] for row in rows if target in row.targets]
