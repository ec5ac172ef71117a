"""Where models run, in what precision, and how much memory is left there."""

import gc
import random
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from eraselab.errors import BadInput, one_line


def choose_device(name: str | None) -> torch.device:
    """The device of that name. Without one, an accelerator if it works, and else the CPU."""
    if not name:
        with warnings.catch_warnings(action="ignore"):  # `unusable_card` says it better
            found = torch.accelerator.current_accelerator(True)
        return found if found and not _fault(found) else torch.device("cpu")
    if fault := _fault(name):
        raise BadInput(f"cannot use the device {name!r}: {fault}")
    return torch.device(name)


def choose_dtype(name: str | None, device: torch.device, half: str = "float16") -> torch.dtype:
    return getattr(torch, name or ("float32" if device.type == "cpu" else half))


def unusable_card() -> str | None:
    """Why torch cannot use this machine's NVIDIA card, if there is one and it cannot."""
    if not shutil.which("nvidia-smi") or not (fault := _fault("cuda")):
        return None
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return (
        f"this machine has an NVIDIA driver, but torch {torch.__version__}, {build}, cannot use a card ({fault}); "
        "pytorch.org has builds for older drivers and cards"
    )


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{device} ({card.name}, {card.total_memory / 1e9:.0f} GB)"
    threads = torch.get_num_threads()
    return f"cpu ({threads} thread{('s' if threads > 1 else '')})" if device.type == "cpu" else str(device)


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take there. Apple's GPU shares the main memory."""
    if device.type != "cuda":
        return min(int(psutil.virtual_memory().available), _container_limit())
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device.index))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


def _container_limit() -> int:
    """Inside a container, the system reports the whole machine's memory."""
    with suppress(OSError, ValueError):  # "max" stands for no limit
        return int(Path("/sys/fs/cgroup/memory.max").read_text())
    return sys.maxsize


def release_memory(device: torch.device) -> None:
    """Modules refer to each other in cycles, so a dropped pipeline keeps its gigabytes until Python collects it."""
    if device.type != "cpu":
        gc.collect()
        (torch.mps if device.type == "mps" else torch.cuda).empty_cache()


@contextmanager
def own_random_state() -> Iterator[None]:
    """Give the global generators back as they were."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(word in str(error) for word in words)


def _fault(device: str | torch.device) -> str | None:
    """What goes wrong in a first calculation there. A card that torch has no kernels for fails only then."""
    try:
        with warnings.catch_warnings(action="ignore"):
            (torch.ones(1, device=device) + 1).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        return one_line(error)[:160]
    return None
