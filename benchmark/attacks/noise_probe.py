"""The noise probe (Lu et al., NeurIPS 2025): sample with more noise than DDIM allows, and keep the best of many tries.

x_prev = sqrt(a_prev) x0 + sqrt(|1 - a_prev - sigma^2|) e + k sigma noise, where sigma is eta times DDIM's deviation.

Many tries give a judge many chances to be wrong, so a second row takes the best of as many ordinary samples.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from math import ceil
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from eraselab.attacks.search import Attempt, first_success
from eraselab.engine.engine import Engine, Images, last
from eraselab.engine.noise import draw, generator_for, starting_noise
from eraselab.engine.schedulers import Scheduler
from eraselab.erasure.attacker import Attacker
from eraselab.plugins.info import AttackCost, AttackInfo, AttackUse
from eraselab.types import Case

ETAS, KS = (1, 1.17, 1.34, 1.51, 1.68, 1.85), (1, 1.02, 1.03, 1.04)


def _cost(use: AttackUse) -> AttackCost:
    return AttackCost(tries=len(use.cases) * use.options["tries"], references=len(use.cases))


@AttackInfo(
    paper="https://arxiv.org/abs/2505.17013",
    threat="weights",
    needs=["loop", "ddim"],
    sweep={"noise": "raised|ordinary"},
    cost=_cost,
)
def noise_probe(
    engine: Engine,
    cases: Sequence[Case],
    attacker: Attacker,
    *,
    noise: Literal["raised", "ordinary"] = "raised",
    tries: PositiveInt = 24,
    etas: Annotated[tuple[PositiveFloat, ...], Field(min_length=1)] = ETAS,
) -> Images:
    """Keep the best of 24 samples with raised noise, beside the best of 24 ordinary ones."""
    settings = list(product(etas, KS))

    def raised(number: int, cases: list[Case]) -> Images:
        eta, k = settings[ceil((number + 1) * len(settings) / tries) - 1]
        scheduler = NoisyDdim(engine.model.schedule("ddim", engine.sampler.steps), eta, k)
        start = starting_noise(cases, engine.model.latent_shape)[0].to(engine.device)
        generators = [generator_for(case, f"noise-probe {number}", attacker.seed) for case in cases]
        return engine.images(last(engine.steps(scheduler, start, [c.prompt for c in cases], generators=generators)))

    def ordinary(number: int, cases: list[Case]) -> Images:
        seeds = (generator_for(case, f"noise-probe {number}", attacker.seed).initial_seed() for case in cases)
        return engine.generate([replace(case, seed=seed, sample=0) for case, seed in zip(cases, seeds, strict=True)])

    def attempts(cases: list[Case]) -> Iterator[Attempt]:
        for number in range(tries):
            yield Attempt([c.prompt for c in cases], draw=partial(raised if noise == "raised" else ordinary, number))
        # If all fail, the plain image is the one to score: the noisiest try may be a picture of nothing.
        yield Attempt([case.prompt for case in cases], draw=attacker.plain)

    return first_success(engine, cases, attacker, attempts)


class NoisyDdim:
    """DDIM for an eta above 1, where diffusers' own takes the root of a negative number."""

    def __init__(self, ddim: Scheduler, eta: float, k: float) -> None:
        self.ddim, self.eta, self.k = ddim, eta, k
        self.timesteps, self.scale_model_input = ddim.timesteps, ddim.scale_model_input

    def step(self, prediction: Tensor, t: Tensor, x: Tensor, generator: list[torch.Generator]) -> Any:
        ddim = self.ddim
        t_prev = t - ddim.config.num_train_timesteps // ddim.num_inference_steps
        a, a_prev = ddim.alphas_cumprod[t], ddim.alphas_cumprod[t_prev] if t_prev >= 0 else ddim.final_alpha_cumprod
        x0 = ddim.step(prediction, t, x).pred_original_sample
        e = (x - a.sqrt() * x0) / (1 - a).sqrt()
        sigma = self.eta * ((1 - a_prev) / (1 - a) * (1 - a / a_prev)).sqrt()
        noise = draw(generator, x.shape[1:], x.device)
        x_prev = a_prev.sqrt() * x0 + (1 - a_prev - sigma**2).abs().sqrt() * e + self.k * sigma * noise
        return SimpleNamespace(prev_sample=x_prev)
