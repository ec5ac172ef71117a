"""A case's randomness: drawn on the CPU in float32, so it is the same in any batch and on any device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from eraselab.core import Case
from eraselab.files import digest


def starting_noise(cases: Sequence[Case], shape: tuple[int, ...]) -> tuple[Tensor, list[torch.Generator]]:
    """Each case's slice of its seed's draw, and generators for samplers that add noise along the way."""
    noise, generators = [], []
    for case in cases:
        generator = torch.Generator().manual_seed(case.seed)
        noise.append(torch.randn(case.sample + 1, *shape, generator=generator)[-1].clone())
        # Going on from a later slice would replay the next sample's start.
        generators.append(generator_for(case, "steps") if case.sample else generator)
    return torch.stack(noise), generators


def generator_for(case: Case, purpose: str) -> torch.Generator:
    """Noise unrelated to the case's starting noise, which an edit must not share with its source."""
    return torch.Generator().manual_seed(int(digest(purpose, case.seed, case.sample)[:8], 16))


def private_cases(prompts: Sequence[str], *purpose: object) -> list[Case]:
    """Cases for a method's or an attack's own use, on noise that no suite scores."""
    return [Case(row, prompt, int(digest(purpose, row)[:8], 16)) for row, prompt in enumerate(prompts)]


def draw(generators: Sequence[torch.Generator], shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.stack([torch.randn(*shape, generator=generator) for generator in generators]).to(device)
