"""A benchmark for concept erasure in text-to-image diffusion models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = ["check", "erase", "generate", "judge", "leaderboard", "list", "neighbours", "plan", "run", "speed"]

if TYPE_CHECKING:
    from eraselab.api import check, erase, generate, judge, leaderboard, neighbours, plan, run, speed
    from eraselab.catalogue import catalogue as list


def __getattr__(name: str) -> Any:
    """The verbs load on first use, so that importing a part of the package stays quick."""
    if name == "list":
        return import_module("eraselab.catalogue").catalogue
    if name in __all__:
        return getattr(import_module("eraselab.api"), name)
    raise AttributeError(f"module 'eraselab' has no attribute {name!r}")
