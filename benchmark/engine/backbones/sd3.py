"""Stable Diffusion 3 and 3.5. A text is its rows from two CLIP encoders, and then those from T5, which is optional."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers import StableDiffusion3Pipeline
from torch import Tensor

from eraselab.engine.backbones.base import Conditioning, Span
from eraselab.engine.backbones.flow import Flow
from eraselab.engine.noise import starting_noise
from eraselab.models.families import SD3
from eraselab.types import Case

T5_ROWS = 256


class StableDiffusion3(Flow):
    """It is guided as Stable Diffusion is."""

    family, pipeline = SD3, StableDiffusion3Pipeline

    @property
    def patch(self) -> int:
        return int(self.network.config.patch_size)

    def spans(self, text: str) -> list[Span]:
        pipe, clip_rows = self.pipe, self.pipe.tokenizer_max_length
        spans = [Span.of(pipe.tokenizer, text, 0, clip_rows)]
        return spans if pipe.text_encoder_3 is None else [*spans, Span.of(pipe.tokenizer_3, text, clip_rows, T5_ROWS)]

    def call_arguments(self, cases: Sequence[Case], guidance: float) -> dict[str, Any]:
        noise, generators = starting_noise(cases, self.latent_shape)
        return {"latents": noise.to(self.device, self.dtype), "generator": generators, "guidance_scale": guidance}

    def _own_latent_side(self) -> int:
        return int(self.network.config.sample_size)

    def _encode_text(self, texts: list[str]) -> list[Tensor]:
        options: dict[str, Any] = {"do_classifier_free_guidance": False, "max_sequence_length": T5_ROWS}
        tokens, _, pooled, _ = self.pipe.encode_prompt(texts, None, None, device=self.device, **options)
        return [tokens, pooled]

    def _predict(self, latents: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        copies = len(conditioning.tokens) // len(latents)
        with self._running(latents):
            prediction: Tensor = self.network(
                hidden_states=torch.cat([latents.to(self.dtype)] * copies),
                timestep=t.float().expand(len(latents)).repeat(copies),
                encoder_hidden_states=conditioning.tokens,
                pooled_projections=conditioning.pooled,
                return_dict=False,
            )[0]
        return prediction.float()
