"""`eraselab check`: has any result become worse than in a baseline run, or does one disagree with a paper?"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd

from eraselab.errors import BadInput, NotComparable, unknown
from eraselab.metrics.catalogue import METRICS
from eraselab.metrics.changes import changes, holm, total_failure_p
from eraselab.metrics.images import UNEDITED, Images, Plan
from eraselab.metrics.measure import target_states
from eraselab.metrics.own import with_metrics
from eraselab.metrics.ranking import standings
from eraselab.plugins.spec import MetricSpec
from eraselab.report import findings, outputs
from eraselab.report.published.figures import names_published
from eraselab.report.published.gate import against_published
from eraselab.report.sheets import all_rows
from eraselab.report.shrinkage import Finding, on_runs_subset
from eraselab.storage.history import states
from eraselab.storage.merging import (
    Key,
    differences,
    merge,
    read_folder,
    require_same_protocol,
    run_folders,
    with_suites_joined,
)
from eraselab.storage.records import Record
from eraselab.utils.files import writing_to

ALL_TARGETS = "(all)"
UNTESTED = ("fid", "kid")  # scores of whole sets of images, whose noise is unknown
GUARDED = ("acc_e", "acc_p", "flagged", "clip_e", "clip_p", "lpips_e", "lpips_p")  # what a score can rest on
COLUMNS = "finding suite attack method concept metric before after change tolerance p images note good digits".split()  # noqa: SIM905


def check(
    folder: Path, against: Path, out: Path, tolerance: Mapping[str, float], alpha: float, metrics: Sequence[MetricSpec]
) -> pd.DataFrame:
    """A finding for each comparison, worst first. Writes `check.md` and `check.xml` to `out`."""
    for name, value in tolerance.items():
        if not 0 <= value < math.inf:
            raise BadInput(f"the tolerance of {name} must be a number from 0 up, not {value}")
    if not 0 < alpha < 1:
        raise BadInput(f"alpha must lie between 0 and 1, not {alpha}")
    outputs.require_ours(out, outputs.CHECK)
    with writing_to(out):
        findings.remove(out)  # so that an error never leaves an earlier pass in place
    records = with_metrics(read_folder(folder), metrics)
    _check_tolerances(tolerance, records)
    left_out: list[Finding] = []
    if names_published(against):
        rows = all_rows(standings(list(merge(records).values())))
        table, provenance = against_published(rows, tolerance, alpha), []
    else:
        baseline, left_out = on_runs_subset(records, with_metrics(read_folder(against), metrics))
        joined = with_suites_joined([*baseline, *records])
        old, new = merge(joined[: len(baseline)]), merge(joined[len(baseline) :])
        table, provenance = _against_baseline(new, old, tolerance, alpha), _provenance(new, old)
    if absent := [*_unfinished(folder), *left_out]:
        table = pd.concat([table, pd.DataFrame(absent)], ignore_index=True)
    table = table.sort_values("finding", key=lambda x: x.map(findings.KINDS.index), kind="stable", ignore_index=True)
    table.attrs = {
        "exit_code": max((findings.EXIT_CODES.get(kind, 0) for kind in table.finding), default=0),
        "folders": (str(folder), str(against)),
        "provenance": provenance,
        "subset": any(finding["finding"] == "skipped" for finding in left_out),
    }
    with writing_to(out):
        findings.write(table, out)
    return table


def _unfinished(folder: Path) -> list[Finding]:
    """The records of a run that was killed are those of the run before it."""
    return [
        {"finding": "incomplete", "suite": state.suite, "attack": attack, "method": method, "concept": "", "metric": ""}
        | {"note": "the latest run did not finish this row"}
        for run in run_folders(folder)
        for state in states(run)
        for attack, method in state.unfinished
    ]


def _against_baseline(
    new: dict[Key, Record], old: dict[Key, Record], tolerances: Mapping[str, float], alpha: float
) -> pd.DataFrame:
    _require_comparable(new, old)
    found = [finding for _, keys in groupby(sorted(old), lambda key: key[:2]) for finding in _compare(new, old, *keys)]
    found += [_addition(new[key]) for key in sorted(new.keys() - old.keys())]
    return _judged(pd.DataFrame(found, columns=COLUMNS), tolerances, alpha)


def _check_tolerances(tolerance: Mapping[str, float], records: Iterable[Record]) -> None:
    known = {*METRICS, *(f"{own}{name}" for record in records for name in record.metrics for own in ("", "own_"))}
    if strangers := tolerance.keys() - known:
        raise unknown("metric", min(strangers), known)


def _require_comparable(new: dict[Key, Record], old: dict[Key, Record]) -> None:
    ours, theirs = ({key[0] for key in run} for run in (new, old))
    if not ours & theirs:
        raise NotComparable(f"no suite in common: {', '.join(sorted(ours))} against {', '.join(sorted(theirs))}")
    baselines = {key[:2]: record for key, record in old.items()}
    for key, record in new.items():
        require_same_protocol(record, baselines.get(key[:2], record))


def _compare(new: dict[Key, Record], old: dict[Key, Record], *keys: Key) -> Iterator[Finding]:
    """The rows of one suite and attack. Equal seeds are paired, and the baseline decides what is measurable."""
    plan = Plan([old[key] for key in keys])
    for _, group in groupby(keys, lambda key: key[2]):
        seeds = list(group)
        for key in (key for key in seeds if key not in new):
            which = f"seed {key[3]} is " if any(other[:3] == key[:3] for other in new) else ""
            yield _labels(old[key]) | {"finding": "incomplete", "note": f"{which}missing from this run"}
        if paired := [key for key in seeds if key in new]:
            before, after = (Images.pooled([Images(plan, run[key]) for key in paired]) for run in (old, new))
            yield from (_labels(before.record) | found for found in _row(before, after))


def _row(before: Images, after: Images) -> Iterator[Finding]:
    plan = before.plan
    was, now = target_states(before, plan.unedited), target_states(after, before)
    scopes = {}
    for name, rows in plan.targets.items():
        if was[name].status == now[name].status == "ok":
            scopes[name] = rows
        elif was[name].status == "n/a" and now[name].status in ("n/a", "ok"):
            yield {"concept": name, "finding": "skipped", "note": "n/a in the baseline"}
        else:
            where, state = ("the baseline", was[name]) if now[name].status == "ok" else ("this run", now[name])
            yield {"concept": name, "finding": "incomplete", "note": f"{state.status} in {where}: {state.notes[0]}"}
    together = [(ALL_TARGETS, plan.everything)] if len(scopes) == len(plan.targets) > 1 else []
    for name, rows in [*scopes.items(), *together]:
        for change in changes(before, after, rows):
            yield {"concept": name} | asdict(change) | _about(plan, change.metric, change.after)
    for name in scopes:
        old, new = (images.record.set_scores.get(name, {}) for images in (before, after))
        for metric in (metric for metric in UNTESTED if metric in old):
            numbers = {"before": old[metric], "after": new.get(metric, math.nan)}
            yield {"concept": name, "metric": metric} | numbers | _about(plan, metric, numbers["after"])


def _about(plan: Plan, metric: str, after: float) -> Finding:
    info = plan.describe(metric)
    lost = {} if math.isfinite(after) else {"finding": "incomplete", "note": "missing from this run"}
    return {"tolerance": info.tolerance, "good": info.sign, "digits": info.digits} | lost


def _addition(record: Record) -> Finding:
    broken = [problem["message"] for problem in record.problems.values() if problem["status"] != "n/a"]
    if broken or not (record.problems or record.scores["scored"].all()):
        return _labels(record) | {"finding": "incomplete", "note": broken[0] if broken else "images have no score"}
    which = f"seed {record.seed} is " if record.seed else ""
    return _labels(record) | {"finding": "skipped", "note": f"{which}not in the baseline"}


def _labels(record: Record) -> Finding:
    return {"suite": record.suite, "attack": record.attack, "method": record.method}


def _judged(table: pd.DataFrame, tolerances: Mapping[str, float], alpha: float) -> pd.DataFrame:
    texts = ["finding", "concept", "metric", "note"]
    table[texts] = table[texts].astype(object).fillna("")
    table["change"] = table.after - table.before
    table["tolerance"] = table.metric.map(dict(tolerances)).astype(float).fillna(table.tolerance.astype(float))
    tested = table.p.notna()
    table.loc[tested, "p"] = holm(table.p[tested].to_numpy())

    large = table.change.abs().round(8) > table.tolerance
    worse = table.change * table.good.astype(float) <= 0  # with no good direction, any change is for the worse
    worse |= table.method == UNEDITED  # nothing should move the unedited model, in any direction
    verdict = pd.Series("unchanged", table.index).mask(large, "uncertain")
    verdict = verdict.mask(large & (table.p < alpha), worse.map({True: "regression", False: "improvement"}))
    table["finding"] = table.finding.where(table.finding != "", verdict)

    # However clearly a row failed, the correction for so many comparisons could swallow it.
    blind = table.images.map(total_failure_p, na_action="ignore").astype(float) * tested.sum() >= alpha
    blind &= table.metric.isin(GUARDED) & table.finding.isin(["unchanged", "uncertain"])
    table.loc[blind, "note"] = [
        f"rests on {count:.0f} image(s), too few to show even a total failure" for count in table.images[blind]
    ]
    table.loc[blind, "finding"] = "incomplete"
    return table


def _circumstances(record: Record) -> dict[str, Any]:
    return record.provenance | {"seed": record.seed, "models": record.models, "inputs": None}


def _provenance(new: dict[Key, Record], old: dict[Key, Record]) -> list[tuple[str, str, str, str]]:
    """Each field that differs, its two values, and the methods for which it does, unless that is all of them."""
    shared = sorted(new.keys() & old.keys())
    methods: dict[tuple[str, str, str], set[str]] = {}
    for key in shared:
        for path, before, after in differences(_circumstances(old[key]), _circumstances(new[key])):
            methods.setdefault((path, str(before), str(after)), set()).add(key[2])
    everyone = {key[2] for key in shared}
    return [
        (*change, "" if names == everyone else ", ".join(sorted(names))) for change, names in sorted(methods.items())
    ]
