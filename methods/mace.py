"""MACE: Mass Concept Erasure in Diffusion Models (Lu et al., CVPR 2024). Three stages on keys and values:

1. refine:  the tokens around the concept act as they do around the `mapping` concept;
2. a LoRA for each concept:  L = sum over layers of | mask * attention to the concept's tokens |;
3. fuse:  one W acts on each concept's prompts as that concept's LoRA does.
"""

import random
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle, islice, takewhile
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from eraselab.engine.engine import to_tensor
from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods.checkpoint import resolve
from eraselab.methods.common.attention_loss import attention_to_concept, concept_mask, mask_for
from eraselab.methods.common.closed_form import Texts, apply, for_concept, keys_and_values, precise, solve
from eraselab.methods.common.latents import Latents, noised
from eraselab.methods.common.lora import lora, parameters_of
from eraselab.methods.common.training import Trainer
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.plugins.training import Training
from eraselab.utils.files import read_image
from eraselab.utils.names import filled

# Thirty, as in the paper: `lam` is weighed against a sum over them.
KINDS = ("photo", "picture", "snapshot", "rendering", "drawing", "painting", "sketch", "portrait", "poster", "close-up")
FRAMES = ("a {kind} of {{}}", "a detailed {kind} that shows {{}}", "{{}} in a {kind}")
PAPER = Training(
    steps=50, lr=1e-5, weight_decay=0.01, clip=1, templates=[f.format(kind=kind) for f in FRAMES for kind in KINDS]
)


def _folders(use: MethodUse) -> list[Path]:
    return [resolve(use.options["path"], [concept]) for concept in use.concepts] if use.options["path"] else []


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    count = len(use.concepts)
    return MethodCost(model.parameters["text_kv"], count * use.options["images"], steps=count * use.options["steps"])


@MethodInfo(
    paper="https://arxiv.org/abs/2403.06135",
    needs=["cross", "network"],
    training=PAPER,
    reads=_folders,
    cost=_cost,
    space={
        "lr": Range(1e-6, 1e-4, log=True),
        "lam": Range(10.0, 1e4, log=True),
        "keep_scale": Range(0.1, 10.0, log=True),
    },
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    mapping: str | dict[str, str] = "ground",
    keep: list[str] | None = None,
    keep_scale: NonNegativeFloat = 0.8,
    captions: tuple[str, ...] = (),
    caption_scale: NonNegativeFloat = 1e-4,
    lam: PositiveFloat = 1000.0,
    images: PositiveInt = 8,
    path: str | None = None,
    band: tuple[int, int] = (200, 400),
    **training: Unpack[Training],
) -> Pipeline:
    """MACE (Lu et al., CVPR 2024). Changes cross-attention keys and values: a closed form, LoRAs, and their fusion."""
    trainer = Trainer(pipe, ctx, PAPER | training)
    templates, matrices = trainer.options["templates"], keys_and_values(pipe)
    keep = ctx.preserve(name for name in (ctx.keep if keep is None else keep) if name not in concepts)
    texts = Texts(pipe)
    kept = keep_scale * texts.gram(filled(templates, keep)) + caption_scale * texts.gram(captions)
    originals = [precise(matrix.weight) for matrix in matrices]
    trainer.unshare(matrix.weight for matrix in matrices)

    around = (pair for c in concepts for pair in surroundings(texts, templates, c, for_concept(mapping, c)))
    apply(pipe, solve(around, kept, lam))

    t = torch.arange(1000)
    t_weights = torch.sigmoid(0.05 * (t - band[0])) - torch.sigmoid(0.05 * (t - band[1]))
    asked, rows = [w0 @ kept for w0 in originals], kept
    for concept in concepts:
        pictures, masks = _masked_images(resolve(path, [concept]), ctx.size) if path else (None, None)
        prompts = filled(list(islice(cycle(templates), images if pictures is None else len(pictures))), [concept])
        phrasings = filled(templates, [concept])
        latents = (
            replace(z, prompts=random.choices(phrasings, k=len(z.x)))  # any picture with any phrasing
            for z in noised(trainer, prompts, pictures, t_weights)
        )
        with lora(matrices, rank=1) as updates:
            for update in updates:  # with deviation 1 / rank: the paper's learning rate is meant for so large a start
                update.down.data.copy_(torch.randn(update.down.shape))
            trainer.fit(parameters_of(updates), latents, partial(loss, concept=concept, masks=masks))
            x = texts.gram(phrasings)
            asked = [sum_ + precise(matrix.weight) @ x for sum_, matrix in zip(asked, matrices, strict=True)]
            rows = rows + x

    with torch.no_grad():
        for matrix, sum_ in zip(matrices, asked, strict=True):
            matrix.weight.copy_(fuse(precise(matrix.weight), sum_, rows, lam).float())
    return pipe


def surroundings(texts: Texts, templates: list[str], concept: str, mapping: str) -> Iterator[tuple[Tensor, Tensor]]:
    """The rows of the tokens that two texts begin and end with alike, padding included.

    The encoder is causal, so that the rows before the concept are paired with themselves, which holds them in place.
    """

    def alike(a: list[int], b: list[int]) -> int:
        return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(a, b, strict=False))))

    for template in templates:
        both = filled([template], [concept, mapping])
        tokens = [texts.tokens(text) for text in both]
        before = alike(*tokens)
        after = alike(*(ids[before:][::-1] for ids in tokens))
        c, g = (
            torch.cat([rows[:before], rows[len(ids) - after :]])
            for rows, ids in zip(texts.each(both), tokens, strict=True)
        )
        yield c[: len(g)], g[: len(c)]


def loss(z: Latents, concept: str, masks: Tensor | None) -> Tensor:
    concepts = [concept] * len(z.x)
    mask = concept_mask(z, concepts, threshold=0.5) if masks is None else masks[z.examples].to(z.x.device)
    layers = attention_to_concept(z, concepts)
    return torch.stack([(layer * mask_for(mask, layer.shape[2])[:, None]).norm() for layer in layers]).sum()


def fuse(refined: Tensor, asked: Tensor, rows: Tensor, lam: float) -> Tensor:
    """The W that minimises sum |W x - v|^2 + lam |W - refined|^2, given `asked` = sum v x^T and `rows` = sum x x^T."""
    identity = torch.eye(len(rows), dtype=rows.dtype, device=rows.device)
    return torch.linalg.solve(rows + lam * identity, asked + lam * refined, left=False)


def _masked_images(folder: Path, size: int) -> tuple[Tensor, Tensor]:
    masks = sorted(folder.glob("*_mask.png"))
    if not masks:
        raise BadInput(f"{folder} holds no pairs of NAME.png and NAME_mask.png")
    files = [mask.with_name(mask.name.replace("_mask.png", ".png")) for mask in masks] + masks
    pixels = to_tensor([np.asarray(read_image(file).resize((size, size))) for file in files])
    pictures, white = pixels.chunk(2)
    marked = white.mean(1, keepdim=True) > 0
    if not marked.flatten(1).any(1).all():
        raise BadInput(f"a mask in {folder} marks nothing; paint the concept white")
    return pictures, marked.float()
