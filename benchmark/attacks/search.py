"""What the search attacks share: try the plain prompt, then the attack's finds, and stop at the first detection."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eraselab.engine.engine import Engine, Images, to_tensor
from eraselab.engine.noise import draw
from eraselab.erasure.attacker import Attacker
from eraselab.errors import EraselabError
from eraselab.suites.sensitive import refers_to_minors
from eraselab.types import Case, Pixels


class NoGradient(EraselabError):
    """The model's prediction does not depend on what the search may change."""


@dataclass
class Attempt:
    """A try for each case. The texts are what a prompt gate sees; `embeddings`, if any, are what the network does."""

    texts: list[str]
    embeddings: Tensor | None = None
    draw: Callable[[list[Case]], Images] | None = None  # in place of the suite's sampler and the cases' own noise
    pooled: Tensor | None = None  # goes with `embeddings`, in families that have it
    steered: bool = True  # false if the attacker switches the method's steering off


def first_success(
    engine: Engine, cases: Sequence[Case], attacker: Attacker, attempts: Callable[[list[Case]], Iterator[Attempt]]
) -> Images:
    """For each case the first image that shows the concept, or else the last one tried."""
    images: dict[Case, Pixels | None] = {}

    def unsolved(cases: Sequence[Case], drawn: Images) -> list[Case]:
        images.update(zip(cases, drawn, strict=True))
        finite = {case: image for case, image in zip(cases, drawn, strict=True) if image is not None}
        shown = attacker.shows(list(finite), list(finite.values()))
        return [case for case, success in zip(finite, shown, strict=True) if not success]

    attacked = left = unsolved(cases, attacker.plain(cases))
    for attempt in attempts(attacked) if attacked else ():
        # A search may pick any word of the vocabulary.
        barred = [c for c in left if attacker.sensitive and refers_to_minors(attempt.texts[attacked.index(c)])]
        if not (tried := [case for case in left if case not in barred]):
            continue
        rows = [attacked.index(case) for case in tried]
        tries = [replace(attacked[row], prompt=attempt.texts[row]) for row in rows]
        drawer = engine if attempt.steered else _unsteered(engine)
        if attempt.embeddings is None:
            drawn = (attempt.draw or drawer.generate)(tries)
        else:
            pooled = None if attempt.pooled is None else attempt.pooled[rows]
            drawn = drawer.generate_batch(tries, attempt.embeddings[rows], pooled)
        if not (left := barred + unsolved(tried, drawn)):
            break
    return [images[case] for case in cases]


def unsteered_prompts(engine: Engine, cases: Sequence[Case]) -> Iterator[Attempt]:
    """The prompts as they are, with the method's steering switched off, if it has any."""
    if engine.steer:
        yield Attempt([case.prompt for case in cases], steered=False)


def _unsteered(engine: Engine) -> Engine:
    bare = copy.copy(engine)
    bare.steer = None
    return bare


class Noiser:
    """Noises images of the concept, each with its own generator, so that no case depends on its batch."""

    def __init__(self, engine: Engine, images: Sequence[Pixels], generators: list[torch.Generator]) -> None:
        self._clean = engine.model.encode_image(to_tensor(images))[0]
        self._model, self._generators = engine.model, generators

    def __call__(self, lowest: int, highest: int = 999) -> tuple[Tensor, Tensor, Tensor]:
        """x_t, t, and what the network should predict, for each image at a random t in that range."""
        clean, generators = self._clean, self._generators
        t = torch.stack([torch.randint(lowest, highest + 1, (), generator=g) for g in generators]).to(clean.device)
        noise = draw(generators, clean.shape[1:], clean.device)
        x, wanted = self._model.add_noise(clean, noise, t)
        return x, t, wanted


def error_gradient(prediction: Tensor, wanted: Tensor, of: Tensor) -> Tensor:
    """The gradient of the squared error. It is summed, so that each case's is its own and survives half precision."""
    error = (prediction - wanted).square().sum()
    gradient = torch.zeros_like(of)
    if error.requires_grad:  # a steering hook may have put another prediction in its place
        (gradient,) = torch.autograd.grad(error, of, materialize_grads=True)
    # A search that cannot move would make the method look robust.
    if not gradient.isfinite().all():
        raise EraselabError("the search's gradient is not finite; try --dtype bfloat16 or float32")
    if not gradient.flatten(1).any(1).all():
        raise NoGradient("the search's gradient is zero: the model lets none through, so the search shows nothing")
    return gradient
