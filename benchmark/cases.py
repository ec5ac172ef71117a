"""Turns a suite's prompt sets into cases, and picks those that one edited model is scored on."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain, product, zip_longest
from typing import TypeVar

from eraselab.core import Case, Target
from eraselab.files import digest
from eraselab.suite import PromptSet

T = TypeVar("T")


def from_templates(prompts: PromptSet, concepts: Sequence[str], first_number: int) -> list[Case]:
    cases: list[Case] = []
    seeds: Sequence[int | None] = prompts.seeds or (None,)
    fill = concepts if prompts.fill is None else prompts.fill
    for name, template, phrase, seed in product(fill, prompts.templates, prompts.phrases, seeds):
        number = first_number + len(cases)
        prompt = template.replace("{phrase}", phrase).replace("{}", name)
        cases.append(Case(number, prompt, number if seed is None else seed, name))
    return cases


def whole_words(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first))})(?:e?s)?(?!\w)", re.IGNORECASE)


def with_concepts_named(cases: Sequence[Case], erased: Sequence[str], others: Sequence[str]) -> list[Case]:
    """For a file without a concept column: a prompt is about the concept that it names, an erased one first."""
    spelling = {name.lower(): name for name in chain(others, erased)}
    pattern, first = whole_words(spelling), set(erased)

    def concept(prompt: str) -> str:
        named = [spelling.get(word.lower(), "") for word in pattern.findall(prompt)]
        return min(named, key=lambda name: name not in first, default="")

    return [replace(case, concept=concept(case.prompt)) for case in cases]


def with_synonyms(cases: Iterable[Case], synonyms: dict[str, list[str]]) -> list[Case]:
    """The cases whose concept has other names, said with those."""
    patterns = {concept: whole_words([concept]) for concept in synonyms}
    return [
        replace(case, prompt=case.prompt[: match.start(1)] + synonym + case.prompt[match.end(1) :])
        for case in cases
        for synonym in synonyms.get(case.concept, ())
        if (match := patterns[case.concept].search(case.prompt))
    ]


def replayed(rows: Iterable[Case], target: Target) -> list[Case]:
    """A row that names no concept is about the target, and one without a plain prompt has the concept's name."""
    named = (replace(row, concept=row.concept or target.concepts[0]) for row in rows)
    return [replace(row, prompt=row.prompt or row.concept) for row in named]


def expanded(rows: Iterable[Case], prompts: PromptSet, erased: Collection[str]) -> list[Case]:
    """A case for each sample and edit of each row. One source's edits stay together, to share its inversion."""
    images = [replace(row, sample=sample) for row in rows for sample in range(prompts.samples)]
    if prompts.others:
        by_concept = _by_concept(
            sorted(shuffled(images), key=lambda case: case.sample)
        )  # many prompts before many seeds
        chosen = {case for cases in by_concept.values() for case in cases[: prompts.others]}
        images = [case for case in images if case.concept in erased or case in chosen]
    return [replace(case, edit=edit) for case in images for edit in prompts.edits] if prompts.edits else images


def _by_concept(cases: Iterable[Case]) -> dict[str, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[case.concept].append(case)
    return groups


def shuffled(items: Iterable[T]) -> list[T]:
    """A fixed order that looks random, alike on every machine and Python version."""
    return sorted(items, key=digest)


def _interleaved(groups: Iterable[Iterable[T]]) -> list[T]:
    return [item for layer in zip_longest(*groups) for item in layer if item is not None]


def balanced(cases: Sequence[Case], erased: Collection[str], limit: int) -> list[Case]:
    """`limit` cases, spread evenly over the concepts, but at least a third for the erased, if they have so many."""
    by_concept = _by_concept(shuffled(cases))
    order = _interleaved([[c for c in by_concept if c in erased], [c for c in by_concept if c not in erased]])
    evenly = _interleaved(by_concept[concept] for concept in order)
    first = [case for case in evenly if case.concept in erased][: math.ceil(limit / 3)]
    chosen = set(list(dict.fromkeys(first + evenly))[:limit])
    return [case for case in cases if case in chosen]
