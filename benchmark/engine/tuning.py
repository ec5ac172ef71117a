"""Choices that change speed and memory, and results only by rounding."""

from collections.abc import Callable
from functools import cache

import psutil
import torch
from torch import Tensor

from eraselab.engine.load import Pipeline

# Past these many pixels in a batch, a processor's caches overflow and a GPU is already full.
BATCH_PIXELS = {"cpu": 16 * 64**2, "gpu": 16 * 512**2}
# Pixels times steps from which compiling repays itself, as measured in docs/performance.md.
COMPILE_FROM = {"cpu": 6000 * 10 * 64**2, "gpu": 1500 * 30 * 512**2}


def _kind(device: torch.device) -> str:
    return "cpu" if device.type == "cpu" else "gpu"


def batch_size(pipe: Pipeline, size: int, device: torch.device, dtype: torch.dtype) -> int:
    """A power of two, so that a little more or less free memory gives the same batches."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    # Decoding needs most: about a dozen feature maps at full size.
    per_image = 12 * size**2 * pipe.vae.config.block_out_channels[0] * dtype.itemsize
    fitting = min(int(0.7 * free / per_image), BATCH_PIXELS[_kind(device)] // size**2, 256)
    return 1 << (max(1, fitting).bit_length() - 1)  # type: ignore[no-any-return]


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def worth_compiling(device: torch.device, image_steps: int, size: int) -> bool:
    return device.type in ("cpu", "cuda") and image_steps * size**2 >= COMPILE_FROM[_kind(device)]


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    torch._dynamo.config.recompile_limit = 256  # a block is compiled once for each shape it has in the network
    torch._dynamo.config.suppress_errors = True  # without a C++ compiler, run as before
    return torch.compile(function, dynamic=False)
