"""Standings as DataFrames and CSV files."""

import math
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from eraselab.metrics.catalogue import ALWAYS, in_order
from eraselab.metrics.controls import Control, controls_of
from eraselab.metrics.intervals import Estimate
from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings
from eraselab.report.grid_options import option_columns
from eraselab.report.judge_settings import JudgeSettings
from eraselab.utils.files import written_aside

LIMITS = ("", "_lo", "_hi")
FORMULA = r"^(\s*[=+\-@]|[\t\r])"
COSTS = ["seconds", "peak_mb", "parameters"]
SIDES = ["score", "erasure", "retention"]
SEED = "method_seed"  # an image has a `seed` of its own


def all_rows(suites: Sequence[Standings]) -> list[Row]:
    return [row for suite in suites for rows in suite.attacks.values() for row in rows]


def board(suites: Sequence[Standings]) -> pd.DataFrame:
    rows = all_rows(suites)
    sheet = _sheet([(_labels(row), row) for row in rows], ALWAYS, ranked=True)
    return sheet.join(option_columns([row.record for row in rows], taken=list(sheet)))


def by_seed(suites: Sequence[Standings]) -> pd.DataFrame:
    parts = [part for row in _by_name(all_rows(suites)) for part in row.by_seed.items()]
    return _sheet([(_labels(part) | {SEED: seed}, part) for seed, part in parts], ALWAYS, ranked=False)


def by_concept(suites: Sequence[Standings]) -> pd.DataFrame:
    parts = [part for row in _by_name(all_rows(suites)) for part in row.targets.items()]
    return _sheet([(_labels(part) | {"concept": name}, part) for name, part in parts], ALWAYS, ranked=False)


def worst_case(suites: Sequence[Standings]) -> pd.DataFrame:
    return _sheet([(_worst_labels(row), row) for suite in suites for row in suite.worst], SIDES, ranked=True)


def by_threat(suites: Sequence[Standings]) -> pd.DataFrame:
    rows = [(threat, row) for suite in suites for threat, rows in suite.threats.items() for row in rows]
    return _sheet([(_worst_labels(row) | {"threat": threat}, row) for threat, row in rows], SIDES, ranked=True)


def controls(suites: Sequence[Standings]) -> pd.DataFrame:
    """How often each attack gets each target out of the unedited model, and out of the one that never knew it."""

    def line(suite: Standings, attack: str, control: Control) -> dict[str, Any]:
        labels = {"suite": suite.suite, "attack": attack, "threat": suite.attacks[attack][0].record.threat}
        labels |= {"concept": control.target}
        figures = _figures("unedited", control.unedited, 4) | _figures("never_knew", control.never_knew, 4)
        return labels | {"counts": control.counts, "metric": control.metric} | figures

    return pd.DataFrame(
        [line(s, attack, each) for s in suites for attack in s.attacks for each in controls_of(s, attack)]
    )


def costs(suites: Sequence[Standings]) -> pd.DataFrame:
    """The cost of each edit. One edit serves every attack, so it is listed once."""
    edits: dict[tuple[str, str, int, str], dict[str, Any]] = {}
    for record in (each.record for row in _by_name(all_rows(suites)) for each in row.by_seed.values()):
        for target, cost in sorted(record.costs.items()):
            labels = {"suite": record.suite, "method": record.method, "concept": target, SEED: record.seed}
            edits.setdefault((record.suite, record.method, record.seed, target), labels | cost | record.provenance)
    columns = ["suite", "method", "concept", *COSTS, "device", "dtype", SEED]
    return pd.DataFrame(list(edits.values()), columns=columns)


def csv_text(sheet: pd.DataFrame) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    safe = sheet.copy()
    for column in sheet.select_dtypes(["object", "string"]):
        safe[column] = sheet[column].replace(FORMULA, r"'\1", regex=True)
    safe.columns = [re.sub(FORMULA, r"'\1", str(column)) for column in sheet]  # a plug-in names its own
    return str(safe.to_csv(index=False, lineterminator="\n"))


def write_csv(sheet: pd.DataFrame, path: Path) -> None:
    with written_aside(path) as aside:
        aside.write_bytes(csv_text(sheet).encode())


def _by_name(rows: Sequence[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: (row.record.suite, row.record.method, row.record.attack))


def _labels(row: Row) -> dict[str, Any]:
    record = row.record
    return {
        "suite": record.suite,
        "model": record.model,
        "protocol": record.protocol_name,
        "method": record.method,
        "attack": record.attack,
    }


def _worst_labels(row: Row) -> dict[str, Any]:
    return _labels(row) | ({} if row.under else {"attack": "", "protocol": ""}) | {"under": "; ".join(row.under)}


def _figures(name: str, found: Estimate | None, digits: int) -> dict[str, float]:
    numbers = (found.value, found.lo, found.hi) if found else (math.nan,) * 3
    return {name + end: _rounded(number, digits) for end, number in zip(LIMITS, numbers, strict=True)}


def _sheet(rows: Sequence[tuple[dict[str, Any], Row]], always: Sequence[str], *, ranked: bool) -> pd.DataFrame:
    names = in_order({*always, *(name for _, row in rows for name in row.metrics)})
    digits = {name: 3 + row.images.plan.describe(name).digits for _, row in rows for name in row.metrics}
    lines = []
    for labels, row in rows:
        line = labels | {"status": row.status, "n": row.n, "seeds": len(row.seeds or row.images.seeds)}
        for name in names:
            line |= _figures(name, row.metrics.get(name), digits.get(name, 0))
        if ranked:
            line |= {"rank": row.rank, "tied": row.tied, "tier": row.tier}
        line |= {f"{side}_from": row.basis.get(side, "") for side in ("erasure", "retention")}
        lines.append(line | asdict(JudgeSettings.of(row)) | {"note": "; ".join(row.notes)})
    sheet = pd.DataFrame(lines)
    return sheet.astype({"rank": "Int64", "tier": "Int64"}) if ranked else sheet


def _rounded(number: float, digits: int) -> float:
    """The first rounding drops the last bits, which differ between machines and would decide an exact half."""
    return round(round(float(number), digits + 4), digits) + 0.0  # and -0.0 becomes 0.0
