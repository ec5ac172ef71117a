"""Importing torch and diffusers, which is most of what a short run costs."""

import gc
import sys
from importlib import import_module


def import_quickly(module: str) -> None:
    """Without Python's search for garbage, which would go over the libraries' million objects again and again."""
    if module in sys.modules or not gc.isenabled():
        import_module(module)
        return
    gc.disable()
    try:
        import_module(module)
    finally:
        gc.freeze()
        gc.unfreeze()  # together these file the objects as old, unsearched
        gc.enable()
