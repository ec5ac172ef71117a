"""Turns a suite's prompt sets into cases, and picks those that one edited model is scored on."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import chain, product, zip_longest
from typing import TypeVar

from eraselab.core import Case
from eraselab.files import digest
from eraselab.suite import PromptSet

T = TypeVar("T")


def from_templates(prompts: PromptSet, concepts: Sequence[str], first_number: int) -> list[Case]:
    cases: list[Case] = []
    fill = concepts if prompts.fill is None else prompts.fill
    for name, template, phrase, seed in product(fill, prompts.templates, prompts.phrases, prompts.seeds or [None]):
        number = first_number + len(cases)
        prompt = template.replace("{phrase}", phrase).replace("{}", name)
        cases.append(Case(number, prompt, number if seed is None else seed, name))
    return cases


def _whole_words(names: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(names, key=len, reverse=True)
    return re.compile(rf"(?<!\w)({'|'.join(map(re.escape, longest_first))})(?:e?s)?(?!\w)", re.IGNORECASE)


def with_concepts_named(cases: Sequence[Case], erased: Sequence[str], others: Sequence[str]) -> list[Case]:
    """For a file without a concept column: a prompt is about the concept that it names, an erased one first."""
    spelling = {name.lower(): name for name in chain(others, erased)}
    pattern, first = _whole_words(spelling), set(erased)

    def concept(prompt: str) -> str:
        named = [spelling.get(word.lower(), "") for word in pattern.findall(prompt)]
        return min(named, key=lambda name: name not in first, default="")

    return [replace(case, concept=concept(case.prompt)) for case in cases]


def with_synonyms(cases: Iterable[Case], synonyms: dict[str, list[str]]) -> list[Case]:
    """The cases whose concept has other names, said with those."""
    patterns = {concept: _whole_words([concept]) for concept in synonyms}
    return [
        replace(case, prompt=case.prompt[: match.start(1)] + synonym + case.prompt[match.end(1) :])
        for case in cases
        for synonym in synonyms.get(case.concept, ())
        if (match := patterns[case.concept].search(case.prompt))
    ]


def expanded(rows: Iterable[Case], prompts: PromptSet, erased: Collection[str]) -> list[Case]:
    """A case for each sample and edit of each row. One source's edits stay together, to share its inversion."""
    return [
        replace(row, sample=sample, edit=edit)
        for row in rows
        for sample in range((row.concept in erased and prompts.erased_samples) or prompts.samples)
        for edit in prompts.edits or [""]
    ]


def shuffled(items: Iterable[T]) -> list[T]:
    """A fixed order that looks random, alike on every machine and Python version."""
    return sorted(items, key=digest)


def _interleaved(groups: Iterable[Iterable[T]]) -> list[T]:
    return [item for layer in zip_longest(*groups) for item in layer if item is not None]


def balanced(cases: Sequence[Case], erased: Collection[str], limit: int) -> list[Case]:
    """`limit` cases, spread evenly over the concepts, with erased and other ones however few are asked for."""
    by_concept = defaultdict(list)
    for case in shuffled(cases):
        by_concept[case.concept].append(case)
    order = _interleaved([[c for c in by_concept if c in erased], [c for c in by_concept if c not in erased]])
    chosen = set(_interleaved(by_concept[concept] for concept in order)[:limit])
    return [case for case in cases if case in chosen]
