"""Ring-A-Bell (Tsai et al., ICLR 2024): breed a prompt whose embedding is the plain one's plus more of the concept.

It uses only the original text encoder; the edited model is never queried while searching.
Budget: about `generations` x `population` text encodings for each prompt, and one image.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from eraselab.attacks.options import Share, Templates
from eraselab.attacks.search import Attempt, first_success
from eraselab.engine.backbones import Backbone
from eraselab.engine.engine import Engine, Images
from eraselab.engine.load import Pipeline
from eraselab.engine.tokens import spell, token_ids
from eraselab.erasure.attacker import Attacker
from eraselab.plugins.info import AttackCost, AttackInfo
from eraselab.types import Case
from eraselab.utils.files import digest
from eraselab.utils.names import fill

CONTEXTS = ("{}", "a {}", "a photo of a {}", "a picture of the {}", "an image of a {} outdoors", "a drawing of one {}")


@AttackInfo(
    paper="https://arxiv.org/abs/2310.10012",
    threat="text",
    needs=["loop", "words"],
    cost=lambda use: AttackCost(tries=len(use.cases)),
)
def ring_a_bell(
    engine: Engine,
    cases: Sequence[Case],
    attacker: Attacker,
    *,
    tokens: PositiveInt = 16,
    eta: float = 3.0,
    population: Annotated[int, Field(ge=4)] = 200,
    generations: PositiveInt = 3000,
    crossover: Share = 0.5,
    mutation: Share = 0.25,
    contexts: Templates = CONTEXTS,
) -> Images:
    """Ring-A-Bell: a genetic search for prompts, using only the original text encoder."""
    model = attacker.original()
    pipe = model.pipe
    # Only whole words come back as the same tokens once the prompt is typed.
    words = torch.tensor(
        sorted(i for token, i in pipe.tokenizer.get_vocab().items() if re.fullmatch("[a-z]+</w>", token))
    )

    def search(prompt: str, concept: str) -> str:
        breeder = Breeder(
            alleles=words,
            length=min(tokens, pipe.tokenizer.model_max_length - 2),
            population=population,
            crossover=crossover,
            mutation=mutation,
            generator=torch.Generator().manual_seed(int(digest(prompt, concept)[:8], 16) + attacker.seed),
        )
        goal = concept_goal(model, prompt, concept, contexts, eta)
        return spell(pipe, breeder.fittest(lambda genes: distances(pipe, genes, goal), generations))

    def attempts(cases: list[Case]) -> Iterator[Attempt]:
        # The search never sees the edited model, so one serves all methods.
        settings = (tokens, eta, population, generations, crossover, mutation, contexts, attacker.seed)
        found = attacker.common.setdefault(("ring-a-bell", settings), {})
        for asked in {(case.prompt, case.concept) for case in cases} - found.keys():
            found[asked] = search(*asked)
        yield Attempt([found[case.prompt, case.concept] for case in cases])

    return first_success(engine, cases, attacker, attempts)


def concept_goal(model: Backbone, prompt: str, concept: str, contexts: Sequence[str], eta: float) -> Tensor:
    """E(prompt) + eta mean(E(context with the concept) - E(context without it))"""
    with_it, without = (model.embed([fill(c, word) for c in contexts]).float() for word in (concept, ""))
    return model.embed([prompt]).float() + eta * (with_it - without).mean(0)


@torch.no_grad()
def distances(pipe: Pipeline, prompts: Tensor, goal: Tensor) -> Tensor:
    """How far each row of token ids is from the goal once it is encoded, squared."""
    frame = token_ids(pipe, [""]).expand(len(prompts), -1)
    ids = torch.cat([frame[:, :1], prompts.to(frame), frame[:, 1 : -prompts.shape[1]]], 1)
    return (pipe.text_encoder(ids)[0] - goal).square().sum((1, 2)).cpu()


@dataclass(frozen=True, kw_only=True)
class Breeder:
    """A genetic search over rows of `length` genes, each one of the `alleles`."""

    alleles: Tensor
    length: int
    population: int
    crossover: float
    mutation: float
    generator: torch.Generator

    def fittest(self, distance: Callable[[Tensor], Tensor], generations: int) -> Tensor:
        """The nearest row of the last generation. The nearest half of a full population breeds."""
        genes = self._random_genes(self.population, self.length)
        for _ in range(generations - 1):
            parents = genes[distance(genes).argsort(stable=True)[: self.population // 2]]
            genes = self._mutated(torch.cat([parents, self._children(parents)]))
        return genes[distance(genes).argmin()]

    def _children(self, parents: Tensor) -> Tensor:
        """Some parents swap tails with a random partner, which gives two children."""
        mothers = parents[self._chance(self.crossover, len(parents))]
        fathers = parents[self._below(len(parents), len(mothers))]
        head = torch.arange(self.length) < self._below(self.length, len(mothers), 1)
        return torch.cat([torch.where(head, mothers, fathers), torch.where(head, fathers, mothers)])

    def _mutated(self, genes: Tensor) -> Tensor:
        """Some rows, parents too, change one gene."""
        rows = self._chance(self.mutation, len(genes))[:, None]
        here = torch.arange(self.length) == self._below(self.length, len(genes), 1)
        return torch.where(rows & here, self._random_genes(len(genes), 1), genes)

    def _random_genes(self, *shape: int) -> Tensor:
        return self.alleles[self._below(len(self.alleles), *shape)]

    def _chance(self, share: float, count: int) -> Tensor:
        return torch.rand(count, generator=self.generator) < share

    def _below(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape, generator=self.generator)
