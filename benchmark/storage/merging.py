"""Finding records in folders, and making rows of them: one protocol a table, and one recipe a name."""

import json
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

from eraselab.errors import BadInput, NotComparable
from eraselab.storage.history import current_records
from eraselab.storage.records import UNEDITED, WORST_FIRST, Problem, Record, RowProtocol, record_paths
from eraselab.utils.files import digest

Key = tuple[str, str, str, int]  # suite, attack, method, seed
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
    """One record for each row and seed: of one model's, a run's `own`, or the first complete one, or the first."""
    records = with_suites_joined(sorted(records, key=lambda record: record.path not in own))
    tables: dict[tuple[str, str], Record] = {}
    suites: dict[str, Record] = {}
    for record in sorted(records, key=lambda record: "configs" not in record.protocol):  # the fullest protocol first
        require_same_protocol(tables.setdefault((record.suite, record.attack), record), record)
        require_same_protocol(suites.setdefault(record.suite, record), record, only=OF_THE_SUITE)
    chosen: dict[Key, Record] = {}
    for record in _named_by_model(records):
        first = chosen.setdefault(key := (record.suite, record.attack, record.method, record.seed), record)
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


@dataclass
class _Pool:
    """The erased models behind one row's name."""

    first: Record
    models: dict[int, dict[str, str]]  # by seed


def _named_by_model(records: Sequence[Record]) -> Iterator[Record]:
    """The first model under a name keeps it, with the other seeds of its recipe. Any other gets a name of its own."""
    named: dict[tuple[str, str], list[_Pool]] = {}
    for record in records:
        pools = named.setdefault((record.suite, record.method), [])
        pool = _pool_for(record, pools)
        if pool is not pools[0]:
            seed = f"seed {pool.first.seed}, " if pool.first.seed != pools[0].first.seed else ""
            remark = f"another model than {record.method}'s, stored under the same name"
            name = f"{record.method} ({seed}model {digest(pool.first.models)[:6]})"
            record = replace(record, method=name, remarks=[*record.remarks, remark])
        yield replace(record, seed=pool.first.seed) if record.method == UNEDITED else record


def _pool_for(record: Record, pools: list[_Pool]) -> _Pool:
    """The one that has this very model, or else one of its recipe that lacks its seed, or else a new one."""
    same = [pool for pool in pools if pool.models.get(record.seed) == record.models]
    open_ = [
        pool
        for pool in pools
        if record.seed not in pool.models and (pool.first.recipe == record.recipe or pool.first.models == record.models)
    ]
    if not (found := same + open_):
        pools.append(_Pool(record, {}))
    pool = found[0] if found else pools[-1]
    pool.models[record.seed] = record.models
    return pool


def pooled(seeds: Sequence[Record]) -> Record:
    """The first seed's record, with the problems and remarks of all, and the means of their scores of whole sets."""
    problems: dict[str, Problem] = {}
    found = [(target, problem, record.seed) for record in seeds for target, problem in record.problems.items()]
    for target, problem, seed in sorted(found, key=lambda each: WORST_FIRST.index(each[1]["status"])):
        which = "" if all(record.problems.get(target) == problem for record in seeds) else f"seed {seed}: "
        problems.setdefault(target, {"status": problem["status"], "message": which + problem["message"]})
    set_scores = {
        target: {
            name: fmean(record.set_scores[target][name] for record in seeds)
            for name in scores
            if all(name in record.set_scores.get(target, {}) for record in seeds)
        }
        for target, scores in seeds[0].set_scores.items()
    }
    remarks = list(dict.fromkeys(remark for record in seeds for remark in record.remarks))
    return replace(seeds[0], problems=problems, set_scores=set_scores, remarks=remarks)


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
