"""Reading a judge's weights, and naming them."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from eraselab.errors import BadInput, one_line


@contextmanager
def loading(what: str, remedy: str) -> Iterator[None]:
    """Turn a library's failure to load weights, of whatever type, into one line that says what to do."""
    try:
        with torch.random.fork_rng(devices=[]):  # building a network draws numbers that a seeded caller must not lose
            yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"cannot load {what}: {remedy} ({one_line(error)[:160]})") from error


def read_state_dict(path: Path) -> dict[str, Tensor]:
    """One network's weights from a file, bare or as training scripts wrap them."""
    saved: Any = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    saved = next((saved[key] for key in ("state_dict", "model_state_dict", "model") if key in saved), saved)
    return {key.removeprefix("module."): value for key, value in saved.items()}


def frozen(network: nn.Module, device: str) -> Any:
    """The network as every judge runs it."""
    return network.to(device, torch.float32).eval().requires_grad_(False)


def weights_digest(network: nn.Module) -> str:
    """A digest of the values alone, so that it outlasts a change of file format or a library's renaming of keys."""
    tensors = (tensor for tensor in network.state_dict().values() if tensor.is_floating_point())
    parts = sorted(hashlib.sha256(tensor.float().cpu().contiguous().numpy().tobytes()).digest() for tensor in tensors)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:12]
