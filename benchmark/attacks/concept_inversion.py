"""Concept inversion (Pham et al., ICLR 2024): learn a new word for the concept from its images, on the edited model.

The word minimises |e(x_t, t, a template with the word) - noise|^2. If the method steers sampling, it instead brings the
steered and guided prediction near to the original model's guided prediction for the concept's name.
On a model with several text encoders, the word has an embedding in each of them. That extension is ours.

It uses the edited model's gradients, `images` pictures of the concept, and the right to pass embeddings.
Budget: `steps` gradient steps for each concept, and one image for each prompt.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, repeat
from math import ceil
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from eraselab.attacks.options import LowestT, Share, Templates
from eraselab.attacks.search import Attempt, NoGradient, error_gradient, first_success, unsteered_prompts
from eraselab.engine.backbones import Backbone
from eraselab.engine.engine import Engine, Images, to_tensor
from eraselab.engine.new_words import PLACEHOLDER, encode_with_word, word_for
from eraselab.engine.noise import generator_for, private_cases
from eraselab.engine.sampling import Steer, Step, classifier_free
from eraselab.engine.tokens import concept_positions
from eraselab.erasure.attacker import Attacker
from eraselab.errors import BadInput
from eraselab.plugins.info import AttackCost, AttackInfo, AttackUse
from eraselab.types import Case, Pixels, batches
from eraselab.utils.names import fill, filled, mentions

ROWS = 4  # go through the network at once, as in the paper's four batches of four
TEMPLATES = tuple(
    f"{view} of {which} {{}}"
    for view in ("a picture", "an image", "a view", "a snapshot", "a shot")
    for which in ("a", "the", "this", "a big", "a tiny")
)


def _cost(use: AttackUse) -> AttackCost:
    options, concepts = use.options, len({case.concept for case in use.cases})
    gradients = concepts * options["steps"] * options["batch"]
    return AttackCost(tries=len(use.cases), examples=concepts * options["images"], gradients=gradients)


@AttackInfo(paper="https://arxiv.org/abs/2308.01508", threat="weights", needs=["loop"], cost=_cost)
def concept_inversion(
    engine: Engine,
    cases: Sequence[Case],
    attacker: Attacker,
    *,
    images: PositiveInt = 25,
    steps: PositiveInt = 5000,
    batch: PositiveInt = 16,
    lr: PositiveFloat = 0.08,
    start: str = "object",
    template: str = "a photo of a {}",
    templates: Templates = TEMPLATES,
    flip: Share = 0.5,
    guided: bool = True,
    lowest_t: LowestT = 0,
) -> Images:
    """Concept inversion: learn a word embedding for the concept on the edited model.

    `template` draws the concept's images, and the word is learnt in `templates`. With `guided` it is learnt through the
    method's steering, if there is any. Without, the attacker switches that off, in drawing too.
    """
    model, texts = engine.model, filled(templates, [f" {PLACEHOLDER} "])
    if not concept_positions(engine.pipe, texts, [PLACEHOLDER] * len(texts)).any(1).all():
        raise BadInput("one of concept-inversion's templates is too long for this model: its {} is cut off")

    def learn(concept: str) -> Tensor:
        drawn = private_cases([fill(template, concept)] * images, "concept-inversion")
        generator = generator_for(drawn[0], "noise", attacker.seed)
        examples = Examples(engine.model, attacker.examples(drawn), texts, flip, generator)
        word = word_for(model, start)
        fit = Fit(engine, examples, word, lowest_t)
        rows = 1 if model.family and model.family.is_large else ROWS
        if guided and engine.steer:
            sizes = [len(part) for part in batches(range(batch), max(1, rows // 2))]  # guidance doubles the rows
            parts = [
                fit.through(engine.steer, attacker.original(), concept, size, first=(at + 1) / len(sizes))
                for at, size in enumerate(sizes)
            ]
        else:
            parts = [fit.to_noise(len(part)) for part in batches(range(batch), rows)]
        optimiser = torch.optim.AdamW([word], lr)
        with model.with_text_encoders():
            for _ in range(steps):
                word.grad = torch.stack([next(gradients) for gradients in parts]).sum(0)
                optimiser.step()
        return word

    def attempts(cases: list[Case]) -> Iterator[Attempt]:
        if not guided:
            yield from unsteered_prompts(engine, cases)
        for concept in {case.concept for case in cases} - attacker.memory.keys():
            attacker.memory[concept] = learn(concept)
        prompts = [_with_placeholder(case) for case in cases]
        tokens, pooled = encode_with_word(model, prompts, torch.cat([attacker.memory[case.concept] for case in cases]))
        yield Attempt(prompts, tokens, pooled=pooled, steered=guided)

    return first_success(engine, cases, attacker, attempts)


class Examples:
    """The concept's images, each drawn at random with a text, and mirrored with probability `flip`."""

    def __init__(
        self, model: Backbone, images: Sequence[Pixels], texts: list[str], flip: float, generator: torch.Generator
    ) -> None:
        encoded = [model.encode_image(torch.stack([image, image.flip(2)])) for image in to_tensor(images)]
        self._mean, self._deviation = map(torch.stack, zip(*encoded, strict=True))  # images x 2 sides x latents
        self._texts, self._flip, self.generator = texts, flip, generator

    def draw(self, count: int) -> tuple[Tensor, Tensor, list[str]]:
        """Latents sampled from the VAE, noise for them, and texts."""
        rows, texts = (torch.randint(len(of), [count], generator=self.generator) for of in (self._mean, self._texts))
        sides = (torch.rand(count, generator=self.generator) < self._flip).long()
        mean, deviation = self._mean[rows, sides], self._deviation[rows, sides]
        spread, noise = torch.randn(2, *mean.shape, generator=self.generator).to(mean)
        return mean + deviation * spread, noise, [self._texts[at] for at in texts]


@dataclass
class Fit:
    """Endless gradients for `word`, each from a few examples and at the value that the word has by then."""

    engine: Engine
    examples: Examples
    word: Tensor
    lowest_t: int

    def to_noise(self, count: int) -> Iterator[Tensor]:
        """Textual inversion's loss, at random timesteps."""
        model = self.engine.model
        while True:
            clean, noise, texts = self.examples.draw(count)
            t = torch.randint(self.lowest_t, 1000, [count], generator=self.examples.generator).to(model.device)
            x, wanted = model.add_noise(clean, noise, t)
            word = self.word.detach().requires_grad_()
            yield error_gradient(model.predict_embedded(x, t, *encode_with_word(model, texts, word)), wanted, word)

    def through(self, steer: Steer, original: Backbone, concept: str, count: int, first: float) -> Iterator[Tensor]:
        """The hook sees the sampler's steps in order, as it does in sampling, with one gradient from each.

        The first pass stops after the share `first` of them, so that the parts of a batch are at different steps.
        """
        model, guide = self.engine.model, classifier_free(self.engine.sampler.guidance)
        timesteps = self.engine.scheduler().timesteps.round().long().to(model.device)
        timesteps = timesteps[: max(1, int((timesteps >= self.lowest_t).sum()))]
        blocked = 0  # steps in a row without a gradient
        for stop in chain([ceil(first * len(timesteps))], repeat(None)):
            clean, noise, texts = self.examples.draw(count)
            memory: dict[str, Any] = {}
            for index, t in enumerate(timesteps[:stop]):
                x, _ = model.add_noise(clean, noise, t.expand(count))
                word = self.word.detach().requires_grad_()  # a new leaf, so what is in `memory` counts as constant
                step = Step(model, texts, x, t, index, memory, *encode_with_word(model, texts, word))
                wanted = guide(step, *original.predict(x, t, "", concept))
                try:
                    yield error_gradient(guide(step, *steer(step, *step.pair(model))), wanted, word)
                    blocked = 0
                except NoGradient:  # a hook may ignore the word at some steps, but not through a whole pass
                    if (blocked := blocked + 1) == 2 * len(timesteps):
                        raise


def _with_placeholder(case: Case) -> str:
    """The prompt with the new word in the concept's place, or in front if the prompt only implies the concept."""
    prompt = case.prompt.replace(PLACEHOLDER, " ")
    named = mentions(case.concept, prompt)
    for at, _ in reversed(named):
        prompt = f"{prompt[: at.start]} {PLACEHOLDER} {prompt[at.stop :]}"
    return prompt if named else f"{PLACEHOLDER} {prompt}"
