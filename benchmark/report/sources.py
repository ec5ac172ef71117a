"""Finding records in folders, and refusing to mix protocols."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from eraselab.errors import BadInput, NotComparable
from eraselab.records import Record, read_record, record_paths

Key = tuple[str, str, str]  # suite, attack, method


def read_folder(folder: Path) -> list[Record]:
    """The records of a run, or of the runs in a folder's sub-folders."""
    if not folder.is_dir():
        raise BadInput(f"{folder} is not a folder")
    paths = record_paths(folder) or [path for run in sorted(folder.iterdir()) for path in record_paths(run)]
    if not paths:
        raise BadInput(f"{folder} holds no scores; give the --out folder of an `eraselab run`")
    return [read_record(path) for path in paths]


def merge(records: list[Record]) -> dict[Key, Record]:
    """One record for each row: the first that is complete, or else the first."""
    firsts: dict[tuple[str, str], Record] = {}
    for record in sorted(records, key=lambda record: "configs" not in record.protocol):  # the fullest protocol first
        require_same_protocol(firsts.setdefault((record.suite, record.attack), record), record)
    chosen: dict[Key, Record] = {}
    for record in records:
        key = record.suite, record.attack, record.method
        if key not in chosen or (_complete(record) and not _complete(chosen[key])):
            chosen[key] = record
    _require_one_model(list(firsts.values()))
    return chosen


def _complete(record: Record) -> bool:
    return not record.problems and bool(record.scores["scored"].all())


def _require_one_model(records: list[Record]) -> None:
    """A suite's attacks meet in the worst case, so they must be attacks on the same model."""
    firsts: dict[str, Record] = {}
    for record in records:
        require_same_protocol(firsts.setdefault(record.suite, record), record, only=("weights", "configs"))


def require_same_protocol(first: Record, second: Record, only: tuple[str, ...] = ()) -> None:
    if found := mismatches(first.protocol, second.protocol, only):
        raise NotComparable(f"{first.path} and {second.path} have different protocols: {found}")


def mismatches(first: dict[str, Any], second: dict[str, Any], only: Sequence[str] = ()) -> str:
    """The fields of two protocols that differ, in words. Version 0.1 had no `configs`, so none is asked of it."""
    keys = set(only or first.keys() | second.keys()) - ({"configs"} - (first.keys() & second.keys()))
    ours, theirs = (json.loads(json.dumps({key: p.get(key) for key in keys}, default=str)) for p in (first, second))
    return "; ".join(f"{path} is {_shown(a)} against {_shown(b)}" for path, a, b in differences(ours, theirs))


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
