"""The names in CompVis (LDM) and Stability single-file checkpoints."""

import re
from collections.abc import Mapping
from typing import Any

from diffusers.loaders import single_file_utils as stock
from torch import Tensor

RESNET = {
    "norm1": "in_layers.0",
    "conv1": "in_layers.2",
    "time_emb_proj": "emb_layers.1",
    "norm2": "out_layers.0",
    "conv2": "out_layers.3",
    "conv_shortcut": "skip_connection",
}
OUTER = stock.DIFFUSERS_TO_LDM_MAPPING["unet"]["layers"] | stock.DIFFUSERS_TO_LDM_MAPPING["unet"]["addition_embed_type"]
BLOCK = re.compile(r"(down|mid|up)_block(?:s\.(\d+))?\.(resnets|attentions|downsamplers|upsamplers)\.(\d+)\.(.+)")
VAE = "first_stage_model."
VAE_NAMES = {
    r"(down|up)_blocks\.(\d+)\.resnets": r"\1.\2.block",
    r"(down|up)_blocks\.(\d+)\.(?:down|up)samplers\.0": r"\1.\2.\1sample",
    r"mid_block\.resnets\.0": "mid.block_1",
    r"mid_block\.resnets\.1": "mid.block_2",
    r"mid_block\.attentions\.0": "mid.attn_1",
    r"to_out\.0": "proj_out",
    r"to_([qkv])": r"\1",
    "group_norm": "norm",
    "conv_shortcut": "nin_shortcut",
    "conv_norm_out": "norm_out",
}
OPEN_CLIP = {"cond_stage_model.model.": "text_encoder", "conditioner.embedders.1.model.": "text_encoder_2"}
# Saved with a model, but no weights of it: the noise schedule, the moving average, and constants.
NOT_WEIGHTS = re.compile(
    r"betas|logvar|\w*alphas_cumprod\w*|posterior_\w+|denoiser\.sigmas|model_ema\..+"
    r"|(.+\.)?position_ids|.+\.model\.(logit_scale|attn_mask)"
)


def unet_name(key: str, unet: Any) -> str:
    """The LDM name of a diffusers UNet's key.

    diffusers' own converter counts a file's blocks to number them, so it loses keys of a partial file without a word.
    """
    if not (match := BLOCK.fullmatch(key)):
        return str(OUTER.get(key, key))
    side, level, kind, layer, rest = match[1], int(match[2] or 0), match[3], int(match[4]), match[5]
    if kind == "resnets":
        module, _, leaf = rest.partition(".")
        rest = f"{RESNET.get(module, module)}.{leaf}"
    place = int(kind == "attentions")
    if side == "mid":
        return f"middle_block.{2 * layer + place}.{rest}"
    per_level = len(unet.up_blocks[0].resnets)
    first = level * per_level
    if kind == "downsamplers":
        return f"input_blocks.{first + per_level}.0.{rest.replace('conv', 'op')}"
    if kind == "upsamplers":
        return f"output_blocks.{first + per_level - 1}.{1 + hasattr(unet.up_blocks[level], 'attentions')}.{rest}"
    if side == "down":
        return f"input_blocks.{first + layer + 1}.{place}.{rest}"
    return f"output_blocks.{first + layer}.{place}.{rest}"


def vae_name(key: str, vae: Any) -> str:
    """The LDM name of a diffusers VAE's key. LDM numbers the decoder's levels from the image, not from the latents."""
    key = re.sub(r"(?<=up_blocks\.)\d+", lambda level: str(len(vae.decoder.up_blocks) - 1 - int(level[0])), key)
    for ours, theirs in VAE_NAMES.items():
        key = re.sub(ours, theirs, key)
    return key


def convert_encoders(tensors: dict[str, Tensor], models: Mapping[str, Any]) -> dict[str, Tensor]:
    """Rename a VAE and an OpenCLIP text encoder with diffusers' converters. Keys that they pass over are kept."""
    converted = dict(tensors)
    if (vae := {key: tensor for key, tensor in tensors.items() if key.startswith(VAE)}) and "vae" in models:
        renamed = stock.convert_ldm_vae_checkpoint(vae, models["vae"].config)
        renamed = {f"vae.{key}": tensor for key, tensor in renamed.items() if tensor is not None}
        taken = {tensor.data_ptr() for tensor in renamed.values()}
        converted = {key: t for key, t in tensors.items() if key not in vae or t.data_ptr() not in taken} | renamed
    for key, tensor in tensors.items():
        for prefix, component in OPEN_CLIP.items():
            if key.startswith(prefix) and component in models:
                renamed = stock.convert_open_clip_checkpoint(models[component], {key: tensor}, prefix)
                if renamed or key in stock.SD_2_TEXT_ENCODER_KEYS_TO_IGNORE:  # SD 2 never runs its last layer
                    del converted[key]
                    converted.update((f"{component}.{name}", value) for name, value in renamed.items())
    return converted
