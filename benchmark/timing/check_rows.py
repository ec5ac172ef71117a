"""The rows of `make gpu-check`, and the measurements that all its parts take."""

import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch

from eraselab.errors import one_line
from eraselab.timing.race import apart
from eraselab.utils.devices import release_memory

T = TypeVar("T")
LEVELS = {torch.float16: 1.0, torch.bfloat16: 4.0}  # the largest mean difference from stock diffusers, of 255


class Row(NamedTuple):
    """One finding."""

    of: str
    measure: str
    value: object
    passed: bool = True


def attempt(name: str, rows: Iterable[Row]) -> Iterator[Row]:
    """The rows, of which an error is the last."""
    try:
        yield from rows
    except Exception as error:
        traceback.print_exc()
        yield Row(name, "error", one_line(error)[:300], False)


def hold_to(gigabytes: int) -> None:
    """Leave this process what a card of that size has beside CUDA itself, which takes up to 1 GB."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, (gigabytes - 1) * 1e9 / torch.cuda.mem_get_info()[1]))


def peak(name: str, works: Callable[[], bool]) -> Iterator[Row]:
    release_memory(torch.device("cuda"))
    torch.cuda.reset_peak_memory_stats()
    worked = works()
    yield Row(name, "peak GB", round(torch.cuda.max_memory_allocated() / 1e9, 1), worked)


def timed(work: Callable[[], T]) -> tuple[float, T]:
    torch.cuda.synchronize()
    start, result = time.perf_counter(), work()
    torch.cuda.synchronize()
    return time.perf_counter() - start, result


def near(name: str, ours: list[Any], theirs: list[Any], dtype: torch.dtype) -> Row:
    levels = apart(ours, theirs)
    return Row(name, "levels from stock", round(levels, 3), levels <= LEVELS[dtype])
