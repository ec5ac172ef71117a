"""Reliable and Efficient Concept Erasure (Gong et al., ECCV 2024).

After UCE, each epoch finds the embedding that best brings the concept back, and erases that too:

    c' = (lam I + sum W^T W)^-1 (sum W^T W0) c
"""

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor

from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.methods import uce
from eraselab.methods.common.closed_form import Texts, apply, for_concept, keys_and_values, precise, solve
from eraselab.plugins.info import MethodCost, MethodInfo
from eraselab.plugins.space import Range
from eraselab.utils.names import filled


@MethodInfo(
    paper="https://arxiv.org/abs/2407.12383",
    needs=["cross", "network"],
    cost=lambda use, model: MethodCost(model.parameters["text_kv"]),
    space={"lam": Range(1e-3, 1.0, log=True), "epochs": Range(1, 5)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    guide: str | dict[str, str] = "",
    keep: list[str] | None = None,
    lam: PositiveFloat = 0.1,
    epochs: NonNegativeInt = 1,
    templates: tuple[str, ...] = ("{}",),
) -> Pipeline:
    """RECE (Gong et al., ECCV 2024). Changes cross-attention keys and values in closed form, several times over."""
    keep = [name for name in (ctx.keep if keep is None else keep) if name not in concepts]
    w0 = _stacked(pipe)
    uce.erase(pipe, concepts, ctx, guide=guide, keep=keep, templates=templates)
    texts = Texts(pipe, filled(templates, concepts))
    kept = 0.1 * texts.gram(["", *keep])
    for _ in range(epochs):
        recover = recovery(_stacked(pipe), w0, lam)
        pairs = (
            (texts.rows(text) @ recover.T, texts.rows(for_concept(guide, concept)))
            for concept in concepts
            for text in filled(templates, [concept])
        )
        apply(pipe, solve(pairs, kept, lam=0.1))
    return pipe


def recovery(w: Tensor, w0: Tensor, lam: float) -> Tensor:
    """The map from c to the c' that minimises |W c' - W0 c|^2 + lam |c'|^2."""
    identity = torch.eye(w.shape[1], dtype=w.dtype, device=w.device)
    return torch.linalg.solve(lam * identity + w.T @ w, w.T @ w0)


def _stacked(pipe: Pipeline) -> Tensor:
    return torch.cat([precise(matrix.weight) for matrix in keys_and_values(pipe)])
