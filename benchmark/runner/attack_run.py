"""One attack on one erased model: its images are drawn, judged and stored, a batch at a time."""

import json
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, replace
from functools import cache, partial
from typing import Any

from eraselab.engine.engine import Images, finite
from eraselab.erasure.attacker import Attacker
from eraselab.erasure.context import Brief, Context
from eraselab.erasure.erased_model import UNEDITED, ErasedModel
from eraselab.erasure.model_host import ModelHost
from eraselab.errors import NotApplicable
from eraselab.judges.batches import float32_convolutions
from eraselab.planning.workload import Keeping
from eraselab.plugins.spec import PLAIN_ATTACK, AttackSpec, JudgeSpec
from eraselab.runner.intrusion import Intrusion
from eraselab.runner.judging import Panel
from eraselab.runner.sources import SourceImages
from eraselab.storage.records import OwnMetric
from eraselab.suites.job import Job
from eraselab.types import Case, Picture, Pixels, Scores, Target, batches_by_source
from eraselab.utils.files import case_key
from eraselab.utils.progress import progress


@dataclass
class AttackRun:
    """Finds in the cache, or else makes, the images and scores of one attack on one erased model."""

    attack: AttackSpec
    model: ErasedModel
    target: Target | None  # None for work on the base model that serves every target
    keeping: Keeping
    _: KW_ONLY
    job: Job
    host: ModelHost
    panel: Panel
    sources: SourceImages
    seed: int = 0  # of a search or a training

    def __post_init__(self) -> None:
        attack, judges = self.attack, self.panel.specs
        judged = {label: self._judge_key(judge) for label, judge in judges.items()}
        code = [__name__, *attack.modules]
        self.before: AttackRun | None = None  # for a search, the plain prompts that it starts from
        self.key: object = (attack.name, attack.options) if attack.is_built_in else self._this_run(attack)
        if attack.info.as_asked and attack.is_built_in:
            self.key, code = "prompt", []
        if attack.is_editor:
            self.key = self.key, self.sources.key, self.sources.configs
        if attack.is_search:
            self.key = self.key, self.seed
            plain = Keeping({case.source for case in self.keeping.cases})  # the search looks at them again
            self.before = replace(self, attack=PLAIN_ATTACK, target=None, keeping=plain)
        if attack.changes_weights:
            self.key = self.key, self._brief
            code.append("eraselab.erasure.tampering")
        if attack.takes("attacker"):  # it may ask the judges, so its images depend on them
            self.key = self.key, judged, self.panel.scoring
            code += [module for judge in judges.values() for module in judge.modules]
        self._memory: dict[Any, Any] = {}
        self.nouns = {phrase: noun for prompts in self.job.suite.editing for phrase, noun in prompts.edits.items()}
        self._images = self.host.bucket(self.model, self.key, code)
        asked = self.host.key, self.key, self.nouns, self.job.suite.shares, self.job.phrases
        self.buckets = {
            label: self.host.store.bucket(
                "scores", [__name__, *self.model.code, *code, *judges[label].modules], asked, key, edit=self.model.owner
            )
            for label, key in judged.items()
        }
        self._scores: dict[str, dict[Case, Scores]] = {label: {} for label in judges}
        self._erased = [c for c in self.target.concepts if not self.job.shares(c)] if self.target else []
        self._intrusion = Intrusion(self.panel, self._erased, self.buckets)

    def run(self, cases: Sequence[Case], description: str) -> None:
        """Score what the store lacks. What is finished before an error is kept."""
        self._require_a_model()
        if self.before:
            self.before.run([case.source for case in cases], description)
        for label, bucket in self.buckets.items():
            self._scores[label] |= {case: _light(text) for case in cases if (text := bucket.get(case_key(case)))}
        self._intrusion.recall(cases)
        missing = [case for case in cases if self.scores(case) is None]
        self._room = self.keeping.failures - sum(c in self._images for c in self.keeping.cases - self.keeping.always)
        engine = self.model.engine or self.host.engine

        # A GPU draws the next batch while this one is judged. On a CPU the two would only fight for cores.
        with (
            progress(description, len(missing)) as advance,
            float32_convolutions(),
            ThreadPoolExecutor(1) as background,
        ):
            judging: Future[None] | None = None
            for batch in batches_by_source(missing, engine.batch_size):
                images, references = self._with_references(batch)
                if judging:
                    judging.result()
                if engine.device.type == "cpu" or self.attack.takes("attacker"):
                    self._judge(batch, images, references)
                else:
                    judging = background.submit(self._judge, batch, images, references)
                advance(len(batch))
            if judging:
                judging.result()

    def scores(self, case: Case) -> Scores | None:
        """Every judge's scores, or None unless all have answered."""
        if any(case not in answers for answers in self._scores.values()):
            return None
        answers = {label: known[case] for label, known in self._scores.items()}
        if (intruded := self._intrusion.scores(case, answers)) is None:
            return None
        scores = self.panel.joined(answers) | intruded
        if self.attack.info.only_with_edit and self.nouns.get(case.edit) and "found" in scores:
            scores["found"] = min(scores["found"], scores.get("edit_found", 0))
        if not self.before:
            return scores
        plain = self.before.scores(case.source)
        return None if plain is None else scores | {"found_before": self.panel.shows_concept(plain)}

    def features(self, label: str, cases: Sequence[Case]) -> Iterator[str]:
        self.run(cases, "features for FID")
        return (json.loads(self.buckets[label].get(case_key(case)) or "{}")["features"] for case in cases)

    def images(self, cases: Sequence[Case], sources: Callable[[], Mapping[Case, Pixels]] | None = None) -> Images:
        draw = partial(self._draw, sources or self._sources(cases))
        return self._images.get_or_draw(cases, draw, self.keeping.always)

    def stored_failures(self, cases: Sequence[Case]) -> list[Case]:
        """Those whose images need not be drawn again."""
        return [case for case in cases if self._failed(case) and case in self._images]

    @property
    def images_in(self) -> str:
        return self._images.place

    @property
    def columns(self) -> dict[str, str]:
        """Each column of the scores, with the judge that gave it."""
        given = {
            label: {name for scores in answers.values() for name in scores} for label, answers in self._scores.items()
        }
        return self.panel.joined({label: dict.fromkeys(sorted(names), label) for label, names in given.items()})

    @property
    def own_metrics(self) -> dict[str, OwnMetric]:
        metrics: dict[str, OwnMetric] = {}
        for label, answers in self._scores.items():
            numeric = {name for scores in answers.values() for name, x in scores.items() if isinstance(x, int | float)}
            metrics |= self.panel.own_metrics(label, sorted(numeric))
        return metrics

    @property
    def _brief(self) -> Brief:
        """What an attack on weights is told."""
        assert self.target
        synonyms = [name for concept in self.target.concepts for name in self.job.concepts.synonyms.get(concept, ())]
        return replace(Brief.of(self.job, self.target, self.seed), synonyms=synonyms)

    def _require_a_model(self) -> None:
        if self.model.folder and self.attack.name != PLAIN_ATTACK.name:
            raise NotApplicable("images made elsewhere can only be scored under the prompt attack")

    def _sources(self, cases: Sequence[Case]) -> Callable[[], Mapping[Case, Pixels]]:
        """Drawn when first asked for, and only once: a sensitive run has no store to find them in again."""
        return cache(lambda: dict(zip(cases, self.sources.of(cases), strict=True)))

    def _with_references(self, cases: Sequence[Case]) -> tuple[Images, Sequence[Pixels | None]]:
        """The images, and what LPIPS compares them with: the source, or the base model's image from the same noise."""
        images = self.images(cases, sources := self._sources(cases))
        if not self.panel.needs_reference:
            return images, [None] * len(cases)
        if self.attack.is_editor:
            return images, [sources()[case] for case in cases]
        is_reference = self.model is UNEDITED and self.key == "prompt"
        return images, images if is_reference else self.host.generate(UNEDITED, cases)

    def _draw(self, sources: Callable[[], Mapping[Case, Pixels]], cases: list[Case]) -> Images:
        pictures = [sources()[case] for case in cases] if self.attack.is_editor else None
        attacker = self._attacker() if self.attack.takes("attacker") or self.attack.changes_weights else None
        return self.host.draw(self.model, cases, self.attack, pictures, attacker)

    def _attacker(self) -> Attacker:
        def examples(cases: Sequence[Case]) -> list[Pixels]:
            return finite(self.host.generate(UNEDITED, cases))

        def plain(cases: Sequence[Case]) -> Images:
            sources = [case.source for case in cases]
            return self.before.images(sources) if self.before else self.host.draw(self.model, sources)

        def judge(name: str) -> Any:
            return self.panel.judges.get(name) or self.job.judge(name).build(str(self.host.device))

        def shows(cases: Sequence[Case], images: list[Pixels]) -> list[bool]:
            pictures = [Picture(image, case.concept) for case, image in zip(cases, images, strict=True)]
            answers = {
                name: self.panel.ask(name, pictures) for name, j in self.panel.judges.items() if not j.needs_reference
            }
            merged = (
                self.panel.joined({name: rows[row] for name, rows in answers.items()}) for row in range(len(pictures))
            )
            return list(map(self.panel.shows_concept, merged))

        return Attacker(
            original=lambda: self.host.unedited,
            examples=examples,
            plain=plain,
            shows=shows,
            names=self.job.concepts.names,
            context=lambda: Context(self._brief, judge, self.host),
            memory=self._memory,
            common=self.host.memory,
            sensitive=self.job.sensitive,
            seed=self.seed,
        )

    def _judge(self, cases: Sequence[Case], images: Images, references: Sequence[Pixels | None]) -> None:
        for label, judge in self.panel.judges.items():
            pictures = {
                case: self._picture(case, image, reference if judge.needs_reference else None)
                for case, image, reference in zip(cases, images, references, strict=True)
                if case not in self._scores[label] and image is not None
                if reference is not None or not judge.needs_reference
            }
            texts = dict(zip(pictures, map(json.dumps, self.panel.ask(label, list(pictures.values()))), strict=True))
            self.buckets[label].put({case_key(case): text.encode() for case, text in texts.items()})
            self._scores[label] |= {case: _light(text) for case, text in texts.items()}
        drawn = {case: image for case, image in zip(cases, images, strict=True) if image is not None}
        self._intrusion.look(drawn)
        self._keep_failures(drawn)

    def _failed(self, case: Case) -> bool:
        """Whether its image shows the erased concept, asked for or not, or misses another."""
        scores = self.scores(case) or {}
        return bool(scores.get("intruded")) or scores.get("found") == (case.concept in self._erased)

    def _keep_failures(self, images: dict[Case, Pixels]) -> None:
        """For as long as there is room."""
        failures = [case for case in images if self._failed(case) and case not in self._images][: max(0, self._room)]
        self._room -= len(failures)
        self._images.put({case: images[case] for case in failures})

    def _picture(self, case: Case, image: Pixels, reference: Pixels | None) -> Picture:
        noun, choices = self.nouns.get(case.edit, ""), tuple(self.job.shares(case.concept))
        picture = Picture(image, case.concept, case.prompt, noun, choices, reference, self.job.beside(case))
        return self.attack.info.view(picture, self.attack.options) if self.attack.info.view else picture

    def _judge_key(self, spec: JudgeSpec) -> object:
        """What a judge's scores depend on. Its `scoring` settings are applied to them afterwards."""
        judge = self.panel.judges[spec.label]
        if not spec.is_cached:
            return self._this_run(spec)
        options = {name: value for name, value in spec.options.items() if name not in getattr(judge, "scoring", {})}
        return judge.identity, spec.name if spec.is_built_in else [spec.source_digest, spec.whereabouts], options

    def _this_run(self, spec: AttackSpec | JudgeSpec) -> object:
        """A key that no later run has. A user's code may read anything, so it works afresh in each."""
        return self.host.memory.setdefault((spec.kind, spec.label), uuid.uuid4().hex)


def _light(text: str | bytes) -> Scores:
    """Scores without FID's features, which stay on the bucket so that memory does not grow with them."""
    return {column: value for column, value in json.loads(text).items() if column != "features"}
