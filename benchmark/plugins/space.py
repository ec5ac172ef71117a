"""A method's search space: the options that `eraselab tune` varies, and the values that they may take."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from eraselab.errors import BadInput


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high` that `tune` may try for an option. They are whole if both ends are.

    Attributes:
        log: True if ratios matter rather than differences, as with a learning rate.

    Example:
        >>> @eraselab.MethodInfo(space={"strength": eraselab.Range(0.25, 4.0, log=True), "layers": ["k", "v", "kv"]})
        ... def erase(pipe, concepts, strength=1.0, layers="kv"): ...
    """

    low: int | float
    high: int | float
    log: bool = False

    def __post_init__(self) -> None:
        ends = self.low, self.high
        if not all(type(end) in (int, float) and math.isfinite(end) for end in ends) or self.low >= self.high:
            raise BadInput(f"a range needs two numbers, the lower one first, not {self.low!r} and {self.high!r}")
        if self.log and self.low <= 0:
            raise BadInput(f"a logarithmic range must begin above 0, not at {self.low}")

    def __str__(self) -> str:
        return f"{self.low:g}..{self.high:g}"

    @property
    def is_whole(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Space = Mapping[str, Range | list[Any]]  # a list holds the values to choose from


def checked_space(space: object) -> Space:
    """As a method declares it, or as a suite's table does, with `{low = 1, high = 2}` for a range."""
    if not isinstance(space, Mapping):
        raise BadInput(f"a search space is a dictionary of options, not {type(space).__name__}")
    return {option: _checked(option, values) for option, values in space.items()}


def _checked(option: str, values: object) -> Range | list[Any]:
    if isinstance(values, Range):
        return values
    if isinstance(values, Mapping) and values.keys() - {"log"} == {"low", "high"}:
        return Range(**values)
    if isinstance(values, list) and values and all(isinstance(value, str | int | float) for value in values):
        return values
    raise BadInput(
        f"search {option} in a Range(low, high), in a suite {{low = 1, high = 2}}, or in a list of numbers or texts; "
        f"not in {values!r}"
    )
