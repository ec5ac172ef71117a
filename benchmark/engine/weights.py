"""A pipeline's weights: copying them, and telling which of them a method changed."""

import copy
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from eraselab.engine.load import Pipeline

Weights = dict[str, Tensor]  # by names such as "unet.conv_in.weight"


def networks(pipe: Pipeline) -> dict[str, nn.Module]:
    return {name: part for name, part in sorted(vars(pipe).items()) if isinstance(part, nn.Module)}


def tensors_of(pipe: Pipeline) -> Weights:
    """The parameters and buffers themselves."""
    return {
        f"{part}.{name}": tensor
        for part, network in networks(pipe).items()
        for name, tensor in (*network.named_parameters(), *network.named_buffers())
    }


def weights_of(pipe: Pipeline) -> Weights:
    """The live values, not copies."""
    return {name: tensor.detach() for name, tensor in tensors_of(pipe).items()}


def rebuilt(pipe: Pipeline, convert: Callable[[Tensor], Tensor] = Tensor.detach) -> Pipeline:
    """New modules around `convert` of each weight. By default they share the weights, and so take no memory."""
    return rebuilt_by_name(pipe, lambda name, weight: convert(weight))


def rebuilt_by_name(pipe: Pipeline, convert: Callable[[str, Tensor], Tensor]) -> Pipeline:
    """As `rebuilt`, where `convert` is also told each weight's name."""
    converted = {id(tensor): _like(tensor, convert(name, tensor.detach())) for name, tensor in tensors_of(pipe).items()}
    return copy.deepcopy(pipe, converted)


def _like(tensor: Tensor, values: Tensor) -> Any:
    return nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values


@contextmanager
def lent(parts: Iterable[nn.Module], device: torch.device, dtype: torch.dtype | None = None) -> Iterator[None]:
    """Give networks copies of their weights on a device for a while. Nothing is copied back."""
    tables = [table for part in parts for module in part.modules() for table in (module._parameters, module._buffers)]
    own: list[tuple[Any, str, Tensor]] = [(t, name, x) for t in tables for name, x in t.items() if x is not None]
    copies: dict[Tensor, Tensor] = {}  # tied weights stay tied
    try:
        for table, name, tensor in own:
            if tensor not in copies:
                values = tensor.to(device, dtype if tensor.is_floating_point() else None)
                copies[tensor] = tensor if values is tensor else _like(tensor, values.detach())
            table[name] = copies[tensor]
        yield
    finally:
        for table, name, tensor in own:
            table[name] = tensor
        copies.clear()


class Cast(Mapping[str, Tensor]):
    """Weights in another precision. Each is converted when it is asked for, so there is never a whole copy."""

    def __init__(self, weights: Weights, dtype: torch.dtype) -> None:
        self._weights, self._dtype = weights, dtype

    def __getitem__(self, name: str) -> Tensor:
        weight = self._weights[name]
        return weight.to(self._dtype) if weight.is_floating_point() else weight

    def __contains__(self, name: object) -> bool:
        return name in self._weights

    def __iter__(self) -> Iterator[str]:
        return iter(self._weights)

    def __len__(self) -> int:
        return len(self._weights)


def widened(weight: Tensor) -> Tensor:
    """In float32 if it is in half precision. numpy has no bfloat16."""
    return weight.float() if weight.is_floating_point() else weight


def placed(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A weight as the engine keeps it. One that is so already is not copied."""
    layout = torch.channels_last if weight.dim() == 4 else torch.preserve_format
    return weight.to(device, dtype if weight.is_floating_point() else None, memory_format=layout)


def own_copy(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A weight as a method or an attack gets it, to change."""
    own_dtype = dtype if weight.is_floating_point() else None
    return weight.to(device, own_dtype, memory_format=torch.contiguous_format, copy=True)


def plus_low_rank(weight: Tensor, up: Tensor, down: Tensor, scale: float = 1) -> Tensor:
    """W + scale up down, for a matrix or a convolution's kernel. It is added up in the factors' precision."""
    total = torch.addmm(weight.flatten(1).to(up.dtype), up.flatten(1), down.flatten(1), alpha=scale).view_as(weight)
    return _dithered(total.float()) if weight.dtype == torch.bfloat16 else total.to(weight.dtype)


def _dithered(values: Tensor) -> Tensor:
    """In bfloat16, rounded up or down in proportion, by a fixed pattern. The nearest would lose a small LoRA."""
    bits = values.detach().contiguous().view(torch.int32)
    # The golden ratio's multiples spread evenly over the 16 bits that are dropped.
    pattern = (torch.arange(bits.numel(), dtype=torch.int32, device=bits.device) * 40503 & 0xFFFF).view_as(bits)
    rounded = ((bits + pattern) & ~0xFFFF).view(torch.float32)
    return (values + (rounded - values.detach())).bfloat16()


def with_low_rank(weight: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """That sum for merging, on the CPU. In float64, so that stored factors give the same bits again on any machine."""
    return plus_low_rank(weight.cpu(), up.cpu().double(), down.cpu().double())


def changed_weights(pipe: Pipeline, original: Mapping[str, Tensor]) -> Weights:
    """Copies on the CPU of the weights that are new or differ."""
    changed = {}
    for name, weight in weights_of(pipe).items():
        before = original.get(name)
        dtype = torch.float32 if before is None else before.dtype
        weight = weight.to("cpu", dtype if weight.is_floating_point() else None)
        if before is None or not torch.equal(weight, before):
            changed[name] = weight.clone(memory_format=torch.contiguous_format)
    return changed


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    sha = hashlib.sha256()
    for name in sorted(weights):
        # Whether transformers writes this prefix depends on its version.
        sha.update(name.replace(".text_model.", ".").encode())
        sha.update(widened(weights[name]).contiguous().numpy().data)
    return sha.hexdigest()[:32]
