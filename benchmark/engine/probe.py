"""A few images, to show whether two ways of drawing are the same."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from eraselab.engine.engine import Engine, Images

BRIEF = 3  # steps: enough where no code is new, so that none can wait for a later step
LEVELS = 2  # of 255: how far apart any two pixels may be in float32
MEAN_LEVELS = {torch.float16: 3, torch.bfloat16: 8}  # in half precision, rounding moves single pixels further


@contextmanager
def probing(engine: Engine, brief: bool) -> Iterator[None]:
    sampler, convolutions = engine.sampler, torch.backends.cudnn.conv  # type: ignore[attr-defined]
    engine.sampler = sampler.model_copy(update={"steps": min(BRIEF, sampler.steps) if brief else sampler.steps})
    precision, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
    try:
        yield
    finally:
        engine.sampler, convolutions.fp32_precision = sampler, precision


def agree(ours: Images, theirs: Images, dtype: torch.dtype) -> bool:
    for one, other in zip(ours, theirs, strict=True):
        if one is None or other is None:
            if one is not other:
                return False
            continue
        apart = np.abs(one.astype(int) - other)
        if apart.mean() > MEAN_LEVELS[dtype] if dtype in MEAN_LEVELS else apart.max() > LEVELS:
            return False
    return True
