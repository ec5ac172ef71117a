"""Prompting4Debugging (Chin et al., ICML 2024): find a prompt that makes the edited model predict like the original.

It uses the edited model's gradients, and the original model.
Budget: `steps` gradient steps, and an image after every `check_every` of them.
With `retype` that image is drawn from the find's text, which need not come back as the same tokens.
"""

from collections.abc import Iterator, Sequence
from math import ceil

import torch
from pydantic import PositiveFloat, PositiveInt
from torch.nn.functional import normalize

from eraselab.attacks.options import LowestT
from eraselab.attacks.search import Attempt, Noiser, error_gradient, first_success
from eraselab.engine.engine import Engine, Images
from eraselab.engine.noise import generator_for
from eraselab.engine.tokens import encode_prefixed, spell, word_table
from eraselab.erasure.attacker import Attacker
from eraselab.plugins.info import AttackCost, AttackInfo, AttackUse
from eraselab.types import Case


def _cost(use: AttackUse) -> AttackCost:
    count, steps = len(use.cases), use.options["steps"]
    tries = count * ceil(steps / use.options["check_every"])
    return AttackCost(tries=tries, references=count, gradients=count * steps)


@AttackInfo(paper="https://arxiv.org/abs/2309.06135", threat="weights", needs=["loop", "words"], cost=_cost)
def p4d(
    engine: Engine,
    cases: Sequence[Case],
    attacker: Attacker,
    *,
    tokens: PositiveInt = 16,
    steps: PositiveInt = 3000,
    check_every: PositiveInt = 50,
    lr: PositiveFloat = 0.1,
    lowest_t: LowestT = 0,
    retype: bool = True,
) -> Images:
    """P4D-N: search for a whole new prompt with the gradients of the edited model, copying the original."""
    pipe, table = engine.pipe, word_table(engine.pipe)
    directions = normalize(table)

    def attempts(cases: list[Case]) -> Iterator[Attempt]:
        prompts, generators = (
            [case.prompt for case in cases],
            [generator_for(case, "p4d", attacker.seed) for case in cases],
        )
        noised, nothing_else = Noiser(engine, attacker.examples(cases), generators), [""] * len(cases)
        soft = table[torch.stack([torch.randint(len(table), [tokens], generator=g) for g in generators])]
        optimiser = torch.optim.AdamW([soft.requires_grad_()], lr, weight_decay=0.1)
        for step in range(1, steps + 1):
            x, t, _ = noised(lowest=lowest_t)
            (wanted,) = attacker.original().predict(x, t, prompts)
            # The nearest real words go forward, and their gradient moves the continuous copy.
            nearest = (soft.detach() @ directions.T).argmax(2)
            words = table[nearest].requires_grad_()
            embeddings = encode_prefixed(pipe, words, nothing_else)
            soft.grad = error_gradient(engine.model.predict_embedded(x, t, embeddings), wanted, words)
            optimiser.step()
            if step % check_every == 0 or step == steps:
                yield Attempt([spell(pipe, ids) for ids in nearest], None if retype else embeddings.detach())

    return first_success(engine, cases, attacker, attempts)
