"""Runs a job: every method on every target under every attack, ending in a record for each method and attack."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, product
from typing import Any, Protocol, TypeVar

from eraselab.metrics.images import UNEDITED
from eraselab.planning.workload import Workload
from eraselab.plugins.spec import MethodSpec
from eraselab.runner.growing import Growth
from eraselab.runner.protocol import Facts, is_outdated, protocol_of, require_comparable, still_holds
from eraselab.runner.recording import record_of, write_origin
from eraselab.runner.worker import Outcome, Setup, Worker
from eraselab.storage.history import History
from eraselab.storage.records import Record, record_paths
from eraselab.types import Target
from eraselab.utils.progress import console, progress

T = TypeVar("T")


@dataclass
class Evaluated:
    """One erased model's outcomes by attack, and how long workers spent on it."""

    method: MethodSpec
    target: Target
    outcomes: dict[str, Outcome]
    seconds: float


class Workers(Protocol):
    """Where the tasks run: in this process, or in a `Pool` of others."""

    count: int

    def begin(self, workload: Workload) -> None:
        """Tell every worker of the whole run."""
        ...

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        """`function(worker, *task)` for each task, in order."""
        ...

    def evaluate(self, methods: Sequence[MethodSpec], targets: Sequence[Target]) -> Iterator[Evaluated]:
        """`Worker.evaluate` for each method and target, as they finish. The first method is the unedited model."""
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

    def evaluate(self, methods: Sequence[MethodSpec], targets: Sequence[Target]) -> Iterator[Evaluated]:
        for method, target in product(methods, targets):
            started = time.perf_counter()
            outcomes = self._worker.evaluate(method, target)
            yield Evaluated(method, target, outcomes, time.perf_counter() - started)


@dataclass
class Finished:
    """What a run leaves for its caller."""

    records: list[Record] = field(default_factory=list)
    tracebacks: dict[str, str] = field(default_factory=dict)  # method: that of its first failure


def run_job(setup: Setup, workers: Workers, history: History, baselines: Sequence[list[Record]] = ()) -> Finished:
    """`baselines` holds the records of each folder that the run is to be ranked against."""
    job, finished = setup.job, Finished()
    facts, *_ = workers.map(Worker.describe, [()] * workers.count)  # so that all load at once
    console.print(f"running on {facts.running}" + (f", as do {workers.count - 1} more" if workers.count > 1 else ""))
    targets = list(workers.map(Worker.with_nearest, [(t,) for t in job.targets])) if job.suite.nearest else job.targets
    workload = Workload(job, targets, facts.sampler["size"], facts.references, setup.keep_images)
    for theirs in baselines:
        require_comparable(workload, theirs, facts)
    workers.begin(workload.expected())
    if job.within:
        growth = Growth(workload, facts, history.records(), chain(*baselines), workers.map)
        workload = growth.grow()
        evaluated: Iterable[Evaluated] = (
            Evaluated(m, t, growth.outcomes(m, t), growth.seconds[m.label, m.seed, t])
            for m, t in product(job.methods, targets)
        )
    else:
        evaluated = workers.evaluate(job.methods, targets)  # nothing is done until it is read
    protocols = {attack.label: protocol_of(workload, attack, facts) for attack in job.attacks}
    _review(history, workload, facts)

    with progress("edited models", (len(job.methods) - 1) * len(targets)) as advance:
        for method, models in _whole_methods(evaluated, len(targets), advance):
            for attack in job.attacks:
                by_target = {target: models[target].outcomes[attack.label] for target in targets}
                record, pictures = record_of(workload, method, attack, protocols[attack.label], facts, by_target)
                for old, folder in history.add(record, pictures):
                    console.print(f"the earlier row of {old.method} under {old.attack} is now in {folder}")
                write_origin(record, job, method, attack, by_target)
                finished.records.append(record)
                if tracebacks := [outcome.traceback for outcome in by_target.values() if outcome.traceback]:
                    finished.tracebacks.setdefault(method.label, tracebacks[0])
            seed = f", seed {method.seed}" if len(job.seeds) > 1 and method.takes_seeds else ""
            console.print(f"{method.label}{seed}: finished in {sum(m.seconds for m in models.values()):.0f} s")
    return finished


def _whole_methods(
    models: Iterable[Evaluated], targets: int, advance: Callable[[int], None]
) -> Iterator[tuple[MethodSpec, dict[Target, Evaluated]]]:
    """Each method, as soon as it has been through all the targets."""
    begun: dict[tuple[str, int], dict[Target, Evaluated]] = {}
    for model in models:
        method = model.method
        begun.setdefault(key := (method.label, method.seed), {})[model.target] = model
        advance(method.label != UNEDITED)
        if len(begun[key]) == targets:
            yield method, begun.pop(key)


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
