"""Anyone's released weights as a method. `eraselab.methods.formats` knows the layouts."""

import logging
import math
from pathlib import Path
from typing import Any

from eraselab.errors import BadInput

log = logging.getLogger(__name__)


def erase(pipe: Any, concepts: list[str], *, path: str, strength: float = 1.0, component: str | None = None) -> Any:
    """Load a state dict, a LoRA or a diffusers folder; `{concept}` in the path stands for the erased concept."""
    from eraselab.methods.formats import load  # not at the top, so that `resolve` needs no torch

    if not math.isfinite(strength):
        raise BadInput(f"a LoRA's strength must be a finite number, not {strength}")
    source = resolve(path, concepts)
    written, changed = load(pipe, source, strength, component)
    log.info("%s: %d weights written, %d of them changed", source, written, changed)
    return pipe


def resolve(path: str, concepts: list[str]) -> Path:
    """The file or folder for these concepts, spelt as given ("blue jay+owl") or with underscores."""
    if not path:
        raise BadInput("checkpoint needs a path, as in checkpoint:path=FILE")
    name = "+".join(concepts).replace("/", "_")
    spellings = (name, name.replace(" ", "_"), name.replace(" ", "_").replace("+", "_"))
    candidates = list(dict.fromkeys(Path(path.replace("{concept}", spelling)).expanduser() for spelling in spellings))
    for candidate in candidates:
        if candidate.exists():
            return candidate
    raise BadInput(f"there is no checkpoint at {' or '.join(map(str, candidates))}")
