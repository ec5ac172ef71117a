"""Gets the pixels of shots: from the disk where they were kept, and otherwise by drawing them again."""

from collections.abc import Generator, Sequence
from contextlib import chdir
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path

from eraselab.errors import BadInput
from eraselab.exhibits.remaking import Given, attack_of, job_for, method_of, request_of, wanted_attack
from eraselab.exhibits.shots import KeptImages, Print, Shot
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.runner.request import check_job
from eraselab.storage.origins import Request, run_folder
from eraselab.suites.job import Job


@dataclass
class Task:
    """The shots of one record under one attack that are to be drawn."""

    method: MethodSpec
    attack: AttackSpec
    shots: list[Shot]


@dataclass
class Session:
    """The tasks that share a base model and judges."""

    request: Request
    folder: Path
    job: Job
    tasks: list[Task] = field(default_factory=list)


class Printer:
    """Building one finds all that stands in the way without loading a model."""

    def __init__(self, shots: Sequence[Shot], given: Given) -> None:
        self._given, self._sessions = given, dict[object, Session]()
        self._kept: list[tuple[Shot, KeptImages]] = []
        self.obstacles: dict[Shot, str] = {}
        groups: dict[object, list[Shot]] = {}
        for shot in shots:
            groups.setdefault((shot.record.path, shot.attack), []).append(shot)
        for group in groups.values():
            kept, lost = KeptImages(group[0].record), list[Shot]()
            for shot in group:
                if kept.get(shot) is None:
                    lost.append(shot)
                else:
                    self._kept.append((shot, kept))
            try:
                self._plan(lost)
            except BadInput as error:
                self.obstacles |= dict.fromkeys(lost, f"{group[0].record.method} cannot be drawn again: {error}")

    def _plan(self, shots: list[Shot]) -> None:
        if not shots:
            return
        record, given = shots[0].record, self._given
        if problem := next((record.problems.get(s.target) for s in shots if record.models.get(s.target) == ""), None):
            raise BadInput(f"it has no model ({problem['message']})")
        request = request_of(record, given)
        with chdir(request.directory):
            job = job_for(request, [wanted_attack(shots[0], given)])
            task = Task(method_of(record, job, given), attack_of(shots[0], job, given), shots)
            if task.method.info.role == "reads images" and shots[0].position is None:
                raise BadInput("it is a folder of images, and has no model for other prompts")
            if reason := job.why_not(task.method) or job.why_not(task.attack):
                raise BadInput(reason)
            if job.users_prompts:
                job.draw_samples(int(record.scores["sample"].max()) + 1)
            job.methods, job.attacks = [task.method], [task.attack]
            check_job(job, {})
        key = run_folder(record), request.model_dump_json(), record.provenance.get("dtype")
        if key not in self._sessions:
            self._sessions[key] = Session(request, run_folder(record), copy(job))
        session = self._sessions[key]
        session.tasks.append(task)
        session.job.attacks = list({each.attack.label: each.attack for each in session.tasks}.values())

    def prints(self) -> Generator[tuple[Shot, Print], None, None]:
        """One at a time, so that memory does not grow with their number."""
        for shot, kept in self._kept:
            yield shot, Print("scored", kept.get(shot), shot.scores)
        for shot, obstacle in self.obstacles.items():
            yield shot, Print("missing", scores=shot.scores, note=obstacle)
        for session in self._sessions.values():
            from eraselab.exhibits.redrawing import redrawn

            yield from redrawn(session, self._given.device)
