"""Erasing Concepts from Diffusion Models (Gandikota et al., ICCV 2023).

    L = | e(z, c) - [e0(z) - eta (e0(z, c) - e0(z))] |^2

To erase c only from a host concept h, z is sampled with h. With h = c this is the same loss:

    L = | e(z, h) - [e0(z, h) - (eta + 1) (e0(z, c) - e0(z))] |^2
"""

import random
from typing import Literal, Unpack

from torch import Tensor, nn
from torch.nn.functional import mse_loss

from eraselab.engine.backbones import Backbone
from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.methods.common.costs import variant_cost
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.plugins.info import MethodInfo
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import fill, filled


@MethodInfo(
    paper="https://arxiv.org/abs/2303.07345",
    needs=["network"],
    released_for=["SDXL", "FLUX"],
    cost=variant_cost,
    space={"lr": Range(1e-6, 1e-4, log=True), "eta": Range(0.5, 4.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    variant: Literal["x", "x-strict", "u"] = "x",
    eta: float = 1.0,
    erase_from: str = "",
    **training: Unpack[Training],
) -> Pipeline:
    """ESD (Gandikota et al., ICCV 2023). Trains cross-attention (x), its keys and values (x-strict) or the rest (u)."""
    trainer = Trainer(pipe, ctx, training)
    weights, templates = trained_weights(trainer.trained, variant), trainer.options["templates"]
    if erase_from:
        ctx.preserve({erase_from} - {*concepts})
        erased = {fill(template, erase_from): filled([template], concepts) for template in templates}
        latents = trajectories(trainer, list(erased), at="band")
        batches = ((z, [random.choice(erased[host]) for host in z.prompts]) for z in latents)
        trainer.fit(weights, batches, lambda batch: loss_in_host(*batch, eta))
    else:
        trainer.fit(weights, trajectories(trainer, filled(templates, concepts), at="band"), lambda z: loss(z, eta))
    return pipe


def trained_weights(model: Backbone, variant: str) -> list[nn.Parameter]:
    if variant == "u":
        return model.parameters("textless")
    attention = model.layers("cross").values()
    parts = attention if variant == "x" else [matrix for layer in attention for matrix in (layer.to_k, layer.to_v)]
    matrices = [layer for part in parts for layer in part.modules() if isinstance(layer, nn.Linear)]
    chosen = {weight for matrix in matrices for weight in matrix.parameters()}
    return [weight for weight in model.parameters() if weight in chosen]


def loss(z: Latents, eta: float) -> Tensor:
    (e,) = z.trained(z.prompts)
    return mse_loss(e, guided_away(z, eta))


def loss_in_host(z: Latents, erased: list[str], eta: float) -> Tensor:
    e0, ec, eh = z.frozen(z.trainer.frozen.written(""), erased, z.prompts)
    return mse_loss(z.trained(z.prompts)[0], eh - (eta + 1) * (ec - e0))


def guided_away(z: Latents, eta: float) -> Tensor:
    """ESD's target, which later methods borrow."""
    e0, ec = z.frozen(z.trainer.frozen.written(""), z.prompts)
    return e0 - eta * (ec - e0)
