"""Where models run, and in what precision."""

import torch

from eraselab.errors import BadInput, one_line


def choose_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name) if name else torch.accelerator.current_accelerator(True) or torch.device("cpu")
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadInput(f"cannot use the device {name!r}: {one_line(error)[:120]}") from error
    return device


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    return getattr(torch, name or ("float32" if device.type == "cpu" else "float16"))
