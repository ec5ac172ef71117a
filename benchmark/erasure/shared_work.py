"""Work on an unchanging model that a method does alike under all its settings, such as the frozen predictions."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from cachetools import LRUCache
from torch import Tensor

from eraselab.utils.files import digest

T = TypeVar("T", Tensor, list[Any])
ROOM = 2**29  # bytes


def new_memory() -> LRUCache[str, Any]:
    return LRUCache(ROOM, getsizeof=_bytes)


@dataclass(frozen=True)
class SharedWork:
    """Remembers whole calls by their inputs, so that a method's updates are the same to the bit with it and without."""

    memory: LRUCache[str, Any] | None = None  # None: nothing is shared
    model: str = ""  # a digest of the weights that do the work

    def once(self, work: Callable[[], T], *inputs: object) -> T:
        if self.memory is None:
            return work()
        key = digest(self.model, [_hash(each) if isinstance(each, Tensor) else each for each in inputs])
        if key in self.memory:
            return self.memory[key]
        if _bytes(result := work()) <= ROOM:
            self.memory[key] = result
        return result


def _hash(tensor: Tensor) -> list[object]:
    return [tensor.shape, hashlib.sha256(tensor.float().numpy().tobytes()).hexdigest()]


def _bytes(result: Tensor | list[Any]) -> int:
    return result.nbytes if isinstance(result, Tensor) else sum(image.nbytes for image in result)
