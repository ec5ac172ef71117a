"""STEREO (Srivatsan et al., CVPR 2025). S holds the concept and the words that the search finds for it.

search:  in each round, train e(z, q) toward e0(z) for the latest q in S, then add a word by textual inversion
erase:   from the original weights, for each q in S and a sentence a that names the concept among other things:
         L = | e(z, q) - [e0(z) + (g - 1) (e0(z, a) - e0(z)) - (g + 1) mean over s in S of (e0(z, s) - e0(z))] |^2
"""

import random
from collections.abc import Iterator, Sequence
from typing import Literal, Unpack

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from eraselab.engine.backbones import Backbone
from eraselab.engine.engine import to_tensor
from eraselab.engine.load import Pipeline
from eraselab.engine.new_words import PLACEHOLDER, encode_with_word, word_for
from eraselab.engine.tokens import redefined, spare_words
from eraselab.engine.weights import rebuilt, weights_of
from eraselab.erasure.context import Context
from eraselab.methods import esd
from eraselab.methods.common.costs import variant_cost
from eraselab.methods.common.latents import Latents, noised, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import fill, filled

PAPER = Training(steps=200, lr=2e-5, weight_decay=0.01)
PLACES = [
    "in a forest", "in a meadow", "in a desert", "in a garden", "in a city street", "in a library", "in a workshop",
    "in a market", "in a cave", "in a harbour", "on a mountain", "on a bridge", "on a farm", "on a rooftop",
    "on an island", "by a lake", "by a waterfall", "beside a castle", "at a railway station", "under a starry sky",
]  # fmt: skip
LIGHTS = ["at dawn", "at noon", "in the rain", "in the fog", "in autumn", "in winter", "by moonlight", "by lamplight"]
ANCHORS = [f"{{}} {place} {light}" for place in PLACES for light in LIGHTS]
CAPTIONS = ["a photo of a {}", "a close-up photo of a {}", "a bright photo of the {}", "a rendering of a {}"]


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    options, words = use.options, len(use.concepts) * use.options["rounds"]
    inverting = words * options["inversion_steps"] // 25  # such steps sample nothing, and are that much cheaper
    steps = (options["rounds"] + 1) * options["steps"] + inverting
    return MethodCost(variant_cost(use, model).parameters, words * options["images"], steps=steps)


@MethodInfo(
    paper="https://arxiv.org/abs/2408.16807",
    needs=["words"],
    training=PAPER,
    cost=_cost,
    space={"lr": Range(2e-6, 2e-4, log=True), "guidance": Range(1.0, 4.0), "search_lr": Range(5e-7, 5e-5, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    variant: Literal["x", "u"] = "u",
    guidance: PositiveFloat = 2.0,
    anchors: list[str] | None = None,
    rounds: NonNegativeInt = 2,
    search_lr: PositiveFloat = 5e-6,
    images: PositiveInt = 250,
    captions: list[str] | None = None,
    start: str = "object",
    inversion_steps: PositiveInt = 3000,
    inversion_lr: PositiveFloat = 5e-3,
    **training: Unpack[Training],
) -> Pipeline:
    """STEREO (Srivatsan et al., CVPR 2025). Finds words that undo an erasure, then erases them with the concept."""
    options, anchors, captions = PAPER | training, anchors or ANCHORS, captions or CAPTIONS
    texts = filled([*anchors, *captions, *options.get("templates", []), start, PLACEHOLDER], concepts)
    spare = iter(spare_words(pipe, rounds * len(concepts), texts))
    original = rebuilt(pipe, lambda weight: weight.to("cpu", copy=True))
    names, learned = {concept: [concept] for concept in concepts}, dict[str, Tensor]()

    for number in range(rounds):
        with redefined(pipe, learned):
            unlink(Trainer(pipe, ctx, options | {"lr": search_lr}), [own[-1] for own in names.values()], variant)
        for concept, own in names.items():
            examples = to_tensor(ctx.generate(original, [fill(captions[0], concept)] * images, ("stereo", number)))
            own.append(next(spare))
            inversion = options | {"steps": inversion_steps, "lr": inversion_lr}
            learned[own[-1]] = invert(Trainer(pipe, ctx, inversion), examples, captions, start)

    # Only the words are carried over from the search, and `redefined` leaves nothing of them in the result.
    for weight, before in zip(weights_of(pipe).values(), weights_of(original).values(), strict=True):
        weight.copy_(before)
    del original
    with redefined(pipe, learned):
        trainer = Trainer(pipe, ctx, options)
        trainer.fit(layers(trainer.trained, variant), _batches(trainer, names, anchors), lambda b: loss(*b, guidance))
    return pipe


def layers(model: Backbone, variant: str) -> list[nn.Parameter]:
    """The linear layers and convolutions inside cross-attention (x), or outside it (u)."""
    modules = (module for module in model.network.modules() if isinstance(module, nn.Linear | nn.Conv2d))
    cross = set(model.parameters("cross"))
    return [weight for module in modules for weight in module.parameters() if (weight in cross) == (variant == "x")]


def unlink(trainer: Trainer, names: Sequence[str], variant: str) -> None:
    """The search's erasure: ESD without negative guidance."""
    latents = trajectories(trainer, filled(trainer.options["templates"], names), at="band")
    trainer.fit(layers(trainer.trained, variant), latents, lambda z: esd.loss(z, eta=0))


def invert(trainer: Trainer, images: Tensor, captions: Sequence[str], start: str) -> Tensor:
    """The word embedding under which the model best denoises the images and their mirror images."""
    word, prompts = word_for(trainer.trained, start), filled(captions, [f" {PLACEHOLDER} "])
    latents = noised(trainer, [""] * 2 * len(images), torch.cat([images, images.flip(3)]))
    batches = ((x, random.choices(prompts, k=len(x.x))) for x in latents)
    trainer.fit([word], batches, lambda batch: inversion_loss(*batch, word))
    return word.detach()


def inversion_loss(x: Latents, prompts: list[str], word: Tensor) -> Tensor:
    assert x.wanted is not None
    model = x.trainer.trained
    return mse_loss(model.predict_embedded(x.x, x.t, *encode_with_word(model, prompts, word)), x.wanted)


def loss(z: Latents, anchors: list[str], members: list[list[str]], guidance: float) -> Tensor:
    """`members` holds S: first the concept of each row, then its first learned word, and so on."""
    e0, ea, *es = z.frozen("", anchors, *members)
    target = e0 + (guidance - 1) * (ea - e0) - (guidance + 1) * (torch.stack(es).mean(0) - e0)
    return mse_loss(z.trained(z.prompts)[0], target)


def _batches(
    trainer: Trainer, names: dict[str, list[str]], anchors: Sequence[str]
) -> Iterator[tuple[Latents, list[str], list[list[str]]]]:
    about = {
        prompt: (concept, filled([template], own))
        for concept, own in names.items()
        for template in trainer.options["templates"]
        for prompt in filled([template], own)
    }
    for z in trajectories(trainer, list(about), at="band"):
        concepts, members = zip(*(about[prompt] for prompt in z.prompts), strict=True)
        sentences = [fill(random.choice(anchors), concept) for concept in concepts]
        yield z, sentences, [list(texts) for texts in zip(*members, strict=True)]
