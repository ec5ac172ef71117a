"""Decides how each pass runs: compiled, on two threads, or, when hooks demand it, not by this package at all."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from eraselab.engine.compiling import compiled
from eraselab.engine.fast_unet import forward
from eraselab.engine.fast_unet.cores import side_by_side
from eraselab.engine.fast_unet.kernels import Module

HALVES_FROM = 16  # latents; with fewer, two threads would spend their time in Python


class FastPath:
    """One UNet's way through `forward`."""

    fits = staticmethod(forward.is_plain)

    def __init__(self, unet: Module, attention_layers: Sequence[Module]) -> None:
        self._unet, self._modules = unet, list(unet.modules())  # listed once, so that asking at every pass is cheap
        self._processors = {layer: type(layer.processor) for layer in attention_layers}
        # `forward` shows these what diffusers would, except in the first layer, which runs once for all texts.
        projections = {module for layer in attention_layers[1:] for module in (layer.to_q, layer.to_k, layer.to_v)}
        self._others = [module for module in self._modules if module not in projections]

    def honours_hooks(self) -> bool:
        """Whether all that an attack or a steering method has attached would act as it does in diffusers' code."""
        return not (
            any(module._forward_hooks for module in self._others)
            or any(module._forward_pre_hooks for module in self._modules)
            or any(type(layer.processor) is not kind for layer, kind in self._processors.items())
        )

    def predict_compiled(self, latents: Tensor, t: Tensor, context: Tensor, added: dict[str, Tensor] | None) -> Tensor:
        return forward.predict(self._unet, latents, t, context, compiled, added)

    def predict(self, latents: Tensor, t: Tensor, context: Tensor) -> Tensor:
        large = latents.is_cpu and len(latents) >= HALVES_FROM and not torch.is_grad_enabled()
        # Hooks expect to see the whole batch at once.
        if not large or any(module._forward_hooks for module in self._modules):
            return forward.predict(self._unet, latents, t, context)

        def half(rows: slice) -> Tensor:
            texts = context.unflatten(0, (-1, len(latents)))[:, rows]
            prediction = forward.predict(self._unet, latents[rows], t if len(t) == 1 else t[rows], texts.flatten(0, 1))
            return prediction.unflatten(0, texts.shape[:2])

        middle = len(latents) // 2
        return torch.cat(side_by_side(half, [slice(middle), slice(middle, None)]), 1).flatten(0, 1)

    def decode(self, vae: Module, latents: Tensor, compiles: Callable[[Tensor], bool]) -> Tensor:
        return by_fours(lambda part: forward.decode(vae, part, compiled if compiles(part) else forward.eager), latents)


def by_fours(network: Callable[[Tensor], Tensor], batch: Tensor) -> Tensor:
    """More images than that overflow a CPU's caches with their full-size features."""
    return torch.cat(side_by_side(network, batch.split(4))) if batch.is_cpu else network(batch)
