"""A case's randomness: drawn on the CPU in float32, so it is the same in any batch and on any device."""

import math
from collections.abc import Sequence

import torch
from cachetools import LRUCache
from torch import Tensor

from eraselab.types import Case
from eraselab.utils.files import digest

BLOCK = 16  # torch makes normal numbers so many at a time, so a draw that is cut at a multiple of it is the same draw
# For a seed: how many numbers have been drawn, and the generator's state then.
_passed: LRUCache[int, tuple[int, Tensor]] = LRUCache(256)


def starting_noise(cases: Sequence[Case], shape: tuple[int, ...]) -> tuple[Tensor, list[torch.Generator]]:
    """Each case's slice of its seed's draw, and generators for samplers that add noise along the way."""
    noise, generators = [], []
    for case in cases:
        generator = torch.Generator().manual_seed(case.seed)
        noise.append(_slice(generator, case.sample, math.prod(shape)).view(shape))
        # Going on from a later slice would replay the next sample's start.
        generators.append(generator_for(case, "steps") if case.sample else generator)
    return torch.stack(noise), generators


def _slice(generator: torch.Generator, index: int, length: int) -> Tensor:
    """The last of `index + 1` slices of one draw. It goes on from the seed's previous slice, not from the first."""
    start, key = index * length // BLOCK * BLOCK, generator.initial_seed()
    passed, state = _passed.pop(key, (0, None))
    if state is None or passed > start:
        passed = 0
    else:
        generator.set_state(state)
    while passed < start:
        passed += len(torch.randn(min(start - passed, BLOCK * 2**16), generator=generator))
    if start:
        _passed[key] = start, generator.get_state()
    return torch.randn((index + 1) * length - start, generator=generator)[-length:]


def generator_for(case: Case, purpose: str, restart: int = 0) -> torch.Generator:
    """Noise unrelated to the case's starting noise, which an edit must not share with its source."""
    return torch.Generator().manual_seed(int(digest(purpose, case.seed, case.sample)[:8], 16) + restart)


def private_cases(prompts: Sequence[str], *purpose: object) -> list[Case]:
    """Cases for a method's or an attack's own use, on noise that no suite scores."""
    return [Case(row, prompt, int(digest(purpose, row)[:8], 16)) for row, prompt in enumerate(prompts)]


def draw(generators: Sequence[torch.Generator], shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.stack([torch.randn(*shape, generator=generator) for generator in generators]).to(device)
