"""Several workers, on this machine or on Ray: which tasks a run is cut into, and which worker gets which."""

import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from eraselab.allocator import reuse_freed_memory
from eraselab.models.size import model_size
from eraselab.planning.draws import edit_steps
from eraselab.planning.workload import Workload
from eraselab.plugins.spec import MethodSpec
from eraselab.runner.loop import Evaluated
from eraselab.runner.worker import Setup, Worker
from eraselab.types import Target

T = TypeVar("T")


class Actor:
    """One worker's process, which keeps its worker, and so its loaded and compiled model, for the whole run."""

    def __init__(self, setup: Setup, threads: int | None, workers: int) -> None:
        torch.set_num_threads(threads or torch.get_num_threads())
        reuse_freed_memory()
        self._setup, self._workers = setup, workers

    @cached_property
    def _worker(self) -> Worker:
        return Worker(self._setup)

    def begin(self, workload: Workload) -> None:
        self._worker.begin(workload, self._workers)

    def work(self, function: Callable[..., T], *arguments: Any) -> T:
        return function(self._worker, *arguments)


@dataclass(eq=False)
class Task:
    """`function(worker, *arguments)`, once the tasks that it comes `after` are done."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    after: Sequence["Task"] = ()
    is_done: bool = False
    result: Any = None
    seconds: float = 0

    @cached_property
    def kin(self) -> object:
        """Equal for edits that build on what the one before left in its worker's memory."""
        match self.arguments:
            case (MethodSpec() as method, Target() as target, *_):
                return (method.label, method.seed) if method.in_turn else (method.name, method.seed, target.name)
        return self


class Pool(ABC):
    """Workers that share the store, and call the same functions as a single one does."""

    def __init__(self, setup: Setup, count: int) -> None:
        self.count, self._setup = count, setup
        self._kin: list[object] = [None] * count  # of each worker's latest task

    @abstractmethod
    def begin(self, workload: Workload) -> None: ...

    @abstractmethod
    def _submit(self, worker: int, task: Task) -> Future[Any]: ...

    @abstractmethod
    def _result(self, future: Future[Any]) -> Any: ...

    def map(self, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
        in_order = [Task(function, arguments) for arguments in tasks]
        finishing = self._finish(in_order)
        for task in in_order:
            while not task.is_done:
                next(finishing)
            result, task.result = task.result, None
            yield result

    def evaluate(self, methods: Sequence[MethodSpec], targets: Sequence[Target]) -> Iterator[Evaluated]:
        seconds = defaultdict[object, float](float)
        for task in self._finish(self._tasks(methods, targets)):
            method, target = task.arguments[:2]
            seconds[key := (method.label, method.seed)] += task.seconds
            if task.function is Worker.evaluate:
                outcomes, task.result = task.result, None
                yield Evaluated(method, target, outcomes, seconds.pop(key))

    def _tasks(self, methods: Sequence[MethodSpec], targets: Sequence[Target]) -> list[Task]:
        """The longest edits come first, so that the run does not end with one worker on such an edit.

        The base model's images, which all others need, are drawn in parts, and so are theirs if there are few models.
        `Worker.evaluate` then finds those in the store.
        """
        job, (none, *others) = self._setup.job, methods
        size = model_size(job.suite.model, job.suite.revision)
        others.sort(key=lambda method: -edit_steps(job, method, targets[0], size))
        models = [(method, target) for method in others for target in targets]
        if not self._setup.out:
            return [Task(Worker.evaluate, model) for model in (*models, *((none, target) for target in targets))]

        pieces = 2 * self.count  # with one each, a worker that starts late would keep all the others waiting
        base = [Task(Worker.store_scores, (none, None, part, pieces)) for part in range(pieces)]
        parts = pieces // math.ceil(len(models) / 2) if 0 < len(models) < pieces else 1
        edits: list[Task] = []
        rest = [Task(Worker.evaluate, (none, target), base) for target in targets]
        for method, target in models:
            after = base
            # Among many models too, a few edits stand apart, for a worker that would wait for the base model's images.
            if method.is_built_in and method.is_cached and (parts > 1 or len(edits) < self.count - 1):
                edits.append(Task(Worker.store_erased, (method, target)))
                after = [*base, edits[-1]]
                if parts > 1:
                    after = [Task(Worker.store_scores, (method, target, part, parts), after) for part in range(parts)]
                    rest += after
            rest.append(Task(Worker.evaluate, (method, target), after))
        return [*edits, *base, *rest] if parts > 1 else [*base, *edits, *rest]

    def _finish(self, tasks: Sequence[Task]) -> Iterator[Task]:
        """Do the tasks, and yield each when it is done."""
        waiting, done = list(tasks), list[Task]()
        running: dict[Future[Any], tuple[int, Task, float]] = {}
        while True:
            busy = {worker for worker, _, _ in running.values()}
            idle = [worker for worker in range(self.count) if worker not in busy]
            while idle and (ready := [task for task in waiting if all(other.is_done for other in task.after)]):
                worker, task = min(((worker, task) for task in ready for worker in idle), key=self._misfit)
                idle.remove(worker)
                waiting.remove(task)
                self._kin[worker] = task.kin
                running[self._submit(worker, task)] = worker, task, time.perf_counter()
            yield from done  # only now, so that the workers go on while the caller writes
            if not running:
                return
            done = []
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                _, task, started = running.pop(future)
                task.result, task.is_done, task.seconds = self._result(future), True, time.perf_counter() - started
                done.append(task)

    def _misfit(self, pair: tuple[int, Task]) -> int:
        """A worker goes on with its own kin of tasks, and takes another worker's only when there is nothing else."""
        worker, task = pair
        return 0 if task.kin == self._kin[worker] else 2 if task.kin in self._kin else 1
