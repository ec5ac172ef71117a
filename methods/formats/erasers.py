"""Receler's adapters, as its authors save them: `eraser_weights.pt`, two linear layers for each attention block."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

from eraselab.errors import BadInput
from eraselab.methods.formats.reading import Checkpoint, read

KEY = re.compile(r"((?:mid_block|(?:down|up)_blocks\.\d+)\.attentions\.\d+)\.((?:down|up)\.(?:weight|bias))")


def holds_erasers(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.tensors) and all(map(KEY.fullmatch, checkpoint.tensors))


def read_erasers(path: Path, channels: Mapping[str, int] | None = None) -> dict[str, dict[str, Tensor]]:
    """Each block's state dict, in float32. They must fit a model whose blocks have these `channels`, if given."""
    if not holds_erasers(checkpoint := read(path)):
        raise BadInput(f"{path} does not hold Receler's adapters; for other weights, use checkpoint:path=")
    erasers: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in checkpoint.tensors.items():
        block, *name = key.rsplit(".", 2)
        if not tensor.isfinite().all():
            raise BadInput(f"{path}: {key} holds NaN or infinite values")
        erasers[block][".".join(name)] = tensor.float()
    for block in sorted({*erasers, *channels}) if channels else ():
        shapes = {name: tuple(tensor.shape) for name, tensor in erasers[block].items()}
        n, width = (channels or {}).get(block), next(iter(shapes.get("down.bias", ())), 0)
        if shapes != {"down.weight": (width, n), "down.bias": (width,), "up.weight": (n, width), "up.bias": (n,)}:
            raise BadInput(f"{path} was made for another model: its adapter for {block} is missing or does not fit")
    if not any(tensor.any() for state in erasers.values() for name, tensor in state.items() if name.startswith("up.")):
        raise BadInput(f"{path} does not change the model: its adapters add nothing")
    return erasers
