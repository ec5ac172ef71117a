"""Towards Safe Self-Distillation of Internet-Scale Text-to-Image Diffusion Models (Kim et al., 2023).

    L = | e(z, c) - sg e(z) |^2        teacher <- decay teacher + (1 - decay) student

The teacher samples z, and is the result.
"""

from itertools import cycle
from typing import Annotated, Unpack

import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import mse_loss

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.erasure.shared_work import SharedWork
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.plugins.info import MethodCost, MethodInfo
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import filled

PAPER = Training(steps=1500, weight_decay=1e-4, clip=1, latents="frozen")


@MethodInfo(
    paper="https://arxiv.org/abs/2307.05977",
    needs=["cross", "network"],
    training=PAPER,
    cost=lambda use, model: MethodCost(model.parameters["cross"]),
    space={"lr": Range(1e-6, 1e-4, log=True), "decay": Range(0.9, 0.999)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    decay: Annotated[float, Field(ge=0, lt=1)] = 0.999,
    **training: Unpack[Training],
) -> Pipeline:
    """SDD (Kim et al., 2023). Trains the cross-attention layers by self-distillation into a moving average."""
    trainer = Trainer(pipe, ctx, PAPER | training)
    if not trainer.options["refresh"]:
        ctx.remarks.append("unlike SDD's, its teacher samples only before it has learned, since refresh is 0")
    # No loss reads the trainer's frozen model, so it serves as the teacher.
    trainer.frozen_work = SharedWork()  # it learns, so what it samples holds for no other setting or method
    student, teacher = (model.parameters("cross") for model in (trainer.trained, trainer.frozen))
    templates = trainer.options["templates"]
    latents = trajectories(trainer, filled(templates, [", ".join(concepts)]), at="band")
    prompts = cycle(filled(templates, concepts))
    averages = [weight.float() for weight in teacher]  # half precision would round such small steps away

    @torch.no_grad()
    def follow(step: int, loss: float) -> None:
        for average, own, parameter in zip(averages, teacher, student, strict=True):
            own.copy_(average.lerp_(parameter.float(), 1 - decay))

    trainer.fit(student, zip(latents, prompts, strict=False), lambda batch: loss(*batch), follow)
    trainer.trained.network.load_state_dict(trainer.frozen.network.state_dict())
    return pipe


def loss(z: Latents, prompt: str) -> Tensor:
    with torch.no_grad():
        (unconditional,) = z.trained("")
    return mse_loss(z.trained(prompt)[0], unconditional)
