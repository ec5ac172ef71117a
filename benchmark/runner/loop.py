"""Runs a job: every method on every target under every attack, ending in a record for each method and attack."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from typing import Any, Protocol, TypeVar

from eraselab.metrics.images import UNEDITED
from eraselab.planning.workload import Workload
from eraselab.runner.growing import Growth
from eraselab.runner.protocol import Facts, is_outdated, protocol_of, require_comparable, still_holds
from eraselab.runner.recording import record_of
from eraselab.runner.worker import Setup, Worker
from eraselab.storage.history import History
from eraselab.storage.records import Record, record_paths
from eraselab.suites.job import Job
from eraselab.types import Target
from eraselab.utils.progress import console, progress

T = TypeVar("T")


class Workers(Protocol):
    """Where the tasks run: in this process, or on Ray."""

    count: int

    def begin(self, workload: Workload) -> None:
        """Tell every worker of the whole run."""
        ...

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`function(worker, *task)` for each task, in order."""
        ...


class OneWorker:
    """Runs every task in this process."""

    count = 1

    def __init__(self, setup: Setup) -> None:
        self._worker = Worker(setup)

    def begin(self, workload: Workload) -> None:
        self._worker.begin(workload)

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        return (function(self._worker, *task) for task in tasks)


@dataclass
class Finished:
    """What a run leaves for its caller."""

    records: list[Record] = field(default_factory=list)
    tracebacks: dict[str, str] = field(default_factory=dict)  # method: that of its first failure


def run_job(setup: Setup, workers: Workers, history: History, baselines: Sequence[list[Record]] = ()) -> Finished:
    """`baselines` holds the records of each folder that the run is to be ranked against."""
    job, finished = setup.job, Finished()
    (facts,) = workers.map(Worker.describe, [()])
    console.print(f"running on {facts.running}" + (f", as do {workers.count - 1} more" if workers.count > 1 else ""))
    targets = list(workers.map(Worker.with_nearest, [(t,) for t in job.targets])) if job.suite.nearest else job.targets
    workload = Workload(job, targets, facts.sampler["size"], facts.references, setup.keep_images)
    for theirs in baselines:
        require_comparable(workload, theirs, facts)
    workers.begin(workload.expected())
    models = [(method, target) for method in job.methods for target in targets]
    if job.within:
        growth = Growth(workload, facts, history.records(), chain(*baselines), workers.map)
        workload, results = growth.grow(), iter([growth.outcomes(*model) for model in models])
    protocols = {attack.label: protocol_of(workload, attack, facts) for attack in job.attacks}
    _review(history, workload, facts)
    if not job.within:
        if workers.count > 1:
            _fill_store_in_parallel(job, workers, targets)
        results = workers.map(Worker.evaluate, models)
    with progress("edited models", (len(job.methods) - 1) * len(targets)) as advance:
        for number, method in enumerate(job.methods):
            started, outcomes = time.perf_counter(), {}
            for target in targets:
                outcomes[target] = next(results)
                advance(1 if number else 0)
            for attack in job.attacks:
                by_target = {target: outcomes[target][attack.label] for target in targets}
                record, pictures = record_of(workload, method, attack, protocols[attack.label], facts, by_target)
                for old, folder in history.add(record, pictures):
                    console.print(f"the earlier row of {old.method} under {old.attack} is now in {folder}")
                finished.records.append(record)
                if tracebacks := [outcome.traceback for outcome in by_target.values() if outcome.traceback]:
                    finished.tracebacks.setdefault(method.label, tracebacks[0])
            seed = f", seed {method.seed}" if len(job.seeds) > 1 and method.takes_seeds else ""
            console.print(f"{method.label}{seed}: finished in {time.perf_counter() - started:.0f} s")
    return finished


def _review(history: History, workload: Workload, facts: Facts) -> None:
    """Earlier rows stay if they are comparable with this run's, and are marked if their method has changed since."""
    job, stored = workload.job, history.records()
    unmarked = history.unmarked([target.name for target in job.targets]) if job.sensitive else []
    # Without any record, the store's images are those of a killed run, which may have been this one unmarked.
    if (
        job.sensitive
        and (unmarked or not record_paths(history.folder))
        and (removed := history.remove_pictures(unmarked))
    ):
        console.print(
            f"deleted {removed} file(s) of pictures that a run which was not sensitive had left in this folder"
        )
    if unmarked:
        console.print(
            f"{len(unmarked)} record(s) in {history.folder} are not of a sensitive run, and hold their prompts"
        )
    holds = cache(lambda protocol, attack: still_holds(json.loads(protocol), attack, workload, facts))
    for record in sorted(stored, key=lambda record: record.method == UNEDITED):
        if not holds(json.dumps(record.protocol), record.attack):
            folder = history.set_aside(record)
            console.print(f"{record.method} under {record.attack} had another protocol: moved to {folder}")
    history.mark_outdated(r.method for r in history.records() if r.method != UNEDITED and is_outdated(r, job))


def _fill_store_in_parallel(job: Job, workers: Workers, targets: list[Target]) -> None:
    """Spread the drawing and judging of single models over all workers. The run proper then finds it in the store."""
    none, *others = job.methods
    models = [(method, target) for method in others if method.is_cached and method.is_built_in for target in targets]
    list(workers.map(Worker.store_scores, [(none, None, part, workers.count) for part in range(workers.count)]))
    if (parts := workers.count // max(1, len(models))) > 1:
        list(workers.map(Worker.store_erased, models))
        list(workers.map(Worker.store_scores, [(*model, part, parts) for model in models for part in range(parts)]))
