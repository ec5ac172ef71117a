"""A run's arguments as they would be typed, which its records keep so that the report can give their command."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eraselab.runner.arguments import listed

# Those that decide a row's numbers, apart from its method, attack and seeds.
FLAGS = {
    "model": "--model", "revision": "--revision", "concepts": "--concept", "in_turn": "--in-turn", "judges": "--judge",
    "prompts": "--prompts", "columns": "--column", "about": "--about", "limit": "--limit", "within": "--within",
}  # fmt: skip


def typed(suite: object, options: Mapping[str, Any]) -> list[str]:
    words = [_word(suite, "SUITE.toml")]
    for name, flag in FLAGS.items():
        given = options.get(name)
        if isinstance(given, bool):
            words += [flag] * given
        elif given is not None:
            values = [f"{key}={value}" for key, value in given.items()] if isinstance(given, Mapping) else listed(given)
            words += [word for value in values for word in (flag, _word(value, flag.lstrip("-").upper()))]
    return words


def _word(value: object, placeholder: str) -> str:
    """A Python object cannot be typed. An absolute path is cut to its name, since records are passed on."""
    if not isinstance(value, str | Path | int | float):
        return placeholder
    path = Path(str(value))
    return path.name if path.is_absolute() else str(value)
