"""Runs a job: every method on every target under every attack, ending in a record for each method and attack."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import astuple, replace
from itertools import islice
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pandas as pd

from eraselab.bench import Bench, Outcome, Setup
from eraselab.core import Case, Target
from eraselab.errors import BadInput
from eraselab.files import digest
from eraselab.job import Job
from eraselab.judges.nudenet_labels import EXPOSED
from eraselab.progress import console
from eraselab.records import Record, read_record, record_paths
from eraselab.registry import EDITING_ATTACKS, Choice
from eraselab.report.sources import require_same_protocol

T = TypeVar("T")
Work = dict[Target, dict[str, list[Case]]]  # target, attack, cases


class Workers(Protocol):
    count: int

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`function(bench, *task)` for each task, in order."""
        ...


class OneWorker:
    count = 1

    def __init__(self, setup: Setup) -> None:
        self._bench = Bench(setup)

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        return (function(self._bench, *task) for task in tasks)


def run_job(job: Job, workers: Workers, out: Path, baselines: Sequence[Record] = ()) -> None:
    (facts,) = workers.map(Bench.describe, [()])
    targets = list(workers.map(Bench.with_nearest, [(t,) for t in job.targets])) if job.suite.nearest else job.targets
    work: Work = {target: {attack.label: job.cases(attack, target) for attack in job.attacks} for target in targets}
    protocols = {attack.label: _protocol(job, attack, work, facts) for attack in job.attacks}
    for theirs in baselines:
        if theirs.suite == job.suite.name and theirs.attack in protocols:
            stored = json.loads(json.dumps(protocols[theirs.attack]))
            require_same_protocol(replace(theirs, protocol=stored, path=out), theirs)
    _set_aside_other_protocols(out, job.suite.name, protocols)
    images = len(job.methods) * sum(len(cases) for by_attack in work.values() for cases in by_attack.values())
    list(workers.map(Bench.expect, [(images // workers.count,)] * workers.count))
    if workers.count > 1:
        _fill_store_in_parallel(job, workers, work)

    results = workers.map(Bench.evaluate, [(m, target, work[target]) for m in job.methods for target in targets])
    for method in job.methods:
        started = time.perf_counter()
        outcomes = dict(zip(targets, islice(results, len(targets)), strict=True))
        for attack in job.attacks:
            by_target = {target: outcomes[target][attack.label] for target in targets}
            record = Record(job.suite.name, method.label, attack.label, protocols[attack.label], pd.DataFrame())
            record.provenance = facts["provenance"] | _provenance(job, method, by_target)
            pictures = _fill(record, job, by_target, work)
            record.save(out, pictures)
        console.print(f"{method.label}: finished in {time.perf_counter() - started:.0f} s")


def _fill_store_in_parallel(job: Job, workers: Workers, work: Work) -> None:
    """Spread the drawing and judging of single models over all workers. The run proper then finds it in the store."""

    def shares(by_attack: dict[str, list[Case]], count: int) -> list[dict[str, list[Case]]]:
        return [
            {
                label: cases[len(cases) * i // count : len(cases) * (i + 1) // count]
                for label, cases in by_attack.items()
            }
            for i in range(count)
        ]

    none, *others = job.methods
    models = [(method, target) for method in others if method.is_repeatable for target in work]
    every = {a.label: list(dict.fromkeys(c for t in work for c in work[t][a.label])) for a in job.attacks}
    edits: list[tuple[Any, ...]] = [(method, target, {}) for method, target in models]
    base = [(none, Target("base", ()), share, False) for share in shares(every, workers.count)]
    list(workers.map(Bench.evaluate, edits + base))
    if (count := workers.count // max(1, len(models))) > 1:
        list(workers.map(Bench.evaluate, [(m, t, share, False) for m, t in models for share in shares(work[t], count)]))


def _protocol(job: Job, attack: Choice, work: Work, facts: dict[str, Any]) -> dict[str, Any]:
    suite = job.suite
    scoring: dict[str, Any] = {"lpips": facts["lpips"]} if facts["lpips"] else {}
    if "nudenet" in facts["judges"]:
        scoring |= {"threshold": job.threshold, "classes": list(EXPOSED)}
    if suite.shares:
        scoring["shares"] = {c: job.shares(c) for target in work for c in target.concepts if job.shares(c)}
    if facts["real_images"]:
        scoring["real_images"] = facts["real_images"]
    settings = {"name": attack.name, **attack.loaded[1]}
    settings.pop("path", None)  # a replayed file is in the cases, wherever it lies
    if attack.name in EDITING_ATTACKS:
        settings |= {"sources": facts["sources"], "edits": [prompts.edits for prompts in suite.editing]}
    return {
        "weights": facts["weights"],
        "sampler": facts["sampler"],
        "targets": [target.name for target in work],
        "limit": job.limit,
        "cases": digest([(astuple(target), list(map(astuple, work[target][attack.label]))) for target in work]),
        "attack": settings,
        "judges": facts["judges"],
        "scoring": scoring,
    }


def _provenance(job: Job, method: Choice, outcomes: dict[Target, Outcome]) -> dict[str, Any]:
    model = Path(job.suite.model).expanduser()
    return {
        "model": model.resolve().name if model.exists() else job.suite.model,
        "source": method.source(),
        "options": method.loaded[1],
        "seed": job.suite.seed,
        "edits": {target.name: outcome.edit for target, outcome in outcomes.items()},
        "dropped_rows": job.dropped_rows,
    }


def _fill(record: Record, job: Job, outcomes: dict[Target, Outcome], work: Work) -> dict[int, bytes]:
    """Put the outcomes into the record, and return their pictures by row."""
    rows: list[dict[str, Any]] = []
    pictures = {}
    for target, outcome in outcomes.items():
        erased, near, kept = set(target.concepts), set(target.neighbours), {*target.keep, *outcome.kept}
        for position, (case, scores) in enumerate(zip(work[target][record.attack], outcome.scores, strict=True)):
            if case in outcome.pictures:
                pictures[len(rows)] = outcome.pictures[case]
            prompt = f"{case.prompt} {case.edit}".strip()
            rows.append(
                {
                    "target": target.name,
                    "case": position,
                    "case_number": case.number,
                    "prompt": digest(prompt) if job.sensitive else prompt,
                    "seed": case.seed,
                    "sample": case.sample,
                    "concept": case.concept,
                    "erased": case.concept in erased,
                    "neighbour": case.concept in near,
                    "kept": case.concept in kept and case.concept not in erased,
                    "scored": scores is not None,
                    **{name: _number(value) for name, value in (scores or {}).items()},
                }
            )
        if outcome.problem:
            record.problems[target.name] = outcome.problem
        if outcome.set_scores:
            record.set_scores[target.name] = outcome.set_scores
        if outcome.cost:
            record.costs[target.name] = outcome.cost
    record.scores = pd.DataFrame(rows)
    return pictures


def _number(value: Any) -> Any:
    """Five decimals are more than any table shows."""
    return round(float(value), 5) if isinstance(value, bool | int | float) else value


def _set_aside_other_protocols(out: Path, suite: str, protocols: dict[str, dict[str, Any]]) -> None:
    """Earlier rows stay in the leaderboard if they are comparable with this run's, and else move to `earlier/`."""
    shared = ("weights", "sampler", "targets", "limit", "judges")
    ours = next(iter(protocols.values()))
    for record in _readable(record_paths(out)):
        wanted = protocols.get(record.attack) or record.protocol | {key: ours[key] for key in shared}
        if record.suite == suite and digest(record.protocol) != digest(wanted):
            assert record.path

            folder = out / "earlier" / record.protocol_name
            moved = folder / record.path.relative_to(out)
            moved.parent.mkdir(parents=True, exist_ok=True)
            for path in record.path.parent.glob(f"{record.path.stem}.*"):
                path.replace(moved.with_suffix(path.suffix))
            console.print(f"{record.method} under {record.attack} had another protocol: moved to {folder}")


def _readable(paths: Sequence[Path]) -> Iterator[Record]:
    for path in paths:
        try:
            yield read_record(path)
        except BadInput:
            continue  # this run replaces it, or else the leaderboard names it
