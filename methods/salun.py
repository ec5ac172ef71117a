"""SalUn: unlearning by weight saliency (Fan et al., ICLR 2024). x is a noised image of the concept, r of a kept one.

mask:   the weights with the largest | sum over x of the gradient of | n - e(x, c) - g (e(x, c) - e(x)) |^2 |
train:  L = | e(x, c) - sg e(x, anchor) |^2  +  alpha | e(r, its prompt) - n |^2, in the masked weights only
"""

import math
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import cycle, islice
from typing import Annotated, Unpack

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import mse_loss

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods.common.closed_form import for_concept
from eraselab.methods.common.latents import Latents, noised
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import fill

PAPER = Training(steps=600, batch=8, templates=["an image of a {}"])  # five epochs over one Imagenette class


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    images = use.options["images"]
    return MethodCost(model.parameters["network"], max(images, len(use.concepts)) + images)


@MethodInfo(
    paper="https://arxiv.org/abs/2310.12508",
    needs=["network"],
    training=PAPER,
    keep_option="retain",
    cost=_cost,
    space={"lr": Range(1e-6, 1e-4, log=True), "alpha": Range(0.1, 2.0, log=True), "share": Range(0.2, 0.8)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    retain: list[str] | None = None,
    anchor: str | dict[str, str] | None = None,
    images: PositiveInt = 950,
    alpha: NonNegativeFloat = 0.5,
    share: Annotated[float, Field(gt=0, le=1)] = 0.5,
    mask_guidance: float = 7.5,
    **training: Unpack[Training],
) -> Pipeline:
    """SalUn (Fan et al., ICLR 2024). Trains the most salient half of the weights to draw an anchor instead."""
    retain = [name for name in retain or ctx.keep or ctx.candidates if name not in concepts]
    if not retain:
        raise BadInput("salun needs concepts to keep: give salun:retain=a+b, or a suite with more concepts")
    trainer = Trainer(pipe, ctx, PAPER | training)
    templates, weights = trainer.options["templates"], trainer.trained.parameters()
    examples = _examples(templates, concepts, max(images, len(concepts)))
    anchors = [fill(template, retain[0] if anchor is None else for_concept(anchor, c)) for template, c in examples]
    forgotten = noised(trainer, [fill(*example) for example in examples])
    retained = noised(trainer, [fill(*kept) for kept in _examples(templates, ctx.preserve(retain[:images]), images)])

    def batches() -> Iterator[tuple[Latents, Latents]]:
        """The mask is found before the first of them, since only during `fit` can the trainer make room for it."""
        an_epoch = islice(forgotten, math.ceil(len(examples) / trainer.options["batch"]))
        for weight, mask in zip(weights, largest(saliency(an_epoch, weights, mask_guidance), share), strict=True):
            hooks.callback(weight.register_post_accumulate_grad_hook(partial(_mask_gradient, mask)).remove)
        yield from zip(forgotten, retained, strict=False)

    with ExitStack() as hooks:
        trainer.fit(weights, batches(), lambda pair: loss(*pair, [anchors[row] for row in pair[0].examples], alpha))
    return pipe


def loss(x: Latents, r: Latents, anchors: list[str], alpha: float) -> Tensor:
    assert r.wanted is not None
    with torch.no_grad():
        (target,) = x.trained(anchors)
    return mse_loss(x.trained(x.prompts)[0], target) + alpha * mse_loss(r.trained(r.prompts)[0], r.wanted)


def saliency(batches: Iterable[Latents], weights: Sequence[Tensor], guidance: float) -> list[Tensor]:
    """For each weight, in main memory."""

    def add_gradient(x: Latents) -> None:
        assert x.wanted is not None
        e, ec = x.trained("", x.prompts)
        gradients = torch.autograd.grad(mse_loss(ec + guidance * (ec - e), x.wanted), weights)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient.cpu()

    totals = [torch.zeros(weight.shape) for weight in weights]
    for x in batches:
        x.trainer.ctx.make_room()
        x.trainer.within_memory(partial(add_gradient, x))
    return [total.abs_() for total in totals]


def largest(values: Sequence[Tensor], share: float) -> list[Tensor]:
    """True at that share of all the values, less any ties at its edge.

    Floats that are not negative are ordered as their bits are. Bisecting those spares the 20 GB that a sort would take.
    """
    bits, wanted = [part.view(torch.int32) for part in values], int(share * sum(part.numel() for part in values))
    edge = bisect_left(range(2**31), -wanted, key=lambda at: -sum(int((part > at).count_nonzero()) for part in bits))
    return [part > edge for part in bits]


def _mask_gradient(mask: Tensor, weight: Tensor) -> None:
    assert weight.grad is not None
    weight.grad *= mask.to(weight.device)


def _examples(templates: Sequence[str], concepts: Sequence[str], count: int) -> list[tuple[str, str]]:
    """A template and a concept for each image. Every concept has one before any has two."""
    return list(islice(cycle([(template, concept) for template in templates for concept in concepts]), count))
