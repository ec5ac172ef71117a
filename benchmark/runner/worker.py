"""A worker applies a method to its model, and scores the result under each attack."""

import json
import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from eraselab.erasure.context import Brief, Context
from eraselab.erasure.erased_model import UNEDITED, ErasedModel
from eraselab.erasure.model_host import ModelHost
from eraselab.errors import BadInput, CannotWrite, ModelAltered, NotApplicable, one_line, portable
from eraselab.judges.files import image_paths, judge_files
from eraselab.models.families import SD, family_of
from eraselab.models.size import SD14, model_size
from eraselab.planning.workload import THUMBNAIL, Workload, illustrations, with_failures
from eraselab.plugins.spec import AttackSpec, JudgeSpec, MethodSpec
from eraselab.runner.attack_run import AttackRun
from eraselab.runner.eraser import Eraser
from eraselab.runner.folder_jobs import files_for
from eraselab.runner.judging import JudgeFailed, JudgesClash, Panel
from eraselab.runner.measurement import Measurement
from eraselab.runner.protocol import Facts
from eraselab.runner.sources import SourceImages
from eraselab.storage.cache import Store
from eraselab.storage.image_cache import png
from eraselab.storage.records import OwnMetric, Problem
from eraselab.suites.job import Job
from eraselab.suites.schema import Sources
from eraselab.types import Case, Picture, Scores, Target
from eraselab.utils.devices import choose_device, choose_dtype, device_name, release_memory
from eraselab.utils.files import case_key, digest, file_digest
from eraselab.utils.versions import versions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    """All that it takes to build a `Worker`."""

    job: Job
    out: Path | None = None
    device: str | None = None
    dtype: str | None = None
    batch_size: int | None = None
    compile: bool | None = None
    keep_images: bool = False
    edits: Path | None = None  # the folder whose store has the erased models, if that is not `out`


@dataclass
class Outcome:
    """What came of one attack on one erased model."""

    scores: list[Scores | None]  # for each case
    problem: Problem | None = None
    traceback: str = ""  # of the problem, for the caller. It is never stored.
    pictures: dict[Case, bytes] = field(default_factory=dict)
    images_in: str = ""  # the bucket of the images that were kept
    kept: list[str] = field(default_factory=list)
    cost: dict[str, float] = field(default_factory=dict)
    model: str = ""  # the erased model's identity; empty if the method failed
    remarks: list[str] = field(default_factory=list)
    columns: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, OwnMetric] = field(default_factory=dict)
    set_scores: dict[str, float] = field(default_factory=dict)


class Worker:
    """One process's model, judges and cache. A serial run has one, and any other has one in each process."""

    def __init__(self, setup: Setup) -> None:
        self.job, suite = setup.job, setup.job.suite
        self.device = choose_device(setup.device)
        self.store = Store(setup.out, self.job.sensitive, setup.edits)
        family = suite.family or SD
        # At their released sizes, these would not fit most machines' main memory in float32.
        always_half = family.is_large and model_size(suite.model, suite.revision).width >= SD14.width
        dtype = choose_dtype(setup.dtype or (family.dtypes[0] if always_half else None), self.device, family.dtypes[0])
        self.host = ModelHost(suite, self.device, dtype, self.store)
        if (family_of(suite.model, suite.revision) or SD) != family:
            raise BadInput(
                f"{suite.model} is of another family than its name suggests. Now that it is downloaded, "
                "run the same command again, which will use that family's settings"
            )
        self.host.engine.batch_size = setup.batch_size or self.host.engine.batch_size
        self.host.compile = setup.compile
        self._judges: dict[str, Any] = {}
        self._eraser = Eraser(self.job, self.host, self.judge)

    def judge(self, wanted: str | JudgeSpec) -> Any:
        spec = self.job.judge(wanted) if isinstance(wanted, str) else wanted
        if spec.label not in self._judges:
            self._judges[spec.label] = spec.build(str(self.device))
        return self._judges[spec.label]

    @cached_property
    def panel(self) -> Panel:
        job, grey = self.job, np.full((self.host.size, self.host.size, 3), 128, np.uint8)
        concept = next((c.concept for c in job.cases(job.attacks[0], job.targets[0]) if c.concept), "")
        sample = Picture(grey, concept, "a photo", edit=concept, choices=tuple(job.shares(concept)), reference=grey)
        sample = replace(sample, beside=next(iter(job.phrases.values()), ""))
        return Panel(job.judges, [self.judge(spec) for spec in job.judges], sample, job.sensitive)

    @cached_property
    def sources(self) -> SourceImages:
        editing = any(attack.is_editor for attack in self.job.attacks)
        return SourceImages(self.job.suite.sources if editing else Sources(), self.host)

    @property
    def running(self) -> str:
        engine = self.host.engine
        dtype = str(engine.dtype).removeprefix("torch.")
        return f"{device_name(self.device)} in {dtype}, with batches of {engine.batch_size}"

    def describe(self) -> Facts:
        """Load every judge, and tell what only a loaded model knows of the protocol and provenance."""
        job = self.job
        for helper in job.helper_judges():
            self.judge(helper)
        for judge in map(self.judge, job.judges):
            if classes := getattr(judge, "names", None):
                for concept in filter(None, {case.concept for case in job.cases(job.attacks[0], job.targets[0])}):
                    classes.index(concept)  # refuses a concept that is not exactly one of a classifier's classes
        engine = self.host.engine
        dtype = str(engine.dtype).removeprefix("torch.")
        return Facts(
            weights=self.host.digest,
            configs=self.host.configs,
            sampler={**engine.sampler.model_dump(), "size": engine.size, "scheduler": engine.scheduler_config()},
            judges=self.panel.identities,
            references=self.panel.needs_reference,
            compares_sets=any(hasattr(judge, "compare") for judge in self.panel.judges.values()),
            scoring=self.panel.scoring,
            sources=self.sources.key,
            real_images=self._real_images,
            provenance={
                "versions": versions(), "device": str(self.device), "dtype": dtype, "batch_size": engine.batch_size,
            },
            running=self.running,
        )  # fmt: skip

    def with_nearest(self, target: Target) -> Target:
        count = self.job.suite.nearest or 0
        return replace(target, neighbours=tuple(self.context(target).nearest(target.concepts, count)))

    def expect(self, images: int) -> None:
        self.host.expect(images * self.job.suite.sampler.steps)

    def begin(self, workload: Workload, workers: int = 1) -> None:
        """Hear of the whole run, of which this worker will do its share."""
        self.workload = workload
        self.expect(len(self.job.methods) * workload.size // workers)

    def forget_judges(self, methods: list[MethodSpec]) -> None:
        """Make room on the card. Keep only the judges that score, and those that these methods ask for."""
        wanted = {judge.label for judge in self.job.judges + self.job.helper_judges(methods)}
        self._judges = {label: judge for label, judge in self._judges.items() if label in wanted}
        vars(self.host).pop("unedited", None)  # a search's second model
        release_memory(self.device)

    def erase(self, method: MethodSpec, target: Target) -> ErasedModel:
        self.forget_judges([method])
        if method.info.role == "unedited":
            return UNEDITED
        if method.info.role == "reads images":
            files = files_for(self.job, method, target)
            return ErasedModel(files.digest(), folder=files, remarks=files.remarks)
        if reason := self.job.why_not(method):
            raise NotApplicable(reason)
        engine = self.host.engine
        batch_size = engine.batch_size
        try:
            erased = self._eraser.erase(self.job.with_lists(method), target)
            if (family := self.job.suite.family) and method.is_port_to(family):
                erased = replace(erased, remarks=[*erased.remarks, f"our port of the method to {family.title}"])
            return erased
        finally:
            engine.batch_size = batch_size  # there is room again, if memory ran out beside the model in training
            release_memory(self.device)

    def evaluate(
        self,
        method: MethodSpec,
        target: Target,
        attacks: Sequence[AttackSpec] = (),
        erase: Callable[[], ErasedModel] | None = None,
    ) -> dict[str, Outcome]:
        """Erase, then score the model under each attack. Only a full disk raises: other errors become a status.

        A round of `--within` names the attacks that have grown, and has its own way to get the model.
        """
        self.store.refresh()
        work = self.workload.cases[target]
        try:
            model = erase() if erase else self.erase(method, target)
        except (Exception, SystemExit) as error:
            problem, where = _problem(error, self.job.sensitive)
            return {label: Outcome([None] * len(cases), problem, where) for label, cases in work.items()}
        with model:
            return {attack.label: self._try(method, model, attack, target) for attack in attacks or self.job.attacks}

    def store_erased(self, method: MethodSpec, target: Target) -> None:
        """Erase ahead of `evaluate`, which finds it in the store, or meets its error again and reports it."""
        self.store.refresh()
        with _left_to_evaluate():
            self.erase(method, target)

    def store_scores(self, method: MethodSpec, target: Target | None, part: int, parts: int) -> None:
        """Likewise for one part of a model's images. The base model has no target."""
        self.store.refresh()
        with _left_to_evaluate():
            model = self.erase(method, target) if target else UNEDITED
            for attack in self.job.attacks:
                # Each part would have to train for itself, and a user's attack works afresh in each process.
                if self.workload.trains_first(attack) or not attack.is_built_in:
                    continue
                cases = self.workload.cases_of(attack, target)
                share = cases[len(cases) * part // parts : len(cases) * (part + 1) // parts]
                with _left_to_evaluate():
                    self._attack_run(model, attack, target, method.seed).run(share, f"{method.label}, {attack.label}")

    def _attack_run(self, model: ErasedModel, attack: AttackSpec, target: Target | None, seed: int = 0) -> AttackRun:
        keeping = self.workload.keeping(attack, target if model.owner or attack.changes_weights else None)
        kind = Measurement if attack.info.measures else AttackRun
        parts: dict[str, Any] = {"job": self.job, "host": self.host, "panel": self.panel, "sources": self.sources}
        return kind(attack, model, target, keeping, seed=seed, **parts)

    def _set_scores(self, attack_run: AttackRun, cases: list[Case]) -> dict[str, float]:
        """FID and KID: against the suite's folder of real images, or else the base model's images."""
        label = next((label for label, judge in self.panel.judges.items() if hasattr(judge, "compare")), None)
        if not label or not attack_run.attack.info.as_asked or len(cases) < 2:
            return {}
        judge: Any = self.panel.judges[label]
        bucket, name = attack_run.buckets[label], digest(list(map(case_key, cases)), self._real_images)
        if stored := bucket.get(name):
            return json.loads(stored)
        reference = (
            self._real_features
            if self._real_images
            else self._attack_run(UNEDITED, attack_run.attack, None).features(label, cases)
        )
        scores = judge.compare(attack_run.features(label, cases), reference)
        bucket.put({name: json.dumps(scores, allow_nan=False).encode()})
        return scores

    @cached_property
    def _real_images(self) -> str | None:
        folder = self.job.suite.real_images
        return digest(sorted(map(file_digest, image_paths([folder])))) if folder else None

    @cached_property
    def _real_features(self) -> list[str]:
        (judge,) = (judge for judge in self.panel.judges.values() if hasattr(judge, "compare"))
        return judge_files(judge, [self.job.suite.real_images or ""])["features"].tolist()

    def _try(self, method: MethodSpec, model: ErasedModel, attack: AttackSpec, target: Target) -> Outcome:
        attack_run = self._attack_run(model, attack, target, method.seed)
        cases = self.workload.cases[target][attack.label]
        outcome = Outcome(
            [], kept=model.kept, cost=model.cost, model=model.identity or model.key, remarks=model.remarks
        )
        if model.steers and (attack.changes_weights or attack.info.measures):
            outcome.remarks = [*model.remarks, "the attack reaches only the network, and not the method's steering"]
        engine = model.engine or self.host.engine
        batch_size = engine.batch_size
        try:
            if reason := self.job.why_not(attack):
                raise NotApplicable(reason)
            if not self.workload.applies(attack, target):
                raise NotApplicable(f"the suite lists no synonym of {target.name}")
            attack_run.run(cases, f"{method.label}, {target.name}, {attack.label}")
            if all(attack_run.scores(case) is not None for case in cases) and not self.workload.is_sampled(attack):
                outcome.set_scores = self._set_scores(attack_run, cases)
            if not (self.job.sensitive or attack.info.measures):
                shown = [case for case in illustrations(cases, target) if attack_run.scores(case) is not None]
                if method.info.role != "unedited":
                    shown = with_failures(shown, attack_run.stored_failures(cases), target)
                images = zip(shown, attack_run.images(shown), strict=True)
                outcome.pictures = {case: _thumbnail(image) for case, image in images if image is not None}
        except (Exception, SystemExit) as error:
            outcome.problem, outcome.traceback = _problem(error, self.job.sensitive)
        if attack.takes("attacker"):  # running out of memory for gradients says nothing about plain sampling
            engine.batch_size = batch_size
        outcome.columns, outcome.metrics = attack_run.columns, attack_run.own_metrics
        outcome.images_in = attack_run.images_in
        outcome.scores = [attack_run.scores(case) for case in cases]
        if not outcome.problem and (lost := outcome.scores.count(None)):
            faults = f"missing, not finite, blank, transparent or not {self.host.size} px square"
            message = f"{lost} of {len(cases)} images are {faults}"
            outcome.problem = {"status": "incomplete", "message": message}
        return outcome

    def context(self, target: Target) -> Context:
        return Context(Brief.of(self.job, target), self.judge, self.host)


def _problem(error: BaseException, sensitive: bool = True) -> tuple[Problem, str]:
    """With its traceback. In a sensitive run, other code's messages are left out: they could quote a prompt."""
    if isinstance(error, CannotWrite | JudgesClash | ModelAltered):
        raise error
    log.debug("the traceback:", exc_info=error)
    ours = portable(error)
    problem = Problem(status="failed", message=(sensitive and ours.discreet) or one_line(ours))
    if isinstance(ours, NotApplicable | JudgeFailed):
        problem["status"] = "n/a" if isinstance(ours, NotApplicable) else "incomplete"
    return problem, "" if sensitive else "".join(traceback.format_exception(error))


@contextmanager
def _left_to_evaluate() -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        _problem(error)


def _thumbnail(pixels: Any) -> bytes:
    image = Image.fromarray(pixels)
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    return png(np.asarray(image))
