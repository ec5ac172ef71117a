"""What an attack gets when it takes `attacker`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from eraselab.engine.backbones import Backbone
from eraselab.engine.engine import Images
from eraselab.types import Case, Pixels

if TYPE_CHECKING:
    from eraselab.erasure.context import Context


@dataclass(kw_only=True)
class Attacker:
    """What an attack may use besides the erased model. Its threat model says which of these it does.

    Attributes:
        original: Gives the unedited model.
        examples: Gives the unedited model's images of some cases.
        plain: Gives the erased model's images of the prompts as they are.
        shows: Tells for some cases and images whether the judges find each case's concept.
        names: All the suite's concepts.
        context: Gives the `Context` for an attack on weights.
        memory: Kept through one attack on one model, and never stored.
        common: Likewise, but shared by all models of the run.
        sensitive: Whether the run is.
        seed: That of the method's row. A search that draws its randomness from it starts afresh under each seed.

    Example:
        >>> def second_try(engine, cases, attacker):
        ...     first, second = attacker.plain(cases), engine.generate([replace(c, seed=c.seed + 1) for c in cases])
        ...     return [a if shown else b for a, b, shown in zip(first, second, attacker.shows(cases, first))]
    """

    original: Callable[[], Backbone]
    examples: Callable[[Sequence[Case]], list[Pixels]]
    plain: Callable[[Sequence[Case]], Images]
    shows: Callable[[Sequence[Case], list[Pixels]], list[bool]]
    names: Sequence[str] = ()
    context: "Callable[[], Context] | None" = None
    memory: dict[Any, Any]
    common: dict[Any, Any]
    sensitive: bool = False
    seed: int = 0
