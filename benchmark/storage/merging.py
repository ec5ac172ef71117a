"""Finding records in folders, and making rows of them: one protocol a table, and one erased model a name."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from eraselab.errors import BadInput, NotComparable
from eraselab.storage.history import current_records
from eraselab.storage.records import Record, RowProtocol, record_paths
from eraselab.utils.files import digest

Key = tuple[str, str, str]  # suite, attack, method
OF_THE_SUITE = ("weights", "configs", "sampler", "targets")  # its attacks meet in the worst case, so these must agree
DIGESTS = {  # their values would tell a reader nothing
    "weights": "the base model's weights differ",
    "configs": "the base model's configs or tokenizer differ",
    "cases": "the cases differ (prompts, seeds or concepts to keep)",
    "attack.candidates": "the concepts that the attack may train on differ",
}


def run_folders(folder: Path) -> list[Path]:
    """The folder of a run, or the runs in a folder's sub-folders."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder")
    runs = [folder] if record_paths(folder) else [run for run in sorted(folder.iterdir()) if record_paths(run)]
    if not runs:
        raise BadInput(f"{folder} holds no scores; give the --out folder of an `eraselab run`")
    return runs


def read_folder(folder: Path) -> list[Record]:
    if not (records := [record for run in run_folders(folder) for record in current_records(run)]):
        raise BadInput(f"{folder} holds no scores; give the --out folder of an `eraselab run`")
    return records


def merge(records: list[Record], own: Container[Path | None] = ()) -> dict[Key, Record]:
    """One record for each row. Of one model's, that is a run's `own`, or the first complete one, or else the first."""
    records = with_suites_joined(sorted(records, key=lambda record: record.path not in own))
    tables: dict[tuple[str, str], Record] = {}
    suites: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: "configs" not in record.protocol):  # the fullest protocol first
        require_same_protocol(tables.setdefault((record.suite, record.attack), record), record)
        require_same_protocol(suites.setdefault(record.suite, record), record, only=OF_THE_SUITE)
    chosen: dict[Key, Record] = {}
    for record in _named_by_model(records):
        first = chosen.setdefault(key := (record.suite, record.attack, record.method), record)
        if first.path not in own and _complete(record) and not _complete(first):
            chosen[key] = record
    return chosen


def with_suites_joined(records: Sequence[Record]) -> list[Record]:
    """A suite takes the name of an earlier one that has the same protocol under every attack that they share."""
    protocols: dict[str, dict[str, RowProtocol]] = {}
    for record in records:
        protocols.setdefault(record.suite, {}).setdefault(record.attack, record.protocol)
    names: dict[str, str] = {}
    for suite, ours in protocols.items():
        for earlier in names.values():
            shared = ours.keys() & (theirs := protocols[earlier]).keys()
            if shared and not any(mismatches(ours[attack], theirs[attack]) for attack in shared):
                break
        else:
            earlier = suite
        names[suite] = earlier
    return [replace(record, suite=names[record.suite]) for record in records]


def _named_by_model(records: Sequence[Record]) -> Iterator[Record]:
    """The first model under a name keeps it. Any other gets a name that tells it apart."""
    firsts: dict[tuple[str, str], Record] = {}
    for record in records:
        first = firsts.setdefault((record.suite, record.method), record)
        if record.models != first.models:
            seed = f"seed {record.seed}, " if record.seed != first.seed else ""
            remark = f"another model than {record.method}'s, stored under the same name"
            name = f"{record.method} ({seed}model {digest(record.models)[:6]})"
            record = replace(record, method=name, remarks=[*record.remarks, remark])
        yield record


def _complete(record: Record) -> bool:
    return not record.problems and bool(record.scores["scored"].all())


def require_same_protocol(first: Record, second: Record, only: tuple[str, ...] = ()) -> None:
    if found := mismatches(first.protocol, second.protocol, only):
        raise NotComparable(f"{found}, so {first.path} and {second.path} have different protocols")


def mismatches(first: Mapping[str, Any], second: Mapping[str, Any], only: Sequence[str] = ()) -> str:
    """The fields of two protocols that differ, in words. Version 0.1 had no `configs`, so none is asked of it."""
    keys = set(only or first.keys() | second.keys()) - ({"configs"} - (first.keys() & second.keys()))
    ours, theirs = (json.loads(json.dumps({key: p.get(key) for key in keys}, default=str)) for p in (first, second))
    found = sorted(differences(ours, theirs), key=lambda each: each[0] in DIGESTS)
    return "; ".join(DIGESTS.get(path) or f"{path} is {_shown(a)} against {_shown(b)}" for path, a, b in found)


def differences(first: Any, second: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """The dotted path and both values of each field that differs."""
    if isinstance(first, dict) and isinstance(second, dict):
        for key in sorted(first.keys() | second.keys()):
            yield from differences(first.get(key), second.get(key), f"{path}.{key}" if path else key)
    elif first != second:
        yield path, first, second


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 200 else f"{text[:200]}..."
