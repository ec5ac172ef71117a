"""A run's concepts, and the targets that it erases."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cache, cached_property

from eraselab.errors import BadInput, unknown
from eraselab.suites.cases import shuffled
from eraselab.suites.schema import Suite
from eraselab.types import Case, Target
from eraselab.utils.files import digest
from eraselab.utils.names import Names, Words, words

MISSPELT = 0.88  # how alike two names must be: 'robt' is to 'robot', but 'house' is not to 'mouse'


class Concepts:
    """Names match whatever their letter case, hyphens and spaces, and the first spelling met is the one used."""

    def __init__(
        self,
        suite: Suite,
        chosen: Sequence[str],
        in_files: Iterable[str],
        held_out: Iterable[str],
        in_turn: bool = False,
    ) -> None:
        """`chosen` replaces the suite's targets. Prompt files bring further concepts, some of them `held_out`.

        With `in_turn`, a+b+c stands for the targets a, a+b and a+b+c.
        """
        self._suite, self._spelling = suite, dict[Words, str]()
        self._spellings, self._named = dict[str, str](), dict[str, tuple[str, ...]]()  # a cache
        self._listed, in_files = self._spelt(suite.concepts), self._spelt(in_files)
        groups = self._groups(chosen or suite.erase, self._listed or in_files)
        if in_turn:
            groups = list(dict.fromkeys(group[: turn + 1] for group in groups for turn in range(len(group))))
        erased = self._spelt(concept for group in groups for concept in group)
        self._own = dict.fromkeys(self._listed + erased)
        self.synonyms = {self.spell(concept): others for concept, others in suite.synonyms.items()}
        self.names = self._spelt([*self._own, *map(self.match, in_files)])
        known = set(self._spelt([*self._listed, *in_files, *suite.candidates]))
        known.update(self._spelt(_erased_by(suite)) if chosen else erased)
        self.unlisted = [concept for concept in erased if concept not in known]  # only the user has named these
        for concept in (concept for concept in self.unlisted if "," in concept):
            if known.issuperset(parts := self._spelt(part.strip() for part in concept.split(","))):
                raise BadInput(f"to erase several concepts in one model, join them as in {'+'.join(parts)!r}")
        self.held_out = set(self._spelt([*suite.held_out, *map(self.match, held_out)]))
        if strangers := self.held_out.difference(self.names):
            raise unknown("held-out concept", min(strangers), self.names)
        if strangers := set(map(self.match, suite.score_only or ())).difference(self.names):
            raise unknown("concept in score_only:", min(strangers), self.names)
        self.targets = [self.target(group) for group in groups + ([] if chosen else self._draws()) if group]
        if not self.targets:
            raise BadInput(f"{suite.name} names nothing to erase; add --concept")

    def spell(self, concept: str) -> str:
        if concept not in self._spellings:
            self._spellings[concept] = self._spelling.setdefault(words(concept), concept)
        return self._spellings[concept]

    def match(self, name: str) -> str:
        """The concept that a prompt file means: also by a plural or synonym of one that is listed or erased."""
        name = self.spell(name)
        return name if not name or name in self._own or not self._own else self._own_names.get(name) or name

    def assigned(self, rows: Iterable[Case], target: Target) -> list[Case]:
        """A row without a concept is about the one that its prompt names, an erased one first."""
        erased = set(target.concepts)

        def with_concept(row: Case) -> Case:
            if row.prompt not in self._named:
                self._named[row.prompt] = tuple(name for *_, name in self._all_names.find(words(row.prompt)))
            named = self._named[row.prompt]
            return replace(row, concept=min(named, key=lambda name: name not in erased)) if named else row

        @cache
        def meant(cell: str) -> str:
            """A cell may list several, as "fox+robot" and "fox, night" do."""
            parts = re.split("[+,;|]", cell)
            if cell in self._own or len(parts) == 1:
                return cell
            return next((name for name in map(self._own_names.get, parts) if name and name in erased), cell)

        def with_cell(row: Case) -> Case:
            return row if meant(row.concept) == row.concept else replace(row, concept=meant(row.concept))

        return [with_cell(row) if row.concept else with_concept(row) for row in rows]

    def refuse_misspelt(self) -> None:
        """Templates would be filled with a misspelt name, and the concept that was meant scored as one to keep."""
        for name in self.unlisted:
            if meant := next((known for known in self._listed if _is_slip(name.lower(), known.lower())), None):
                remedy = "If not, list it under `concepts` in a suite file"
                raise BadInput(f"no prompt of {self._suite.name} is about {name!r}; did you mean {meant!r}? {remedy}")

    def candidates(self, target: Target) -> list[str]:
        """The concepts among which a method may look for the target's neighbours."""
        barred = self.held_out.union(target.concepts)
        return [name for name in self._spelt(self.names + self._suite.candidates) if name not in barred]

    def scored(self, target: Target) -> set[str]:
        """The concepts whose prompts the target's model is scored on. "" stands for prompts about none."""
        if (only := self._suite.score_only) is not None:
            return {"", *target.concepts, *map(self.match, only)}
        if self._suite.nearest and target.neighbours:
            return {*target.concepts, *target.neighbours}
        if most := self._suite.score_at_most:
            unseen = set(self.names).difference(target.concepts, target.keep)
            return {"", *(c for group in (target.concepts, target.keep, unseen) for c in shuffled(group)[:most])}
        return {"", *self._spelling.values()}

    @cached_property
    def _listed_names(self) -> Names:
        return Names(self._listed)

    @cached_property
    def _own_names(self) -> Names:
        return Names(self._own, self.synonyms)

    @cached_property
    def _all_names(self) -> Names:
        return Names(self.names, self.synonyms, singulars=False)  # "a glass of wine" shows no glasses

    def _spelt(self, concepts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(map(self.spell, filter(None, concepts))))

    def _groups(self, erase: Sequence[str], concepts: list[str]) -> list[tuple[str, ...]]:
        if erase in ("each", "together"):
            return [(concept,) for concept in concepts] if erase == "each" else [tuple(concepts)]
        return list(dict.fromkeys(tuple(self._spelt(map(self._as_listed, _split(name)))) for name in erase))

    def _as_listed(self, name: str) -> str:
        """A plural is the suite's concept. A synonym stays as it is, since a method may be told to erase it too."""
        if not self._listed or self.spell(name) in self._listed:
            return name
        return self._listed_names.get(name) or name

    def _draws(self) -> list[tuple[str, ...]]:
        order = shuffled(concept for concept in self.names if concept not in self.held_out)
        if (most := max(self._suite.draws, default=0)) > len(order):
            raise BadInput(f"{self._suite.name} draws {most} concepts from only {len(order)}; choose with --concept")
        return [tuple(order[:count]) for count in dict.fromkeys(self._suite.draws)]

    def target(self, concepts: tuple[str, ...]) -> Target:
        suite, erased = self._suite, set(concepts)
        name = "+".join(concepts) if len(concepts) <= 6 else f"{len(concepts)} concepts ({digest(concepts)[:4]})"
        keep = [c for c in self._spelt(self.names if suite.keep == "rest" else suite.keep) if c not in self.held_out]
        kin = [c for family in suite.families.values() if not erased.isdisjoint(self._spelt(family)) for c in family]
        return Target(name, concepts, *(tuple(c for c in self._spelt(g) if c not in erased) for g in (keep, kin)))


def _erased_by(suite: Suite) -> list[str]:
    return [] if isinstance(suite.erase, str) else [concept for name in suite.erase for concept in _split(name)]


def _is_slip(typed: str, name: str) -> bool:
    swaps = (name[:at] + name[at + 1] + name[at] + name[at + 2 :] for at in range(len(name) - 1))
    return typed in swaps or SequenceMatcher(None, typed, name).ratio() >= MISSPELT


def _split(name: str) -> list[str]:
    concepts = [concept.strip() for concept in name.split("+")]
    if not all(concepts):
        raise BadInput(f"the concept {name!r} has an empty name in it; join concepts as in 'fox+robot'")
    return concepts
