"""Turns a suite's prompt sets into cases, and picks those that one edited model is scored on."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from itertools import product, zip_longest
from typing import TypeVar

from eraselab.suites.schema import PromptSet
from eraselab.types import Case, Target
from eraselab.utils.files import digest
from eraselab.utils.names import fill, mentions, plural

T = TypeVar("T")


def from_templates(prompts: PromptSet, concepts: Sequence[str], first_number: int) -> list[Case]:
    cases: list[Case] = []
    seeds: Sequence[int | None] = prompts.seeds or (None,)
    names = concepts if prompts.fill is None else prompts.fill
    for name, template, phrase, seed in product(names, prompts.templates, prompts.phrases, seeds):
        number = first_number + len(cases)
        cases.append(Case(number, _prompt(template, name, phrase), number if seed is None else seed, name))
    return cases


def phrases_by_prompt(sets: Iterable[PromptSet], concepts: Sequence[str]) -> dict[str, str]:
    """For the sets whose phrases the judges look for."""
    return {
        _prompt(template, name, phrase): phrase
        for prompts in sets
        if prompts.judge_phrases
        for name, template, phrase in product(prompts.fill or concepts, prompts.templates, prompts.phrases)
    }


def _prompt(template: str, name: str, phrase: str) -> str:
    return fill(template.replace("{phrase}", phrase), name)


def with_synonyms(cases: Iterable[Case], synonyms: dict[str, list[str]]) -> list[Case]:
    """The cases whose concept has other names, said with those."""
    return [
        replace(case, prompt=case.prompt[: at.start] + (plural(other) if many else other) + case.prompt[at.stop :])
        for case in cases
        for other in synonyms.get(case.concept, ())
        for at, many in mentions(case.concept, case.prompt)[:1]
    ]


def replayed(rows: Iterable[Case], target: Target) -> list[Case]:
    """A row that names no concept is about the target, and one without a plain prompt has the concept's name."""
    named = (replace(row, concept=row.concept or target.concepts[0]) for row in rows)
    return [replace(row, prompt=row.prompt or row.concept) for row in named]


def with_edit_texts(cases: Sequence[Case], texts: Sequence[str], erased: Collection[str]) -> list[Case]:
    """The texts are dealt out over the erased concepts' sources. The other sources keep their edits."""
    sources = shuffled(dict.fromkeys(case.source for case in cases if case.concept in erased))
    dealt = [replace(source, edit=text) for at, source in enumerate(sources) for text in texts[at :: len(sources)]]
    return dealt + [case for case in cases if case.concept not in erased]


def about_nothing(prompts: Sequence[str], samples: int) -> list[Case]:
    return [Case(number, prompt, number, sample=n) for number, prompt in enumerate(prompts) for n in range(samples)]


def expanded(rows: Iterable[Case], prompts: PromptSet, erased: Collection[str]) -> list[Case]:
    """A case for each sample and edit of each row. One source's edits stay together, to share its inversion."""
    images = [replace(row, sample=sample) for row in rows for sample in range(prompts.samples)]
    if prompts.others:
        by_concept = _by_concept(
            sorted(shuffled(images), key=lambda case: case.sample)
        )  # so that every prompt is chosen once before any is chosen twice
        chosen = {case for cases in by_concept.values() for case in cases[: prompts.others]}
        images = [case for case in images if case.concept in erased or case in chosen]
    return [replace(case, edit=edit) for case in images for edit in prompts.edits] if prompts.edits else images


def _by_concept(cases: Iterable[Case]) -> dict[str, list[Case]]:
    return _grouped(cases, lambda case: case.concept)


def _grouped(cases: Iterable[Case], key: Callable[[Case], T]) -> dict[T, list[Case]]:
    groups = defaultdict(list)
    for case in cases:
        groups[key(case)].append(case)
    return groups


def shuffled(items: Iterable[T]) -> list[T]:
    """A fixed order that looks random, alike on every machine and Python version."""
    return sorted(items, key=digest)


def _interleaved(groups: Iterable[Iterable[T]]) -> list[T]:
    return [item for layer in zip_longest(*groups) for item in layer if item is not None]


def _in_proportion(groups: Iterable[Sequence[Case]], salt: str) -> list[Case]:
    """The groups merged so that any beginning holds the same share of each, give or take one case."""
    places = []
    for group in groups:
        offset = int(digest(salt, len(group), group[0])[:8], 16) / 16**8
        places += [((at + offset) / len(group), case) for at, case in enumerate(group)]
    return [case for _, case in sorted(places, key=lambda place: place[0])]


def _queues(cases: Iterable[Case], salt: str) -> dict[str, list[Case]]:
    """Each concept's cases in the order in which every sample takes them, spread over its prompts or sources."""
    queues = {}
    for concept, own in _by_concept(sorted(cases, key=lambda case: digest(salt, case))).items():
        alike = _grouped(own, lambda case: case.source if case.edit else case.prompt)
        queues[concept] = _in_proportion(alike.values(), salt)
    return queues


def _salt(erased: Collection[str]) -> str:
    """Each target has an order of its own. With one for all, a mean over targets would rest on the same few noises."""
    return digest(sorted(erased))


def sides_in_order(cases: Iterable[Case], erased: Collection[str]) -> tuple[list[Case], list[Case]]:
    """The erased concepts' cases and the rest. Any beginning of either has its concepts in the suite's proportions."""
    salt = _salt(erased)
    queues = _queues(cases, salt).items()
    ours, rest = ([queue for concept, queue in queues if (concept in erased) == side] for side in (True, False))
    return _in_proportion(ours, salt + "side"), _in_proportion(rest, salt + "side")


def balanced(cases: Sequence[Case], erased: Collection[str], limit: int) -> list[Case]:
    """`limit` cases, spread evenly over the concepts, but at least a third for the erased, if they have so many.

    A larger limit picks all of these and more. They keep the suite's order, so a source's edits share its inversion.
    """
    by_concept = _queues(cases, _salt(erased))
    order = _interleaved([[c for c in by_concept if c in erased], [c for c in by_concept if c not in erased]])
    evenly = _interleaved(by_concept[concept] for concept in order)
    first = [case for case in evenly if case.concept in erased][: math.ceil(limit / 3)]
    chosen = set(list(dict.fromkeys(first + evenly))[:limit])
    return [case for case in cases if case in chosen]
