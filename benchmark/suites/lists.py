"""A suite's named lists, which stand wherever it says "@NAME". Each is read, or downloaded, only if it is used."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from eraselab.errors import unknown
from eraselab.plugins.spec import MethodSpec
from eraselab.suites.prompt_files import read_prompts
from eraselab.suites.schema import NameList, PromptSet, Suite
from eraselab.utils.downloads import PublicFile

SUITE_KEYS = ("concepts", "erase", "keep", "held_out", "candidates", "score_only")
SET_KEYS = ("fill", "phrases")
CANDIDATES = "@candidates"  # in a method's option: the suite's concepts and candidates


def local_file(source: PromptSet | NameList) -> Path:
    assert source.file
    return PublicFile(source.file, source.sha256).fetch() if source.sha256 else Path(source.file)


def entries(suite: Suite, mention: str) -> list[str]:
    """The list that "@NAME" stands for, without repeats."""
    if not (found := _mentions(suite)[mention]).file:
        return found.names
    rows = read_prompts(local_file(found), {"prompt": found.column} if found.column else None).cases
    return list(dict.fromkeys(filter(None, (row.prompt.removeprefix(found.prefix) for row in rows))))


def with_lists(suite: Suite) -> Suite:
    """The suite with the lists written out among its concepts and in its prompt sets."""

    def written_out(table: Suite | PromptSet, keys: Iterable[str]) -> dict[str, Any]:
        return {
            key: [name for item in items for name in (entries(suite, item) if item in known else [item])]
            for key in keys
            if isinstance(items := getattr(table, key), list)
        }

    known = _mentions(suite)
    sets = {
        key: [prompts.model_copy(update=written_out(prompts, SET_KEYS)) for prompts in getattr(suite, key)]
        for key in ("generation", "editing")
    }
    return suite.model_copy(update=written_out(suite, SUITE_KEYS) | sets)


def list_options(suite: Suite, method: MethodSpec) -> dict[str, str]:
    """The options that name a list. To a user's method, an unknown name may mean something else."""
    known = {CANDIDATES, *_mentions(suite)}
    mentions = {option: value for option, value in method.given.items() if isinstance(value, str) and value[:1] == "@"}
    if method.is_built_in and (strangers := set(mentions.values()) - known):
        raise unknown("list", min(strangers), known)
    return {option: value for option, value in mentions.items() if value in known}


def lists_used(suite: Suite, methods: Iterable[MethodSpec]) -> list[NameList]:
    """By a suite as it was read, and by these methods."""
    said = [getattr(suite, key) for key in SUITE_KEYS]
    said += [getattr(prompts, key) for prompts in suite.generation + suite.editing for key in SET_KEYS]
    mentions = {item for items in said if isinstance(items, list) for item in items}
    mentions.update(mention for method in methods for mention in list_options(suite, method).values())
    return [found for mention, found in _mentions(suite).items() if mention in mentions]


def _mentions(suite: Suite) -> dict[str, NameList]:
    return {f"@{name}": found for name, found in suite.lists.items()}
