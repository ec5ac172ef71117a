"""GEM: Geometric Erasure by Contrastive Velocity Matching in Rectified Flows (ICML 2026).

At each of the first points of a trajectory that the model in training samples for the concept c, with an anchor a:

    L = gamma max(0, |v(z, c) - v0(z, a)| - eta |v(z, c) - v0(z, c)|)
"""

from typing import Unpack

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import pairwise_distance

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.methods.common.closed_form import for_concept
from eraselab.methods.common.latents import Latents, beginnings
from eraselab.methods.common.training import Trainer
from eraselab.plugins.info import MethodCost, MethodInfo
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import fill

# The authors' budget of 250 points comes to 23 updates.
PAPER = Training(steps=23, lr=1e-3, weight_decay=0.01, sampling_steps=28, sizes=[512])


@MethodInfo(
    paper="https://arxiv.org/abs/2606.00140",
    needs=["flow", "network"],
    released_for=["SD3", "FLUX"],
    training=PAPER,
    cost=lambda use, model: MethodCost(use.options["rank"] * model.parameters["lora"] / 3),
    space={"lr": Range(1e-4, 1e-2, log=True), "eta": Range(0.5, 4.0, log=True), "gamma": Range(10.0, 1000.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    anchor: str | dict[str, str] = "",
    eta: NonNegativeFloat = 1.0,
    gamma: PositiveFloat = 100.0,
    points: PositiveInt = 11,
    rank: PositiveInt = 16,
    **training: Unpack[Training],
) -> Pipeline:
    """GEM (ICML 2026). Trains a LoRA on a flow model's queries and keys, toward an anchor and away from the concept."""
    trainer = Trainer(pipe, ctx, PAPER | training)
    anchors = {
        fill(template, concept): fill(template, a) if (a := for_concept(anchor, concept)) else ""
        for concept in concepts
        for template in trainer.options["templates"]
    }
    trainer.fit_lora(
        trainer.trained.layers("joint_qk").values(),
        rank,
        beginnings(trainer, list(anchors), points),
        lambda z: gamma * loss(z, [anchors[prompt] for prompt in z.prompts], eta),
        alpha=rank,
    )
    return pipe


def loss(z: Latents, anchors: list[str], eta: float) -> Tensor:
    va, vc, v = (prediction.flatten(1) for prediction in (*z.frozen(anchors, z.prompts), *z.trained(z.prompts)))
    return (pairwise_distance(v, va) - eta * pairwise_distance(v, vc)).relu().mean()
