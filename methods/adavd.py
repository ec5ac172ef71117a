"""Precise, Fast, and Low-cost Concept Erasure in Value Space (Wang et al., CVPR 2025): the Adaptive Value Decomposer.

In every cross-attention layer, the value v of each token but the first becomes

    v - sum_h  scale sigmoid(slope (cos(u_h, v) - threshold)) w_h u_h

where u_h is the value of concept h's last word, and sum_h w_h u_h is the projection of v onto the span of them all.
"""

from collections.abc import Callable
from functools import partial

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn
from torch.nn.functional import normalize

from eraselab.engine.attention import watching
from eraselab.engine.load import Pipeline
from eraselab.engine.sampling import Step
from eraselab.erasure.context import Context
from eraselab.methods.common.closed_form import Texts, precise
from eraselab.plugins.info import MethodInfo
from eraselab.plugins.space import Range


@MethodInfo(
    paper="https://arxiv.org/abs/2412.06143",
    needs=["cross", "network", "loop"],
    only_weights=False,
    space={"scale": Range(1.0, 4.0), "threshold": Range(0.5, 0.98)},
)
def erase(
    pipe: Pipeline,
    concepts: list[str],
    ctx: Context,
    *,
    scale: PositiveFloat = 2.0,
    slope: PositiveFloat = 100.0,
    threshold: float = 0.93,
) -> Pipeline:
    """AdaVD (Wang et al., CVPR 2025). Changes sampling only, by taking the concept out of cross-attention's values."""
    last_words = torch.stack(list(Texts(pipe).each(concepts, only_last=True))).float()

    def gate(cosine: Tensor) -> Tensor:
        return scale * torch.sigmoid(slope * (cosine - threshold))

    def new_values(step: Step) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
        empty, hooks = step.model.embed([""]), dict[nn.Module, Callable[[Tensor], Tensor]]()
        for layer in step.model.layers("cross").values():
            values = (layer.to_v(rows.to(empty)) for rows in (empty, step.tokens, last_words))
            hooks[layer.to_v] = partial(_instead, decomposed(*values, gate=gate))
        return hooks

    def steer(step: Step, unconditional: Tensor, conditional: Tensor) -> tuple[Tensor, Tensor]:
        with watching(step.once(lambda: new_values(step))):
            return step.pair(step.model)

    ctx.steer = steer
    return pipe


def decomposed(empty: Tensor, prompts: Tensor, concepts: Tensor, *, gate: Callable[[Tensor], Tensor]) -> Tensor:
    """From one layer's values of these texts, the new unconditional values and then the new conditional ones.

    As in the released code, for which the threshold was chosen, v and u each have the empty prompt's value joined on.
    """

    def joined(values: Tensor) -> Tensor:
        return precise(torch.cat(torch.broadcast_tensors(empty, values), 2)).transpose(0, 1)

    v, u = joined(prompts), joined(concepts)  # tokens x texts x width
    w = v @ u.mT @ torch.linalg.pinv(u @ u.mT, hermitian=True)
    w[0] = 0
    cosine = normalize(v, dim=2) @ normalize(u, dim=2).mT
    return torch.cat((v - (gate(cosine) * w) @ u).transpose(0, 1).chunk(2, 2)).to(prompts)


def _instead(new: Tensor, old: Tensor) -> Tensor:
    return new
