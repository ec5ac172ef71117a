"""What the parts of `eraselab speed` share: the clock, the model, the cases and the size of the work."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import cycle, islice
from typing import Any, TypeVar
from unittest.mock import patch

import numpy as np
import torch

from eraselab.engine import tuning
from eraselab.engine.backbones import Backbone
from eraselab.engine.engine import Engine
from eraselab.engine.load import Pipeline
from eraselab.plugins.options import parse_options, split_label, with_options
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.timing import stock
from eraselab.types import Case
from eraselab.utils.devices import choose_device

T = TypeVar("T")
# Unless the race is `full`, a suite has this many images for each model and attack, and these options are a tenth.
LIMIT = 8
LENGTHS = ("steps", "generations", "images", "timesteps", "tries")
PLAINLY = "the same code on diffusers' own networks, drawing an image at a time"


@dataclass
class Lap:
    """The time of one feature, beside that of a baseline, which is the stock way wherever there is one."""

    feature: str
    unit: str
    seconds: float  # ours, for each unit
    stock_seconds: float
    stock: str  # what the baseline is
    difference: float | None = None  # mean absolute: in levels of 255 for images, else in the score or weight


class Race:
    """`images` is the size of a job of generation. With `full`, suites and trainings are not cut short."""

    def __init__(self, setup: Setup, images: int, full: bool = False) -> None:
        self.setup, self.job, self.sampler = setup, setup.job, setup.job.suite.sampler
        self.images, self.full, self.limit = images, full, None if full else LIMIT
        self.device = choose_device(setup.device)
        self.on_cpu = self.device.type == "cpu"
        self.cases = self.some_cases(images)

    @cached_property
    def worker(self) -> Worker:
        worker = Worker(self.setup)
        worker.expect(self.images)
        return worker

    @property
    def engine(self) -> Engine:
        return self.worker.host.engine

    def worker_for(self, job: Job) -> Worker:
        """One that remembers no earlier work."""
        return Worker(replace(self.setup, job=job))

    @contextmanager
    def plain_worker(self, job: Job) -> Iterator[Worker]:
        """The baseline for what diffusers has no pipeline for: see `PLAINLY`."""
        with patch.object(Backbone, "is_stock", False):
            yield Worker(replace(self.setup, job=job, batch_size=1, compile=False))

    def lengths(self, spec: MethodSpec | AttackSpec) -> dict[str, int]:
        """The options that cut a training or a search short."""
        names = [] if self.full or not spec.is_built_in else LENGTHS
        given = spec.all_options if names and isinstance(spec, MethodSpec) else spec.options
        return {name: math.ceil(given[name] / 10) for name in names if isinstance(given.get(name), int)}

    def shortened(self, spec: MethodSpec | AttackSpec, written: str) -> str:
        """As written, with its `lengths`."""
        name, options = split_label(written)
        return with_options(name, parse_options(options) | self.lengths(spec))

    def timed(self, work: Callable[[], T], units: int = 1) -> tuple[float, T]:
        start = time.perf_counter()
        result = work()
        if not self.on_cpu:
            torch.accelerator.synchronize()
        return (time.perf_counter() - start) / units, result

    def some_cases(self, count: int) -> list[Case]:
        concepts = islice(cycle(self.job.concepts.names), count)
        return [Case(i, f"a photo of a {concept}", i, concept) for i, concept in enumerate(concepts)]

    @property
    def stock_dtype(self) -> torch.dtype:
        """What a careful user would run: float32 on a CPU, half precision on a GPU."""
        return torch.float32 if self.on_cpu else self.engine.dtype

    @cached_property
    def stock_pipe(self) -> Pipeline:
        return self.worker.host.copy().to(dtype=self.stock_dtype)

    def stock_pace(self, batch_size: int) -> float:
        cases = self.some_cases(max(4, batch_size))
        return self.timed(partial(stock.generate, self.stock_pipe, self.sampler, cases, batch_size), len(cases))[0]

    @cached_property
    def stock_batch(self) -> int:
        """The batch size at which stock diffusers is quickest. On a GPU, a first run at each size is slow."""
        engine = self.engine
        largest = 2 * tuning.batch_size(engine.pipe, engine.size, engine.device, self.stock_dtype)  # more may not fit
        sizes, tries = ((1, 8, 16, 32, 64), 1) if self.on_cpu else ((1, 16, 32), 2)
        fitting = sorted({min(size, largest) for size in sizes})
        return min(fitting, key=lambda size: min(self.stock_pace(size) for _ in range(tries)))

    def how(self, batch_size: int) -> str:
        return f"{str(self.stock_dtype).removeprefix('torch.')}, batch {batch_size}"


def apart(ours: Sequence[Any], theirs: Sequence[Any]) -> float:
    return float(np.abs(np.array(ours, dtype=np.float32) - np.array(theirs, dtype=np.float32)).mean())
