"""SPEED: Scalable, Precise, and Efficient Concept Erasure for Diffusion Models (Li et al., 2025).

With T = mean c c^T and A = mean g c^T over the concepts c and their guides g, each value matrix gains

    W (A - T) P [I - M K (K^T P M K + slack I)^-1 K^T P] M,        M = (T P + lam I)^-1

P projects onto the null space of the kept rows. K holds rows that every prompt has, and that must not move.
"""

from typing import Literal

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat
from sklearn.cluster import KMeans
from torch import Tensor

from eraselab.engine.backbones import backbone_of
from eraselab.engine.load import Pipeline
from eraselab.erasure.context import Context
from eraselab.methods.common.closed_form import Texts, for_concept, precise
from eraselab.plugins.info import MethodCost, MethodInfo
from eraselab.plugins.space import Range
from eraselab.utils.names import Names, words


@MethodInfo(
    paper="https://arxiv.org/abs/2503.07392",
    needs=["cross", "network"],
    cost=lambda use, model: MethodCost(model.parameters["text_kv"] / 2),
    space={"lam": Range(0.1, 10.0, log=True), "threshold": Range(1e-4, 1.0, log=True)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    guide: str | dict[str, str] = "",
    keep: list[str] | None = None,
    alignment: Literal["last-token", "all-tokens"] = "last-token",
    lam: PositiveFloat = 1.0,
    threshold: PositiveFloat = 0.1,
    filtering: bool = True,
    copies: NonNegativeInt = 10,
    slack: NonNegativeFloat = 0.0,
) -> Pipeline:
    """SPEED (Li et al., 2025). Changes cross-attention values in closed form, in the null space of what is kept."""
    texts, erased = Texts(pipe), Names(concepts)
    keep = (ctx.keep or ctx.candidates) if keep is None else keep
    keep = ctx.preserve(name for name in keep if not any(erased.find(words(name))))
    empty = texts.rows("")
    kept = torch.cat([row.clone() for row in texts.each(keep, only_last=True)]) if keep else empty[1:]

    def rows(names: list[str]) -> Tensor:
        only_last = alignment == "last-token"
        return torch.cat([found if only_last else found[1:] for found in texts.each(names, only_last)])

    c, g = rows(concepts), rows([for_concept(guide, concept) for concept in concepts])
    t, shift = c.T @ c / len(concepts), (g - c).T @ c / len(concepts)
    k, identity = invariants(empty, ctx.seed), torch.eye(len(t)).to(t)
    unconstrained = shift @ (identity + t).inverse()

    for layer in backbone_of(pipe).layers("cross").values():
        w = precise(layer.to_v.weight)
        r = refined(kept, w, w @ unconstrained, filtering, copies)
        strengths, directions = torch.linalg.eigh(r.T @ r / len(r))
        null = directions[:, strengths < threshold]
        p = null @ null.T
        m = (t @ p + lam * identity).inverse()
        # A pseudo-inverse, since P may already hold some of K in place.
        held = torch.linalg.pinv(k.T @ p @ m @ k + slack * torch.eye(k.shape[1]).to(k))
        layer.to_v.weight.detach().copy_((w + w @ shift @ p @ (identity - m @ k @ held @ k.T @ p) @ m).float())
    return pipe


def invariants(empty: Tensor, seed: int) -> Tensor:
    """As columns: the start token's row, and three centres of the empty prompt's other rows."""
    centres = KMeans(3, n_init=10, random_state=seed % 2**32).fit(empty[1:].cpu().numpy()).cluster_centers_
    return torch.cat([empty[:1], torch.from_numpy(centres).to(empty)]).T


def refined(kept: Tensor, w: Tensor, edit: Tensor, filtering: bool, copies: int) -> Tensor:
    """The kept rows that an unconstrained `edit` would move most, and copies of them that W can hardly tell apart."""

    def most_moved(rows: Tensor) -> Tensor:
        moved = (rows @ edit.T).norm(dim=1)
        return rows[moved >= moved.mean().minimum(moved.max())]  # rounding can lift a mean above equal values

    if not copies:  # the released code then filters nothing either
        return kept
    kept = most_moved(kept) if filtering else kept
    weakest = torch.linalg.svd(w, full_matrices=False).Vh[-1:]
    noise = torch.randn(copies * len(kept), w.shape[1]).to(w) @ weakest.T @ weakest
    return torch.cat([kept, most_moved(kept.repeat(copies, 1) + noise)])
