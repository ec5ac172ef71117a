"""Defensive Unlearning with Adversarial Training (Zhang et al., NeurIPS 2024). E is the text encoder in training.

attack:  q minimises | e(z, E([q; c])) - e0(z, c) |^2
defend:  L = | e(z, E([q; c])) - ESD's target |^2  +  gamma | e(z_r, E(r)) - e0(z_r, r) |^2
"""

from collections.abc import Callable, Iterator
from itertools import count
from typing import Unpack

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn.functional import mse_loss

from eraselab.engine.load import Pipeline
from eraselab.engine.tokens import encode_prefixed, token_ids, word_table
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.methods.esd import guided_away
from eraselab.plugins.info import MethodCost, MethodInfo
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import filled

PAPER = Training(latents="frozen")  # sampled through the original encoder


@MethodInfo(
    paper="https://arxiv.org/abs/2405.15234",
    needs=["words"],
    training=PAPER,
    keep_option="retain",
    cost=lambda use, model: MethodCost(model.parameters["text_encoder"]),
    space={"lr": Range(1e-6, 1e-4, log=True), "eta": Range(0.5, 4.0, log=True), "gamma": Range(0.1, 3.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    retain: list[str] | None = None,
    retain_batch: PositiveInt = 5,
    gamma: NonNegativeFloat = 0.3,
    eta: float = 1.0,
    warmup: NonNegativeInt = 200,
    attack_steps: PositiveInt = 29,  # the released code takes 30, and returns the prefix from before the last
    attack_lr: PositiveFloat = 1e-3,
    **training: Unpack[Training],
) -> Pipeline:
    """AdvUnlearn (Zhang et al., NeurIPS 2024). Trains the text encoder against an adversarial prefix."""
    retain = ctx.preserve(name for name in retain or ctx.keep or ctx.candidates if name not in concepts)
    if not retain:
        raise BadInput("AdvUnlearn needs concepts to keep: give advunlearn:retain=a+b, or a suite with more concepts")
    trainer = Trainer(pipe, ctx, PAPER | training)
    latents = trajectories(trainer, filled(trainer.options["templates"], concepts), at="band")
    retained = trajectories(trainer, filled(["a photo of {}"], retain), at="band", batch=retain_batch)
    prefixes = (attack(latents, attack_steps, attack_lr) if step >= warmup else None for step in count())

    def loss(batch: tuple[Tensor | None, Latents, Latents]) -> Tensor:
        q, z, r = batch
        return mse_loss(predict(z, q), guided_away(z, eta)) + gamma * mse_loss(predict(r), r.frozen(r.prompts)[0])

    encoder = [weight for name, weight in pipe.text_encoder.named_parameters() if "embeddings" not in name]
    trainer.fit(encoder, zip(prefixes, latents, retained, strict=False), loss)
    return pipe


def predict(z: Latents, q: Tensor | None = None) -> Tensor:
    """e(z, E([q; prompt])), through the encoder as it is now."""
    model = z.trainer.trained
    if q is None:
        return model.predict_embedded(z.x, z.t, model.pipe.text_encoder(token_ids(model.pipe, z.prompts))[0])
    return model.predict_embedded(z.x, z.t, encode_prefixed(model.pipe, q.expand(len(z.x), 1, -1), z.prompts))


def attack(latents: Iterator[Latents], steps: int, lr: float) -> Tensor:
    """A prefix that starts as a random word. As in the released code, each step follows all the gradients so far."""
    z = next(latents)
    table = word_table(z.trainer.trained.pipe)
    q = table[torch.randint(len(table), ())].clone().requires_grad_()
    optimiser, q.grad = torch.optim.Adam([q], lr), torch.zeros_like(q)
    for _ in range(steps):
        q.grad += recovery_gradient(z, q, predict)
        optimiser.step()
        z = next(latents)
    return q.detach()


def recovery_gradient(z: Latents, q: Tensor, predict: Callable[[Latents, Tensor], Tensor]) -> Tensor:
    """The gradient in q of | predict(z, q) - e0(z, c) |^2. Receler's attack follows it too."""

    def gradient() -> Tensor:
        return torch.autograd.grad(mse_loss(predict(z, q), z.frozen(z.prompts)[0]), q)[0]

    return z.trainer.within_memory(gradient)
