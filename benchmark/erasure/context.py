"""What a method gets when it takes `ctx`."""

from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Self

import torch
from torch import Tensor

from eraselab.engine.engine import Engine, finite
from eraselab.engine.load import Pipeline
from eraselab.engine.noise import private_cases
from eraselab.engine.sampling import Steer
from eraselab.engine.weights import Weights, changed_weights, weights_digest, weights_of
from eraselab.erasure.model_host import ModelHost
from eraselab.erasure.neighbourhood import rank_neighbours
from eraselab.erasure.shared_work import SharedWork, new_memory
from eraselab.plugins.training import Training
from eraselab.suites.job import Job
from eraselab.suites.schema import Neighbourhood
from eraselab.types import Pixels, Target


@dataclass(frozen=True)
class Brief:
    """All that a suite tells a method about one target."""

    concepts: list[str]
    seed: int
    keep: list[str]
    candidates: list[str]
    shares: dict[str, dict[str, float]]
    neighbourhood: Neighbourhood
    kin: list[str]  # the target's neighbours according to the suite
    synonyms: Sequence[str] = ()  # the concepts' other names, which only attacks hear of

    @classmethod
    def of(cls, job: Job, target: Target, seed: int = 0) -> Self:
        return cls(
            concepts=list(target.concepts),
            seed=seed,
            keep=list(target.keep),
            candidates=job.concepts.candidates(target),
            shares={concept: job.shares(concept) for concept in target.concepts if job.shares(concept)},
            neighbourhood=job.suite.neighbourhood,
            kin=list(target.neighbours),
        )


@dataclass
class Context:
    """What the harness offers a method that has an argument called `ctx`.

    Attributes:
        seed: The method's. The global random generators are seeded with it.
        keep: The concepts that the suite asks methods to preserve.
        candidates: Where to look for neighbours; never the held-out concepts.
        shares: In a bias suite, each concept's attributes with the shares that they should have.
        steer: Set it to a function of `(step, unconditional, conditional)` to act on every prediction in sampling.

    Example:
        >>> def erase(pipe, concepts, ctx):  # a negative prompt
        ...     ctx.steer = lambda step, unconditional, conditional: (step.predict(concepts[0])[0], conditional)
        ...     return pipe
    """

    brief: Brief
    _judge: Callable[[str], Any]
    _host: ModelHost
    earlier: Weights = field(default_factory=dict)  # those that earlier turns changed, when erasing in turn
    training: Training = field(default_factory=Training)  # the suite's `[training]` table
    steer: Steer | None = None  # set it to act during sampling
    preserved: set[str] = field(default_factory=set)
    judges_used: dict[str, str] = field(default_factory=dict)  # name: identity
    trained: Weights = field(default_factory=dict)  # what `Trainer.fit_once` leaves for the store...
    trained_before: Weights = field(default_factory=dict)  # ...and gets from it, if this very edit was made before
    low_rank: dict[Tensor, tuple[Tensor, Tensor]] = field(default_factory=dict)  # weight: the factors merged into it
    remarks: list[str] = field(default_factory=list)  # for the note on a built-in method's row
    shares_work: bool = False  # true for a built-in method, whose original model is known by its weights alone

    def __post_init__(self) -> None:
        brief = deepcopy(self.brief)  # a method may change what it is given
        self.concepts, self.seed, self.keep = brief.concepts, brief.seed, brief.keep
        self.candidates, self.shares = brief.candidates, brief.shares

    def judge(self, name: str) -> Any:
        """A judge by name, with the suite's settings."""
        self.judges_used[name] = (judge := self._judge(name)).identity
        return judge

    def neighbours(self, concept: str) -> dict[str, float]:
        """The candidates with their likeness to a concept, nearest first."""
        clip = self.judge(self.brief.neighbourhood.clip)
        return rank_neighbours(self._host, clip, self.brief.neighbourhood, concept, self.candidates)

    @property
    def model_name(self) -> str:
        """The base model's hub id or path."""
        return self._host.name

    @property
    def device(self) -> torch.device:
        """Where the model's network is."""
        return self._host.device

    @property
    def working_dtype(self) -> torch.dtype:
        """The precision of a method's pipeline: float32, or bfloat16 if a large family is run in that."""
        return self._host.working_dtype

    @property
    def size(self) -> int:
        """The side of the suite's images in pixels."""
        return self._host.size

    def preserve(self, concepts: Iterable[str]) -> list[str]:
        """Declare concepts that the method trains to keep, so that their retention is reported apart."""
        concepts = list(concepts)
        self.preserved.update(concepts)
        return concepts

    def nearest(self, concepts: Sequence[str], count: int) -> list[str]:
        """The `count` nearest candidates of each concept."""
        if count >= len(self.candidates):
            return self.candidates
        found = [name for concept in concepts for name in list(self.neighbours(concept))[:count]]
        return list(dict.fromkeys(found))

    @torch.no_grad()
    def engine(self, pipe: Pipeline, expect: int = 0) -> Engine:
        """The harness's fast engine with the pipeline's present weights, about to run `expect` image-steps."""
        self._host.expect(expect)
        names = weights_of(self._host.original)
        return self._host.engine_with((name, attrgetter(name)(pipe)) for name in names)

    def make_room(self) -> None:
        """Take the harness's engine off the card, until it is next asked for."""
        self._host.make_room()

    def generate(self, pipe: Pipeline, prompts: Sequence[str], seed: object = 0) -> list[Pixels]:
        """An image for each prompt from the pipeline's present weights, on noise that no suite scores."""

        def draw() -> list[Pixels]:
            engine = self.engine(pipe, len(prompts) * self._host.engine.sampler.steps)
            return finite(engine.draw(Engine.generate, private_cases(prompts, self.seed, seed)))

        return list(self.shared_work(pipe).once(draw, "images", list(prompts), self.seed, seed))

    def shared_work(self, pipe: Pipeline) -> SharedWork:
        """For the pipeline's present weights. Comparing them would take a GPU longer than much of the work does."""
        if not self.shares_work or self.device.type != "cpu":
            return SharedWork()
        memory = self._host.memory.setdefault("shared work", new_memory())
        return SharedWork(memory, weights_digest(changed_weights(pipe, self._host.weights)))
