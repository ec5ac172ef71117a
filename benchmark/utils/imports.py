"""Importing large libraries, which is most of what a short run costs."""

import gc
import sys
from importlib import import_module
from types import ModuleType


def import_quickly(module: str) -> ModuleType:
    """Without Python's search for garbage, which would go over the libraries' million objects again and again."""
    if module in sys.modules or not gc.isenabled():
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.unfreeze()  # together these file the objects as old, unsearched
        gc.enable()
