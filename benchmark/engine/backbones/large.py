"""What SDXL, SD3 and FLUX share: they are too large to keep all their parts, or all their activations, on a card."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from eraselab.engine.backbones.base import Backbone
from eraselab.engine.weights import lent


class Large(Backbone):
    """Its text encoders rest in main memory, and its blocks are run again in a backward pass."""

    texts_at_once = 16

    @property
    def resting(self) -> list[str]:
        return list(self.text_encoders)

    @torch.no_grad()
    def encode_image(self, images: Tensor) -> tuple[Tensor, Tensor]:
        with self._vae() as vae:
            found = vae.encode(images.to(self.device, vae.dtype)).latent_dist
        return (found.mean.float() - self._shift) * self._scale, found.std.float() * self._scale

    @torch.no_grad()
    def decode(self, latents: Tensor) -> Tensor:
        with self._vae() as vae:
            return self._decode((latents / self._scale + self._shift).to(vae.dtype))

    @property
    def _scale(self) -> float:
        return float(self.pipe.vae.config.scaling_factor)

    @property
    def _shift(self) -> float:
        return float(self.pipe.vae.config.get("shift_factor") or 0)

    @contextmanager
    def _vae(self) -> Iterator[Any]:
        vae = self.pipe.vae
        overflows = vae.dtype == torch.float16 and vae.config.get("force_upcast")
        with lent([vae] if overflows else [], self.device, torch.float32):
            yield vae

    @property
    def _recomputes(self) -> bool:
        return (self.device.type, self.dtype) != ("cpu", torch.float32)

    @contextmanager
    def _recomputing(self) -> Iterator[None]:
        """diffusers' gradient checkpointing, for one pass. Its own switch would leave traces in the model."""
        # A hook may be gone by the backward pass, which would then run another function.
        wanted = torch.is_grad_enabled() and self._recomputes
        modules = self._checkpointing if wanted and not any(m._forward_hooks for m in self.network.modules()) else []
        switch = {
            "gradient_checkpointing": True,
            "_gradient_checkpointing_func": partial(checkpoint, use_reentrant=False, preserve_rng_state=False),
        }
        before = [{key: vars(module)[key] for key in switch if key in vars(module)} for module in modules]
        try:
            for module in modules:
                vars(module).update(switch)
            yield
        finally:
            for module, own in zip(modules, before, strict=True):
                for key in switch:
                    del vars(module)[key]
                vars(module).update(own)

    @cached_property
    def _checkpointing(self) -> list[nn.Module]:
        return [module for module in self.network.modules() if hasattr(module, "gradient_checkpointing")]
