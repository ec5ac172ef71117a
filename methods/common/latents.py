"""The noisy latents that methods train on: points on sampling trajectories, or images with noise added."""

import random
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count, islice
from typing import Any, Literal, Self, TypeVar

import torch
from torch import Tensor

from eraselab.engine.backbones import Backbone, Text
from eraselab.engine.backbones.base import rows_of
from eraselab.engine.engine import to_tensor
from eraselab.engine.sampling import classifier_free, denoise
from eraselab.methods.common.training import Trainer, matmul_precision
from eraselab.types import batches

T = TypeVar("T")
Point = Literal[
    "partial",  # a step's latent, with its own timestep
    "band",  # ESD's: with any timestep of the step's whole stretch
    "shifted",  # SPM's: never the first step, and with the noisiest timestep of its stretch, counted down from 999
    "first",  # only the first step, whose latent is the noise
    "final",  # the finished latent, with a step's timestep
]


@dataclass
class Latents:
    """A batch of latents, each with its timestep and the prompt that it was made from.

    Attributes:
        x: The noisy latents.
        t: Their timesteps.
        prompts: The prompt of each.
        wanted: For noised images, what a perfect model would predict.

    Example:
        >>> def loss(z):  # predict for the concept as the original model does for no text
        ...     return mse_loss(z.trained(z.prompts)[0], z.frozen("")[0])
    """

    trainer: Trainer
    x: Tensor
    t: Tensor
    prompts: list[str]
    ids: list[Any]  # equal ids are equal latents, for as long as `memory` is shared
    memory: dict[tuple[Hashable, str], Tensor] = field(default_factory=dict)
    examples: list[int] = field(default_factory=list)  # for noised images: which image each one is
    wanted: Tensor | None = None  # for noised images: what a perfect model would predict
    start: Tensor | None = None  # for `band` trajectories: the noise that each began with

    def __getitem__(self, rows: slice) -> Self:
        by_row = {name: getattr(self, name) for name in ("x", "t", "prompts", "ids", "examples", "wanted", "start")}
        return replace(self, **{name: values[rows] for name, values in by_row.items() if values is not None})

    def trained(self, *texts: Text) -> tuple[Tensor, ...]:
        """The prediction of the model in training, under each text."""
        return self.trainer.trained.predict(self.x, self.t, *texts)

    @torch.no_grad()
    def frozen(self, *texts: Text) -> tuple[Tensor, ...]:
        """The original model's prediction under each text, computed once for each latent and text."""
        keys = list(zip(self.ids * len(texts), rows_of(texts, len(self.x)), strict=True))
        if new := {key: row % len(self.x) for row, key in enumerate(keys) if key not in self.memory}:
            rows, trainer = list(new.values()), self.trainer
            inputs = self.x[rows], self.t[rows], [text for _, text in new]
            predictions = trainer.frozen_work.once(lambda: trainer.frozen.predict(*inputs)[0], *inputs)
            self.memory.update(zip(new, predictions, strict=True))
        return torch.stack([self.memory[key] for key in keys]).chunk(len(texts))


def shuffled(items: Sequence[T]) -> Iterator[T]:
    """All the items over and over, in a new order each time."""
    return (item for _ in count() for item in random.sample(items, len(items)))


def trajectories(
    trainer: Trainer, groups: Sequence[str | Sequence[str]], at: Point = "partial", batch: int | None = None
) -> Iterator[Latents]:
    """Batches of points part of the way through sampling.

    Args:
        trainer: Its options say which model samples, and how.
        groups: Each is a prompt, or several that start from the same noise. A batch then holds all rows of the
            first, then all of the second.
        at: Which points, and with which timesteps: see `Point`. "partial" is any step, with its own.
        batch: How many points a batch has, if that is not the trainer's `batch`.

    Example:
        >>> trainer.fit(trainer.trained.parameters("cross"), trajectories(trainer, ["a fox"]), loss)
    """
    options = trainer.options
    lists = [[group] if isinstance(group, str) else group for group in groups]
    upcoming = shuffled(lists)
    size = options["trajectories"] if options["refresh"] else max(options["trajectories"], len(lists))
    while True:
        chosen = list(islice(upcoming, size))
        x, t = _sample(trainer, chosen, at)
        is_exact = "flow" in trainer.frozen.offers  # its levels are not evenly spaced, so a step has no stretch
        if at == "shifted":
            x, t = x[:, :, 1:], t[1:] if is_exact else 999 - torch.arange(1, len(t)) * 1000 // options["sampling_steps"]
        t = t.expand(size, -1)
        if at == "band" and not is_exact:
            t = (t + torch.randint_like(t, 1000 // options["sampling_steps"]) - 1).clamp(0, 999)
        t, memory = t.to(x.device), dict[tuple[Hashable, str], Tensor]()
        for _ in range(options["refresh"]) or count():
            points = [(random.randrange(size), random.randrange(t.shape[1])) for _ in range(batch or options["batch"])]
            ids = [(member, *point) for member in range(len(x)) for point in points]
            yield Latents(
                trainer,
                torch.stack([x[index] for index in ids]),
                torch.stack([t[index[1:]] for index in ids]),
                [chosen[group][member] for member, group, _ in ids],
                list(ids),
                memory,
                start=torch.stack([x[member, group, 0] for member, group, _ in ids]) if at == "band" else None,
            )


def beginnings(trainer: Trainer, prompts: Sequence[str], points: int) -> Iterator[Latents]:
    """GEM's batches: the results of the first steps of new trajectories, each with the timestep of that step."""
    upcoming = shuffled(prompts)
    while True:
        chosen = list(islice(upcoming, trainer.options["batch"]))
        (x,), t = _sample(trainer, [[prompt] for prompt in chosen], "partial", points + 1)
        x, t = x[:, 1:].flatten(0, 1), t[:-1].to(x.device)
        yield Latents(trainer, x, t.repeat(len(chosen)), [p for p in chosen for _ in t], list(range(len(x))))


@matmul_precision("none")  # as in generation, whose compiled blocks would otherwise be compiled again
def _sample(trainer: Trainer, groups: list[Sequence[str]], at: Point, steps: int = 0) -> tuple[Tensor, Tensor]:
    """Latents by member, group and step, and the steps' timesteps. `steps` takes the place of the option `noisy`."""
    options, ctx = trainer.options, trainer.ctx
    model: Backbone = trainer.trained if options["latents"] == "trained" else trainer.frozen
    sizes = [random.choice(options["sizes"] or [ctx.size]) for _ in range(2)]
    sides = [size // (model.downscale * model.patch) * model.patch for size in sizes]
    new_scheduler = partial(model.training_sampler, options["sampling_steps"], sides)
    noisy_steps = 1 if at == "first" else steps or round(options["noisy"] * options["sampling_steps"])
    timesteps, final = new_scheduler().timesteps[: max(2 if at == "shifted" else 1, noisy_steps)], at == "final"
    prompts = [group[member] for member in range(len(groups[0])) for group in groups]
    noise = torch.randn(len(groups), model.latent_shape[0], *sides).repeat(len(groups[0]), 1, 1, 1).to(model.device)

    def paths(sampler: Backbone, size: int) -> Iterator[Tensor]:
        for start, batch in zip(noise.split(size), batches(prompts, size), strict=True):
            results = denoise(sampler, new_scheduler(), start, batch, classifier_free(options["sampling_guidance"]))
            path = [list(results)[-1]] * len(timesteps) if final else [start, *islice(results, len(timesteps) - 1)]
            yield torch.stack(path, 1)

    def sample() -> Tensor:
        # The harness's engine samples in half precision on a GPU, but can only take over weights.
        engine = ctx.engine(model.pipe, 0 if options["sizes"] else len(prompts) * len(timesteps))
        sampler = engine.model if model.is_stock or model is trainer.frozen else model
        return torch.cat(engine.within_memory(lambda: list(paths(sampler, engine.batch_size))))

    inputs = noise, prompts, timesteps, final, options["sampling_steps"], options["sampling_guidance"]
    x = trainer.frozen_work.once(sample, *inputs) if model is trainer.frozen else sample()
    return x.unflatten(0, (-1, len(groups))), timesteps


def noised(
    trainer: Trainer, prompts: Sequence[str], images: Tensor | None = None, t_weights: Tensor | None = None
) -> Iterator[Latents]:
    """Batches of images with noise added, as in a diffusion model's own training.

    Args:
        trainer: Its options give the size of a batch and the noise levels.
        prompts: One for each image. A batch's `examples` index them.
        images: In [-1, 1]. By default the original model draws them from the prompts.
        t_weights: How likely each of the 1,000 timesteps is, in place of the trainer's `noisy`.

    Example:
        >>> trainer.fit(weights, noised(trainer, ["a wolf"] * 16), lambda z: mse_loss(z.trained("a fox")[0], z.wanted))
    """
    model, options = trainer.frozen, trainer.options
    clean = []
    for at in range(0, len(prompts), 16):
        batch = slice(at, at + 16)
        pixels = to_tensor(trainer.ctx.generate(model.pipe, prompts[batch], at)) if images is None else images[batch]
        clean += [model.encode_image(few)[0] for few in pixels.split(4)]  # at 512 px, each takes 0.6 GB
    x0 = torch.cat(clean)
    while True:
        rows = random.choices(range(len(prompts)), k=options["batch"])
        yield replace(with_noise(trainer, x0[rows], [prompts[row] for row in rows], t_weights), examples=rows)


def with_noise(trainer: Trainer, clean: Tensor, prompts: list[str], t_weights: Tensor | None = None) -> Latents:
    """Images' latents, each noised to a random timestep."""
    if t_weights is None:
        t_weights = (torch.arange(1000) >= 1000 * (1 - trainer.options["noisy"])).float()
    t = torch.multinomial(t_weights, len(clean), replacement=True).to(clean.device)
    x, wanted = trainer.frozen.add_noise(clean, torch.randn(clean.shape).to(clean.device), t)
    return Latents(trainer, x, t, prompts, list(range(len(x))), wanted=wanted)
