"""Adaptive Guided Erasure (Bui et al., ICLR 2025), and their earlier Erasing with Adversarial Preservation (EAP).

r is a word near the concept, drawn by Gumbel-softmax. The anchor a is r for AGE, and the empty prompt for EAP.
Errors are those of the predicted clean latents.

model:   L = | x(z, c) - [x0(z, a) - eta (x0(z, c) - x0(z, a))] |^2  +  lam | x(z_r, r) - x0(z_r, r) |^2
logits:  maximise the second term
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Literal, Unpack

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from sklearn.cluster import KMeans
from torch import Tensor

from eraselab.engine.backbones import Backbone
from eraselab.engine.load import Pipeline
from eraselab.engine.tokens import whole_words
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods import esd
from eraselab.methods.common.costs import variant_cost
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.plugins.info import MethodInfo
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.suites.sensitive import refers_to_minors
from eraselab.types import batches
from eraselab.utils.names import Names, fill

NEAREST, TEMPERATURE = {"age": 100, "eap": 1000}, {"age": 0.1, "eap": 2.0}


@dataclass
class Draw:
    """One of a concept's words, picked by its logits and some Gumbel noise."""

    words: list[str]
    logits: Tensor
    noise: Tensor
    index: int

    def embedding(self, model: Backbone, temperature: float) -> list[Tensor]:
        """That of the picked word, with the gradient in the logits of the softmax's mixture of all the words."""
        soft = ((self.logits + self.noise) / temperature).softmax(0).to(model.device)
        parts = [part.float() for part in model.encode_text(self.words) if part is not None]
        return [part[self.index] + torch.tensordot(soft - soft.detach(), part, 1) for part in parts]


@MethodInfo(
    paper="https://arxiv.org/abs/2501.18950",
    needs=["ddim", "network"],
    cost=variant_cost,
    space={"lr": Range(1e-6, 1e-4, log=True), "eta": Range(0.5, 4.0, log=True), "lam": Range(0.1, 10.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    form: Literal["age", "eap"] = "age",
    variant: Literal["x", "u"] = "x",
    eta: float = 1.0,
    lam: NonNegativeFloat = 1.0,
    words: list[str] | None = None,
    vocabulary: NonNegativeInt = 3000,
    nearest: PositiveInt | None = None,
    centres: PositiveInt = 100,
    temperature: PositiveFloat | None = None,
    logits_lr: PositiveFloat = 1e-2,
    **training: Unpack[Training],
) -> Pipeline:
    """AGE (Bui et al., ICLR 2025), or EAP. ESD that seeks out, and keeps, the words that it harms most."""
    erased, words = Names(concepts), words or [*ctx.keep, *ctx.candidates, *common_words(pipe, vocabulary)]
    if not (words := [word for word in dict.fromkeys(words) if not erased.get(word)]):
        raise BadInput("age needs other words to search: give age:words=a+b, or a vocabulary above 0")
    trainer = Trainer(pipe, ctx, training)
    if not trainer.options["refresh"]:
        ctx.remarks.append("with refresh=0 its words are drawn only once, so that its search has no effect")
    near = {
        concept: ctx.preserve(spread(words, row, nearest or NEAREST[form], centres))
        for concept, row in zip(concepts, distances(trainer.frozen, concepts, words), strict=True)
    }
    logits = {concept: torch.zeros(len(near[concept]), requires_grad=True) for concept in concepts}
    optimiser, upcoming = torch.optim.Adam(logits.values(), logits_lr), pairs(trainer, near, logits)

    def seek(r: Latents, draws: list[Draw]) -> None:
        optimiser.zero_grad()
        (-harm(r, draws, temperature or TEMPERATURE[form])).backward(inputs=[draw.logits for draw in draws])
        optimiser.step()

    def alternating() -> Iterator[tuple[Latents, Latents]]:
        for z, r, _ in upcoming:
            yield z, r
            trainer.within_memory(partial(seek, *next(upcoming)[1:]))

    trainer.fit(esd.trained_weights(trainer.trained, variant), alternating(), lambda pair: loss(*pair, form, eta, lam))
    return pipe


def loss(z: Latents, r: Latents, form: str, eta: float, lam: float) -> Tensor:
    ea, ec = z.frozen(r.prompts if form == "age" else "", z.prompts)
    erasing = clean_error(z, z.trained(z.prompts)[0], ea - eta * (ec - ea))
    return erasing + lam * clean_error(r, r.trained(r.prompts)[0], r.frozen(r.prompts)[0])


def harm(r: Latents, draws: list[Draw], temperature: float) -> Tensor:
    """The loss's second term, as a function of the logits."""
    model = r.trainer.trained
    parts = zip(*(draw.embedding(model, temperature) for draw in draws), strict=True)
    return clean_error(r, model.predict_embedded(r.x, r.t, *map(torch.stack, parts)), r.frozen(r.prompts)[0])


def clean_error(z: Latents, prediction: Tensor, target: Tensor) -> Tensor:
    """The squared error between the clean latents that two predictions imply, at the noise level of z's step."""
    stride, zero = 1000 // z.trainer.options["sampling_steps"], torch.zeros_like(z.x)
    t = (z.t // stride * stride + 1).clamp(max=999)
    # x_t = a x + s n and the prediction p x + q n are both linear in the clean latents x and the noise n.
    (a, p), (s, q) = z.trainer.frozen.add_noise(zero + 1, zero, t), z.trainer.frozen.add_noise(zero, zero + 1, t)
    return (s / (a * q - s * p) * (prediction - target)).square().mean()


def pairs(
    trainer: Trainer, near: dict[str, list[str]], logits: dict[str, Tensor]
) -> Iterator[tuple[Latents, Latents, list[Draw]]]:
    """Latents of a concept, and of a drawn word from the same noise. New trajectories get newly drawn words."""
    options, size = trainer.options, trainer.options["batch"]
    while True:
        drawn, groups = {}, []
        for concept in random.choices(list(near), k=options["trajectories"]):
            noise = -torch.empty(len(near[concept])).exponential_().log()
            draw = Draw(near[concept], logits[concept], noise, int((logits[concept] + noise).argmax()))
            groups.append((fill(random.choice(options["templates"]), concept), draw.words[draw.index]))
            drawn[groups[-1]] = draw
        for both in islice(trajectories(trainer, groups, at="band"), options["refresh"] or None):
            z, r = both[:size], both[size:]
            yield z, r, [drawn[group] for group in zip(z.prompts, r.prompts, strict=True)]


def common_words(pipe: Pipeline, count: int) -> list[str]:
    """The most frequent tokens that are words of some length. They get drawn, so words for minors are left out."""
    words = (word for word in whole_words(pipe) if len(word) >= 3 and word.isascii() and word.isalpha())
    return list(islice((word for word in words if not refers_to_minors(word)), count))


def distances(model: Backbone, concepts: Sequence[str], words: list[str]) -> Tensor:
    """Concepts x words, between the whole embeddings."""
    own = model.embed(concepts).flatten(1).float()
    exact = "donot_use_mm_for_euclid_dist"
    parts = [
        torch.cdist(own, model.embed(few).flatten(1).float(), compute_mode=exact).cpu() for few in batches(words, 256)
    ]
    return torch.cat(parts, 1)


def spread(words: list[str], distance: Tensor, nearest: int, centres: int) -> list[str]:
    """The nearest words. If they are more than `centres`, one for each k-means centre of their distances."""
    distance, order = (part[:nearest] for part in distance.sort(stable=True))
    if len(order) > centres:
        means = KMeans(centres, random_state=0).fit(-distance.double()[:, None].numpy()).cluster_centers_
        order = order[(distance + torch.from_numpy(means)).abs().argmin(1).unique()]
    return [words[index] for index in order.tolist()]
