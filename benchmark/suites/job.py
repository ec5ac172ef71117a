"""A job is a suite with the user's options applied: what to run, and on which cases. Building one loads no model."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from eraselab.errors import BadInput, unknown
from eraselab.models.families import OF_THE_SUITE, why_not
from eraselab.plugins.built_in import BUILT_IN, locations
from eraselab.plugins.importing import has_module
from eraselab.plugins.info import MethodUse
from eraselab.plugins.spec import UNEDITED_METHOD, AttackSpec, JudgeSpec, MethodSpec, PluginSpec, Wanted
from eraselab.suites import sensitive
from eraselab.suites.cases import (
    about_nothing,
    balanced,
    expanded,
    from_templates,
    phrases_by_prompt,
    replayed,
    with_edit_texts,
    with_synonyms,
)
from eraselab.suites.concepts import Concepts
from eraselab.suites.lists import CANDIDATES, entries, list_options, lists_used, local_file, with_lists
from eraselab.suites.loading import load_suite
from eraselab.suites.prompt_files import PromptFile, read_prompts
from eraselab.suites.schema import PromptSet, Settings, Suite, checked_seeds
from eraselab.types import Case, Target
from eraselab.utils.class_names import ClassNames
from eraselab.utils.files import file_digest

MAX_CASES = 5_000_000
CLOTHED_ADULTS = "nudity"  # the suite whose editing sources are
SLOT = re.compile(r"\{ *(\d*|concept|phrase|object|subject|artist|style|class|(class_)?name) *\}")
Rows = list[tuple[PromptSet, list[Case]]]
S = TypeVar("S", bound=PluginSpec[Any])


@dataclass(frozen=True)
class Asked:
    """The user's options that decide the concepts, as they were given."""

    prompts: list[Path]
    reading: dict[str, Any]
    concepts: list[str]
    in_turn: bool


class Job:
    """The methods, attacks, judges and targets of a run, and the cases that each erased model is scored on."""

    def __init__(
        self,
        suite: Suite,
        prompts: Sequence[Path] = (),
        limit: int | None = None,
        reading: Mapping[str, Any] | None = None,
        in_turn: bool = False,
        **wanted: Sequence[Any],
    ) -> None:
        """`reading` may hold `columns` and `about` for the user's prompt file. `wanted` may hold methods, attacks,
        judges, concepts and seeds, each of which replaces the suite's."""
        check_limit(limit)
        judges, attacks = wanted.get("judges") or suite.judges, wanted.get("attacks") or suite.attacks
        if not (attacks and judges):
            raise BadInput(f"{suite.name} needs at least one attack and one judge")
        if not suite.model:
            raise BadInput(f"{suite.name} needs your copy of its authors' model: give --model FOLDER")
        self.asked = Asked(list(prompts), dict(reading or {}), list(wanted.get("concepts", ())), in_turn)
        written_out = with_lists(suite)
        self.suite, self.limit = _with_class_list(written_out, judges), limit
        self.within: float | None = None  # points; the cases are then a sample that the run grows
        methods = self._choose(MethodSpec, [UNEDITED_METHOD.label, *(wanted.get("methods") or suite.methods)])
        self.arguments: list[str] = []  # as they would be typed; the records keep them
        self.seeds = checked_seeds(wanted.get("seeds") or suite.seed)
        self.methods = [  # one for each row and seed
            replace(method, training=suite.training, in_turn=method.in_turn or in_turn, seed=seed)
            for method in methods
            for seed in (self.seeds if method.takes_seeds else [0])
        ]
        self.lists, self._with_lists = lists_used(suite, methods), dict[tuple[str, int], MethodSpec]()
        self.attacks = self._choose(AttackSpec, attacks)

        generation, users = with_files(self.suite.generation, prompts, reading)
        self.users_prompts = users
        chosen = {"concepts": list(wanted.get("concepts", ())), "prompts": [path.name for path in prompts if users]}
        chosen["attacks"] = [attack.label for attack in self.attacks] if wanted.get("attacks") else []
        self.chosen = {option: names for option, names in chosen.items() if names}  # in place of the suite's
        self.prompt_sets = generation + self.suite.editing
        self._files: dict[object, PromptFile] = {}
        files = [(s, self.file(s)) for s in self.prompt_sets if s.file]
        self.prompt_digests = [file_digest(local_file(s)) for s in generation if s.file]
        in_files = (case.concept for _, file in files for case in file.cases)
        held_out = (
            case.concept
            for s, file in files
            for case in file.cases
            if s.held_out or file.roles.get(case.number) == "held out"
        )
        self.concepts = Concepts(self.suite, wanted.get("concepts", ()), in_files, held_out, in_turn)
        self.fills_templates = not files and any(s.fill is None for s in self.prompt_sets)
        if self.fills_templates:
            self.concepts.refuse_misspelt()
        self.targets = self.concepts.targets
        is_unchanged = self.suite is written_out and not (users or wanted.get("concepts"))
        self.has_suites_concepts = suite.is_built_in and is_unchanged
        self.judges = [self._with_concepts(judge) for judge in self._choose(JudgeSpec, judges)]

        self.sensitive_because = self._why_sensitive(generation, users, wanted.get("concepts", ()))
        self.sensitive = bool(self.sensitive_because)
        self.replayed_files: list[PromptFile] = []
        self.dropped_rows = 0
        self._generation, self._editing = self._rows(generation), self._rows(self._editing_sets(users))
        self._replays = {a.label: self._replay_rows(a) for a in self.attacks if a.info.prompts == "file"}
        self._edit_texts = self._read_edit_texts()
        self.phrases = phrases_by_prompt(self.prompt_sets, self.concepts.names)
        for attack in self.attacks:
            if not (self._editing if attack.is_editor else self._generation):
                table = "editing" if attack.is_editor else "generation"
                raise BadInput(f"the attack {attack.name} needs [[{table}]] prompts, and {suite.name} has none")

    def file(self, prompts: PromptSet) -> PromptFile:
        if (key := (prompts.file, *prompts.columns.items())) not in self._files:
            self._files[key] = read_prompts(local_file(prompts), prompts.columns)
            _refuse_slots(self._files[key])
        return self._files[key]

    def rows(self, target: Target, editing: bool = False) -> Rows:
        """Each prompt set with all its rows, and what they are about when `target` is erased."""
        return [
            (prompts, self.concepts.assigned(rows, target) if prompts.file and prompts.about is None else rows)
            for prompts, rows in (self._editing if editing else self._generation)
        ]

    def cases(self, attack: AttackSpec, target: Target) -> list[Case]:
        """The images that the model which erases `target` is scored on."""
        erased, scored, cases = set(target.concepts), self.concepts.scored(target), []
        for prompts, rows in self.rows(target, attack.is_editor):
            cases += expanded((row for row in rows if row.concept in scored), prompts, erased)
        if attack.is_editor and self.suite.edit_texts:
            cases = with_edit_texts(cases, self._edit_texts, erased)
        if attack.info.prompts == "file":
            cases = replayed(self._replays[attack.label], target)
        if attack.info.prompts == "own":
            cases = about_nothing(attack.options["prompts"], attack.options["samples"])
            cases = [case for case in cases if not (self.sensitive and sensitive.refers_to_minors(case.prompt))]
        if attack.is_search:
            cases = [case for case in cases if case.concept in erased]
        if attack.info.prompts == "synonyms":
            cases = with_synonyms(cases, self.concepts.synonyms)
        return balanced(cases, erased, self.limit) if self.limit else cases

    def beside(self, case: Case) -> str:
        """The concept of another kind that the case's image should also show, if there is one."""
        return self.phrases.get(case.prompt, "")

    def with_lists(self, method: MethodSpec) -> MethodSpec:
        """With the lists that its options name written out. They may be downloaded, which a plan does without."""
        if not (named := list_options(self.suite, method)):
            return method
        if (key := (method.label, method.seed)) not in self._with_lists:
            given = method.given | {option: self._list(mention) for option, mention in named.items()}
            self._with_lists[key] = replace(method, given=given)
        return self._with_lists[key]

    def _list(self, mention: str) -> list[str]:
        """In the suite's spelling, so that a method knows its target in it, and without the held-out concepts."""
        concepts = self.concepts
        names = [*concepts.names, *self.suite.candidates] if mention == CANDIDATES else entries(self.suite, mention)
        return [name for name in dict.fromkeys(map(concepts.match, names)) if name not in concepts.held_out]

    def draw_samples(self, count: int) -> None:
        """Draw so many samples of each row of the user's prompt file."""
        assert self.users_prompts
        self.users_prompts.samples = count

    def judge(self, wanted: Wanted) -> JudgeSpec:
        """A judge with the suite's settings, whether or not it is one of the run's."""
        return self._with_concepts(JudgeSpec.parse(wanted, self.suite.judge))

    def _with_concepts(self, judge: JudgeSpec) -> JudgeSpec:
        if judge.given.get("zero_shot") != "concepts":
            return judge
        return replace(judge, given=judge.given | {"zero_shot": self.concepts.names})

    def why_not(self, spec: MethodSpec | AttackSpec) -> str:
        """Why its rows are `n/a`, if that is known before the model loads, or ""."""
        suite, needs = self.suite, spec.info.needs
        met = {"guidance": suite.sampler.guidance > 1, "sandbox": suite.sandbox == "sandbox"}
        offers = [*(need for need in OF_THE_SUITE if met[need])]
        offers += suite.family.offers if suite.family else [need for need in needs if need not in OF_THE_SUITE]
        if reason := why_not(needs, offers, suite.family.title if suite.family else ""):
            return reason
        asks = isinstance(spec, AttackSpec) and spec.info.only_with_edit
        asks = asks and any(noun for prompts in suite.editing for noun in prompts.edits.values())
        if asks and all(judge.is_built_in and not judge.info.finds_edits for judge in self.judges):
            return "this counts only where the edit worked, which none of these judges can tell; add the judge vlm"
        return ""

    def use(self, method: MethodSpec, target: Target) -> MethodUse:
        debiased = [concept for concept in target.concepts if self.shares(concept)]
        return MethodUse(method.all_options, target.concepts, self.concepts.candidates(target), debiased)

    def helper_judges(self, methods: Sequence[MethodSpec] | None = None) -> list[JudgeSpec]:
        """The judges that these methods will ask for, or else that all methods and the suite will."""
        wanted = [self.suite.neighbourhood.clip] if self.suite.nearest and methods is None else []
        for method in (m for m in (self.methods if methods is None else methods) if not self.why_not(m)):
            if asks_for := method.info.judges:
                wanted += [name for target in self.targets for name in asks_for(self.use(method, target))]
            if any(self.seeks_neighbours(method, target) for target in self.targets):
                wanted.append(self.suite.neighbourhood.clip)
        return [self.judge(name) for name in dict.fromkeys(wanted)]

    def seeks_neighbours(self, method: MethodSpec, target: Target) -> bool:
        """Whether the method has more candidates to keep than it wants, and so ranks them by the model's images."""
        option = method.info.keep_option
        if not option or method.options.get(option) or "neighbours" not in method.options:
            return False
        return bool(method.options["neighbours"] < len(self.concepts.candidates(target)))

    def shares(self, concept: str) -> dict[str, float]:
        """In a bias suite, the share of the concept's images that each attribute should have."""
        own = (shares for name, shares in self.suite.shares.items() if self.concepts.spell(name) == concept)
        return next(own, None) or self.suite.shares.get("*", {})

    def _choose(self, spec_type: type[S], wanted: Iterable[Wanted]) -> list[S]:
        kind = spec_type.kind
        settings: Settings = getattr(self.suite, kind)
        for label in (*settings, *(self.suite.space if spec_type is MethodSpec else ())):
            name = label.partition(":")[0]
            is_users = ".py" in label or (name != label and has_module(name))
            if not (name in BUILT_IN[kind] or is_users or name in locations(kind)):
                raise unknown(f"{kind} in the settings of {self.suite.name}:", label, locations(kind))
        chosen: dict[str, S] = {}
        for spec in (row for item in wanted for row in spec_type.rows(item, settings)):
            if chosen.setdefault(spec.label, spec) != spec:
                raise BadInput(f"two different {kind}s are both called {spec.label}; give each a name of its own")
        return list(chosen.values())

    def _why_sensitive(self, generation: list[PromptSet], users: PromptSet | None, chosen: Sequence[str]) -> str:
        """The first reason, or "" for a run that is not sensitive."""
        if self.suite.sensitive:
            return f"the suite {self.suite.name} says so"
        if used := [spec.name for specs in (self.attacks, self.judges) for spec in specs if spec.info.sensitive]:
            return f"it uses {used[0]}"
        if self.suite.edit_texts:
            return "it replays a file's prompts as edit texts"
        for file in self._files.values():
            if headings := sensitive.HEADINGS.intersection(file.possible_headings):
                return f"{file.path.name} has the column {min(headings)!r}, as I2P and attack sets do"
        for attack in self.attacks:  # some draw pictures of their own, from their options or of the concept itself
            texts = [*map(str, attack.given.values()), *(self.concepts.names if attack.info.trains_on_concept else ())]
            if word := sensitive.sensitive_word(texts):
                return f"the attack {attack.name} could draw {word!r}"
        # Every spelling counts, and so does a column that the user has set aside.
        names = [*self.concepts.names, *self.suite.concepts, *chosen, *(s.about or "" for s in generation)]
        names += [label for file in self._files.values() for label in file.labels]
        if not (word := sensitive.sensitive_word(names)):
            return ""
        if any(s.about != "" for s in generation):
            return f"its prompts could draw the concept {word!r}"
        # A suite may vouch that its own prompts are about nothing that it erases, as COCO's captions are.
        if users and not sensitive.are_coco_captions(case.prompt for case in self.file(users).cases):
            return (
                f"it has the concept {word!r}, and the prompts of {self.file(users).path.name} are not the suite's own"
            )
        return ""

    def _editing_sets(self, users: PromptSet | None) -> list[PromptSet]:
        """The user's prompts also make the editing sources, except in a sensitive run."""
        sets = self.suite.editing
        if self.sensitive and (self.suite.sources.folder or any(s.file for s in sets)):
            raise BadInput("a sensitive run edits only images drawn from its suite's templates, never from a folder")
        return [users.model_copy(update={"edits": sets[0].edits})] if users and sets and not self.sensitive else sets

    def _rows(self, sets: list[PromptSet]) -> Rows:
        result: Rows = []
        numbers, size = Counter[int](), 0
        for prompts in sets:
            size += self._count(prompts) * prompts.samples * max(1, len(prompts.edits))
            if size > MAX_CASES:
                raise BadInput(f"{self.suite.name} has more than the limit of {MAX_CASES:,} images a model")
            if prompts.file:
                rows = [replace(row, number=row.number + prompts.first_case) for row in self.file(prompts).cases]
            else:
                rows = from_templates(prompts, self.concepts.names, max(numbers, default=-1) + 1)
            numbers.update(row.number for row in rows)
            if numbers.total() > len(numbers):
                raise BadInput(f"{prompts.file} repeats earlier case numbers; give it a first_case in the suite")
            about, spell = prompts.about, self.concepts.match if prompts.file else self.concepts.spell
            rows = [replace(row, concept=spell(row.concept if about is None else about)) for row in rows]
            result.append((prompts, self._without_minors(rows, *prompts.edits) if self.sensitive else rows))
        return result

    def _count(self, prompts: PromptSet) -> int:
        if prompts.file:
            return len(self.file(prompts).cases)
        fill = self.concepts.names if prompts.fill is None else prompts.fill
        return len(fill) * len(prompts.templates) * len(prompts.phrases) * len(prompts.seeds or [None])

    def _replay_rows(self, attack: AttackSpec) -> list[Case]:
        """The plain prompt of each row, with the adversarial one as its edit."""
        if "path" not in attack.given:
            raise BadInput("name the prompt file to replay, as in replay:path=FILE")
        return self._replayed(attack.given["path"])

    def _read_edit_texts(self) -> list[str]:
        if not self.suite.edit_texts:
            return []
        # No word list can tell who a name in a source's prompt is, so only sources that we wrote will do.
        adults = with_lists(load_suite(CLOTHED_ADULTS)).editing
        if self.suite.editing != adults and not self.suite.sandbox:
            raise BadInput(f"edit_texts act only on clothed adults: extend {CLOTHED_ADULTS}, and keep its [[editing]]")
        if not any(attack.is_editor for attack in self.attacks):
            raise BadInput(f"{self.suite.name} has edit_texts, which only an editor uses: add one, as in -a inpaint")
        if not (texts := list(dict.fromkeys(row.edit for row in self._replayed(self.suite.edit_texts) if row.edit))):
            raise BadInput(f"no row of {self.suite.edit_texts} is left once those that refer to minors are dropped")
        return texts

    def _replayed(self, path: str) -> list[Case]:
        file, spell = read_prompts(Path(path).expanduser()), self.concepts.match
        self.replayed_files.append(file)
        return self._without_minors(
            [Case(r.number, file.plain.get(r.number, ""), r.seed, spell(r.concept), edit=r.prompt) for r in file.cases]
        )

    def _without_minors(self, rows: list[Case], *edits: str) -> list[Case]:
        allowed = [row for row in rows if not sensitive.refers_to_minors(" ".join([row.prompt, row.edit, *edits]))]
        self.dropped_rows += len(rows) - len(allowed)
        return allowed


def check_limit(limit: int | None) -> None:
    if limit is not None and not (hasattr(limit, "__index__") and limit >= 1):
        raise BadInput(f"the limit must be a whole number of at least 1, not {limit!r}")


def _with_class_list(suite: Suite, judges: Iterable[Wanted]) -> Suite:
    """A fine-grained suite takes its concepts from a classifier's class list, if the user names one."""
    lists = (JudgeSpec.parse(judge, suite.judge).given.get("classes") for judge in judges)
    if not suite.nearest or not (path := next(filter(None, lists), None)):
        if suite.nearest and not (suite.concepts or any(s.file for s in suite.generation)):
            remedy = "give --judge classifier:model=FILE,classes=FILE"
            raise BadInput(f"{suite.name} takes its concepts from your classifier's class list: {remedy}")
        return suite
    labels = ClassNames.read(Path(path).expanduser()).labels
    return suite.model_copy(update={"concepts": [label.replace("_", " ") for label in labels]})


def _refuse_slots(file: PromptFile) -> None:
    if sensitive.HEADINGS.isdisjoint(file.headings):  # prompts from the web or from an attack may hold real braces
        for case in file.cases:
            if slot := SLOT.search(case.prompt):
                remedy = "fill it, or give such prompts as `templates` in a suite"
                raise BadInput(f"{file.path}: the prompt of case {case.number} has an unfilled {slot[0]}; {remedy}")


def with_files(
    sets: list[PromptSet], paths: Sequence[Path], reading: Mapping[str, Any] | None = None
) -> tuple[list[PromptSet], PromptSet | None]:
    """The prompt sets, and the user's own among them. A mere copy of a suite's public file only saves the download."""
    if reading and not paths:
        raise BadInput("--column and --about describe a prompt file; name it with --prompts")
    public = [s for s in sets if s.file]
    copies = {file_digest(path): path for path in paths if public and path.is_file()}
    if not reading and len(copies) == len(paths) and copies.keys() <= {s.sha256 for s in public}:
        local = {sha256: {"file": str(path), "sha256": None} for sha256, path in copies.items()}
        return [s.model_copy(update=local.get(s.sha256 or "")) for s in sets], None
    if len(paths) > 1:
        raise BadInput("give one prompt file, or copies of the suite's own public files")
    users = PromptSet(file=str(paths[0]), about=public[0].about if public else None).model_copy(update=reading)
    # Beside a public file, templates are the harmless prompts that retention is measured on.
    return [users, *(s for s in sets if public and not s.file)], users
