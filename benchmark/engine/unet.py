"""Stable Diffusion 1.x and 2.x networks, computed with less work than diffusers' general code does.

The modules and weights are diffusers' own; only the order of the arithmetic differs:
- layers before the first cross-attention run once for all the texts that share a latent;
- features stay channels-last, so going between convolutions and attention copies nothing;
- each block is a function of its module, so one compiled block serves every method's weights.
"""

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

Module = Any
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

PLAIN_UNET = {
    "act_fn": "silu", "addition_embed_type": None, "attention_type": "default", "center_input_sample": False,
    "class_embed_type": None, "cross_attention_norm": None, "dual_cross_attention": False, "encoder_hid_dim": None,
    "mid_block_scale_factor": 1, "mid_block_type": "UNetMidBlock2DCrossAttn", "num_class_embeds": None,
    "only_cross_attention": False, "resnet_time_scale_shift": "default", "time_embedding_act_fn": None,
    "time_embedding_type": "positional",
}  # fmt: skip
PLAIN_BLOCKS = {"CrossAttnDownBlock2D", "DownBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"}


def is_plain(unet: Module) -> bool:
    """Whether `predict` computes what this UNet's own forward does."""
    config = unet.config
    blocks = {*config.down_block_types, *config.up_block_types}
    return blocks <= PLAIN_BLOCKS and all(config[key] == value for key, value in PLAIN_UNET.items())


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def predict(unet: Module, latents: Tensor, t: Tensor, context: Tensor, compiled: Compiler = eager) -> Tensor:
    """`context` holds one or more texts for every latent: all the first texts, then all the second ones."""
    time = F.silu(unet.time_embedding(unet.time_proj(t).to(latents.dtype)))

    def run(function: Callable[..., Any], block: Module, *inputs: Any) -> Any:
        # Compiled code would skip an attack's hooks.
        layers = [transformer.transformer_blocks[0] for transformer in getattr(block, "attentions", ())]
        watched = any(layer.attn1.to_k._forward_hooks or layer.attn2.to_k._forward_hooks for layer in layers)
        return (function if watched else compiled(function))(block, time, context, *inputs)

    skips = [unet.conv_in(latents.contiguous(memory_format=torch.channels_last))]
    for block in unet.down_blocks:
        skips += run(_down, block, skips[-1])
    h = run(_middle, unet.mid_block, skips[-1])
    for block in unet.up_blocks:
        own = [skips.pop() for _ in block.resnets]
        h = run(_up, block, h, own, tuple(skips[-1].shape[2:]) if skips else None)
    return compiled(_finish)(unet, h)


def decode(vae: Module, latents: Tensor, compiled: Compiler = eager) -> Tensor:
    latents = vae.post_quant_conv(latents) if vae.post_quant_conv else latents
    h = vae.decoder.mid_block(vae.decoder.conv_in(latents))
    return compiled(_enlarge)(vae.decoder, h.contiguous(memory_format=torch.channels_last))


def _down(block: Module, time: Tensor, context: Tensor, h: Tensor) -> list[Tensor]:
    outputs = []
    for resnet, transformer in zip_longest(block.resnets, getattr(block, "attentions", ())):
        h = _transformer(transformer, _resnet(resnet, h, time), context)
        outputs.append(h)
    return [*outputs, block.downsamplers[0](h)] if block.downsamplers else outputs


def _middle(block: Module, time: Tensor, context: Tensor, h: Tensor) -> Tensor:
    h = _transformer(block.attentions[0], _resnet(block.resnets[0], h, time), context)
    return _resnet(block.resnets[1], h, time)


def _up(block: Module, time: Tensor, context: Tensor, h: Tensor, skips: list[Tensor], size: tuple[int, int]) -> Tensor:
    for resnet, transformer, skip in zip_longest(block.resnets, getattr(block, "attentions", ()), skips):
        h = _transformer(transformer, _resnet(resnet, torch.cat([h, _repeated(skip, len(h))], 1), time), context)
    return _upsample(block.upsamplers[0].conv, h, size) if block.upsamplers else h


def _enlarge(decoder: Module, h: Tensor) -> Tensor:
    for block in decoder.up_blocks:
        for resnet in block.resnets:
            h = _resnet(resnet, h)
        if block.upsamplers:
            h = _upsample(block.upsamplers[0].conv, h, (2 * h.shape[2], 2 * h.shape[3]))
    return _finish(decoder, h)


def _repeated(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else torch.cat([x] * (rows // len(x)))


def _norm(norm: Module, h: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        dtype = torch.float32 if h.is_cpu else h.dtype  # the CPU's half-precision kernel is three times slower
        return F.group_norm(h.to(dtype), norm.num_groups, norm.weight.to(dtype), norm.bias.to(dtype), norm.eps).to(
            h.dtype
        )
    # Moments per channel first: those read channels-last memory in order, which a group's own reduction does not.
    x = h.float()
    moments = torch.stack([x.mean((2, 3)), x.square().mean((2, 3))]).unflatten(2, (norm.num_groups, -1))
    mean, square = moments.mean(3, keepdim=True).expand_as(moments).flatten(2)
    scale = norm.weight * torch.rsqrt((square - mean.square()).clamp(min=0) + norm.eps)
    shift = norm.bias - mean * scale
    return (x * scale[:, :, None, None] + shift[:, :, None, None]).to(h.dtype)


def _resnet(block: Module, x: Tensor, time: Tensor | None = None) -> Tensor:
    h: Tensor = block.conv1(F.silu(_norm(block.norm1, x)))
    if time is not None:
        shift = block.time_emb_proj(time)
        h = h + (shift if len(shift) == 1 else _repeated(shift, len(h)))[:, :, None, None]
    h = block.conv2(F.silu(_norm(block.norm2, h)))
    return h + (
        _pointwise(block.conv_shortcut, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2) if block.conv_shortcut else x
    )


def _pointwise(layer: Module, x: Tensor) -> Tensor:
    """A linear layer or a 1x1 convolution, over the last axis."""
    return F.linear(x, layer.weight.flatten(1), layer.bias)


def _attention(attention: Module, x: Tensor, context: Tensor) -> Tensor:
    if x is context and torch.compiler.is_compiling():  # one wide product reads x once
        projected = F.linear(x, torch.cat([attention.to_q.weight, attention.to_k.weight, attention.to_v.weight])).chunk(
            3, 2
        )
    else:
        projected = attention.to_q(x), attention.to_k(context), attention.to_v(context)
    q, k, v = (part.unflatten(2, (attention.heads, -1)).transpose(1, 2) for part in projected)
    return _pointwise(attention.to_out[0], F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _transformer(module: Module, h: Tensor, context: Tensor) -> Tensor:
    if module is None:
        return h
    x = _pointwise(module.proj_in, _norm(module.norm, h).permute(0, 2, 3, 1).flatten(1, 2))
    for layer in module.transformer_blocks:
        normed = layer.norm1(x)
        x = _repeated(x + _attention(layer.attn1, normed, normed), len(context))
        x = x + _attention(layer.attn2, layer.norm2(x), context)
        x = x + layer.ff(layer.norm3(x))
    return _pointwise(module.proj_out, x).unflatten(1, h.shape[2:]).permute(0, 3, 1, 2) + _repeated(h, len(context))


def _upsample(conv: Module, h: Tensor, size: tuple[int, ...]) -> Tensor:
    if tuple(size) != (2 * h.shape[2], 2 * h.shape[3]):
        return conv(F.interpolate(h, size=size))
    # Doubling pixels and then a 3x3 convolution is one transposed 4x4 convolution, with 4/9 of the products.
    kernel = F.pad(conv.weight.flip(2, 3).transpose(0, 1), (1, 1, 1, 1))
    kernel = F.avg_pool2d(kernel, 2, stride=1, divisor_override=1).contiguous(memory_format=torch.channels_last)
    return F.conv_transpose2d(h, kernel, conv.bias, stride=2, padding=1)


def _finish(network: Module, h: Tensor) -> Tensor:
    return network.conv_out(F.silu(_norm(network.conv_norm_out, h)))
