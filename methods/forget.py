"""Our own method. It unlearns what the concept looks like, and not only its name.

The original model draws pictures x of the concept, and redraws each as a picture y of an anchor. The whole network then
learns to denoise x_t toward y. With T(p) the right prediction for x_t if its clean picture were p:

    L_empty = | f(x_t, "") - T(x + n (y - x)) |^2                       n is the share of noise in x_t
    L_name  = | f(x_t, c)  - T(x + n (1 + push (1 - n)) (y - x)) |^2    c is the concept's prompt, or a text near it
    L_keep  = | f(z_t, text) - f0(z_t, text) |^2                        z is a picture of something else

A model that never knew x would guess y in pure noise, and trust its input as the noise fades: hence the factor n. The
name goes further, so that guidance and editors, which follow the difference between the two, lead away from x.
"""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Annotated, NamedTuple, Unpack

import torch
from pydantic import Field, NonNegativeFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import normalize

from eraselab.engine.backbones import Backbone
from eraselab.engine.backbones.base import Conditioning
from eraselab.engine.engine import last, to_tensor
from eraselab.engine.load import Pipeline
from eraselab.engine.sampling import Step, denoise
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods.common.latents import Latents, with_noise
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.types import Pixels, batches
from eraselab.utils.names import fill

Anchor = str | dict[str, str] | None
OURS = Training(
    steps=1000, lr=1e-5, batch=4, schedule="one-cycle", clip=1, noisy=0.85,
    templates=["{}", "a photo of {}", "a picture of {}", "an image of {}"],
)  # fmt: skip
UNNAMED = 0.4  # the share of kept rows that get the empty prompt
MISNAMED = 0.05  # the share of kept rows that get the concept's prompt, which is to mean nothing there
BLURRED = 0.3  # the share of the concept's prompts that become a text near them


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    images = max(use.options["images"], len(use.concepts) * len(use.options["templates"]))
    return MethodCost(model.parameters["network"], images + use.options["kept_images"])


def _anchors(anchor: Anchor, concepts: Sequence[str]) -> dict[str, str]:
    """Those that the user gave."""
    return dict.fromkeys(concepts, anchor) if isinstance(anchor, str) else dict(anchor or {})


def _judges(use: MethodUse) -> list[str]:
    return ["clip"] if set(use.concepts) - set(_anchors(use.options["anchor"], use.concepts)) else []


@MethodInfo(
    needs=["network"],
    training=OURS,
    keep_option="keep",
    judges=_judges,
    cost=_cost,
    space={
        "lr": Range(1e-6, 1e-4, log=True),
        "push": Range(2.0, 20.0, log=True),
        "keep_weight": Range(1.0, 20.0, log=True),
    },
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    anchor: Anchor = None,
    images: PositiveInt = 200,
    strength: Annotated[float, Field(gt=0, le=1)] = 0.8,
    away: NonNegativeFloat = 2.0,
    push: NonNegativeFloat = 6.0,
    keep: list[str] | None = None,
    neighbours: PositiveInt = 30,
    kept_images: PositiveInt = 400,
    name_weight: NonNegativeFloat = 0.125,
    keep_weight: NonNegativeFloat = 5.0,
    **training: Unpack[Training],
) -> Pipeline:
    """Our own. Trains the whole network to denoise pictures of the concept toward redrawings without it."""
    names = dict.fromkeys(keep or [*ctx.nearest(concepts, neighbours), *ctx.keep])
    keep = ctx.preserve([name for name in names if name not in concepts][:kept_images])
    if not keep:
        raise BadInput("forget needs concepts to keep: give forget:keep=a+b, or a suite with more concepts")
    trainer = Trainer(pipe, ctx, OURS | training)
    templates, model = trainer.options["templates"], trainer.frozen
    phrasings = [(template, concept) for template in templates for concept in concepts]
    erased = list(islice(cycle(phrasings), max(images, len(phrasings))))
    kept = [(random.choice(templates), name) for name in islice(cycle(keep), kept_images)]
    prompts, others = ([fill(*phrasing) for phrasing in side] for side in (erased, kept))

    pictures = ctx.generate(pipe, prompts + others)
    anchor_of = _anchors(anchor, concepts)
    if set(concepts) - set(anchor_of):
        anchor_of = lookalikes(ctx, concepts, [name for _, name in erased + kept], pictures) | anchor_of
    anchors = [fill(template, anchor_of[concept]) for template, concept in erased]
    clean = torch.cat([model.encode_image(to_tensor(few))[0] for few in batches(pictures, 4)])
    x, rest = clean.split([len(prompts), len(others)])
    y = redraw(trainer, x, prompts, anchors, strength, away)
    rest, rest_prompts = torch.cat([rest, y]), others + anchors

    def lessons() -> Iterator[tuple[Lesson, Lesson]]:
        batch = trainer.options["batch"]
        while True:
            rows = random.choices(range(len(x)), k=(batch + 1) // 2)  # each is seen under two texts
            z = with_noise(trainer, x[rows], [prompts[row] for row in rows])
            forget = forgetting(z, y[rows] - x[rows], blurred(model, z.prompts, others), push)
            rows = random.choices(range(len(rest)), k=batch)
            yield forget, keeping(with_noise(trainer, rest[rows], [rest_prompts[row] for row in rows]), prompts)

    trained = trainer.trained
    trainer.fit(trained.parameters(), lessons(), lambda pair: loss(trained, *pair, name_weight, keep_weight))
    return pipe


def lookalikes(ctx: Context, concepts: list[str], names: list[str], pictures: list[Pixels]) -> dict[str, str]:
    """For each concept, the kept one whose pictures are most like its own, by CLIP. Each picture has a name."""
    embedded = ctx.judge("clip").embed_images(pictures)
    looks = {name: normalize(embedded[[name == other for other in names]].mean(0), dim=0) for name in set(names)}
    kept = [name for name in dict.fromkeys(names) if name not in concepts]
    return {concept: max(kept, key=lambda name: float(looks[concept] @ looks[name])) for concept in concepts}


def redraw(trainer: Trainer, x: Tensor, prompts: list[str], anchors: list[str], strength: float, away: float) -> Tensor:
    """Image-to-image under the anchor, with the concept's prompt as the negative one."""
    engine, steps = trainer.ctx.engine(trainer.frozen.pipe), trainer.options["sampling_steps"]
    scheduler = engine.model.training_sampler(steps, x.shape[2:])
    timesteps = scheduler.timesteps[-max(1, int(steps * strength)) :]
    start, _ = engine.model.add_noise(x, torch.randn(x.shape).to(x.device), timesteps[:1])

    def part(rows: slice) -> Tensor:
        def guide(step: Step, unconditional: Tensor, anchored: Tensor) -> Tensor:
            return anchored + away * (anchored - step.predict(prompts[rows])[0])

        scheduler = engine.model.training_sampler(steps, x.shape[2:])
        return last(denoise(engine.model, scheduler, start[rows], anchors[rows], guide, timesteps=timesteps))

    def parts() -> list[Tensor]:
        return [part(slice(at, at + engine.batch_size)) for at in range(0, len(x), engine.batch_size)]

    return torch.cat(engine.within_memory(parts))


class Lesson(NamedTuple):
    """Rows of latents and texts, and what the network is to predict for each."""

    x: Tensor
    t: Tensor
    texts: Conditioning
    target: Tensor


def forgetting(z: Latents, shifts: Tensor, texts: Conditioning, push: float) -> Lesson:
    """Each latent under the empty prompt and under its text. `shifts` holds its y - x."""
    assert z.wanted is not None
    model = z.trainer.frozen
    n, slope = levels(model, z.t)
    targets = [z.wanted + slope * m * shifts for m in (n, n * (1 + push * (1 - n)))]
    both = _joined(model.encode_text([""] * len(z.x)), texts)
    return Lesson(torch.cat([z.x, z.x]), torch.cat([z.t, z.t]), both, torch.cat(targets))


def blurred(model: Backbone, prompts: Sequence[str], others: Sequence[str]) -> Conditioning:
    """Some prompts move up to halfway toward others, and get noise: texts at which a search for the concept may end."""
    texts, toward = model.encode_text(prompts), model.embed(random.choices(others, k=len(prompts)))
    mix, noise = ((torch.rand(len(prompts), 1, 1) < BLURRED) * torch.rand(2, len(prompts), 1, 1)).to(toward.device)
    tokens = texts.tokens.float().lerp(toward.float(), mix / 2)
    spread = tokens[:, 1:].std((1, 2), keepdim=True)  # CLIP's first row is the same for all texts, and far larger
    return texts._replace(tokens=tokens + noise * spread * torch.randn(tokens.shape).to(tokens.device))


def keeping(z: Latents, erased: Sequence[str]) -> Lesson:
    """Each latent under one text, with the original model's prediction."""
    choices = [[("", ""), (random.choice(erased), ""), (prompt, prompt)] for prompt in z.prompts]
    chances = [UNNAMED, MISNAMED, 1 - UNNAMED - MISNAMED]
    told, meant = zip(*(random.choices(row, chances)[0] for row in choices), strict=True)
    return Lesson(z.x, z.t, z.trainer.frozen.encode_text(told), z.frozen(meant)[0])


def loss(model: Backbone, forget: Lesson, keep: Lesson, name_weight: float, keep_weight: float) -> Tensor:
    t = torch.cat([forget.t, keep.t])
    predictions = model.predict_embedded(torch.cat([forget.x, keep.x]), t, *_joined(forget.texts, keep.texts))
    errors = (predictions - torch.cat([forget.target, keep.target])).square()
    # In heavy noise, a small error in the predicted noise is a large one in the picture.
    forgotten, kept = (levels(model, t)[1].pow(-2).clamp(1, 10) * errors).split([len(forget.x), len(keep.x)])
    # The name's targets are far larger. At equal weight they would drag the empty prompt along with them.
    empty, named = forgotten.chunk(2)
    return empty.mean() + name_weight * named.mean() + keep_weight * kept.mean()


def levels(model: Backbone, t: Tensor) -> tuple[Tensor, Tensor]:
    """The share of noise in x_t, and how far the right prediction for a given x_t moves as the clean picture moves.

    Both follow from `add_noise`, which is linear, whether the network predicts noise, v or a flow's velocity.
    """
    one = torch.ones(len(t), 1, 1, 1, device=t.device)
    (signal, per_signal), (noise, per_noise) = model.add_noise(one, 0 * one, t), model.add_noise(0 * one, one, t)
    return noise**2 / (signal**2 + noise**2), per_signal - per_noise * signal / noise


def _joined(first: Conditioning, second: Conditioning) -> Conditioning:
    pairs = zip(first, second, strict=True)
    return Conditioning(*(torch.cat([a, b]) for a, b in pairs if a is not None and b is not None))
