"""`best.toml`: the suite that was tuned for, with each method's best options."""

import json
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from eraselab.errors import BadInput
from eraselab.runner.arguments import Options
from eraselab.suites.loading import BUILT_IN, SuiteLike, anchored, locate_suite, merged_tables
from eraselab.tuning.trials import Trial, best
from eraselab.utils.files import written_aside

FILE = "best.toml"
HEADING = "# Written by `eraselab tune`, from the trials in trials.csv.\n"


def base_table(suite: SuiteLike, name: str, options: Options, folder: Path) -> dict[str, Any]:
    """What the file says before any method's settings. It refuses a folder in which it cannot stand."""
    file = folder / FILE
    table = json.loads(json.dumps(dict(suite), default=str)) if isinstance(suite, Mapping) else {"extends": suite}
    table = anchored("", table, Path.cwd())
    table["name"] = name
    if "extends" in table:
        parent = locate_suite(str(table["extends"]), Path()).resolve()
        if parent == file:
            raise BadInput(f"{file} cannot extend itself: tune the suite that it extends, or choose another --out")
        table["extends"] = parent.stem if parent.parent == BUILT_IN.resolve() else str(parent)
    if model := options.get("model"):
        table["model"] = str(Path(model).resolve() if Path(model).exists() else model)
    if revision := options.get("revision"):
        table["revision"] = revision
    if file.exists():
        _require_ours(file, table)
    return dict(table)


def _require_ours(file: Path, table: dict[str, Any]) -> None:
    """The other methods in it keep their settings, which hold only for the suite and model that they were tuned on."""
    text = file.read_text(encoding="utf-8", errors="replace")
    if not text.startswith(HEADING):
        raise BadInput(f"{file} was not written by eraselab, which will not replace it; choose another --out")
    try:
        stored = tomllib.loads(text)
    except ValueError as error:
        raise BadInput(f"{file} is damaged ({error}); delete it, and it is made again from the trials") from error
    if any(stored.get(key) != table.get(key) for key in ("extends", "model", "revision")):
        raise BadInput(f"{file.parent} holds the tuning for another suite or model; choose another --out")


def write_best(table: dict[str, Any], trials: list[Trial], latest: Mapping[str, list[Trial]], folder: Path) -> None:
    """For a method that was not tuned just now, its last search counts."""
    last = {trial.method: trial.search for trial in trials}
    searches = {label: [t for t in trials if (t.method, t.search) == (label, search)] for label, search in last.items()}
    winners = filter(None, map(best, (searches | dict(latest)).values()))
    settings = {trial.written: trial.options for trial in winners if trial.written}
    with written_aside(folder / FILE) as aside:
        text = tomli_w.dumps(merged_tables(table, {"methods": list(settings), "method": settings}))
        aside.write_text(HEADING + text, encoding="utf-8")
