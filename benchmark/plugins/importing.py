"""Imports a plug-in from a file, from a package in the working directory, or from the environment."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.machinery import PathFinder, SourceFileLoader
from importlib.util import find_spec
from itertools import takewhile
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from eraselab.errors import unknown
from eraselab.plugins.isolation.user_code import is_users
from eraselab.utils.files import digest
from eraselab.utils.imports import import_quickly

_brought_along: list[str] = []  # the user's modules that the latest import added


def has_module(module: str) -> bool:
    """Without importing it."""
    top = module.partition(".")[0]
    return bool(top) and bool(_in_working_directory(top) or find_spec(top))


def import_plugin(origin: str, alone: bool) -> Any:
    """`origin` is `module:attribute` or `file:attribute`. `alone` says that no other user's code runs here."""
    place, _, attribute = origin.rpartition(":")
    if place.endswith(".py") and Path(place).is_absolute():
        module = _from_file(Path(place), alone)
    elif not place.startswith("eraselab.") and _in_working_directory(place.partition(".")[0]):
        with _searching(Path.cwd(), alone):
            module = import_module(place)
    else:
        module = import_quickly(place)
    try:
        return attrgetter(attribute)(module)
    except AttributeError:
        raise unknown(
            "function", attribute, [name for name, value in vars(module).items() if callable(value)]
        ) from None


def _in_working_directory(module: str) -> bool:
    invalidate_caches()
    return PathFinder.find_spec(module, [str(Path.cwd())]) is not None


def _from_file(file: Path, alone: bool) -> ModuleType:
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), file.parents))
    module = ModuleType(f"eraselab_user_{digest(str(file))[:8]}")
    module.__file__, sys.modules[module.__name__] = str(file), module
    if packages:  # so that it may import from its package, by name or relatively
        module.__package__ = ".".join(folder.name for folder in reversed(packages))
        sys.path += {str(packages[-1].parent)} - set(sys.path)
    with _searching(file.parent, alone):
        # From source each time: a bytecode cache misses a change made within the same second.
        exec(compile(SourceFileLoader(module.__name__, str(file)).get_data(str(file)), file, "exec"), vars(module))
    return module


@contextmanager
def _searching(folder: Path, alone: bool) -> Iterator[None]:
    """Look in the folder first. Unless `alone`, it comes last afterwards, so that it cannot hide a library."""
    # Another plug-in's helpers may have the same names, or be an earlier version of them.
    for name in _brought_along:
        sys.modules.pop(name, None)
    known, others = set(sys.modules), [path for path in sys.path if path != str(folder)]
    sys.path[:] = [str(folder), *others]
    try:
        yield
    finally:
        if not alone:
            sys.path[:] = [*(path for path in sys.path if path != str(folder)), str(folder)]
        new = {name: getattr(sys.modules[name], "__file__", None) or "" for name in sys.modules.keys() - known}
        _brought_along[:] = [name for name, file in new.items() if file.startswith(str(folder)) and is_users(file)]
