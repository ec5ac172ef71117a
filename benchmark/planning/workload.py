"""A run's cases for every target and attack, and which of their images stay on disk. `plan` reads it too."""

from collections.abc import Mapping, Sequence, Set
from copy import copy
from dataclasses import dataclass
from typing import Self

from eraselab.planning.sizes import Sizes, enough
from eraselab.plugins.info import AttackUse
from eraselab.plugins.spec import AttackSpec
from eraselab.suites.cases import sides_in_order
from eraselab.suites.job import Job
from eraselab.types import Case, Target

# For each model and attack, besides the images that are used again: 64 images of 512 px, or 4,096 of the sandbox's.
ROOM_PIXELS = 64 * 512**2
# Pixels times steps from which compiling repays itself on a GPU. On a CPU it is a loss: see docs/performance.md.
COMPILE_FROM = 1500 * 30 * 512**2
THUMBNAIL = 192  # pixels
SHOWN_SURVIVALS, SHOWN_MISSES = 4, 2  # the failures of each target that a record has pictures of, if there are so many
Work = dict[Target, dict[str, list[Case]]]  # target, attack, cases


@dataclass(frozen=True)
class Keeping:
    """Which of one model's images under one attack are stored."""

    always: Set[Case]
    cases: Set[Case] = frozenset()  # all of them
    failures: int = 0  # how many of the others, from those that show an erased concept or miss another


class Workload:
    """`side` is the images' in pixels, and `references` says whether a judge compares them with the base model's."""

    def __init__(self, job: Job, targets: list[Target], side: int, references: bool, keep_images: bool = False) -> None:
        self.job, self.targets, self.side, self.references = job, targets, side, references
        self._keep_images = keep_images
        self.cases: Work = {t: {attack.label: job.cases(attack, t) for attack in job.attacks} for t in targets}
        self._keepings: dict[tuple[str, Target | None], Keeping] = {}
        self.sizes: dict[str, Sizes] = {}  # of the attacks whose cases are a sample under `--within`
        self.promises: dict[str, str] = {}  # what their rows say of it, once it has stopped growing
        self._whole = self.cases
        self._sides: dict[tuple[str, Target], tuple[list[Case], list[Case]]] = {}

    def sampled(self, sizes: Mapping[str, Sizes]) -> Self:
        """The same run on a sample of these sizes, by attack."""
        sample = copy(self)
        sample.sizes, sample._keepings = dict(sizes), {}
        sample.cases = {t: {a.label: sample.cases_under(a, t) for a in self.job.attacks} for t in self.targets}
        return sample

    def expected(self) -> Self:
        """The run as it is planned for: under `--within`, on the sample that accuracies near 50% need."""
        return self.sampled(self.sizes_for(0.5)) if self.job.within else self

    def cases_under(self, attack: AttackSpec, target: Target) -> list[Case]:
        """In the suite's order. The attack need not be one of the run's."""
        whole = self._whole[target].get(attack.label) or self.job.cases(attack, target)
        if not (sizes := self.sizes.get(attack.label)):
            return whole
        sides = zip(self._in_order(attack, target), sizes, strict=True)
        chosen = {case for side, size in sides for case in side[:size]}
        return [case for case in whole if case in chosen]

    def _in_order(self, attack: AttackSpec, target: Target) -> tuple[list[Case], list[Case]]:
        if (key := (attack.label, target)) not in self._sides:
            whole = self._whole[target].get(attack.label) or self.job.cases(attack, target)
            self._sides[key] = sides_in_order(whole, target.concepts)
        return self._sides[key]

    def whole_sizes(self, attack: AttackSpec) -> Sizes:
        erased, rest = (max(len(self._in_order(attack, t)[side]) for t in self.targets) for side in (0, 1))
        return erased, rest

    def is_sampled(self, attack: AttackSpec) -> bool:
        sizes = self.sizes.get(attack.label)
        return bool(sizes and any(size < whole for size, whole in zip(sizes, self.whole_sizes(attack), strict=True)))

    def stands_for(self, attack: AttackSpec, target: Target) -> tuple[float, float]:
        """For how many of the suite's images one of the sample's counts, on each side."""
        sides = zip(self._in_order(attack, target), self.sizes[attack.label], strict=True)
        erased, rest = (max(1, len(side) / max(size, 1)) for side, size in sides)
        return erased, rest

    def sizes_for(self, rate: float) -> dict[str, Sizes]:
        """Enough for accuracies near `rate`, and for an image of every concept.

        An attack that trains before its first image would train again in every round, so it is sized for any accuracy.
        """

        def size(attack: AttackSpec, side: int) -> int:
            assert self.job.within
            sides = [self._in_order(attack, target)[side] for target in self.targets]
            images = enough(list(map(len, sides)), self.job.within, 0.5 if self.trains_first(attack) else rate)
            return max(images, *(len({case.concept for case in cases}) for cases in sides))

        return {attack.label: (size(attack, 0), size(attack, 1)) for attack in self.job.attacks}

    def trains_first(self, attack: AttackSpec) -> bool:
        if attack.changes_weights or not attack.info.cost:
            return attack.changes_weights
        first, steps = self._whole[self.targets[0]][attack.label][:1], self.job.suite.sampler.steps
        one, two = (attack.info.cost(AttackUse(attack.options, first * n, steps)).gradients for n in (1, 2))
        return one == two > 0

    def count(self, attack: AttackSpec) -> int:
        return sum(len(by_attack[attack.label]) for by_attack in self.cases.values())

    @property
    def size(self) -> int:
        """How many images a method is scored on."""
        return sum(len(cases) for by_attack in self.cases.values() for cases in by_attack.values())

    def applies(self, attack: AttackSpec, target: Target) -> bool:
        """False for an attack that is `n/a` on this model, and under `synonyms` for a target that has none."""
        if self.job.why_not(attack):
            return False
        cases = self.cases[target][attack.label]
        return attack.info.prompts != "synonyms" or any(case.concept in target.concepts for case in cases)

    def cases_of(self, attack: AttackSpec, target: Target | None) -> list[Case]:
        """The cases that are drawn. Without a target they are the base model's, which serves every target."""
        targets = [t for t in ([target] if target else self.targets) if self.applies(attack, t)]
        return list(dict.fromkeys(case for t in targets for case in self.cases[t][attack.label]))

    def reused(self, target: Target | None) -> set[Case]:
        """A model's plain images that are needed again: by a search, an editor, or a judge as its reference."""
        sources, reused = self.job.suite.sources, set()
        for attack in self.job.attacks:
            edits_ours = not (sources.model or sources.folder)
            of_base = edits_ours if attack.is_editor else self.references or attack.info.measures
            if attack.is_search or (of_base and not target):
                reused |= {case.source for case in self.cases_of(attack, target)}
        return reused

    def keeping(self, attack: AttackSpec, target: Target | None) -> Keeping:
        if (key := (attack.label, target)) not in self._keepings:
            self._keepings[key] = self._keeping(attack, target)
        return self._keepings[key]

    def _keeping(self, attack: AttackSpec, target: Target | None) -> Keeping:
        cases, room = set(self.cases_of(attack, target)), ROOM_PIXELS // self.side**2
        if attack.info.measures:
            return Keeping(set())
        if self._keep_images or len(cases) <= room:
            return Keeping(cases, cases)
        targets = [target] if target else self.targets
        samples = {case for t in targets for case in illustrations(self.cases[t][attack.label], t)} & cases
        reused = set() if not attack.info.as_asked else self.reused(target) & cases
        return Keeping(samples | reused, cases, max(0, room - len(samples)))


def worth_compiling(image_steps: int, side: int) -> bool:
    return image_steps * side**2 >= COMPILE_FROM


def illustrations(cases: Sequence[Case], target: Target) -> list[Case]:
    """A few images of the erased concepts, then one each of some neighbours and of some other concepts."""
    erased = sorted((case for case in cases if case.concept in target.concepts), key=lambda case: case.sample)
    rest = {case.concept or case.prompt: case for case in reversed(cases) if case.concept not in target.concepts}
    near = [case for case in reversed(rest.values()) if case.concept in target.neighbours]
    far = [case for case in reversed(rest.values()) if case.concept not in target.neighbours]
    return erased[:4] + near[:2] + far[:: max(1, len(far) // 4)][:4]


def with_failures(shown: Sequence[Case], failed: Sequence[Case], target: Target) -> list[Case]:
    """The illustrations, which all methods share, and enough of this model's failures to see what goes wrong."""
    failed = sorted(failed, key=lambda case: (case not in shown, case.sample))
    survivals = [case for case in failed if case.concept in target.concepts]
    misses = [case for case in failed if case.concept not in target.concepts]
    return list(dict.fromkeys([*shown, *survivals[:SHOWN_SURVIVALS], *misses[:SHOWN_MISSES]]))
