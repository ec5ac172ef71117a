"""The operations that networks spend their time in, each by the quickest kernel that torch has for the case."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eraselab.utils import winograd

Module = Any

# Torch multiplies float32 matrices with MKL, which leaves an AMD core's AVX-512 unused. oneDNN, which runs its
# convolutions, does not, and fuses what follows a product; but a call costs as much as this many multiplications.
ONEDNN_FROM = 2**22
# Winograd's convolution repays preparing its input from this many channels, and its kernels from this many pixels.
WINOGRAD_CHANNELS, WINOGRAD_PIXELS = 128, 2048


def linear(layer: Module, x: Tensor) -> Tensor:
    """A linear layer or a 1x1 convolution, over the last axis."""
    if layer._forward_hooks:  # an attack reads or replaces queries, keys or values
        return layer(x)
    return _product(x, layer.weight.flatten(1), layer.bias)


def geglu(layer: Module, x: Tensor) -> Tensor:
    """One half of a linear layer's output, times the GELU of the other."""
    if not _is_eager_cpu(x):
        return layer(x)
    # A product for each half, because a CPU is slow on strided halves and would join their gradients by copying.
    (value_weight, gate_weight), (value_bias, gate_bias) = layer.proj.weight.chunk(2), layer.proj.bias.chunk(2)
    if _suits_onednn(x, gate_weight):
        gate = _onednn(x, gate_weight, gate_bias, "gelu")
    else:
        gate = F.gelu(_product(x, gate_weight, gate_bias))
    value = _product(x, value_weight, value_bias)
    return gate * value if torch.is_grad_enabled() else gate.mul_(value)


def convolve(layer: Module, h: Tensor) -> Tensor:
    """A 3x3 convolution."""
    if _suits_winograd(layer, h):
        return winograd.convolve(h, winograd.evaluated(layer.weight), layer.bias)
    return layer(h)


def group_norm(norm: Module, h: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        dtype = torch.float32 if h.is_cpu else h.dtype  # the CPU's half-precision kernel is three times slower
        weight, bias = norm.weight.to(dtype), norm.bias.to(dtype)
        return F.group_norm(h.to(dtype), norm.num_groups, weight, bias, norm.eps).to(h.dtype)
    # Moments per channel first: those read channels-last memory in order, which a group's own reduction does not.
    x = h.float()
    moments = torch.stack([x.mean((2, 3)), x.square().mean((2, 3))]).unflatten(2, (norm.num_groups, -1))
    mean, square = moments.mean(3, keepdim=True).expand_as(moments).flatten(2)
    scale = norm.weight * torch.rsqrt((square - mean.square()).clamp(min=0) + norm.eps)
    shift = norm.bias - mean * scale
    return (x * scale[:, :, None, None] + shift[:, :, None, None]).to(h.dtype)


def upsample(conv: Module, h: Tensor, size: tuple[int, ...]) -> Tensor:
    """Nearest-neighbour enlargement, then a 3x3 convolution."""
    if tuple(size) != (2 * h.shape[2], 2 * h.shape[3]):
        return conv(F.interpolate(h, size=size))
    # Doubling pixels and then a 3x3 convolution is one transposed 4x4 convolution, with 4/9 of the products.
    kernel = F.pad(conv.weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    kernel = kernel.contiguous(memory_format=torch.channels_last)
    return F.conv_transpose2d(h, F.avg_pool2d(kernel, 2, stride=1, divisor_override=1), conv.bias, stride=2, padding=1)


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if _suits_onednn(x, weight):
        return _onednn(x, weight, bias)
    if bias is not None and _is_eager_cpu(x) and x.dtype == torch.float32:
        # Given the bias, torch would return a view, and adding to that in place makes the backward pass copy it.
        return F.linear(x, weight).add_(bias)
    return F.linear(x, weight, bias)


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


def _suits_winograd(layer: Module, h: Tensor) -> bool:
    if not (_is_eager_cpu(h) and h.dtype == torch.float32 and winograd.fits(layer)):
        return False
    plain = not (torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or layer._forward_hooks)
    wide = min(layer.in_channels, layer.out_channels) >= WINOGRAD_CHANNELS
    return plain and wide and h.numel() // layer.in_channels >= WINOGRAD_PIXELS


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """Whether oneDNN can take this product, for which it has no gradient, and would be quicker."""
    plain = _is_eager_cpu(x) and not torch.is_grad_enabled() and x.dtype == weight.dtype
    return plain and x.numel() * len(weight) >= ONEDNN_FROM and _onednn_has(x.dtype)


@cache
def _onednn_has(dtype: torch.dtype) -> bool:
    if not torch.backends.mkldnn.is_available() or "AVX" not in torch.backends.cpu.get_cpu_capability():  # x86 only
        return False
    if not all(hasattr(torch.ops.mkldnn, name) for name in ("_linear_pointwise", "_is_mkldnn_bf16_supported")):
        return False  # they are private, so any release of torch may drop them
    if dtype == torch.float32:
        return torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2 alone, MKL is as quick
    return dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "none")
