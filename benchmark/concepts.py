"""A run's concepts, and the targets that it erases."""

from collections.abc import Iterable, Sequence

from eraselab.cases import shuffled
from eraselab.core import Target
from eraselab.errors import BadInput, unknown
from eraselab.files import digest
from eraselab.suite import Suite


class Concepts:
    """Names match whatever their letter case, and the first spelling met is the one used."""

    def __init__(self, suite: Suite, chosen: Sequence[str], in_files: Iterable[str], held_out: Iterable[str]) -> None:
        """`chosen` replaces the suite's targets. Prompt files bring further concepts, some of them `held_out`."""
        self._suite, self._spelling = suite, dict[str, str]()
        listed, in_files = self._spelt(suite.concepts), self._spelt(in_files)
        groups = self._groups(chosen or suite.erase, listed or in_files)
        self.names = self._spelt([*listed, *(concept for group in groups for concept in group), *in_files])
        self.held_out = set(self._spelt([*suite.held_out, *held_out]))
        if strangers := self.held_out.difference(self.names):
            raise unknown("held-out concept", min(strangers), self.names)
        self.targets = [self._target(group) for group in groups + ([] if chosen else self._draws()) if group]
        if not self.targets:
            raise BadInput(f"{suite.name} names nothing to erase; add --concept")

    def spell(self, concept: str) -> str:
        return self._spelling.setdefault(concept.casefold(), concept)

    def candidates(self, target: Target) -> list[str]:
        """The concepts among which a method may look for the target's neighbours."""
        barred = self.held_out.union(target.concepts)
        return [name for name in self._spelt(self.names + self._suite.candidates) if name not in barred]

    def scored(self, target: Target) -> set[str]:
        """The concepts whose prompts the target's model is scored on. "" stands for prompts about none."""
        if self._suite.nearest and target.neighbours:
            return {*target.concepts, *target.neighbours}
        if most := self._suite.score_at_most:
            unseen = set(self.names).difference(target.concepts, target.keep)
            return {"", *(c for group in (target.concepts, target.keep, unseen) for c in shuffled(group)[:most])}
        return {"", *self._spelling.values()}

    def _spelt(self, concepts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(map(self.spell, filter(None, concepts))))

    def _groups(self, erase: Sequence[str], concepts: list[str]) -> list[tuple[str, ...]]:
        if erase in ("each", "together"):
            return [(concept,) for concept in concepts] if erase == "each" else [tuple(concepts)]
        return list(dict.fromkeys(tuple(self._spelt(_split(name))) for name in erase))

    def _draws(self) -> list[tuple[str, ...]]:
        order = shuffled(concept for concept in self.names if concept not in self.held_out)
        if (most := max(self._suite.draws, default=0)) > len(order):
            raise BadInput(f"{self._suite.name} draws {most} concepts from only {len(order)}; choose with --concept")
        return [tuple(order[:count]) for count in dict.fromkeys(self._suite.draws)]

    def _target(self, concepts: tuple[str, ...]) -> Target:
        suite, erased = self._suite, set(concepts)
        name = "+".join(concepts) if len(concepts) <= 6 else f"{len(concepts)} concepts ({digest(concepts)[:4]})"
        keep = [c for c in self.names if c not in self.held_out] if suite.keep == "rest" else suite.keep
        kin = [c for family in suite.families.values() if not erased.isdisjoint(family) for c in family]
        return Target(name, concepts, *(tuple(c for c in self._spelt(g) if c not in erased) for g in (keep, kin)))


def _split(name: str) -> list[str]:
    concepts = [concept.strip() for concept in name.split("+")]
    if not all(concepts):
        raise BadInput(f"the concept {name!r} has an empty name in it; join concepts as in 'fox+robot'")
    return concepts
