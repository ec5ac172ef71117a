"""Choices that change speed and memory, and results only by rounding."""

import ctypes
import platform
from collections.abc import Callable
from functools import cache
from typing import Any

import psutil
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from eraselab.engine.load import Pipeline

# Past these many pixels in a batch, a processor's caches overflow and a GPU is already full.
BATCH_PIXELS = {"cpu": 64 * 64**2, "gpu": 16 * 512**2}
# Pixels times steps from which compiling repays itself on a GPU. On a CPU it is a loss: see docs/performance.md.
COMPILE_FROM = 1500 * 30 * 512**2
ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def batch_size(pipe: Pipeline, size: int, device: torch.device, dtype: torch.dtype) -> int:
    """A power of two, so that a little more or less free memory gives the same batches."""
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    # Decoding needs most: about a dozen feature maps at full size.
    per_image = 12 * size**2 * pipe.vae.config.block_out_channels[0] * dtype.itemsize
    fitting = min(int(0.7 * free / per_image), BATCH_PIXELS["cpu" if device.type == "cpu" else "gpu"] // size**2, 256)
    return 1 << (max(1, fitting).bit_length() - 1)


def reuse_freed_memory() -> None:
    """By default glibc hands freed tensors back to the system, and paging them in again costs a tenth of the time."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_threshold = -1, -2, -3  # from malloc.h
        for setting, megabytes in ((trim_threshold, 256), (top_pad, 64), (mmap_threshold, 32)):
            ctypes.CDLL(None).mallopt(setting, megabytes * 2**20)


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def worth_compiling(device: torch.device, image_steps: int, size: int) -> bool:
    return device.type == "cuda" and image_steps * size**2 >= COMPILE_FROM


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    fast = torch.compile(function, dynamic=False)

    def run(*inputs: Any) -> Any:
        # Each block has shapes of its own. Without a C++ compiler, the function runs as before.
        settings = torch._dynamo.config.patch(recompile_limit=64, suppress_errors=True)
        with settings, sdpa_kernel(ATTENTION_KERNELS, set_priority=True):
            return fast(*inputs)

    return run
