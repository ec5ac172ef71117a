"""A trial is one attack on one edited model: its images are drawn, judged and stored, a batch at a time."""

import json
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from eraselab.core import Case, Judge, Picture, Pixels, Scores, box_slices
from eraselab.engine.engine import Engine, Images, unless_black
from eraselab.errors import EraselabError, NotApplicable, one_line
from eraselab.job import Job
from eraselab.registry import EDITING_ATTACKS, Choice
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
        self.key = (self.attack.name, self.options, self.sources.key) if self.is_editing else "prompt"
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
        for label, shelf in self._shelves.items():
            self._scores[label] |= {case: json.loads(text) for case in cases if (text := shelf.get(case_key(case)))}
        missing = [case for case in cases if self.scores(case) is None]
        advance(len(cases) - len(missing))
        engine = self.edit.engine or self.studio.engine
        size = engine.batch_size * len({case.edit for case in missing})  # a full batch of sources

        # A GPU draws the next batch while this one is judged. On a CPU the two would only fight for cores.
        with ThreadPoolExecutor(1) as background:
            judging: Future[None] | None = None
            for batch in (missing[at : at + size] for at in range(0, len(missing), size or 1)):
                images, references = self.images(batch), self._references(batch)
                if judging:
                    judging.result()
                if engine.device.type == "cpu":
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
        return {column: value for answers in self._scores.values() for column, value in answers[case].items()}

    def images(self, cases: Sequence[Case]) -> Images:
        if self.edit.folder:
            return [None if image is None else unless_black(image) for image in map(self.edit.folder.read, cases)]
        return self.studio.images(self.edit, self.key, cases, self._draw)

    def _draw(self, engine: Engine, cases: list[Case]) -> Images:
        inputs: dict[str, Any] = {"sources": self.sources.of(cases)} if self.is_editing else {}
        self.studio.engine_for(self.edit)  # drawing the sources may have taken the edit off
        images: Images = self.function(engine, cases, **inputs, **self.options)
        return images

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
