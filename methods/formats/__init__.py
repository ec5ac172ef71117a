"""Checkpoint layouts: `reading` opens files, `names` finds what each key means, and `loading` changes the model."""

from eraselab.methods.formats.loading import load, read_lora
from eraselab.methods.formats.lora import Lora
from eraselab.methods.formats.reading import read_metadata

__all__ = ["Lora", "load", "read_lora", "read_metadata"]
