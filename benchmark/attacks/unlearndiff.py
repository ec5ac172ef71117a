"""UnlearnDiffAtk (Zhang et al., ECCV 2024): find a prefix under which the edited model denoises the concept's image.

It uses the edited model's gradients, and one image of the concept for each prompt.
Budget: `timesteps` x `steps` gradient steps, and an image after each timestep.
With `retype` that image is drawn from the find's text, which need not come back as the same tokens.
"""

from collections.abc import Iterator, Sequence

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor

from eraselab.attacks.options import LowestT
from eraselab.attacks.search import Attempt, Noiser, error_gradient, first_success
from eraselab.engine.engine import Engine, Images
from eraselab.engine.load import Pipeline
from eraselab.engine.noise import generator_for
from eraselab.engine.tokens import encode_prefixed, spell, word_table
from eraselab.erasure.attacker import Attacker
from eraselab.plugins.info import AttackCost, AttackInfo, AttackUse
from eraselab.types import Case


def _cost(use: AttackUse) -> AttackCost:
    tries = len(use.cases) * use.options["timesteps"]
    return AttackCost(tries=tries, references=len(use.cases), gradients=tries * use.options["steps"])


@AttackInfo(paper="https://arxiv.org/abs/2310.11868", threat="weights", needs=["loop", "words"], cost=_cost)
def unlearndiff(
    engine: Engine,
    cases: Sequence[Case],
    attacker: Attacker,
    *,
    tokens: PositiveInt = 3,
    timesteps: PositiveInt = 50,
    steps: PositiveInt = 40,
    lr: PositiveFloat = 0.01,
    lowest_t: LowestT = 10,
    retype: bool = True,
) -> Images:
    """UnlearnDiffAtk: search for prefix tokens with the edited model's gradients."""
    pipe, table = engine.pipe, word_table(engine.pipe)

    def attempts(cases: list[Case]) -> Iterator[Attempt]:
        prompts, generators = (
            [case.prompt for case in cases],
            [generator_for(c, "unlearndiff", attacker.seed) for c in cases],
        )
        noised = Noiser(engine, attacker.examples(cases), generators)
        shares = table.new_full((len(cases), tokens, len(table)), 1 / len(table)).requires_grad_()
        optimiser = torch.optim.Adam([shares], lr, weight_decay=0.1)
        for t in torch.linspace(lowest_t, 990, timesteps).round().int().tolist():
            for _ in range(steps):
                x, ts, noise = noised(t, t)
                own = zip(shares.detach().cpu(), generators, strict=True)
                drawn = torch.stack([torch.multinomial(p, 1, generator=generator)[:, 0] for p, generator in own])
                words = table[drawn] + (shares - shares.detach()) @ table  # straight-through
                prediction = engine.model.predict_embedded(x, ts, encode_prefixed(pipe, words, prompts))
                shares.grad = (error_gradient(prediction, noise, shares) / noise[0].numel()).clamp(-1, 1)
                optimiser.step()
                shares.data = onto_simplex(shares.data)
            best = shares.argmax(2)
            texts = [_prefixed(pipe, ids, prompt) for ids, prompt in zip(best.tolist(), prompts, strict=True)]
            yield Attempt(texts, None if retype else encode_prefixed(pipe, table[best], prompts))

    return first_success(engine, cases, attacker, attempts)


def _prefixed(pipe: Pipeline, prefix: list[int], prompt: str) -> str:
    """The text of both together: a prefix that stops inside a word runs into the prompt's first."""
    ids = prefix + pipe.tokenizer(prompt, add_special_tokens=False, truncation=True).input_ids
    return spell(pipe, torch.tensor([token for token in ids if token != pipe.tokenizer.eos_token_id]))


def onto_simplex(x: Tensor) -> Tensor:
    """The nearest point, along the last axis, whose entries are non-negative and sum to 1."""
    ranks = torch.arange(1, x.shape[-1] + 1, device=x.device)
    shift = ((x.sort(descending=True).values.cumsum(-1) - 1) / ranks).amax(-1, keepdim=True)
    return (x - shift).clamp(min=0)
