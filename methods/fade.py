"""Fine-Grained Erasure in Text-to-Image Diffusion-based Foundation Models (Thakral et al., CVPR 2025).

With P = e(z_c, c), neighbours a and phrasings u of the target, each on its own latent from the same noise:

    L_guid = | P - e0(z_c) |^2
    L_adj  = sum_a | e(z_a, a) - e0(z_a, a) |^2
    L_er   = max(0, sum_a d(P, e0(z_a, a)) - sum_u d(P, e0(z_u, u)) + margin)
"""

from dataclasses import dataclass
from typing import Literal, Unpack

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import mse_loss, pairwise_distance

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods.common.latents import Latents, Point, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import filled

PAPER = Training(
    steps=500, lr=1e-4, batch=4, schedule="warm-up", weight_decay=0.01, sampling_steps=30, sizes=[256, 320, 384, 448],
    refresh=8,
)  # fmt: skip
FIRST_STEP = PAPER | Training(sampling_steps=10)
PHRASINGS = ("A photo of a {}", "A photo of many {}", "A photo of more than two {}")


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    return MethodCost(use.options["rank"] * model.parameters["lora"])


@MethodInfo(
    paper="https://arxiv.org/abs/2503.19783",
    needs=["network"],
    training=PAPER,
    keep_option="adjacent",
    cost=_cost,
    space={
        "lr": Range(1e-5, 1e-3, log=True),
        "w_er": Range(1.0, 30.0, log=True),
        "w_adj": Range(10.0, 300.0, log=True),
    },
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    adjacent: list[str] | None = None,
    neighbours: PositiveInt = 5,
    w_er: NonNegativeFloat = 3.0,
    w_adj: NonNegativeFloat = 50.0,
    w_guid: NonNegativeFloat = 1000.0,
    margin: float = 1.0,
    form: Literal["code", "paper"] = "code",
    rank: PositiveInt = 1,
    **training: Unpack[Training],
) -> Pipeline:
    """FADE (Thakral et al., CVPR 2025). Trains a LoRA on the attention blocks, sparing the concept's neighbours."""
    loss = Loss(w_er=w_er, w_adj=w_adj, w_guid=w_guid, margin=margin, form=form)
    nearest = _neighbours(concepts, ctx, adjacent, neighbours)
    _train(Trainer(pipe, ctx, PAPER | training), nearest, loss, rank=rank, at="shifted")
    return pipe


@MethodInfo(
    needs=["network"],
    training=FIRST_STEP,
    keep_option="adjacent",
    cost=_cost,
    space={
        "lr": Range(1e-5, 1e-3, log=True),
        "w_er": Range(200.0, 3000.0, log=True),
        "w_adj": Range(100.0, 1000.0, log=True),
    },
)
def first_step(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    adjacent: list[str] | None = None,
    neighbours: PositiveInt = 5,
    w_er: NonNegativeFloat = 750.0,
    w_adj: NonNegativeFloat = 300.0,
    w_guid: NonNegativeFloat = 1000.0,
    margin: float = 1.0,
    rank: PositiveInt = 1,
    **training: Unpack[Training],
) -> Pipeline:
    """Our variant of FADE for the sandbox: its printed losses, reweighted, on the one step that FADE leaves out."""
    loss = Loss(w_er=w_er, w_adj=w_adj, w_guid=w_guid, margin=margin, form="paper")
    nearest = _neighbours(concepts, ctx, adjacent, neighbours)
    _train(Trainer(pipe, ctx, FIRST_STEP | training), nearest, loss, rank=rank, at="first")
    return pipe


@dataclass(kw_only=True)
class Loss:
    """The weighted sum of the three losses. A weight of 0 switches its loss off."""

    w_er: float
    w_adj: float
    w_guid: float
    margin: float
    form: str

    def __call__(self, z: Latents) -> Tensor:
        er, adj, guid = losses(z, z.trainer.options["batch"], self.margin, self.form)
        return self.w_er * er + self.w_adj * adj + self.w_guid * guid


def _neighbours(concepts: list[str], ctx: Context, adjacent: list[str] | None, count: int) -> dict[str, list[str]]:
    nearest = {concept: ctx.preserve(adjacent or ctx.nearest([concept], count)) for concept in concepts}
    if not all(nearest.values()):
        raise BadInput("FADE needs neighbours to keep: give fade:adjacent=a+b, or a suite with more concepts")
    return nearest


def _train(trainer: Trainer, nearest: dict[str, list[str]], loss: Loss, *, rank: int, at: Point) -> None:
    groups = [
        filled([template], [concept, *neighbours]) + filled(PHRASINGS, [concept])
        for concept, neighbours in nearest.items()
        for template in trainer.options["templates"]
    ]
    trainer.fit_lora(trainer.trained.layers("blocks").values(), rank, trajectories(trainer, groups, at), loss)


def losses(z: Latents, batch: int, margin: float, form: str) -> tuple[Tensor, Tensor, Tensor]:
    """`z` holds a batch for the target, then for each neighbour, then for each phrasing."""
    target, with_neighbours, others = z[:batch], z[: -len(PHRASINGS) * batch], z[batch:]
    (null,) = target.frozen("")
    trained = with_neighbours.trained(with_neighbours.prompts)[0].unflatten(0, (-1, batch))
    frozen = others.frozen(others.prompts)[0].unflatten(0, (-1, batch))
    p, r, r0 = trained[0], trained[1:], frozen[: -len(PHRASINGS)]

    adjacency = (r - r0).square().flatten(1).mean(1)
    if form == "code":  # sums of distances along the width, as released
        d, over = pairwise_distance(p, frozen).flatten(1).mean(1), torch.sum
    else:  # means of squared errors, as printed
        d, over = (p - frozen).square().flatten(1).mean(1), torch.mean
    erasing = (over(d[: len(r)]) - over(d[len(r) :]) + margin).clamp(min=0)
    return erasing, over(adjacency), mse_loss(p, null)
