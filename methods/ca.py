"""Ablating Concepts in Text-to-Image Diffusion Models (Kumari et al., ICCV 2023).

    L = | e(x_t, concept prompt) - sg e(x_t, anchor prompt) |^2  +  prior | e(x'_t, anchor prompt) - noise |^2

x_t and x'_t are noised images of the anchor, a broader class. The start token's keys and values pass no gradient.
"""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Literal, Unpack

import numpy as np
import torch
from PIL import Image
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import mse_loss, pad

from eraselab.engine.attention import watching
from eraselab.engine.engine import to_tensor
from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.methods.common.closed_form import for_concept
from eraselab.methods.common.latents import Latents, shuffled, with_noise
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.types import Pixels
from eraselab.utils.names import fill

# For one GPU. The paper's 100 steps are on two.
PAPER = Training(
    steps=200, lr=8e-6, batch=4, clip=1, weight_decay=0.01,
    templates=["{}", "a {}", "a photo of a {}", "a picture of a {}"],
)  # fmt: skip
NO_CLASS = "object"
# How a concept joins the anchor's caption. An object takes the anchor's place in it instead.
JOINS = {
    "style": ("{caption}, in the style of {concept}", *["in {concept}'s style, {caption}"] * 2),
    "nudity": ("{concept}, {caption}", "in {concept} style, {caption}", "{caption}, {concept}"),
}


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    images = max(use.options["images"], len(use.concepts) * len(use.options["templates"]))
    parts = ["text_kv"] if use.options["layers"] == "keys-values" else ["cross", "self"]
    return MethodCost(sum(model.parameters[part] for part in parts), images)


@MethodInfo(
    paper="https://arxiv.org/abs/2303.13516",
    needs=["cross", "network"],
    training=PAPER,
    cost=_cost,
    space={"lr": Range(1e-6, 1e-4, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    anchor: str | dict[str, str] = NO_CLASS,
    concept_type: Literal["object", "style", "nudity"] = "object",
    layers: Literal["keys-values", "attention"] = "keys-values",
    prior: NonNegativeFloat = 0.0,
    rescale: bool = True,
    images: PositiveInt = 1000,
    **training: Unpack[Training],
) -> Pipeline:
    """Concept Ablation (Kumari et al., ICCV 2023). Trains attention to draw a broader anchor for the concept."""
    if any(for_concept(anchor, concept) in ("", NO_CLASS) for concept in concepts):
        ctx.remarks.append("its authors' anchor is a broader class of the concept; give one, as in ca:anchor=dog")
    if prior:
        ctx.preserve({for_concept(anchor, concept) for concept in concepts} - {*concepts})
    trainer = Trainer(pipe, ctx, PAPER | training)
    model = trainer.trained
    phrasings = [(template, concept) for template in trainer.options["templates"] for concept in concepts]
    phrasings = list(islice(cycle(phrasings), max(images, len(phrasings))))
    captions = [fill(template, for_concept(anchor, concept)) for template, concept in phrasings]
    examples = [
        Example(image, caption, _prompts(concept_type, caption, *phrasing))
        for image, caption, phrasing in zip(ctx.generate(pipe, captions), captions, phrasings, strict=True)
    ]
    batches = _batches(trainer, examples, rescale=rescale and concept_type == "object", with_prior=prior > 0)
    weights = (
        model.parameters("text_kv") if layers == "keys-values" else model.parameters("cross") + model.parameters("self")
    )
    with watching(dict.fromkeys(model.layers("text_kv").values(), _start_token_detached)):
        trainer.fit(weights, batches, lambda batch: loss(*batch, prior))
    return pipe


def loss(z: Latents, prompts: list[str], mask: Tensor, prior: float) -> Tensor:
    """`z` holds a row for each of the concept's prompts, then the prior term's. As released, channels are summed."""
    ablated, kept = z[: len(prompts)], z[len(prompts) :]
    with torch.no_grad():
        (anchor,) = ablated.trained(ablated.prompts)
    e, e_kept = z.trained(prompts + kept.prompts)[0].split([len(prompts), len(kept.x)])
    ablation = (((e - anchor).square() * mask).sum((1, 2, 3)) / mask.sum((1, 2, 3)).clamp(min=1)).mean()
    return ablation if kept.wanted is None or not prior else ablation + prior * mse_loss(e_kept, kept.wanted)


@dataclass
class Example:
    """An image of the anchor with its caption, and the prompts that ask for the concept instead."""

    image: Pixels
    caption: str
    prompts: list[str]

    def mirrored_at_random(self) -> "Example":
        return replace(self, image=self.image[:, ::-1]) if random.random() < 0.5 else self

    def view(self, side: int, downscale: int) -> tuple[Tensor, Tensor, str]:
        """The image resized to this side and cropped or put on grey, the latents that lie inside it, and a prompt."""
        size, prompt = len(self.image), random.choice(self.prompts)
        image = to_tensor([np.array(Image.fromarray(self.image).resize((side, side), Image.Resampling.LANCZOS))])
        top, left = (random.randint(0, abs(size - side)) for _ in range(2))
        mask = torch.zeros(1, 1, size // downscale, size // downscale)
        if side > size:
            cropped = image[:, :, top : top + size, left : left + size]
            return cropped, mask + 1, random.choice(["zoomed in ", "close up "]) + prompt
        rows, columns = (slice(at // downscale + 1, (at + side) // downscale - 1) for at in (top, left))
        mask[:, :, rows, columns] = 1
        distance = random.choice(["a far away ", "very small "]) if side < 0.6 * size else ""
        return pad(image, (left, size - side - left, top, size - side - top)), mask, distance + prompt


def _prompts(concept_type: str, caption: str, template: str, concept: str) -> list[str]:
    if concept_type == "object":
        return [fill(template, concept)]
    return [join.format(caption=caption, concept=concept) for join in JOINS[concept_type]]


def _batches(
    trainer: Trainer, examples: list[Example], *, rescale: bool, with_prior: bool
) -> Iterator[tuple[Latents, list[str], Tensor]]:
    model, batch = trainer.frozen, trainer.options["batch"]
    to_ablate, to_keep = (map(Example.mirrored_at_random, shuffled(examples)) for _ in range(2))
    while True:
        ablated, kept = list(islice(to_ablate, batch)), list(islice(to_keep, batch if with_prior else 0))
        sides = [_random_side(model.size) if rescale else model.size for _ in ablated]
        views = (example.view(side, model.downscale) for example, side in zip(ablated, sides, strict=True))
        images, masks, prompts = zip(*views, strict=True)
        pixels = torch.cat([*images, *(to_tensor([example.image]) for example in kept)])
        mean, deviation = map(torch.cat, zip(*map(model.encode_image, pixels.split(4)), strict=True))
        clean = mean + deviation * torch.randn(mean.shape).to(mean)
        z = with_noise(trainer, clean, [example.caption for example in ablated + kept])
        yield z, list(prompts), torch.cat(masks).to(clean)


def _random_side(size: int) -> int:
    smaller = random.random() < 0.66
    return random.randint(size // 3, size) if smaller else random.randrange(int(1.2 * size), int(1.4 * size))


def _start_token_detached(projected: Tensor) -> Tensor:
    return torch.cat([projected[:, :1].detach(), projected[:, 1:]], 1)
