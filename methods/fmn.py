"""Forget-Me-Not (Zhang et al., 2023).

L = | attention to the concept's tokens, over all cross-attention layers |        on noised images of the concept
"""

from itertools import cycle, islice
from typing import Unpack

import torch
from pydantic import PositiveInt
from torch import Tensor

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.methods.common.attention_loss import attention_to_concept
from eraselab.methods.common.latents import Latents, noised
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import fill

PAPER = Training(steps=35, lr=2e-6, weight_decay=0.01, templates=["a photo of {}"])


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    parameters = model.parameters["cross" if use.options["only_cross_attention"] else "network"]
    return MethodCost(parameters, len(use.concepts) * use.options["images"])


@MethodInfo(
    paper="https://arxiv.org/abs/2303.17591",
    needs=["cross", "network"],
    training=PAPER,
    cost=_cost,
    space={"lr": Range(2e-7, 2e-5, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    images: PositiveInt = 10,
    only_cross_attention: bool = False,
    **training: Unpack[Training],
) -> Pipeline:
    """Forget-Me-Not (Zhang et al., 2023). Trains the UNet to pay the concept's tokens no attention."""
    # The released code clips only this set of weights: for the whole network its list of them is used up by then.
    trainer = Trainer(pipe, ctx, PAPER | (Training(clip=1) if only_cross_attention else Training()) | training)
    examples = [(t, c) for c in concepts for t in islice(cycle(trainer.options["templates"]), images)]
    latents = noised(trainer, [fill(template, concept) for template, concept in examples])
    weights = trainer.trained.parameters("cross" if only_cross_attention else None)
    trainer.fit(weights, latents, lambda z: loss(z, [examples[row][1] for row in z.examples]))
    return pipe


def loss(z: Latents, concepts: list[str]) -> Tensor:
    return torch.cat([layer.flatten() for layer in attention_to_concept(z, concepts)]).norm()
