"""Runs a job: every method on every target under every attack, ending in a record for each method and attack."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar

import pandas as pd

from eraselab.bench import Bench, Outcome, Setup
from eraselab.core import Target
from eraselab.errors import BadInput
from eraselab.files import digest
from eraselab.job import Job
from eraselab.progress import console, progress
from eraselab.protocol import protocol_of, require_comparable
from eraselab.records import Record, read_record, record_paths
from eraselab.registry import Choice
from eraselab.report.sources import mismatches
from eraselab.workload import Work, Workload

T = TypeVar("T")


class Workers(Protocol):
    count: int

    def begin(self, workload: Workload) -> None:
        """Tell every worker of the whole run."""
        ...

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`function(bench, *task)` for each task, in order."""
        ...


class OneWorker:
    count = 1

    def __init__(self, setup: Setup) -> None:
        self._bench = Bench(setup)

    def begin(self, workload: Workload) -> None:
        self._bench.begin(workload)

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        return (function(self._bench, *task) for task in tasks)


def run_job(setup: Setup, workers: Workers, out: Path, baselines: Sequence[Record] = ()) -> None:
    job = setup.job
    (facts,) = workers.map(Bench.describe, [()])
    console.print(f"running on {facts.running}" + f", as do {workers.count - 1} more" * (workers.count > 1))
    targets = list(workers.map(Bench.with_nearest, [(t,) for t in job.targets])) if job.suite.nearest else job.targets
    workload = Workload(job, targets, facts.sampler["size"], facts.references, setup.keep_images)
    protocols = {attack.label: protocol_of(workload, attack, facts) for attack in job.attacks}
    require_comparable(job.suite.name, protocols, baselines)
    _set_aside_other_protocols(out, job.suite.name, protocols)
    workers.begin(workload)
    if workers.count > 1:
        _fill_store_in_parallel(job, workers, targets)

    results = workers.map(Bench.evaluate, [(method, target) for method in job.methods for target in targets])
    with progress("edited models", (len(job.methods) - 1) * len(targets)) as advance:
        for number, method in enumerate(job.methods):
            started, outcomes = time.perf_counter(), {}
            for target in targets:
                outcomes[target] = next(results)
                advance(1 if number else 0)
            for attack in job.attacks:
                by_target = {target: outcomes[target][attack.label] for target in targets}
                record = Record(job.suite.name, method.label, attack.label, protocols[attack.label], pd.DataFrame())
                record.provenance = facts.provenance | _provenance(job, method, by_target)
                pictures = _fill(record, job, by_target, workload.cases)
                record.save(out, pictures)
            console.print(f"{method.label}: finished in {time.perf_counter() - started:.0f} s")


def _fill_store_in_parallel(job: Job, workers: Workers, targets: list[Target]) -> None:
    """Spread the drawing and judging of single models over all workers. The run proper then finds it in the store."""
    none, *others = job.methods
    models = [(method, target) for method in others if method.is_repeatable for target in targets]
    list(workers.map(Bench.store_scores, [(none, None, part, workers.count) for part in range(workers.count)]))
    if (parts := workers.count // max(1, len(models))) > 1:
        list(workers.map(Bench.store_edit, models))
        list(workers.map(Bench.store_scores, [(*model, part, parts) for model in models for part in range(parts)]))


def _provenance(job: Job, method: Choice, outcomes: dict[Target, Outcome]) -> dict[str, Any]:
    model = Path(job.suite.model).expanduser()
    return {
        "model": model.resolve().name if model.exists() else job.suite.model,
        **({"revision": job.suite.revision} if job.suite.revision else {}),
        "source": method.source(),
        "options": method.loaded[1],
        "seed": job.suite.seed,
        "edits": {target.name: outcome.edit for target, outcome in outcomes.items()},
        "prompt_files": job.prompt_digests,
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
    shared = ("weights", "configs", "sampler", "targets", "limit", "judges")
    ours = next(iter(protocols.values()))
    for record in _readable(record_paths(out)):
        wanted = protocols.get(record.attack) or record.protocol | {key: ours[key] for key in shared}
        if record.suite == suite and mismatches(record.protocol, wanted):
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
