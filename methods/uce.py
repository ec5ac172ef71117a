"""Unified Concept Editing in Diffusion Models (Gandikota et al., WACV 2024).

erase, moderate:  W c -> W0 g                        g is the guide
debias:           W c -> W0 (c + sum_p alpha_p a_p)  a_p are the attributes
preserve:         W p -> W0 p

A flow model has two such matrices, which read the text's tokens and its pooled vector. Each is solved for by itself.
"""

import logging
from collections.abc import Iterator
from typing import Literal

import torch
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.errors import BadInput
from eraselab.methods.common.closed_form import Pooled, Texts, apply, for_concept, keys_and_values, solve
from eraselab.models.size import ModelSize
from eraselab.plugins.info import MethodCost, MethodInfo, MethodUse
from eraselab.plugins.space import Range
from eraselab.types import Picture
from eraselab.utils.names import fill, filled
from eraselab.utils.progress import progress

log = logging.getLogger(__name__)


def _judges(use: MethodUse) -> list[str]:
    return ["clip"] if use.debiased or use.options["debias"] else []


def _cost(use: MethodUse, model: ModelSize) -> MethodCost:
    a_round = len({*use.debiased, *(use.options["debias"] or ())}) * use.options["images"]
    return MethodCost(model.parameters["text_kv"], images=a_round, most_images=a_round * use.options["rounds"])


@MethodInfo(
    paper="https://arxiv.org/abs/2308.14761",
    needs=["network"],
    released_for=["SDXL", "FLUX"],
    judges=_judges,
    cost=_cost,
    space={"lam": Range(0.03, 10.0, log=True), "erase_scale": Range(0.3, 10.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    guide: str | dict[str, str] = "",
    keep: list[str] | None = None,
    alignment: Literal["window", "last-token"] = "window",
    templates: tuple[str, ...] = ("{}",),
    lam: PositiveFloat = 0.5,
    erase_scale: PositiveFloat = 1.0,
    keep_scale: NonNegativeFloat | None = None,
    debias: dict[str, list[str] | dict[str, NonNegativeFloat]] | None = None,
    step: PositiveFloat = 0.1,
    rounds: PositiveInt = 30,
    images: PositiveInt = 50,
    tolerance: PositiveFloat = 0.05,
) -> Pipeline:
    """UCE (Gandikota et al., WACV 2024). Changes cross-attention keys and values in closed form, to erase, moderate or
    debias."""
    window = alignment == "window"
    shares = {concept: _as_shares(wanted) for concept, wanted in (ctx.shares | (debias or {})).items()}
    keep = ctx.preserve(name for name in (ctx.keep if keep is None else keep) if name not in (*concepts, *shares))
    keeps_empty = window and any(concept not in shares for concept in concepts)  # the paper's debiasing does not
    kept_texts = [""] * keeps_empty + keep
    inputs = [kind(pipe, filled(templates, concepts)) for kind in (Texts, Pooled) if keys_and_values(pipe, kind.role)]
    if keep_scale is None:
        keep_scale = max(0.1, keeps_empty / (1 + len(keep))) if window else 1.0
    kept = {texts: keep_scale * texts.gram(kept_texts, only_last=not window) for texts in inputs}
    alpha = {concept: torch.zeros(len(wanted), dtype=torch.float64) for concept, wanted in shares.items()}

    def pairs(texts: Texts) -> Iterator[tuple[Tensor, Tensor]]:
        for concept in dict.fromkeys([*concepts, *shares]):
            for template in templates:
                if concept in shares:
                    c, *a = texts.aligned(filled([template], [concept, *shares[concept]]), window)
                    yield c, c + sum(alpha_p * a_p for alpha_p, a_p in zip(alpha[concept], a, strict=True))
                else:
                    g = for_concept(guide, concept)
                    c, g_rows = texts.aligned([fill(template, concept), g], window)
                    yield c, g_rows

    originals = {texts: [w.weight.detach().clone() for w in keys_and_values(pipe, texts.role)] for texts in inputs}

    def edit() -> None:
        for texts in inputs:
            apply(pipe, solve(pairs(texts), kept[texts], lam, erase_scale), originals[texts], texts.role)

    edit()

    biased = list(shares)
    with progress("debiasing", rounds) as advance:
        for number in range(rounds):
            for concept in list(biased):
                prompts = [fill(templates[i % len(templates)], concept) for i in range(images)]
                gap = _shortfall(pipe, ctx, prompts, shares[concept], number)
                if gap.abs().max() < tolerance:
                    biased.remove(concept)
                else:
                    alpha[concept] += step * gap
            if not biased:
                return pipe
            edit()
            advance(1)
    log.warning("after %d rounds, UCE has not brought %s within tolerance", rounds, ", ".join(biased))
    return pipe


def _shortfall(pipe: Pipeline, ctx: Context, prompts: list[str], wanted: dict[str, float], seed: int) -> Tensor:
    """q - r: each attribute's wanted share, less its share of fresh images by zero-shot CLIP."""
    pictures = [Picture(image, choices=tuple(wanted)) for image in ctx.generate(pipe, prompts, seed)]
    seen = [scores["attribute"] for scores in ctx.judge("clip").score(pictures)]
    return torch.tensor([share - seen.count(attribute) / len(seen) for attribute, share in wanted.items()])


def _as_shares(wanted: list[str] | dict[str, float]) -> dict[str, float]:
    weights = wanted if isinstance(wanted, dict) else dict.fromkeys(wanted, 1.0)
    if len(weights) < 2 or not any(weights.values()):
        raise BadInput(f"debiasing needs two or more attributes, not {wanted}")
    return {attribute: weight / sum(weights.values()) for attribute, weight in weights.items()}
