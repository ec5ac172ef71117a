"""Finds the rows that a user names in folders of scores."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from eraselab.errors import BadInput, unknown
from eraselab.metrics.measure import Row
from eraselab.metrics.own import with_metrics
from eraselab.metrics.ranking import CAN_USE, Standings, standings
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.options import split_label
from eraselab.plugins.spec import MetricSpec
from eraselab.storage.baselines import scores_folder
from eraselab.storage.merging import merge, read_folder
from eraselab.storage.records import UNEDITED, Record
from eraselab.storage.subsets import on_subsets

WORST = "worst"


@dataclass(frozen=True)
class Ranking:
    """The rows under one attack, or their worst case over several."""

    name: str  # as a user gives it
    title: str
    rows: dict[str, Row]  # by method, best first
    over: Sequence[str] = ()  # of a worst case: the attacks that count in it


def read_folders(folders: Sequence[str | Path]) -> list[list[Record]]:
    if not folders:
        raise BadInput("name at least one folder of scores")
    return [read_folder(scores_folder(folder).absolute()) for folder in folders]  # drawing changes the directory


def suite_in(folders: Sequence[list[Record]], name: str | None, metrics: Sequence[MetricSpec] = ()) -> Standings:
    """The folders' rows, ranked together as on a leaderboard."""
    found = with_metrics([record for records in folders for record in records], metrics)
    records = list(merge(on_subsets(found)).values())
    suites = sorted({record.suite for record in records})
    if name is None and len(suites) > 1:
        raise BadInput(f"these scores are of several suites; choose with --suite from {', '.join(suites)}")
    if name is not None and name not in suites:
        raise unknown("suite", name, suites)
    (suite,) = standings([record for record in records if name in (None, record.suite)])
    return suite


def ranking(suite: Standings, name: str) -> Ranking:
    """By the name of an attack or of a threat model, or `worst`."""

    def by_method(rows: Sequence[Row]) -> dict[str, Row]:
        return {row.record.method: row for row in rows}

    if name in suite.attacks:
        return Ranking(name, name, by_method(suite.attacks[name]))
    if name in (WORST, "worst case", "worst-case"):
        return Ranking(WORST, "worst case", by_method(suite.worst), suite.counted)
    for threat, rows in suite.threats.items():
        if name == threat:
            return Ranking(name, f"worst case, {threat}", by_method(rows), suite.counted_in(threat))
    if name in CAN_USE:
        raise BadInput(f"no attack of the threat model {name} counts in these scores")
    raise unknown("attack", name, [*suite.attacks, WORST, *suite.threats])


def methods_named(names: Sequence[str], known: Collection[str]) -> list[str]:
    """In the order given. A grid's name stands for all its rows."""
    chosen: list[str] = []
    for name in names:
        if not (rows := [name] if name in known else [row for row in known if split_label(row)[0] == name]):
            raise unknown("method", name, known)
        chosen += rows
    return list(dict.fromkeys(chosen))


def methods_of(folder: Sequence[Record], suite: Standings) -> list[str]:
    """The erasing methods that have rows in a folder: the user's own and then ours, each from best to worst."""
    paths = {record.path for record in folder}
    rows = (row for rows in suite.attacks.values() for row in rows)
    there = {row.record.method for row in rows if any(seed.record.path in paths for seed in row.images.seeds)}
    names = [row.record.method for row in suite.worst if row.record.method in there - {UNEDITED}]
    return sorted(names, key=lambda name: split_label(name)[0] in BUILT_IN["method"])


def display_names(wanted: Mapping[str, str] | Sequence[str], known: Collection[str]) -> dict[str, str]:
    """From a dictionary, or from texts such as "uce:lam=0.1=Ours", which are cut after the longest known name."""
    names: dict[str, str] = {}
    if isinstance(wanted, Mapping):
        names, wanted = {old: str(new) for old, new in wanted.items()}, []
    for text in wanted:
        if "=" not in text:
            raise BadInput(f"write a name as in --name uce=UCE, not {text!r}")
        old = max((name for name in known if text.startswith(f"{name}=")), key=len, default=text.rpartition("=")[0])
        names[old] = text[len(old) + 1 :]
    if strangers := names.keys() - set(known):
        raise unknown("name to replace:", min(strangers), known)
    return names
