"""SDXL, SD3-medium and FLUX.1-dev with random weights: the same shapes and arithmetic, without a download.

They spell texts with the sandbox's small vocabulary, in as many tokens as the real ones take.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
from transformers import (
    CLIPTextConfig,
    CLIPTextModel,
    CLIPTextModelWithProjection,
    CLIPTokenizer,
    T5Config,
    T5EncoderModel,
)

from eraselab.engine.load import Pipeline
from eraselab.models.files import BUNDLED, INDEX

Settings = dict[str, dict[str, Any]]
RELEASED: Settings = {
    "clip_l": {
        "hidden_size": 768, "intermediate_size": 3072, "num_attention_heads": 12, "num_hidden_layers": 12,
        "projection_dim": 768,
    },
    "clip_g": {
        "hidden_size": 1280, "intermediate_size": 5120, "num_attention_heads": 20, "num_hidden_layers": 32,
        "projection_dim": 1280, "hidden_act": "gelu",
    },
    "t5": {
        "d_model": 4096, "d_ff": 10240, "d_kv": 64, "num_heads": 64, "num_layers": 24,
        "feed_forward_proj": "gated-gelu",
    },
    "vae": {
        "block_out_channels": [128, 256, 512, 512], "layers_per_block": 2, "sample_size": 1024,
        "down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4,
    },
    "sdxl": {
        "sample_size": 128, "block_out_channels": [320, 640, 1280], "attention_head_dim": [5, 10, 20],
        "transformer_layers_per_block": [1, 2, 10], "cross_attention_dim": 2048, "use_linear_projection": True,
        "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        "addition_embed_type": "text_time", "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
    "sd3": {
        "sample_size": 128, "in_channels": 16, "out_channels": 16, "num_layers": 24, "num_attention_heads": 24,
        "attention_head_dim": 64, "caption_projection_dim": 1536, "joint_attention_dim": 4096,
        "pooled_projection_dim": 2048, "pos_embed_max_size": 192,
    },
    "flux": {
        "in_channels": 64, "num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24,
        "attention_head_dim": 128, "joint_attention_dim": 4096, "pooled_projection_dim": 768, "guidance_embeds": True,
    },
}  # fmt: skip
PIPELINES = {"sdxl": "StableDiffusionXLPipeline", "sd3": "StableDiffusion3Pipeline", "flux": "FluxPipeline"}
GIGABYTES = {"sdxl": 24, "sd3": 24, "flux": 48}  # of the card on which each is to train and draw


def random_pipeline(family: str, changes: Settings | None = None) -> Pipeline:
    """On torch's default device, in its default precision. `changes` holds other settings for some of the networks."""
    settings = {name: released | (changes or {}).get(name, {}) for name, released in RELEASED.items()}
    clip_words, t5_words = (
        CLIPTokenizer.from_pretrained(BUNDLED["sandbox"] / "tokenizer", model_max_length=length) for length in (77, 512)
    )
    special = {name: getattr(clip_words, name) for name in ("bos_token_id", "eos_token_id", "pad_token_id")}
    clip_l, clip_g = (CLIPTextConfig(**special, **settings[name]) for name in ("clip_l", "clip_g"))
    with torch.device("cpu"), _default_dtype(torch.float32):
        betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
        scheduler = (
            diffusers.EulerDiscreteScheduler(**betas, steps_offset=1, timestep_spacing="leading")
            if family == "sdxl"
            else diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, use_dynamic_shifting=family == "flux")
        )
    if family == "sdxl":
        parts = {
            "unet": diffusers.UNet2DConditionModel(**settings[family]),
            "vae": diffusers.AutoencoderKL(scaling_factor=0.13025, **settings["vae"]),
            "text_encoder": CLIPTextModel(clip_l),
            "text_encoder_2": CLIPTextModelWithProjection(clip_g),
            "tokenizer_2": clip_words,
            "add_watermarker": False,
        }
    elif family == "sd3":
        parts = {
            "transformer": diffusers.SD3Transformer2DModel(**settings[family]),
            "vae": _flow_vae(1.5305, 0.0609, settings["vae"]),
            "text_encoder": CLIPTextModelWithProjection(clip_l),
            "text_encoder_2": CLIPTextModelWithProjection(clip_g),
            "text_encoder_3": T5EncoderModel(T5Config(**settings["t5"])),
            "tokenizer_2": clip_words,
            "tokenizer_3": t5_words,
        }
    else:
        parts = {
            "transformer": diffusers.FluxTransformer2DModel(**settings[family]),
            "vae": _flow_vae(0.3611, 0.1159, settings["vae"]),
            "text_encoder": CLIPTextModel(clip_l),
            "text_encoder_2": T5EncoderModel(T5Config(**settings["t5"])),
            "tokenizer_2": t5_words,
        }
    pipe = getattr(diffusers, PIPELINES[family])(tokenizer=clip_words, scheduler=scheduler, **parts)
    for part in parts.values():
        if isinstance(part, torch.nn.Module):
            part.eval()
    pipe.set_progress_bar_config(disable=True)
    return pipe


def write_index(folder: Path, family: str) -> str:
    """All that a suite reads of a model to learn its family. Gives the folder as the name of a model."""
    folder.mkdir(parents=True)
    (folder / INDEX).write_text(json.dumps({"_class_name": PIPELINES[family]}), encoding="utf-8")
    return str(folder)


def in_bfloat16(family: str, device: str, changes: Settings | None = None) -> Pipeline:
    """A `random_pipeline` made on that device, with no float32 weights on the way."""
    with torch.device(device), _default_dtype(torch.bfloat16):
        return random_pipeline(family, changes)


@contextmanager
def _default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(before)


def _flow_vae(scale: float, shift: float, settings: dict[str, Any]) -> Any:
    convolutions = {"use_quant_conv": False, "use_post_quant_conv": False}
    return diffusers.AutoencoderKL(
        latent_channels=16, scaling_factor=scale, shift_factor=shift, **convolutions, **settings
    )
