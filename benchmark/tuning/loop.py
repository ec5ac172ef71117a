"""Gives every method its trials, and keeps each as soon as it ends."""

from dataclasses import replace
from pathlib import Path

from eraselab.errors import BadInput
from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import standings
from eraselab.planning.workload import Workload
from eraselab.plugins.space import Space
from eraselab.plugins.spec import MethodSpec
from eraselab.runner.loop import Workers
from eraselab.runner.protocol import protocol_of
from eraselab.runner.recording import record_of
from eraselab.runner.worker import Outcome, Worker
from eraselab.storage import cache
from eraselab.storage.records import Record
from eraselab.suites.job import Job
from eraselab.tuning.proposals import propose
from eraselab.tuning.search import OpenTrial, identity
from eraselab.tuning.trials import Trial, write_trials
from eraselab.types import Target, batches
from eraselab.utils.progress import console


class Tuner:
    """`trials` holds all in the folder, of whatever search, and grows."""

    def __init__(self, job: Job, workers: Workers, folder: Path, trials: list[Trial]) -> None:
        self.job, self.workers, self.folder, self.trials = job, workers, folder, trials
        self.facts, *_ = workers.map(Worker.describe, [()] * workers.count)  # so that all load at once
        console.print(f"running on {self.facts.running}")
        self.workload = Workload(job, job.targets, self.facts.sampler["size"], self.facts.references)
        self.protocols = {attack.label: protocol_of(self.workload, attack, self.facts) for attack in job.attacks}
        workers.begin(self.workload)
        self._unedited: dict[Target, list[Record]] = {}

    def tune(self, spaces: list[tuple[MethodSpec, Space]], count: int) -> dict[str, list[Trial]]:
        """Each method's trials, up to `count` of them. As many methods take turns as there are workers."""
        searches = {method.label: identity(method, space, self.job, self.protocols) for method, space in spaces}

        def so_far(label: str) -> list[Trial]:
            return [trial for trial in self.trials if (trial.method, trial.search) == (label, searches[label])]

        for group in batches(spaces, self.workers.count):
            while waiting := [(method, space) for method, space in group if len(so_far(method.label)) < count]:
                running = []
                for method, space in waiting:
                    earlier = so_far(method.label)
                    options = propose(space, earlier, method.seed)
                    if same := next((trial for trial in earlier if trial.options == options), None):
                        self._keep(replace(same, trial=len(earlier) + 1))
                    else:
                        running.append(OpenTrial.of(method, searches[method.label], options, earlier))
                self._try(running)
        return {label: so_far(label) for label in searches}

    def _try(self, running: list[OpenTrial]) -> None:
        models: set[str] = set()
        for number, target in enumerate(self.job.targets, 1):
            if not running:
                break
            unedited = self._unedited_records(target)
            results = list(self.workers.map(Worker.evaluate, [(each.method, target) for each in running]))
            going_on = []
            for each, outcomes in zip(running, results, strict=True):
                models.update(outcome.model for outcome in outcomes.values())
                rows = _rows([*unedited, *self._records(each.method, target, outcomes)], each.method.label)
                if each.add(rows, left=len(self.job.targets) - number):
                    going_on.append(each)
                else:
                    self._keep(each.trial)
            running = going_on
        list(cache.clean(self.folder, models, everything=False))  # on a real model, each would take gigabytes

    def _keep(self, trial: Trial) -> None:
        self.trials.append(trial)
        write_trials(self.trials, self.folder)
        options = ", ".join(f"{option}={value}" for option, value in trial.options.items())
        result = f"failed: {trial.note}" if trial.status == "failed" else f"{trial.objective:.1f}"
        early = f", stopped after {len(trial.progress)} concept(s)" if trial.status == "stopped" else ""
        console.print(f"{trial.method}, trial {trial.trial} ({options}): {result}{early}")

    def _unedited_records(self, target: Target) -> list[Record]:
        if target not in self._unedited:
            none = self.job.methods[0]
            (outcomes,) = self.workers.map(Worker.evaluate, [(none, target)])
            self._unedited[target] = self._records(none, target, outcomes)
            for row in _rows(self._unedited[target], UNEDITED):
                if not {"score", "erasure"} <= row.metrics.keys():
                    why = "; ".join(row.notes) or row.status
                    raise BadInput(f"no trial can be scored on {target.name} under {row.record.attack}: {why}")
        return self._unedited[target]

    def _records(self, method: MethodSpec, target: Target, outcomes: dict[str, Outcome]) -> list[Record]:
        attacks = [(attack, self.protocols[attack.label], outcomes[attack.label]) for attack in self.job.attacks]
        return [
            record_of(self.workload, method, attack, protocol, self.facts, {target: outcome})[0]
            for attack, protocol, outcome in attacks
        ]


def _rows(records: list[Record], method: str) -> list[Row]:
    """Under each attack."""
    (suite,) = standings(records)
    return [row for rows in suite.attacks.values() for row in rows if row.record.method == method]
