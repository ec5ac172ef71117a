"""The operations that networks spend their time in, each by the quickest kernel that torch has for the case."""

from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Module = Any

# Torch multiplies float32 matrices with MKL, which runs at half pace on an AMD core. oneDNN, which runs its
# convolutions, does not, and fuses what follows a product; but a call costs as much as this many multiplications.
ONEDNN_FROM = 2**22
# The CPU's fused attention works on one query's scores at a time, which is slow when those are few.
FEW_KEYS = 32


def linear(layer: Module, x: Tensor) -> Tensor:
    """A linear layer or a 1x1 convolution, over the last axis."""
    if layer._forward_hooks:  # an attack reads or replaces queries, keys or values
        return layer(x)
    weight = layer.weight.flatten(1)
    return (_onednn if _suits_onednn(x, weight) else F.linear)(x, weight, layer.bias)


def geglu(layer: Module, x: Tensor) -> Tensor:
    """One half of a linear layer's output, times the GELU of the other."""
    if _suits_triton(x):
        from eraselab.engine.fast_unet.fused_geglu import fused_geglu  # Triton comes only with torch's GPU builds

        return fused_geglu(x, layer.proj.weight, layer.proj.bias)
    if not _suits_onednn(x, weight := layer.proj.weight):
        return layer(x)
    (value_weight, gate_weight), (value_bias, gate_bias) = weight.chunk(2), layer.proj.bias.chunk(2)
    return _onednn(x, gate_weight, gate_bias, "gelu").mul_(_onednn(x, value_weight, value_bias))


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention, on batch x heads x tokens x width."""
    if _is_eager_cpu(q) and k.shape[2] <= FEW_KEYS < q.shape[2]:
        scores = (k / k.shape[3] ** 0.5) @ q.mT  # keys x queries, so that the softmax takes many queries at once
        return (v.mT @ scores.softmax(2)).mT
    return F.scaled_dot_product_attention(q, k, v)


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


def _suits_triton(x: Tensor) -> bool:
    """Whether `fused_geglu` can take this input. Older cards have too little shared memory for its tiles."""
    in_half = x.is_cuda and torch.compiler.is_compiling() and x.dtype != torch.float32
    return in_half and x.shape[-1] % 64 == 0 and torch.cuda.get_device_properties(x.device).major >= 8


def _is_eager_cpu(x: Tensor) -> bool:
    return x.is_cpu and not torch.compiler.is_compiling()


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
    return dtype == torch.float32 or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def _onednn(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str = "none") -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, activation, [], "none")
