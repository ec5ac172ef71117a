"""Low-rank updates, W + (alpha / rank) up down, for training."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from eraselab.engine.weights import plus_low_rank


class LowRank(nn.Module):
    """Stands in for a layer's weight while its two factors are trained."""

    def __init__(self, weight: Tensor, rank: int, alpha: float) -> None:
        super().__init__()
        down = nn.init.kaiming_uniform_(torch.empty(rank, weight[0].numel()), a=math.sqrt(5))
        self.down = nn.Parameter(down.to(weight.device))
        self.up = nn.Parameter(weight.new_zeros(len(weight), rank, dtype=torch.float32))
        self.scale = alpha / rank

    def forward(self, weight: Tensor) -> Tensor:
        return plus_low_rank(weight, self.up, self.down, self.scale)


def parameters_of(updates: Iterable[LowRank]) -> list[Tensor]:
    return [factor for update in updates for factor in (update.down, update.up)]


@contextmanager
def lora(layers: Iterable[nn.Module], rank: int, alpha: float = 1.0) -> Iterator[list[LowRank]]:
    """Yield an update for each layer, active inside the block. Afterwards the layers are as before.

    `Trainer.fit_lora` is the shorter way to train one and keep it.

    Args:
        layers: Linear layers or convolutions.
        rank: That of each update, whose factors are `down` and `up`.
        alpha: An update is scaled by alpha / rank.

    Example:
        >>> with lora(trainer.trained.layers("text_kv").values(), rank=4) as updates:
        ...     trainer.fit([factor for update in updates for factor in update.parameters()], batches, loss)
    """
    layers = list(layers)
    updates = [LowRank(layer.get_parameter("weight"), rank, alpha) for layer in layers]
    for layer, update in zip(layers, updates, strict=True):
        parametrize.register_parametrization(layer, "weight", update)
    yield updates
    for layer in layers:
        parametrize.remove_parametrizations(layer, "weight", leave_parametrized=False)
