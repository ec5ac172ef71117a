"""ACE: Anti-Editing Concept Erasure in Text-to-Image Models (Wang et al., CVPR 2025).

    L_ESD  = | e(z, c) - [e0 - eta (ec - e0)] |^2
    L_PUnc = | e(z)    - [e0 + eta (ec - e0) - eta_p sum_p gamma_p (ep - e0)] |^2
    L_Cons = | e(z, p) - ep |^2

The unconditional target leans toward the concept. Guidance subtracts that prediction, and so repels the concept under
any prompt, an editor's included.
"""

import random
from collections.abc import Sequence
from typing import Literal, Unpack

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import mse_loss

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.methods.esd import guided_away
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import fill, filled

PAPER = Training(steps=1500, lr=1e-3, sampling_steps=30)


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    options, concepts = use.options, len(use.concepts)
    fewest, most = (min(options["neighbours"] * count, len(use.candidates)) for count in (1, concepts))
    if options["priors"]:
        fewest = most = sum(prior not in use.concepts for prior in options["priors"])
    images, most_images = ((concepts + priors) * options["gamma_images"] for priors in (fewest, most))
    return MethodCost(options["rank"] * model.parameters["lora"], images, most_images)


@MethodInfo(
    paper="https://arxiv.org/abs/2501.01633",
    needs=["network"],
    training=PAPER,
    keep_option="priors",
    judges=lambda use: ["clip"],
    cost=_cost,
    space={
        "lr": Range(1e-4, 1e-2, log=True),
        "eta_c": Range(1.0, 10.0),
        "eta_u": Range(1.0, 4.0),
        "eta_p": Range(0.5, 3.0),
        "lam_esd": Range(0.01, 0.3, log=True),
        "lam_punc": Range(0.05, 0.8),
        "lam_cons": Range(0.2, 0.9),
    },
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    priors: list[str] | None = None,
    neighbours: PositiveInt = 30,
    eta_c: float = 3.0,
    eta_u: float = 3.0,
    eta_p: float = 3.0,
    lam_esd: NonNegativeFloat = 0.01,
    lam_punc: NonNegativeFloat = 0.19,
    lam_cons: NonNegativeFloat = 0.8,
    rank: PositiveInt = 4,
    gamma_images: PositiveInt = 9,
    z: Literal["partial", "final"] = "partial",
    **training: Unpack[Training],
) -> Pipeline:
    """ACE (Wang et al., CVPR 2025). Trains a LoRA on the attention blocks, against editing as well as generation."""
    priors = ctx.preserve(p for p in priors or ctx.nearest(concepts, neighbours) if p not in concepts)
    if not priors:
        raise BadInput("ACE needs prior concepts to keep: give ace:priors=a+b, or a suite with more concepts")
    trainer = Trainer(pipe, ctx, PAPER | training)
    gamma = relevance(pipe, ctx, concepts, priors, gamma_images)
    phrasing = {fill(t, c): (t, c) for c in concepts for t in trainer.options["templates"]}
    batches = (
        (latents, random.sample(priors, min(2, len(priors)))) for latents in trajectories(trainer, list(phrasing), at=z)
    )

    def loss(latents_and_priors: tuple[Latents, list[str]]) -> Tensor:
        batch, chosen = latents_and_priors
        templates, targets = zip(*(phrasing[prompt] for prompt in batch.prompts), strict=True)
        gammas = torch.tensor([[gamma[c, p] for c in targets] for p in chosen], device=batch.x.device)
        esd, punc, cons = losses(batch, [filled(templates, [p]) for p in chosen], gammas, eta_c, eta_u, eta_p)
        return lam_esd * esd + lam_punc * punc + lam_cons * cons

    trainer.fit_lora(trainer.trained.layers("blocks").values(), rank, batches, loss)
    return pipe


def losses(
    z: Latents, priors: Sequence[Sequence[str]], gammas: Tensor, eta_c: float, eta_u: float, eta_p: float
) -> tuple[Tensor, Tensor, Tensor]:
    e0, ec, *frozen_priors = z.frozen("", z.prompts, *priors)
    f0, fc, *trained_priors = z.trained("", z.prompts, *priors)
    ep, fp = torch.stack(frozen_priors), torch.stack(trained_priors)
    toward_priors = (gammas[..., None, None, None] * (ep - e0)).sum(0)
    unconditional_target = e0 + eta_u * (ec - e0) - eta_p * toward_priors
    return mse_loss(fc, guided_away(z, eta_c)), mse_loss(f0, unconditional_target), mse_loss(fp, ep)


def relevance(
    pipe: Pipeline, ctx: Context, concepts: list[str], priors: list[str], images: int
) -> dict[tuple[str, str], float]:
    """gamma[c, p] = CLIP(images of p, the text c) / CLIP(images of c, the text c)."""
    clip, names = ctx.judge("clip"), concepts + priors
    looks = clip.embed_images(ctx.generate(pipe, [name for name in names for _ in range(images)]))
    score = (looks @ clip.embed_texts(concepts).T).clamp(min=0).unflatten(0, (len(names), images)).mean(1)
    return {
        (c, p): (score[len(concepts) + j, i] / score[i, i].clamp(min=1e-3)).item()
        for i, c in enumerate(concepts)
        for j, p in enumerate(priors)
    }
