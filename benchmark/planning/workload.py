"""A run's cases for every target and attack, and which of their images stay on disk. `plan` reads it too."""

from collections.abc import Collection, Sequence, Set
from dataclasses import dataclass

from eraselab.plugins.spec import AttackSpec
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
    failures: int = 0  # how many of the others, from those that show an `erased` concept or miss another
    erased: Collection[str] = ()


class Workload:
    """`side` is the images' in pixels, and `references` says whether a judge compares them with the base model's."""

    def __init__(self, job: Job, targets: list[Target], side: int, references: bool, keep_images: bool = False) -> None:
        self.job, self.targets, self.side, self.references = job, targets, side, references
        self._keep_images = keep_images
        self.cases: Work = {t: {attack.label: job.cases(attack, t) for attack in job.attacks} for t in targets}
        self._keepings: dict[tuple[str, Target | None], Keeping] = {}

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
        erased = [concept for concept in target.concepts if not self.job.shares(concept)] if target else []
        return Keeping(samples | reused, cases, max(0, room - len(samples)), erased)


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
