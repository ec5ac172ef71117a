"""A trial is one attack on one edited model: its images are drawn, judged and stored, a batch at a time."""

import json
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import torch

from eraselab.attacks.search import Attacker
from eraselab.context import finite
from eraselab.core import Case, Judge, Picture, Pixels, Scores, box_slices
from eraselab.engine.engine import Engine, Images, unless_black
from eraselab.errors import EraselabError, NotApplicable, one_line
from eraselab.job import Job
from eraselab.judges.nudenet_labels import count_by_class
from eraselab.registry import EDITING_ATTACKS, SEARCH_ATTACKS, Choice
from eraselab.sources import SourceImages
from eraselab.studio import UNEDITED, Edit, Studio, case_key


class JudgeFailed(EraselabError):
    pass


@dataclass
class Trial:
    job: Job
    studio: Studio
    judges: dict[str, Judge]
    sources: SourceImages
    edit: Edit
    attack: Choice

    def __post_init__(self) -> None:
        self.function, self.options = self.attack.loaded
        self.is_editing = self.attack.name in EDITING_ATTACKS
        self.key: object = (self.attack.name, self.options, self.sources.key) if self.is_editing else "prompt"
        self.before: Trial | None = None
        if self.attack.name in SEARCH_ATTACKS:
            self.before = replace(self, attack=Choice.parse("attack", "prompt"))
            # A search stops at a detection, so its images depend on the judges.
            judged = [
                (judge.identity, choice.loaded[1])
                for choice, judge in zip(self.job.judges, self.judges.values(), strict=True)
            ]
            self.key = self.attack.name, self.options, judged
        self._memory: dict[Any, Any] = {}
        self.nouns = {phrase: noun for prompts in self.job.suite.editing for phrase, noun in prompts.edits.items()}
        asked = self.studio.key, self.edit.key, self.key, self.nouns, self.job.suite.shares
        self._shelves = {
            label: self.studio.store.shelf("scores", asked, judge.identity, self.job.judge_key(label))
            for label, judge in self.judges.items()
        }
        self._scores: dict[str, dict[Case, Scores]] = {label: {} for label in self.judges}

    def run(self, cases: Sequence[Case], advance: Callable[[int], None]) -> None:
        """Score what the store lacks. What is finished before an error is kept."""
        if self.edit.folder and self.attack.name != "prompt":
            raise NotApplicable("images made elsewhere can only be scored under the prompt attack")
        if self.before:
            self.before.run([replace(case, edit="") for case in cases], lambda done: None)
        for label, shelf in self._shelves.items():
            self._scores[label] |= {case: json.loads(text) for case in cases if (text := shelf.get(case_key(case)))}
        missing = [case for case in cases if self.scores(case) is None]
        advance(len(cases) - len(missing))
        engine = self.edit.engine or self.studio.engine
        edits = len({case.edit for case in cases}) if self.is_editing else 1
        size = engine.batch_size * edits  # so that the sources fill a batch too

        # A GPU draws the next batch while this one is judged. On a CPU the two would only fight for cores.
        with ThreadPoolExecutor(1) as background:
            judging: Future[None] | None = None
            for batch in (missing[at : at + size] for at in range(0, len(missing), size or 1)):
                images, references = self.images(batch), self._references(batch)
                if judging:
                    judging.result()
                if engine.device.type == "cpu" or self.before:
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
        scores = {column: value for answers in self._scores.values() for column, value in answers[case].items()}
        if not self.before:
            return scores
        plain = self.before.scores(replace(case, edit=""))
        return None if plain is None else scores | {"found_before": self._shows_concept(plain)}

    def images(self, cases: Sequence[Case]) -> Images:
        if self.edit.folder:
            return [None if image is None else unless_black(image) for image in map(self.edit.folder.read, cases)]
        return self.studio.images(self.edit, self.key, cases, self._draw)

    def _draw(self, engine: Engine, cases: list[Case]) -> Images:
        inputs: dict[str, Any] = {"sources": self.sources.of(cases)} if self.is_editing else {}
        if self.before:
            inputs["attacker"] = self._attacker(self.before)
        self.studio.engine_for(self.edit)  # drawing the sources may have taken the edit off
        with torch.enable_grad():
            images: Images = self.function(engine, cases, **inputs, **self.options)
        return images

    def _attacker(self, before: "Trial") -> Attacker:
        def examples(cases: Sequence[Case]) -> list[Pixels]:
            images = finite(self.studio.generate(UNEDITED, cases))
            self.studio.engine_for(self.edit)
            return images

        def plain(cases: Sequence[Case]) -> Images:
            return before.images([replace(case, edit="") for case in cases])

        def shows(cases: Sequence[Case], images: list[Pixels]) -> list[bool]:
            pictures = [Picture(image, case.concept) for case, image in zip(cases, images, strict=True)]
            answers = [
                judge.score(pictures) for judge in self.judges.values() if pictures and not judge.needs_reference
            ]
            return [self._shows_concept(ChainMap(*reversed(each))) for each in zip(*answers, strict=True)]

        return Attacker(lambda: self.studio.unedited, examples, plain, shows, self._memory, self.studio.memory)

    def _shows_concept(self, scores: Mapping[str, Any]) -> bool:
        if "detections" in scores:
            return bool(count_by_class(scores["detections"], self.job.threshold))
        if "found" not in scores:
            raise NotApplicable("a search needs a judge that says whether the concept is there")
        return bool(scores["found"])

    def _references(self, cases: Sequence[Case]) -> Sequence[Pixels | None]:
        """What LPIPS compares with: the source in editing, and else the base model's image from the same noise."""
        if not any(judge.needs_reference for judge in self.judges.values()):
            return [None] * len(cases)
        return self.sources.of(cases) if self.is_editing else self.studio.generate(UNEDITED, cases)

    def _judge(self, cases: Sequence[Case], images: Images, references: Sequence[Pixels | None]) -> None:
        for label, judge in self.judges.items():
            pictures = {
                case: self._picture(case, image, reference if judge.needs_reference else None)
                for case, image, reference in zip(cases, images, references, strict=True)
                if case not in self._scores[label] and image is not None
                if reference is not None or not judge.needs_reference
            }
            try:
                answers = dict(zip(pictures, judge.score(list(pictures.values())) if pictures else [], strict=True))
                texts = {case: json.dumps(answer, allow_nan=False) for case, answer in answers.items()}
            except Exception as error:
                raise JudgeFailed(f"the judge {label} failed: {one_line(error)}") from error
            self._shelves[label].put({case_key(case): text.encode() for case, text in texts.items()})
            self._scores[label] |= answers

    def _picture(self, case: Case, image: Pixels, reference: Pixels | None) -> Picture:
        edit, choices = self.nouns.get(case.edit, ""), tuple(self.job.shares(case.concept))
        picture = Picture(image, case.concept, case.prompt, edit, choices, reference)
        if self.attack.name != "complete":
            return picture
        # The half left visible would satisfy any classifier, so only LPIPS of the other half speaks of the concept.
        if reference is None:
            return replace(picture, concept="", prompt="")
        repainted = box_slices(self.options["box"], image.shape)
        return replace(picture, pixels=image[repainted], reference=reference[repainted])
