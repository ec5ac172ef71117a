"""`--within`: a sample that grows in rounds, alike for all methods, until every row is close to the whole suite's."""

import io
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from eraselab.erasure.erased_model import ErasedModel
from eraselab.metrics.precision import Shortfall, grown, shortfalls
from eraselab.planning.sizes import Sizes, larger
from eraselab.planning.workload import Workload
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.runner.protocol import Facts, protocol_of, sizes_of
from eraselab.runner.recording import record_of
from eraselab.runner.worker import Outcome, Worker
from eraselab.storage.cache import Bucket, one_run_key
from eraselab.storage.records import Record
from eraselab.storage.subsets import cut_to, lies_within, runs_in
from eraselab.types import Target
from eraselab.utils.files import digest
from eraselab.utils.names import listing
from eraselab.utils.progress import console, progress

Outcomes = dict[str, Outcome]  # by attack
Map = Callable[..., Iterator[Any]]  # `Workers.map`


@dataclass(frozen=True)
class Round:
    """What the workers are told of one round."""

    sizes: dict[str, Sizes]  # by attack
    last_chance: dict[str, Sizes]  # for a model that cannot be had again without applying its method again
    key: str  # under which a user's weights wait in the store for the next round


class Growth:
    """One run's rounds. `workload` is on the sample so far, and every model has been scored on it after each round."""

    def __init__(
        self, whole: Workload, facts: Facts, earlier: Iterable[Record], baselines: Iterable[Record], map: Map
    ) -> None:
        """It starts from the sample of the folder's `earlier` rows, which stay ranked if that is still enough."""
        alike = [record for record in earlier if record.chosen.get("within") == [str(whole.job.within)]]
        grew_whole = {record.attack for record in alike} - sizes_of(alike).keys()
        stored = sizes_of(alike) | {a.label: whole.whole_sizes(a) for a in whole.job.attacks if a.label in grew_whole}
        self._job, self._facts, self._map = whole.job, facts, map
        self._baselines, self._key = runs_in(baselines), one_run_key()
        self._fixed = dict.fromkeys(given := sizes_of(r for run in self._baselines for r in run), "the baseline's own")
        first, self._widest = whole.sizes_for(0), whole.sizes_for(0.5)
        first = {label: larger(sizes, stored.get(label, sizes)) for label, sizes in first.items()}
        self.workload = whole.sampled({**stored, **first, **given})
        self._outcomes: dict[tuple[str, int, Target], Outcomes] = {}
        self.seconds = defaultdict[tuple[str, int, Target], float](float)
        self._short: dict[str, list[Shortfall]] = {}

    def grow(self) -> Workload:
        """Methods that may give only one chance join last, when the others have shown how much they need."""
        methods = self._job.methods
        try:
            self._settle([method for method in methods if method.is_built_in and method.is_cached])
            self._settle(methods)
        finally:
            list(self._map(_clear, [(self._key,)]))
        self.workload.promises = {attack.label: self._promise(attack) for attack in self._job.attacks}
        return self.workload

    def outcomes(self, method: MethodSpec, target: Target) -> Outcomes:
        """A method that failed was not tried again, so it has no scores of the later rounds' cases either."""
        cases = self.workload.cases[target]
        return {
            label: outcome if outcome.model else replace(outcome, scores=[None] * len(cases[label]))
            for label, outcome in self._outcomes[method.label, method.seed, target].items()
        }

    def _promise(self, attack: AttackSpec) -> str:
        """What the attack's rows say of their sample."""
        drawn, whole = self.workload.count(attack), self.workload.sampled({}).count(attack)
        if drawn == whole:
            return ""
        text = (
            f"a sample of {drawn:,} of {whole:,} images: with 95% confidence, each accuracy is within "
            f"{self._job.within:g} points of the whole suite's"
        )
        if short := sorted({each.metric for each in self._short[attack.label]}):
            text += f"; but not {listing(short)}, as the sample could not grow past {self._fixed[attack.label]}"
        if self._facts.compares_sets and attack.info.as_asked:
            text += "; FID and KID need all the images"
        return text

    def _settle(self, methods: Sequence[MethodSpec]) -> None:
        while True:
            if self._score(methods):
                self.workload = self.workload.sampled(self._last_chance)
                self._fixed = dict.fromkeys(self._widest, "what a method with hooks was scored on") | self._fixed
                continue
            self._short = {attack.label: self._shortfalls(methods, attack) for attack in self._job.attacks}
            sizes = dict(self.workload.sizes)
            for attack in (attack for attack in self._job.attacks if attack.label not in self._fixed):
                label = attack.label
                sizes[label] = grown(sizes[label], self.workload.whole_sizes(attack), self._short[label])
            if sizes == self.workload.sizes:
                return
            self.workload = self.workload.sampled(sizes)

    @property
    def _last_chance(self) -> dict[str, Sizes]:
        """Enough for any accuracy over a whole side."""
        return {
            label: sizes if label in self._fixed else larger(sizes, self._widest.get(label, sizes))
            for label, sizes in self.workload.sizes.items()
        }

    def _score(self, methods: Sequence[MethodSpec]) -> bool:
        """Bring each model up to the sample. True if one took its last chance, and so is ahead of it."""
        this = Round(self.workload.sizes, self._last_chance, self._key)
        models = [(method, target) for method in methods for target in self.workload.targets]
        tasks = [(*model, behind, this) for model in models if (behind := self._behind(*model))]
        if not tasks:
            return False
        console.print(f"scoring {len(tasks)} model(s) on a sample of {self.workload.size:,} images a method")
        is_ahead = False
        with progress("models", len(tasks)) as advance:
            # The others' references and sources are the unedited model's images, so those are drawn first.
            for group in ([task for task in tasks if (task[0] is methods[0]) == first] for first in (True, False)):
                visits = zip(group, self._map(_visit, group), strict=True)
                for (method, target, *_), (outcomes, was_last, seconds) in visits:
                    self._outcomes.setdefault(key := (method.label, method.seed, target), {}).update(outcomes)
                    self.seconds[key] += seconds
                    is_ahead |= was_last
                    advance(1)
        return is_ahead

    def _behind(self, method: MethodSpec, target: Target) -> list[AttackSpec]:
        if (method.label, method.seed, target) not in self._outcomes:
            return self._job.attacks
        known, cases = self.outcomes(method, target), self.workload.cases[target]
        return [a for a in self._job.attacks if len(known[a.label].scores) < len(cases[a.label])]

    def _shortfalls(self, methods: Sequence[MethodSpec], attack: AttackSpec) -> list[Shortfall]:
        """The baselines' rows count too, since they will be shown on this sample."""
        workload, records = self.workload, []
        protocol = protocol_of(workload, attack, self._facts)
        for method in methods:
            outcomes = {target: self.outcomes(method, target)[attack.label] for target in workload.targets}
            records.append(record_of(workload, method, attack, protocol, self._facts, outcomes)[0])
        theirs = [r for run in self._baselines if lies_within(records, run) for r in cut_to(records, run)]
        assert self._job.within
        return shortfalls([*records, *theirs], self._job.within)


def _visit(
    worker: Worker, method: MethodSpec, target: Target, attacks: list[AttackSpec], this: Round
) -> tuple[Outcomes, bool, float]:
    """Score one model on the round's sample, and say whether it had to be the larger one, and how long it took."""
    started = time.perf_counter()
    worker.workload, is_last = worker.workload.sampled(this.sizes), False

    def erase() -> ErasedModel:
        nonlocal is_last
        waiting, name = _waiting(worker, this.key), digest(method.label, method.seed, target.name)
        if stored := waiting.get(name):
            return ErasedModel(**torch.load(io.BytesIO(stored), weights_only=True))
        model = worker.erase(method, target)
        if model.is_only_weights and not (method.is_built_in or method.is_cached):
            torch.save(vars(model), file := io.BytesIO())
            waiting.put({name: file.getvalue()})
        # A process cannot wait: one for each target would hold as many copies of the model.
        if is_last := bool(model.process) or not (method.is_cached or model.is_only_weights or model.folder):
            worker.workload = worker.workload.sampled(this.last_chance)
        return model

    outcomes = worker.evaluate(method, target, attacks, erase)
    return outcomes, is_last, time.perf_counter() - started


def _waiting(worker: Worker, key: str) -> Bucket:
    return worker.store.bucket("edits", [], key, edit=key)


def _clear(worker: Worker, key: str) -> None:
    if folder := _waiting(worker, key).folder:
        shutil.rmtree(folder, ignore_errors=True)
