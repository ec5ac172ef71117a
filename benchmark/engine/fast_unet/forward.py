"""Stable Diffusion 1.x, 2.x and XL networks, computed with less work than diffusers' general code does.

The modules and weights are diffusers' own; only the order of the arithmetic differs:
- layers before the first cross-attention run once for all the texts that share a latent;
- features stay channels-last, so going between convolutions and attention copies nothing;
- each block is a function of its module, so one compiled block serves every method's weights.
"""

from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eraselab.engine.fast_unet.kernels import Module, convolve, geglu, group_norm, linear, upsample

Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

PLAIN_UNET = {
    "act_fn": "silu", "attention_type": "default", "center_input_sample": False,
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
    known = blocks <= PLAIN_BLOCKS and config.addition_embed_type in (None, "text_time")
    return known and all(config[key] == value for key, value in PLAIN_UNET.items())


def eager(function: Callable[..., Any]) -> Callable[..., Any]:
    return function


def predict(
    unet: Module,
    latents: Tensor,
    t: Tensor,
    context: Tensor,
    compiled: Compiler = eager,
    added: dict[str, Tensor] | None = None,
) -> Tensor:
    """`context` holds one or more texts for every latent: all the first texts, then all the second ones.

    `added` is what SDXL adds to the timestep for each text.
    """
    time = unet.time_embedding(unet.time_proj(t).to(latents.dtype))
    if added:
        time = _repeated(time, len(context)) + unet.get_aug_embed(time, context, added)
        latents = _repeated(latents, len(context))
    time, resnet = F.silu(time), compiled(_resnet)

    def attended(transformer: Module, h: Tensor) -> Tensor:
        return h if transformer is None else compiled(_transformer)(transformer, h, context)

    skips = [h := unet.conv_in(latents.contiguous(memory_format=torch.channels_last))]
    for block in unet.down_blocks:
        for layer, transformer in _layers(block):
            skips.append(h := attended(transformer, resnet(layer, h, time)))
        if block.downsamplers:
            skips.append(h := block.downsamplers[0](h))
    for layer, transformer in _layers(unet.mid_block):
        h = attended(transformer, resnet(layer, h, time))
    for block in unet.up_blocks:
        for layer, transformer in _layers(block):
            h = attended(transformer, resnet(layer, h, time, skips.pop()))
        if block.upsamplers:
            h = compiled(upsample)(block.upsamplers[0].conv, h, tuple(skips[-1].shape[2:]))
    return unet.conv_out(compiled(_activated)(unet.conv_norm_out, h))


def decode(vae: Module, latents: Tensor, compiled: Compiler = eager) -> Tensor:
    decoder, latents = vae.decoder, vae.post_quant_conv(latents) if vae.post_quant_conv else latents
    h = decoder.mid_block(decoder.conv_in(latents)).contiguous(memory_format=torch.channels_last)
    for block in decoder.up_blocks:
        for layer in block.resnets:
            h = compiled(_resnet)(layer, h)
        if block.upsamplers:
            h = compiled(upsample)(block.upsamplers[0].conv, h, (2 * h.shape[2], 2 * h.shape[3]))
    return decoder.conv_out(compiled(_activated)(decoder.conv_norm_out, h))


def _layers(block: Module) -> Iterator[tuple[Module, Module]]:
    """Each resnet, with the transformer that follows it or None."""
    return zip_longest(block.resnets, getattr(block, "attentions", ()))


def _repeated(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else torch.cat([x] * (rows // len(x)))


def _resnet(block: Module, x: Tensor, time: Tensor | None = None, skip: Tensor | None = None) -> Tensor:
    if skip is not None:
        x = torch.cat([x, _repeated(skip, len(x))], 1)
    h = convolve(block.conv1, _activated(block.norm1, x))
    if time is not None:
        shift = block.time_emb_proj(time)
        h += (shift if len(shift) == 1 else _repeated(shift, len(h)))[:, :, None, None]
    h = convolve(block.conv2, _activated(block.norm2, h))
    if block.conv_shortcut:
        x = linear(block.conv_shortcut, x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
    return h.add_(x)


def _attention(attention: Module, x: Tensor, context: Tensor) -> Tensor:
    if x is context and torch.compiler.is_compiling():  # one wide product reads x once
        weights = attention.to_q.weight, attention.to_k.weight, attention.to_v.weight
        projected = F.linear(x, torch.cat(weights)).chunk(3, 2)
    else:
        projected = linear(attention.to_q, x), linear(attention.to_k, context), linear(attention.to_v, context)
    q, k, v = (part.unflatten(2, (attention.heads, -1)).transpose(1, 2) for part in projected)
    return linear(attention.to_out[0], F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


def _transformer(module: Module, h: Tensor, context: Tensor) -> Tensor:
    x = linear(module.proj_in, group_norm(module.norm, h).permute(0, 2, 3, 1).flatten(1, 2))
    for layer in module.transformer_blocks:
        normed = layer.norm1(x)
        x = _repeated(_attention(layer.attn1, normed, normed).add_(x), len(context))
        x = _attention(layer.attn2, layer.norm2(x), context).add_(x)
        widen, _, narrow = layer.ff.net
        x = linear(narrow, geglu(widen, layer.norm3(x))).add_(x)
    return linear(module.proj_out, x).unflatten(1, h.shape[2:]).permute(0, 3, 1, 2) + _repeated(h, len(context))


def _activated(norm: Module, h: Tensor) -> Tensor:
    return F.silu(group_norm(norm, h), inplace=not torch.is_grad_enabled())  # a gradient needs the input
