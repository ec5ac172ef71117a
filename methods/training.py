"""The one training loop, and the options that every trained method shares."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, TypedDict

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from eraselab.context import Context
from eraselab.engine.denoiser import Denoiser
from eraselab.engine.load import Pipeline
from eraselab.engine.weights import networks
from eraselab.errors import EraselabError
from eraselab.progress import progress


class Training(TypedDict, total=False):
    steps: PositiveInt
    lr: PositiveFloat
    batch: PositiveInt
    schedule: Literal["constant", "one-cycle", "warm-up"]
    clip: PositiveFloat | None  # the largest gradient norm
    weight_decay: NonNegativeFloat
    templates: list[str]  # phrasings of each concept
    latents: Literal["trained", "frozen"]  # which model samples them
    noisy: Annotated[float, Field(gt=0, le=1)]  # the share of the timesteps, from the noisy end, to train on
    sampling_steps: Annotated[int, Field(ge=2, le=999)]
    sampling_guidance: float
    trajectories: PositiveInt  # sampled together...
    refresh: NonNegativeInt  # ...and again after this many steps; 0 for never
    sizes: list[PositiveInt]  # heights and widths to sample at, instead of the suite's


# ESD's, from which the later papers start.
DEFAULTS = Training(
    steps=1000, lr=1e-5, batch=1, schedule="constant", clip=None, weight_decay=0, templates=["{}"], latents="trained",
    noisy=1, sampling_steps=50, sampling_guidance=3, trajectories=16, refresh=32, sizes=[],
)  # fmt: skip


class Trainer:
    """Holds the model in training and a frozen copy. `plain` is false if the method adds modules to the UNet."""

    def __init__(self, pipe: Pipeline, ctx: Context, options: Training, plain: bool = True) -> None:
        self.ctx, self.options = ctx, DEFAULTS | options
        for network in networks(pipe).values():
            network.requires_grad_(False)
        self.trained = Denoiser(pipe, ctx.size, plain)
        self.frozen = Denoiser(copy.deepcopy(pipe), ctx.size)

    def fit(
        self,
        parameters: Iterable[Tensor],
        loss: Callable[[], Tensor],
        after_step: Callable[[], None] = lambda: None,
    ) -> None:
        options = self.options
        parameters = [parameter.requires_grad_() for parameter in parameters]
        optimiser = torch.optim.AdamW(parameters, options["lr"], weight_decay=options["weight_decay"], fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, self._rate)
        with progress("training", options["steps"]) as advance, matmul_precision("tf32"):
            for step in range(options["steps"]):
                value = loss()
                optimiser.zero_grad()
                value.backward()
                if not value.isfinite():
                    raise EraselabError(f"the loss is {value.item()} at step {step + 1}; try a lower lr")
                if options["clip"]:
                    nn.utils.clip_grad_norm_(parameters, options["clip"], foreach=True)
                optimiser.step()
                schedule.step()
                after_step()
                advance(1)
        optimiser.zero_grad()

    def fit_once(self, parameters: Iterable[Tensor], loss: Callable[[], Tensor]) -> None:
        """The only training of a method that is more than weights. Every run applies it; only the first trains."""
        numbered = {str(index): parameter for index, parameter in enumerate(parameters)}
        if self.ctx.trained_before:
            for name, parameter in numbered.items():
                parameter.detach().copy_(self.ctx.trained_before[name])
        else:
            self.fit(numbered.values(), loss)
            self.ctx.trained = {name: parameter.detach().cpu() for name, parameter in numbered.items()}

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


def named(module: nn.Module, wanted: Callable[[str], bool]) -> list[nn.Parameter]:
    return [parameter for name, parameter in module.named_parameters() if wanted(name)]
