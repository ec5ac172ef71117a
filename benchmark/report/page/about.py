"""What each method and attack is, what an edit cost, and the command that makes a row."""

import json
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row
from eraselab.plugins.built_in import BUILT_IN, Kind
from eraselab.plugins.options import split_label
from eraselab.plugins.spec import SPECS
from eraselab.report.sheets import COSTS
from eraselab.storage.records import Record
from eraselab.suites.loading import suite_names


@dataclass(frozen=True)
class Description:
    """A line on a method or an attack."""

    text: str
    paper: str  # a link, or ""


def described(kind: Kind, record: Record) -> Description:
    """A user's code is never imported for it."""
    name = split_label(record.spec or record.method if kind == "method" else record.attack)[0]
    if name in BUILT_IN[kind]:
        spec = SPECS[kind].parse(name)
        return Description(spec.summary, spec.info.paper)
    paper = record.papers.get(kind, "")
    return Description(f"A user's own {kind}, {name}.", paper if paper.startswith(("https://", "http://")) else "")


def command(rows: Sequence[Row]) -> str:
    """That makes these rows, which are one method's."""
    record = rows[0].record
    words = ["eraselab", "run", *(record.arguments or _likely_arguments(record))]
    words += ["--method", record.spec or record.method]
    for row in rows:
        words += ["--attack", row.record.attack]
    for seed in sorted({seed for row in rows for seed in row.by_seed}) if record.method != UNEDITED else ():
        words += ["--seed", str(seed)]
    return shlex.join(words)


def images_command(method: str) -> str:
    return shlex.join(["eraselab", "images", "DIR", "--method", method, "--failures", "--out", "failures"])


def figure_command(method: str) -> str:
    return shlex.join(["eraselab", "figure", "DIR", "--method", method, "--failures", "--out", "failures.pdf"])


def _likely_arguments(record: Record) -> list[str]:
    """Of an older record, which does not keep the arguments of its run."""
    words = [record.suite if record.suite in suite_names() else f"{record.suite}.toml"]
    for target in record.protocol.get("targets", ()):
        words += ["--concept", target]
    return words + (["--limit", str(limit)] if (limit := record.protocol.get("limit")) else [])


def mean_costs(rows: Sequence[Row]) -> dict[str, float]:
    """Of one method's edits. One edit serves every attack, so it counts once."""
    records = [seed.record for row in reversed(rows) for seed in row.by_seed.values()]
    edits = {(record.seed, target): cost for record in records for target, cost in record.costs.items()}
    known = {name: [cost[name] for cost in edits.values() if cost.get(name) is not None] for name in COSTS}
    return {name: fmean(values) for name, values in known.items() if values}


def provenances(rows: Sequence[Row]) -> dict[str, list[str]]:
    """Each distinct one, with the attacks whose rows have it."""
    found: dict[str, list[str]] = {}
    for row in rows:
        found.setdefault(as_text(row.record.provenance), []).append(row.record.attack)
    return found


def as_text(settings: Any) -> str:
    return "\n".join(f"{name}: {json.dumps(value, ensure_ascii=False)}" for name, value in settings.items())
