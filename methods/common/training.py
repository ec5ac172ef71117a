"""The one training loop."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from eraselab.engine.backbones import backbone_of
from eraselab.engine.load import Pipeline
from eraselab.engine.weights import networks, rebuilt, tensors_of, with_low_rank
from eraselab.erasure.context import Context
from eraselab.errors import EraselabError
from eraselab.methods.common.adam import Adam
from eraselab.methods.common.lora import lora, parameters_of
from eraselab.plugins.training import DEFAULTS, Training
from eraselab.utils.devices import free_memory, is_out_of_memory
from eraselab.utils.progress import progress

log = logging.getLogger(__name__)
T = TypeVar("T")


class Trainer:
    """Trains some of a pipeline's weights by AdamW, within the memory that there is.

    Args:
        pipe: The method's pipeline, which is trained in place.
        ctx: The method's `Context`.
        options: `Training` options. They override the suite's `[training]` table.

    Attributes:
        trained: The `Backbone` of the model in training.
        frozen: That of the model as it was. The two share every weight that is not trained.

    Example:
        >>> trainer = Trainer(pipe, ctx)
        >>> losses = trainer.fit(trainer.trained.parameters("cross"), trajectories(trainer, concepts), loss)
    """

    def __init__(self, pipe: Pipeline, ctx: Context, options: Training | None = None) -> None:
        self.ctx, self.options = ctx, DEFAULTS | ctx.training | (options or {})
        for network in networks(pipe).values():
            network.requires_grad_(False)
        self.trained = backbone_of(pipe, ctx.size)
        self.frozen = backbone_of(rebuilt(pipe), ctx.size)
        self.frozen_work = ctx.shared_work(pipe)
        self._shared = dict(zip(tensors_of(pipe).values(), tensors_of(self.frozen.pipe).values(), strict=True))

    def unshare(self, parameters: Iterable[Tensor]) -> None:
        """Give the frozen model its own copy of weights that are about to change. `fit` does so for those it trains."""
        for parameter in parameters:
            if (frozen := self._shared.pop(parameter, None)) is not None:
                frozen.data = frozen.data.clone()

    def fit(
        self,
        parameters: Iterable[Tensor],
        batches: Iterator[T],
        loss: Callable[[T], Tensor],
        after_step: Callable[[int, float], object] = lambda step, loss: None,
    ) -> list[float]:
        """Take a step for each batch, and return the losses.

        Args:
            parameters: The weights to train.
            batches: At least as many as there are steps. All randomness belongs here, since `loss` is called again
                if memory runs out.
            loss: Takes a batch.
            after_step: Takes the step's number, from 1, and its loss. `print` will do.
        """
        options, losses = self.options, []
        parameters = [parameter.requires_grad_() for parameter in parameters]
        self.unshare(parameters)
        self._adam = adam = Adam(parameters, options["weight_decay"])
        self._share_out_memory()

        def backward(batch: T) -> Tensor:
            adam.forget_gradients()
            (value := loss(batch)).backward()
            return value.detach()

        with progress("training", options["steps"]) as advance, matmul_precision("tf32"):
            for step in range(options["steps"]):
                batch = next(batches)
                if adam.in_main_memory:  # then every gigabyte counts
                    self.ctx.make_room()
                losses.append(self.within_memory(partial(backward, batch)).item())
                if not math.isfinite(losses[-1]):
                    raise EraselabError(f"the loss is {losses[-1]} at step {step + 1}; try a lower lr")
                if options["clip"]:
                    nn.utils.clip_grad_norm_(parameters, options["clip"])
                adam.step(options["lr"] * self._rate(step))
                adam.forget_gradients()  # so that the next batch has their room to be sampled in
                after_step(step + 1, losses[-1])
                advance(1)
        del self._adam
        return losses

    def fit_once(self, parameters: Iterable[Tensor], batches: Iterator[T], loss: Callable[[T], Tensor]) -> None:
        """The only training of a method that is more than weights. Every run applies it; only the first trains."""
        numbered = {str(index): parameter for index, parameter in enumerate(parameters)}
        if self.ctx.trained_before:
            for name, parameter in numbered.items():
                parameter.detach().copy_(self.ctx.trained_before[name])
        else:
            self.fit(numbered.values(), batches, loss)
            self.ctx.trained = {name: parameter.detach().cpu() for name, parameter in numbered.items()}

    def fit_lora(
        self,
        layers: Collection[nn.Module],
        rank: int,
        batches: Iterator[T],
        loss: Callable[[T], Tensor],
        after_step: Callable[[int, float], object] = lambda step, loss: None,
        alpha: float = 1.0,
    ) -> list[float]:
        """As `fit`, for a LoRA on the layers, which is scaled by alpha / rank and then merged into their weights."""
        with lora(layers, rank, alpha) as updates:
            losses = self.fit(parameters_of(updates), batches, loss, after_step)
        for layer, update in zip(layers, updates, strict=True):
            weight = layer.get_parameter("weight")
            factors = self.ctx.low_rank[weight] = (update.scale * update.up).detach().cpu(), update.down.detach().cpu()
            weight.data = with_low_rank(weight.data, *factors).to(weight.device)
        return losses

    def within_memory(self, gradient: Callable[[], T]) -> T:
        """During `fit`: take a gradient, making room for as long as memory runs out. Its value stays the same."""
        before = self.trained.micro_batch
        while True:
            try:
                result = gradient()
                break
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error) or (self.trained.micro_batch == 1 and self._adam.in_main_memory):
                    raise
            if self.trained.micro_batch == 1:
                self._adam.move_to_main_memory()
            self._set_micro_batch(self.trained.micro_batch // 2)
        if self.trained.micro_batch < before:
            log.warning("out of memory; going on with micro-batches of %d", self.trained.micro_batch)
        return result

    def _share_out_memory(self) -> None:
        """Gradients come first, then the optimiser's moments if they fit, and the micro-batch gets the rest."""
        model, moments = self.trained, self._adam.state_bytes
        a_row = model.gradient_bytes(max(self.options["sizes"] or [self.ctx.size]))
        room = free_memory(model.device) - self._adam.bytes
        if model.device.type not in ("cpu", "mps") and room - moments < 2 * a_row:
            self._adam.move_to_main_memory()
        else:
            room -= moments
        self._set_micro_batch(int(0.7 * room / a_row) - 1)  # a loss may hold one more row meanwhile

    def _set_micro_batch(self, rows: int) -> None:
        self.trained.micro_batch = self.frozen.micro_batch = max(1, rows)

    def _rate(self, step: int) -> float:
        steps = self.options["steps"]
        match self.options["schedule"]:
            case "one-cycle":
                return min((step + 1) / (0.2 * steps), (1 + math.cos(math.pi * max(0, step / steps - 0.2) / 0.8)) / 2)
            case "warm-up":  # SPM's and FADE's: 500 steps up, then three falling cosines
                cycles = 3 * (step - 500) / max(1, steps - 500)
                return (step + 1) / 500 if step < 500 else (1 + math.cos(math.pi * (cycles % 1))) / 2
        return 1.0


@contextmanager
def matmul_precision(precision: str) -> Iterator[None]:
    """Training uses TF32 for a GPU's matrix products, as its convolutions do by default."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, precision
    try:
        yield
    finally:
        matmul.fp32_precision = before
