"""Robust Adversarial Concept Erasure (Kim et al., ECCV 2024). It goes on from ESD's weights, w_esd.

attack:  d minimises | e(z, c + d) - n |^2, with every |d_i| <= epsilon        n is the noise that z started from
defend:  L = | e(z, c + d) - ESD's target |^2  +  lasso * sum over tensors of mean |w - w_esd|
"""

from collections.abc import Sequence
from functools import partial
from typing import Literal, Unpack

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import l1_loss, mse_loss

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.methods import esd
from eraselab.methods.common.costs import variant_cost
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import filled


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    steps = use.options["steps"]
    return MethodCost(variant_cost(use, model).parameters, steps=(use.options["esd_steps"] or steps) + steps)


@MethodInfo(
    paper="https://arxiv.org/abs/2405.16341",
    needs=["ddim", "network"],
    cost=_cost,
    space={"lr": Range(1e-6, 1e-4, log=True), "eta": Range(0.5, 4.0, log=True), "epsilon": Range(0.03, 0.3, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    variant: Literal["x", "u"] = "x",
    eta: float = 1.0,
    esd_steps: PositiveInt | None = None,
    epsilon: PositiveFloat = 0.1,
    attack_steps: NonNegativeInt = 10,
    lasso: NonNegativeFloat = 0,
    **training: Unpack[Training],
) -> Pipeline:
    """RACE (Kim et al., ECCV 2024). Runs ESD, and then goes on against an attack on the concept's embedding."""
    trainer = Trainer(pipe, ctx, training)
    weights, steps = esd.trained_weights(trainer.trained, variant), trainer.options["steps"]
    latents = trajectories(trainer, filled(trainer.options["templates"], concepts), at="band")
    trainer.options["steps"] = esd_steps or steps
    trainer.fit(weights, latents, lambda z: esd.loss(z, eta))

    trainer.options["steps"] = steps
    after_esd = [weight.detach().clone() for weight in weights] if lasso else []

    def defend(batch: tuple[Latents, Tensor]) -> Tensor:
        return loss(*batch, eta) + (lasso * drift(weights, after_esd) if lasso else 0)

    trainer.fit(weights, ((z, attack(z, epsilon, attack_steps)) for z in latents), defend)
    return pipe


def loss(z: Latents, attacked: Tensor, eta: float) -> Tensor:
    return mse_loss(_predict(z, attacked), esd.guided_away(z, eta))


def drift(weights: Sequence[Tensor], before: Sequence[Tensor]) -> Tensor:
    return torch.stack([l1_loss(now, then) for now, then in zip(weights, before, strict=True)]).sum()


def attack(z: Latents, epsilon: float, steps: int) -> Tensor:
    """c + d, by signed gradient steps from a random d. It stays within the range of c's own values."""
    c, wanted = z.trainer.trained.embed(z.prompts), _towards_start(z)
    lowest = (c - epsilon).maximum(c.amin((1, 2), keepdim=True))
    highest = (c + epsilon).minimum(c.amax((1, 2), keepdim=True))

    def gradient(tokens: Tensor) -> Tensor:
        return torch.autograd.grad(mse_loss(_predict(z, tokens), wanted), tokens)[0]

    attacked = (c + torch.empty(c.shape).uniform_(-epsilon, epsilon).to(c.device)).clamp(lowest, highest)
    for _ in range(steps):
        direction = z.trainer.within_memory(partial(gradient, attacked.requires_grad_())).sign()
        attacked = (attacked.detach() - epsilon / 4 * direction).clamp(lowest, highest)
    return attacked


def _predict(z: Latents, tokens: Tensor) -> Tensor:
    model = z.trainer.trained
    return model.predict_embedded(z.x, z.t, tokens, model.encode_text(z.prompts).pooled)


def _towards_start(z: Latents) -> Tensor:
    """The prediction which says that z's noise is n. For a model that predicts noise, that is n itself."""
    assert z.start is not None
    add_noise, zero = z.trainer.trained.add_noise, torch.zeros_like(z.x)
    clean = (z.x - add_noise(zero, z.start, z.t)[0]) / add_noise(zero + 1, zero, z.t)[0]
    return add_noise(clean, z.start, z.t)[1]
