"""`trials.csv`, which keeps every trial and is all that a search needs in order to resume."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal

import pandas as pd
from pydantic import TypeAdapter

from eraselab.errors import BadInput, one_line
from eraselab.report.sheets import FORMULA, write_csv

FILE = "trials.csv"
AS_JSON = ("progress", "options")


@dataclass
class Trial:
    """One choice of a method's options, and how it did on the development concepts."""

    method: str
    trial: int  # from 1
    status: Literal["complete", "stopped", "failed"]  # stopped: before the last concept, for lagging behind
    objective: float  # the mean score over the attacks and the concepts that it reached; 0 if it failed
    erasure: float
    retention: float
    progress: list[float]  # the objective after each concept that it reached
    options: dict[str, Any]
    written: str  # the method as a suite names it; empty for a function that was passed in
    search: str  # a digest of all that the trials of one search have in common
    note: str = ""


def best(trials: list[Trial]) -> Trial | None:
    """Of equally good ones, the first."""
    return max((trial for trial in trials if trial.status == "complete"), key=lambda t: t.objective, default=None)


def as_table(trials: list[Trial]) -> pd.DataFrame:
    rows = [asdict(trial) | {name: json.dumps(getattr(trial, name)) for name in AS_JSON} for trial in trials]
    return pd.DataFrame(rows, columns=[field.name for field in fields(Trial)])


def write_trials(trials: list[Trial], folder: Path) -> None:
    write_csv(as_table(trials), folder / FILE)


def read_trials(folder: Path) -> list[Trial]:
    if not (path := folder / FILE).exists():
        return []
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False).replace(f"^'(?={FORMULA[1:]})", "", regex=True)
        rows = table.assign(**{name: table[name].map(json.loads) for name in AS_JSON}).to_dict("records")
        return TypeAdapter(list[Trial]).validate_python(rows)
    except (OSError, ValueError, KeyError) as error:
        cause = one_line(error)[:120]
        raise BadInput(
            f"{path} is not a table of trials as eraselab wrote it ({cause}); choose another --out"
        ) from error
