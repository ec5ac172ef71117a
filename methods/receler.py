"""Receler: Reliable Concept Erasing via Lightweight Erasers (Huang et al., ECCV 2024).

An eraser adds o = up(GELU(down(h))) to each cross-attention's output h.

    attack:  q minimises | e(z, [c; q]) - e0(z, c) |^2
    defend:  L = | e(z, [c; q]) - ESD's target |^2  +  locality * mean of o^2 outside the concept's mask
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Unpack

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from eraselab.engine.attention import watching
from eraselab.engine.backbones import backbone_of
from eraselab.engine.load import Pipeline
from eraselab.engine.tokens import token_ids
from eraselab.erasure.context import Context
from eraselab.methods.advunlearn import recovery_gradient
from eraselab.methods.checkpoint import checkpoint_files, resolve_each
from eraselab.methods.common.attention_loss import concept_mask, mask_for
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.training import Trainer
from eraselab.methods.esd import guided_away
from eraselab.methods.formats.erasers import read_erasers
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import fill

PAPER = Training(steps=500, lr=3e-4)


class Eraser(nn.Module):
    """An adapter on one cross-attention's output. It starts by adding nothing."""

    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        self.down, self.up = nn.Linear(channels, width), nn.Linear(width, channels)
        for parameter in self.up.parameters():
            nn.init.zeros_(parameter)

    def forward(self, h: Tensor) -> Tensor:
        return h + self.up(nn.functional.gelu(self.down(h)))


def _released_files(use: MethodUse) -> list[Path]:
    return checkpoint_files(use, erasers=True)


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    """Two matrices for each layer, which are `width` wide where its keys and values are as wide as the text."""
    return MethodCost(model.parameters["text_kv"] * use.options["width"] / model.text_width)


@MethodInfo(
    paper="https://arxiv.org/abs/2311.17717",
    needs=["cross", "network"],
    training=PAPER,
    only_weights=False,
    reads=_released_files,
    cost=_cost,
    space={"lr": Range(3e-5, 3e-3, log=True), "eta": Range(0.5, 4.0, log=True), "locality": Range(0.01, 1.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    path: str | None = None,
    width: PositiveInt = 128,
    eta: float = 1.0,
    locality: NonNegativeFloat = 0.1,
    soft_tokens: NonNegativeInt = 16,
    attack_steps: NonNegativeInt = 50,
    attack_lr: PositiveFloat = 0.1,
    **training: Unpack[Training],
) -> Pipeline:
    """Receler (Huang et al., ECCV 2024). Trains a small adapter for each cross-attention, or loads released ones."""
    if path:
        attach_released(pipe, resolve_each(path, concepts))
        return pipe

    trainer = Trainer(pipe, ctx, PAPER | training)
    erasers = nn.ModuleList()
    for layer in trainer.trained.layers("cross").values():
        erasers.append(Eraser(layer.to_out[0].out_features, width).to(layer.to_q.weight))
        layer.to_out[1] = erasers[-1]  # in place of a dropout that does nothing at inference
    concept_of = {fill(t, c): c for c in concepts for t in trainer.options["templates"]}
    latents = trajectories(trainer, list(concept_of), at="band")
    q = torch.rand(soft_tokens, trainer.trained.embed([""]).shape[2]).to(ctx.device).requires_grad_()
    attacker = torch.optim.Adam([q], attack_lr, weight_decay=0.1)

    def attacked(z: Latents) -> Latents:
        for _ in range(attack_steps if soft_tokens else 0):
            q.grad = recovery_gradient(z, q, predict)
            attacker.step()
        return z

    def watched(z: Latents) -> list[Tensor]:
        """The prediction, then what each eraser added."""
        additions: list[Tensor] = []
        with watching({eraser.get_submodule("up"): additions.append for eraser in erasers}):
            return [predict(z, q.detach()), *additions]

    def loss(z: Latents) -> Tensor:
        e, *additions = trainer.trained.in_micro_batches(lambda rows: watched(z[rows]), len(z.x))
        mask = concept_mask(z, [concept_of[p] for p in z.prompts], threshold=0.1)
        return mse_loss(e, guided_away(z, eta)) + locality * spill(additions, mask)

    trainer.fit_once(erasers.parameters(), map(attacked, latents), loss)
    return pipe


def attach_released(pipe: Pipeline, folders: Iterable[Path]) -> None:
    """Several folders' erasers act side by side, and what they add is averaged: that is one wider eraser."""
    layers = backbone_of(pipe).layers("cross")
    block_of = {name: name.partition(".transformer_blocks.")[0] for name in layers}
    channels = {block_of[name]: layer.to_out[0].out_features for name, layer in layers.items()}
    released = [read_erasers(folder, channels) for folder in folders]
    for name, layer in layers.items():
        states = [erasers[block_of[name]] for erasers in released]
        parts = {key: [state[key] for state in states] for key in states[0]}
        state = {
            "down.weight": torch.cat(parts["down.weight"]),
            "down.bias": torch.cat(parts["down.bias"]),
            "up.weight": torch.cat(parts["up.weight"], 1) / len(states),
            "up.bias": torch.stack(parts["up.bias"]).mean(0),
        }
        layer.to_out[1] = Eraser(*state["up.weight"].shape).to(layer.to_q.weight)
        layer.to_out[1].load_state_dict(state)


def predict(z: Latents, q: Tensor) -> Tensor:
    """e(z, [c; q]): q replaces the text encoder's output just after the prompt's words."""
    model = z.trainer.trained
    context, pooled = model.encode_text(z.prompts)
    for row, ids in enumerate(token_ids(model.pipe, z.prompts).tolist()):
        end = ids.index(model.pipe.tokenizer.eos_token_id)
        context[row, end : end + len(q)] = q[: len(ids) - end]
    return model.predict_embedded(z.x, z.t, context, pooled)


def spill(additions: list[Tensor], mask: Tensor) -> Tensor:
    """The mean over layers of the mean of o^2 outside the mask."""
    outside = [1 - mask_for(mask, o.shape[1]) for o in additions]
    means = [(o.square() * w).mean(2).sum() / w.sum().clamp(min=1) for o, w in zip(additions, outside, strict=True)]
    return torch.stack(means).mean()
