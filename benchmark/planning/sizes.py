"""How large a sample under `--within` is at first, and how large accuracies can make it."""

from bisect import bisect_left
from collections.abc import Sequence

Sizes = tuple[int, int]  # the images of each target: of its erased concepts, and of the rest
Z = 2.1  # a little over 1.96, since the sample stops growing at the first look that seems good enough
UNSEEN = 2  # every accuracy is taken to have so many more exceptions than were seen, so that 0 of n is not certain
FEWEST = 10  # images of one side, over all targets


def enough(wholes: Sequence[int], within: float, rate: float) -> int:
    """The images a target for an accuracy near `rate`, from 0 to 1. `wholes` counts each target's in the suite."""
    wholes = [whole for whole in wholes if whole]

    def is_enough(size: int) -> bool:
        each = rate * (1 - rate) / (size - 1) + UNSEEN / (size**2 * len(wholes))
        variance = sum(each * max(0, 1 - size / whole) for whole in wholes) / len(wholes) ** 2
        return size * len(wholes) >= FEWEST and Z**2 * variance <= (within / 100) ** 2

    most = max(wholes, default=0)
    return min(most, 2 + bisect_left(range(2, most), True, key=is_enough))


def larger(first: Sizes, second: Sizes) -> Sizes:
    return max(first[0], second[0]), max(first[1], second[1])
