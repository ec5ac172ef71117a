"""Stable Diffusion 1 and 2, their inpainting models and the sandbox: a UNet, a VAE and one CLIP text encoder."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any, get_args

import torch
from diffusers import StableDiffusionInpaintPipeline, StableDiffusionPipeline, Transformer2DModel
from PIL import Image
from torch import Tensor, nn

from eraselab.engine.backbones.base import Backbone, Conditioning, Role, Span
from eraselab.engine.fast_unet.path import FastPath, by_fours
from eraselab.engine.load import Pipeline
from eraselab.engine.noise import starting_noise
from eraselab.errors import unknown
from eraselab.models.families import SD, Need
from eraselab.types import Case


class StableDiffusion(Backbone):
    """Runs the networks by `fast_unet` wherever that gives what diffusers' own code does."""

    family = SD
    _grey: Tensor | None = None  # the latents of a grey image

    @classmethod
    def fits(cls, pipe: Pipeline) -> bool:
        return getattr(pipe, "unet", None) is not None

    @property
    def offers(self) -> Collection[Need]:
        pipe = self.pipe
        is_diffusers_own = type(pipe) in (StableDiffusionPipeline, StableDiffusionInpaintPipeline)
        usual_loop = is_diffusers_own and pipe.safety_checker is None and pipe.unet.config.time_cond_proj_dim is None
        return self._offers(loop=usual_loop)

    @property
    def network(self) -> Any:
        return self.pipe.unet

    @property
    def sees_mask(self) -> bool:
        return bool(self.network.config.in_channels > self.latent_shape[0])

    def layers(self, role: Role) -> dict[str, Any]:
        modules = dict(self.network.named_modules())
        match role:
            case "cross" | "self":
                names = [name for name in modules if name.endswith("attn2" if role == "cross" else "attn1")]
                names = [name for part in ("down", "mid", "up") for name in names if name.startswith(part)]
            case "layout":  # at a quarter of the latents' size
                blocks = ("down_blocks.2.", f"up_blocks.{len(self.network.up_blocks) - 3}.")
                names = [name for name in self.layers("cross") if name.startswith(blocks)]
            case "text_kv":
                names = [f"{name}.{matrix}" for name in self.layers("cross") for matrix in ("to_k", "to_v")]
            case "blocks":  # 192 in Stable Diffusion 1.4
                inside = tuple(f"{name}." for name, block in modules.items() if isinstance(block, Transformer2DModel))
                names = [n for n, m in modules.items() if n.startswith(inside) and isinstance(m, nn.Linear | nn.Conv2d)]
            case "pooled" | "joint_qk":
                names = []
            case "textless":
                others = tuple(f"{name}." for other in ("cross", "ends") for name in self.layers(other))
                leaves = (name for name, module in modules.items() if list(module.parameters(recurse=False)))
                names = [name for name in leaves if not f"{name}.".startswith(others)]
            case "ends":
                names = ["time_embedding", "conv_norm_out", "conv_out"]
            case _:
                raise unknown("role", role, get_args(Role))
        return {name: modules[name] for name in names}

    def spans(self, text: str) -> list[Span]:
        return [Span.of(self.pipe.tokenizer, text, 0, self.pipe.tokenizer.model_max_length)]

    def as_grid(self, values: Tensor, latent_height: int) -> Tensor:
        return values.unflatten(1, (1, math.ceil(latent_height / 4), -1))  # the UNet rounds up when it halves a height

    @torch.no_grad()
    def encode_image(self, images: Tensor) -> tuple[Tensor, Tensor]:
        vae = self.pipe.vae

        def encode(images: Tensor) -> Tensor:
            found = vae.encode(images).latent_dist
            return torch.stack([found.mean, found.std], 1)

        images = images.to(self.device, vae.dtype)
        mean, deviation = (by_fours(encode, images) if self._fast else encode(images)).float().unbind(1)
        return mean * vae.config.scaling_factor, deviation * vae.config.scaling_factor

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        vae = self.pipe.vae
        return self._decode((latents / vae.config.scaling_factor).to(vae.dtype))

    def gradient_bytes(self, size: int) -> int:
        feature_maps = 400  # at the latents' size
        return int(feature_maps * (size // self.downscale) ** 2 * self.network.config.block_out_channels[0] * 4)

    def call_arguments(self, cases: Sequence[Case], guidance: float) -> dict[str, Any]:
        noise, generators = starting_noise(cases, self.latent_shape)
        arguments = {"latents": noise.to(self.device, self.dtype), "generator": generators, "guidance_scale": guidance}
        if isinstance(self.pipe, StableDiffusionInpaintPipeline):  # it draws from text alone under a full mask
            grey, white = (Image.new("RGB", (self.size, self.size), colour) for colour in ("grey", "white"))
            arguments |= {"image": [grey] * len(cases), "mask_image": [white] * len(cases)}
        return arguments

    def forget(self) -> None:
        super().forget()
        self._grey = None

    def _own_latent_side(self) -> int:
        return int(self.network.config.sample_size)

    def _decode(self, latents: Tensor) -> Tensor:
        vae = self.pipe.vae
        return self._fast.decode(vae, latents, self._compiles) if self._fast else vae.decode(latents).sample

    def _encode_text(self, texts: list[str]) -> list[Tensor]:
        options: dict[str, Any] = {"num_images_per_prompt": 1, "do_classifier_free_guidance": False}
        return [part for part in self.pipe.encode_prompt(texts, device=self.device, **options) if part is not None]

    def _predict(self, latents: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        if latents.shape[1] < self.network.config.in_channels:
            latents = torch.cat([latents, self._all_masked(latents)], 1)
        latents, (tokens, pooled) = latents.to(self.dtype), conditioning
        added = self._added_conditions(latents, pooled)
        if self._fast and self._fast.honours_hooks():
            if self._compiles(latents):
                return self._fast.predict_compiled(latents, t, tokens, added).float()
            if not added:  # with them no layer is shared among texts, and only diffusers' code can recompute blocks
                return self._fast.predict(latents, t, tokens).float()
        copies = len(tokens) // len(latents)
        # As the pipeline calls it, which is what a method's hooks expect.
        options = {"encoder_hidden_states": tokens, "added_cond_kwargs": added}
        t = t.expand(len(latents)).repeat(copies)
        prediction: Tensor = self.network(torch.cat([latents] * copies), t, **options, return_dict=False)[0]
        return prediction.float()

    def _added_conditions(self, latents: Tensor, pooled: Tensor | None) -> dict[str, Any] | None:
        return None

    def _all_masked(self, latents: Tensor) -> Tensor:
        """An inpainting UNet draws from text alone when told that every pixel is masked."""
        grey = torch.zeros(1, 3, *(side * self.downscale for side in latents.shape[2:]))
        if self._grey is None or self._grey.shape[2:] != latents.shape[2:]:
            self._grey = self.encode_image(grey)[0]
        return torch.cat([torch.ones_like(latents[:, :1]), self._grey.expand_as(latents)], 1)

    @cached_property
    def _fast(self) -> FastPath | None:
        if not (self.is_stock and FastPath.fits(self.network)):
            return None
        return FastPath(self.network, [*self.layers("self").values(), *self.layers("cross").values()])
