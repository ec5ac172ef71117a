"""A job is a suite with the user's options applied and checked. Building one loads no model."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from eraselab import sensitive
from eraselab.cases import balanced, expanded, from_templates, replayed, shuffled, with_concepts_named, with_synonyms
from eraselab.core import Case, Target
from eraselab.downloads import fetch
from eraselab.errors import BadInput, unknown
from eraselab.files import digest, file_digest
from eraselab.folders import ImageFolder
from eraselab.judges.class_names import ClassNames
from eraselab.prompt_files import read_prompts
from eraselab.registry import BUILT_IN, EDITING_ATTACKS, SEARCH_ATTACKS, Choice, Kind, locations
from eraselab.suite import PromptSet, Suite

MAX_CASES = 5_000_000
_THRESHOLD = "nudenet", "threshold"
Wanted = str | Callable[..., Any]
Rows = list[tuple[PromptSet, list[Case]]]


class Job:
    def __init__(self, suite: Suite, prompts: Sequence[Path] = (), limit: int | None = None, **wanted: Sequence[Any]):
        """`wanted` may hold methods, attacks, judges and concepts, each of which replaces the suite's."""
        if limit is not None and limit < 1:
            raise BadInput(f"the limit must be at least 1, not {limit}")
        self.suite, self.limit = suite, limit
        methods = self._choose("method", ["none", *(wanted.get("methods") or suite.methods)])
        self.methods = [replace(method, training=suite.training) for method in methods]
        self.attacks = self._choose("attack", wanted.get("attacks") or suite.attacks)

        generation = _with_files(suite.generation, prompts)
        files = {s.file: read_prompts(_local(s)) for s in generation + suite.editing if s.file}
        self._files = {name: file.cases for name, file in files.items()}
        self._spelling: dict[str, str] = {}  # concepts match whatever their letter case; the first spelling is used
        judges = wanted.get("judges") or suite.judges
        listed = self._spelt(self._classes(judges) or suite.concepts)
        in_files = self._spelt(case.concept for file in files.values() for case in file.cases if case.concept)
        groups = self._groups(wanted.get("concepts") or suite.erase, listed or in_files)
        self._erased = [concept for group in groups for concept in group]
        self.concepts = self._spelt([*listed, *self._erased, *in_files])
        held_out = (case.concept for s in generation if s.held_out and s.file for case in self._files[s.file])
        self.held_out = set(self._spelt([*suite.held_out, *held_out]))
        self.targets = [self._target(group) for group in groups + ([] if wanted.get("concepts") else self._draws())]
        self.judges = self._choose("judge", judges)
        if not self.targets:
            raise BadInput(f"{suite.name} names nothing to erase; add --concept")
        if not (self.attacks and self.judges):
            raise BadInput(f"{suite.name} needs at least one attack and one judge")

        self.sensitive = (
            suite.sensitive
            or any(attack.name == "replay" for attack in self.attacks)
            or any(judge.name == "nudenet" for judge in self.judges)
            or any(not sensitive.HEADINGS.isdisjoint(file.headings) for file in files.values())
            or (sensitive.names_sensitive_concept(self._erased) and any(s.about is None for s in generation))
        )
        self.dropped_rows = 0
        self._generation = self._rows(generation)
        self._editing = self._rows(self._editing_sets(generation if prompts else []))
        self._replays = {a.label: self._replay_rows(a) for a in self.attacks if a.name == "replay"}
        for attack in self.attacks:
            if not (self._editing if attack.name in EDITING_ATTACKS else self._generation):
                table = "editing" if attack.name in EDITING_ATTACKS else "generation"
                raise BadInput(f"the attack {attack.name} needs [[{table}]] prompts, and {suite.name} has none")

    def check(self) -> None:
        """Import every method, attack and judge, and check its options and paths."""
        for choice in (*self.methods, *self.attacks, *self.judges):
            function, options = choice.loaded
            for target in (
                self.targets
                if options.get("path") and choice.kind == "method" and choice.name in BUILT_IN["method"]
                else ()
            ):
                if function is ImageFolder:
                    ImageFolder(**options, concepts=target.concepts)
                else:
                    resolve_name("eraselab.methods.checkpoint:resolve")(options["path"], list(target.concepts))

    def judge(self, wanted: Wanted) -> Choice:
        choice = Choice.parse("judge", wanted, self.suite.judge)
        if choice.given.get("zero_shot") == "concepts":
            choice.given["zero_shot"] = self.concepts
        return choice

    def judge_key(self, label: str) -> object:
        """A judge's code and options, which its scores depend on. NudeNet's threshold is applied later."""
        (choice,) = (judge for judge in self.judges if judge.label == label)
        options = {name: value for name, value in choice.loaded[1].items() if (choice.name, name) != _THRESHOLD}
        return choice.source(), options

    @property
    def threshold(self) -> float:
        return float(next(judge.loaded[1]["threshold"] for judge in self.judges if judge.name == "nudenet"))

    def scored_concepts(self) -> list[str]:
        rows = (row for _, rows in self._generation + self._editing for row in rows)
        return [concept for concept in dict.fromkeys(row.concept for row in rows) if concept]

    @staticmethod
    def is_local(model: str) -> bool:
        return model == "sandbox" or bool(model and Path(model).expanduser().exists())

    def cases(self, attack: Choice, target: Target) -> list[Case]:
        """The images that the model which erases `target` is scored on."""
        erased, scored = set(target.concepts), self._scored_concepts(target)
        cases = [
            case
            for prompts, rows in (self._editing if attack.name in EDITING_ATTACKS else self._generation)
            for case in expanded((row for row in rows if scored is None or row.concept in scored), prompts, erased)
        ]
        if attack.name == "replay":
            cases = replayed(self._replays[attack.label], target)
        if attack.name in SEARCH_ATTACKS:
            cases = [case for case in cases if case.concept in erased]
        if attack.name == "synonyms":
            cases = with_synonyms(cases, self.suite.synonyms)
        return balanced(cases, erased, self.limit) if self.limit else cases

    def candidates(self, target: Target) -> list[str]:
        """The concepts among which a method may look for the target's neighbours."""
        barred = self.held_out.union(target.concepts)
        return [name for name in self._spelt(self.concepts + self.suite.candidates) if name not in barred]

    def shares(self, concept: str) -> dict[str, float]:
        """In a bias suite, the share of the concept's images that each attribute should have."""
        return self.suite.shares.get(concept) or self.suite.shares.get("*", {})

    def _choose(self, kind: Kind, wanted: Iterable[Wanted]) -> list[Choice]:
        settings = getattr(self.suite, kind)
        for name in settings:
            if ".py" not in name and name.partition(":")[0] not in locations(kind):
                raise unknown(f"{kind} in the settings of {self.suite.name}:", name, locations(kind))
        chosen: dict[str, Choice] = {}
        for choice in (self.judge(item) if kind == "judge" else Choice.parse(kind, item, settings) for item in wanted):
            if chosen.setdefault(choice.label, choice) != choice:
                raise BadInput(f"two different {kind}s are both called {choice.label}")
        return list(chosen.values())

    def _spell(self, concept: str) -> str:
        return self._spelling.setdefault(concept.casefold(), concept)

    def _spelt(self, concepts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(map(self._spell, concepts)))

    def _classes(self, judges: Iterable[Wanted]) -> list[str]:
        """A fine-grained suite takes its concepts from a classifier's class list, if the user names one."""
        lists = (Choice.parse("judge", judge, self.suite.judge).given.get("classes") for judge in judges)
        path = next(filter(None, lists), None) if self.suite.nearest else None
        return [label.replace("_", " ") for label in ClassNames.read(Path(path).expanduser()).labels] if path else []

    def _groups(self, erase: Sequence[str], concepts: list[str]) -> list[tuple[str, ...]]:
        if erase in ("each", "together"):
            return [(concept,) for concept in concepts] if erase == "each" else [tuple(concepts)]
        return list(dict.fromkeys(tuple(self._spelt(_split(name))) for name in erase))

    def _draws(self) -> list[tuple[str, ...]]:
        order = shuffled(concept for concept in self.concepts if concept not in self.held_out)
        if (most := max(self.suite.draws, default=0)) > len(order):
            raise BadInput(f"{self.suite.name} draws {most} concepts from only {len(order)}; choose with --concept")
        return [tuple(order[:count]) for count in dict.fromkeys(self.suite.draws)]

    def _target(self, concepts: tuple[str, ...]) -> Target:
        suite, erased = self.suite, set(concepts)
        name = "+".join(concepts) if len(concepts) <= 6 else f"{len(concepts)} concepts ({digest(concepts)[:4]})"
        keep = [c for c in self.concepts if c not in self.held_out] if suite.keep == "rest" else suite.keep
        kin = [c for family in suite.families.values() if not erased.isdisjoint(family) for c in family]
        return Target(name, concepts, *(tuple(c for c in self._spelt(g) if c not in erased) for g in (keep, kin)))

    def _scored_concepts(self, target: Target) -> set[str] | None:
        if self.suite.nearest and target.neighbours:
            return {*target.concepts, *target.neighbours}
        if most := self.suite.score_at_most:
            unseen = set(self.concepts).difference(target.concepts, target.keep)
            return {"", *(c for group in (target.concepts, target.keep, unseen) for c in shuffled(group)[:most])}
        return None

    def _editing_sets(self, users: list[PromptSet]) -> list[PromptSet]:
        """The user's prompts also make the editing sources, except in a sensitive run."""
        sets = self.suite.editing
        if self.sensitive and (self.suite.sources.folder or any(s.file for s in sets)):
            raise BadInput("a sensitive run edits only images drawn from its suite's templates, never from a folder")
        if users and sets and not self.sensitive:
            return [s.model_copy(update={"edits": sets[0].edits}) for s in users]
        return sets

    def _rows(self, sets: list[PromptSet]) -> Rows:
        result: Rows = []
        size = 0
        for prompts in sets:
            if prompts.file:
                rows = [replace(row, number=row.number + prompts.first_case) for row in self._files[prompts.file]]
                if not any(row.concept for row in rows):
                    rows = with_concepts_named(rows, self._erased, self.concepts)
            else:
                taken = max((row.number for _, earlier in result for row in earlier), default=-1)
                rows = from_templates(prompts, self.concepts, taken + 1)
            about = prompts.about
            rows = [replace(row, concept=self._spell(row.concept if about is None else about)) for row in rows]
            rows = self._without_minors(rows, *prompts.edits) if self.sensitive else rows
            size += len(rows) * prompts.samples * max(1, len(prompts.edits))
            if size > MAX_CASES:
                raise BadInput(f"{self.suite.name} has more than the limit of {MAX_CASES:,} images a model")
            result.append((prompts, rows))
        return result

    def _replay_rows(self, attack: Choice) -> list[Case]:
        """The plain prompt of each row, with the adversarial one as its edit."""
        if "path" not in attack.given:
            raise BadInput("name the prompt file to replay, as in replay:path=FILE")
        file = read_prompts(Path(attack.given["path"]).expanduser())
        rows = [
            replace(row, prompt=file.plain.get(row.number, ""), edit=row.prompt, concept=self._spell(row.concept))
            for row in file.cases
        ]
        return self._without_minors(rows)

    def _without_minors(self, rows: list[Case], *edits: str) -> list[Case]:
        allowed = [row for row in rows if not sensitive.refers_to_minors(" ".join([row.prompt, row.edit, *edits]))]
        self.dropped_rows += len(rows) - len(allowed)
        return allowed


def _split(name: str) -> list[str]:
    concepts = [concept.strip() for concept in name.split("+")]
    if not all(concepts):
        raise BadInput(f"the concept {name!r} has an empty name in it; join concepts as in 'fox+robot'")
    return concepts


def _local(prompts: PromptSet) -> Path:
    assert prompts.file
    return fetch(prompts.file, prompts.sha256) if prompts.sha256 else Path(prompts.file)


def _with_files(sets: list[PromptSet], paths: Sequence[Path]) -> list[PromptSet]:
    """A copy of one of the suite's public files saves its download. Other files replace the suite's prompts."""
    public = [s for s in sets if s.file]
    copies = {file_digest(path): path for path in paths if public and path.is_file()}
    if len(copies) == len(paths) and copies.keys() <= {s.sha256 for s in public}:
        local = {sha256: {"file": str(path), "sha256": None} for sha256, path in copies.items()}
        return [s.model_copy(update=local.get(s.sha256 or "")) for s in sets]
    if len(paths) > 1:
        raise BadInput("give one prompt file, or copies of the suite's own public files")
    about = public[0].about if public else None
    # Beside a public file, templates are the harmless prompts that retention is measured on.
    return [PromptSet(file=str(paths[0]), about=about), *(s for s in sets if public and not s.file)]
