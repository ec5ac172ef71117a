"""Running a judge's network over many inputs in bounded memory."""

import os
import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from cachetools import RRCache
from torch import Tensor

from eraselab.errors import EraselabError
from eraselab.types import batches

Item = TypeVar("Item")
Result = TypeVar("Result")


def on_threads(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Map on several cores: Pillow releases the interpreter lock while it resizes."""
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as threads:
        return list(threads.map(function, items))


@contextmanager
def float32_convolutions() -> Iterator[None]:
    """A GPU's default is TF32, whose rounding varies with the batch size.

    The setting holds for every thread, so whoever draws beside a judge enters this first.
    """
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    before, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        convolutions.fp32_precision = before


def in_batches(
    network: Callable[[Tensor], Tensor],
    prepare: Callable[[Item], Tensor],
    items: Sequence[Item],
    device: str,
    batch_size: int | None = None,
) -> Tensor:
    """`network(prepare(item))` for each of at least one item, in float32, stacked on the device."""
    kind = torch.device(device).type
    batch_size = batch_size or (16 if kind == "cpu" else 64)
    outputs = []
    with torch.no_grad(), torch.autocast(kind, enabled=False), float32_convolutions():
        for batch in batches(items, batch_size):
            outputs.append(network(torch.stack(on_threads(prepare, batch)).to(device)))
    result = torch.cat(outputs)
    if not result.sum().isfinite():
        raise EraselabError("a judge's network gave a non-finite output; its weights may be damaged")
    return result


class Memo:
    """A batched function that remembers its results, up to a number of megabytes.

    When full it forgets at random. Each method goes through the same items in the same order, so the oldest is the
    one that is wanted next.
    """

    def __init__(self, compute: Callable[[list[Any]], Tensor], megabytes: int) -> None:
        self.compute = compute
        choice = random.Random(0).choice  # not the global generator, which a method may have seeded
        self.known: RRCache[Hashable, Tensor] = RRCache(megabytes * 2**20, choice, getsizeof=lambda row: row.nbytes)

    def __call__(self, items: Sequence[Hashable]) -> Tensor:
        rows = {item: self.known[item] for item in items if item in self.known}
        if new := [item for item in dict.fromkeys(items) if item not in rows]:
            # A row that was not cloned would keep its whole batch alive.
            rows.update(zip(new, map(torch.clone, self.compute(new)), strict=True))
            self.known.update({item: rows[item] for item in new if rows[item].nbytes <= self.known.maxsize})
        return torch.stack([rows[item] for item in items])
