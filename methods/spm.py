"""One-dimensional Adapter to Rule Them All (Lyu et al., CVPR 2024): the Semi-Permeable Membrane.

    L = | e(z, c) - [e0(z) - eta (e0(z, c) - e0(z))] |^2  +  anchoring | e(z, r) - e0(z, r) |^2

The anchors r are random embeddings. In sampling, the LoRA acts as strongly as the prompt resembles the concept.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import torch
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn
from torch.nn.functional import mse_loss

from eraselab.engine.backbones import Backbone, backbone_of
from eraselab.engine.load import Pipeline
from eraselab.engine.sampling import Steer, Step
from eraselab.erasure.context import Context
from eraselab.methods import esd
from eraselab.methods.checkpoint import checkpoint_files, resolve_each
from eraselab.methods.common.latents import Latents, trajectories
from eraselab.methods.common.lora import lora, parameters_of
from eraselab.methods.common.training import Trainer
from eraselab.methods.formats.loading import read_changes
from eraselab.methods.formats.lora import Lora
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.names import filled

PAPER = Training(
    steps=3000, lr=1e-4, schedule="warm-up", weight_decay=0.01, sampling_steps=30, sizes=[256, 320, 384, 448]
)
Membrane = tuple[Mapping[str, Lora], list[str]]  # by layer, with the concepts that open its gate


def _released_files(use: MethodUse) -> list[Path]:
    return checkpoint_files(use, only_lora=True)


@MethodInfo(
    paper="https://arxiv.org/abs/2312.16145",
    needs=["cross", "network"],
    training=PAPER,
    only_weights=False,
    reads=_released_files,
    cost=lambda use, model: MethodCost(use.options["rank"] * model.parameters["lora"]),
    space={
        "lr": Range(1e-5, 1e-3, log=True),
        "eta": Range(0.5, 4.0, log=True),
        "anchoring": Range(100.0, 1e4, log=True),
    },
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    path: str | None = None,
    eta: float = 1.0,
    anchoring: NonNegativeFloat = 1000.0,
    anchors: PositiveInt = 4,
    rank: PositiveInt = 1,
    **training: Unpack[Training],
) -> Pipeline:
    """SPM (Lyu et al., CVPR 2024). Trains a LoRA, or loads a released one, that the prompt switches on."""
    if path:
        ctx.steer = gated([_released(file, own, pipe, ctx) for file, own in resolve_each(path, concepts).items()])
        return pipe

    trainer = Trainer(pipe, ctx, PAPER | training)
    latents = trajectories(trainer, filled(trainer.options["templates"], concepts), at="shifted")
    layers = trainer.trained.layers("blocks")
    batches = ((z, sample_anchors(trainer.frozen, z.prompts, anchors)) for z in latents)

    def loss(batch: tuple[Latents, Tensor]) -> Tensor:
        z, r = batch
        return esd.loss(z, eta) + anchoring * anchoring_loss(z, r)

    with lora(layers.values(), rank) as membrane:
        trainer.fit_once(parameters_of(membrane), batches, loss)
    adapters = {name: Lora(m.down, m.up, m.scale) for name, m in zip(layers, membrane, strict=True)}
    ctx.steer = gated([(adapters, concepts)])
    return pipe


def _released(file: Path, concepts: list[str], pipe: Pipeline, ctx: Context) -> Membrane:
    changes = read_changes(file, {"unet": backbone_of(pipe).network}, model=ctx.model_name)
    unnamed = [] if changes.prompts else ["the file's header names no prompts, so its gate opens on the erased concept"]
    ctx.remarks += [remark for remark in changes.remarks + unnamed if remark not in ctx.remarks]
    return changes.only_loras(file), changes.prompts or concepts


def sample_anchors(model: Backbone, prompts: list[str], count: int) -> Tensor:
    """Random directions of about the concept's length, and in place of every second one the empty prompt.

    The paper accepts a direction with probability 1 - cos(direction, c), which in so many dimensions is all of them.
    """
    c = model.embed(prompts * count)
    direction = torch.randn(c.shape).to(c)
    length = c.flatten(1).norm(dim=1) * torch.empty(len(c)).uniform_(0.8, 1.2).to(c)
    anchors = direction * (length / direction.flatten(1).norm(dim=1))[:, None, None]
    anchors[len(prompts) * -(-count // 2) :] = model.embed([""])
    return anchors


def anchoring_loss(z: Latents, anchors: Tensor) -> Tensor:
    pooled = z.trainer.frozen.encode_text([""] * len(anchors)).pooled  # for SDXL
    with torch.no_grad():
        before = z.trainer.frozen.predict_embedded(z.x, z.t, anchors, pooled)
    return mse_loss(z.trainer.trained.predict_embedded(z.x, z.t, anchors, pooled), before)


def gate(model: Backbone, prompts: Sequence[str], concepts: list[str]) -> Tensor:
    """The larger of a prompt's cosine with a concept and the share of the concept's tokens in it."""
    ours, theirs = (model.embed(texts).flatten(1).float() for texts in (prompts, concepts))
    cosine = torch.cosine_similarity(ours[:, None], theirs[None], dim=2)
    said, named = (model.pipe.tokenizer(list(t), add_special_tokens=False).input_ids for t in (prompts, concepts))
    overlap = [[len({*word} & {*prompt}) / len({*word}) for word in named] for prompt in said]
    return torch.maximum(cosine, cosine.new_tensor(overlap)).amax(1)


def gated(membranes: Sequence[Membrane]) -> Steer:
    """Each membrane adds to its layers' outputs through its own gate."""

    def steer(step: Step, unconditional: Tensor, conditional: Tensor) -> tuple[Tensor, Tensor]:
        model = step.model
        with ExitStack() as hooks:
            for adapters, concepts in membranes:
                # Squared, since the released code gates both factors.
                strength = gate(model, step.prompts, concepts).square().repeat(2)
                for name, adapter in adapters.items():
                    layer = model.network.get_submodule(name)
                    hooks.enter_context(layer.register_forward_hook(_Addition(adapter, strength), prepend=True))
            return step.pair(model)

    return steer


@dataclass
class _Addition:
    """A forward hook that adds a LoRA's output. Merged weights would not do, since each row has its own strength."""

    adapter: Lora
    strength: Tensor

    def __call__(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        down, up, scale = self.adapter
        channels = 1 if isinstance(layer, nn.Conv2d) else -1
        change = inputs[0].movedim(channels, -1) @ down.flatten(1).T.to(output) @ up.flatten(1).T.to(output)
        per_row = (scale * self.strength).to(output).view(-1, *[1] * (output.dim() - 1))
        return output + per_row * change.movedim(-1, channels)
