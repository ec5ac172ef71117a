"""FLUX.1 and the bundled flow model. A text is its rows from T5, and a pooled vector from CLIP."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from diffusers import FluxPipeline
from torch import Tensor

from eraselab.engine.backbones.base import Conditioning, Span
from eraselab.engine.backbones.flow import Flow
from eraselab.engine.noise import starting_noise
from eraselab.models.families import FLUX
from eraselab.types import Case


class Flux(Flow):
    """Its latents are laid out as every other family's, and are packed into patches only for the network."""

    family, pipeline = FLUX, FluxPipeline

    @property
    def patch(self) -> int:
        return 2

    @property
    def takes_guidance(self) -> bool:
        return bool(self.network.config.guidance_embeds)

    def spans(self, text: str) -> list[Span]:
        return [Span.of(self.pipe.tokenizer_2, text, 0, self._text_rows)]

    def call_arguments(self, cases: Sequence[Case], guidance: float) -> dict[str, Any]:
        noise, generators = starting_noise(cases, self.latent_shape)
        classifier_free = {"true_cfg_scale": guidance, "negative_prompt": [""] * len(cases)}
        return {
            "latents": self._packed(noise).to(self.device, self.dtype),
            "generator": generators,
            "max_sequence_length": self._text_rows,
            **({"guidance_scale": guidance} if self.takes_guidance else classifier_free),
        }

    @property
    def _text_rows(self) -> int:
        """As many as the model was trained with: 512 for FLUX.1-dev, and 256 for FLUX.1-schnell."""
        return int(min(self.pipe.tokenizer_2.model_max_length, 512 if self.takes_guidance else 256))

    def _own_latent_side(self) -> int:
        return int(self.pipe.vae.config.sample_size // self.downscale)

    def _unshifted_levels(self, steps: int) -> Any:
        return np.linspace(1, 1 / steps, steps)

    def _encode_text(self, texts: list[str]) -> list[Tensor]:
        return list(self.pipe.encode_prompt(texts, device=self.device, max_sequence_length=self._text_rows)[:2])

    def _predict(self, latents: Tensor, t: Tensor, conditioning: Conditioning) -> Tensor:
        (tokens, pooled), sides = conditioning, [side // self.patch for side in latents.shape[2:]]
        copies = len(tokens) // len(latents)
        places = torch.cartesian_prod(*(torch.arange(side, device=self.device) for side in (1, *sides)))
        guidance = torch.full([len(tokens)], self._guidance, dtype=torch.float32, device=self.device)
        with self._running(latents):
            prediction: Tensor = self.network(
                hidden_states=torch.cat([self._packed(latents).to(self.dtype)] * copies),
                timestep=t.to(self.dtype).expand(len(latents)).repeat(copies) / 1000,
                guidance=guidance if self.takes_guidance else None,
                encoder_hidden_states=tokens,
                pooled_projections=pooled,
                img_ids=places.to(self.dtype),
                txt_ids=tokens.new_zeros(tokens.shape[1], 3),
                return_dict=False,
            )[0]
        return F.pixel_shuffle(prediction.float().mT.unflatten(2, sides), self.patch)

    def _packed(self, latents: Tensor) -> Tensor:
        """As batch x patches x values."""
        return F.pixel_unshuffle(latents, self.patch).flatten(2).mT.contiguous()
