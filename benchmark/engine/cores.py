"""Keeps a CPU's cores busy on a small network, where sharing out each operation leaves them waiting for each other."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from threading import Barrier
from typing import Any

import torch
from torch import Tensor


def side_by_side(function: Callable[[Any], Tensor], items: Sequence[Any]) -> list[Tensor]:
    """`map` without gradients, two calls at a time on half of the cores each. More would queue for Python's lock."""
    cores, function = torch.get_num_threads(), torch.no_grad()(function)
    if cores % 2 or len(items) < 2:
        return list(map(function, items))
    return list(_two_threads(cores).map(function, items))


@cache
def _two_threads(cores: int) -> ThreadPoolExecutor:
    threads, both = ThreadPoolExecutor(2), Barrier(2)

    def take_half(_: int) -> None:
        both.wait()
        torch.get_num_threads()  # a thread's first use of torch would undo the next line
        torch.set_num_threads(cores // 2)

    list(threads.map(take_half, range(2)))
    torch.set_num_threads(cores)  # the last value set is also what later threads start with
    return threads
