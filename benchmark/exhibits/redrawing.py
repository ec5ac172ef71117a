"""Makes erased models again, draws shots from them, and compares what comes out with the records."""

import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import chdir
from pathlib import Path
from typing import TYPE_CHECKING

from eraselab.erasure.erased_model import ErasedModel
from eraselab.errors import BadInput, portable
from eraselab.exhibits.shots import Print, Shot
from eraselab.planning.workload import Keeping
from eraselab.plugins.spec import AttackSpec
from eraselab.runner.attack_run import AttackRun
from eraselab.runner.worker import Setup, Worker
from eraselab.storage.records import Record
from eraselab.types import Scores, Target, batches
from eraselab.utils.devices import choose_device, own_random_state
from eraselab.utils.downloads import cache_folder
from eraselab.utils.progress import console

if TYPE_CHECKING:
    from eraselab.exhibits.printing import Session, Task

CLOSE = 0.002  # another batch size moves a judge's numbers in their last digits
OTHER_MODEL = "the model that was made again is not the recorded one, bit for bit"


def redrawn(session: "Session", device: str | None) -> Iterator[tuple[Shot, Print]]:
    """Images go to a scratch store, since those in the run's own are taken for the scored ones."""
    record, count = session.tasks[0].shots[0].record, sum(len(task.shots) for task in session.tasks)
    kind = str(record.provenance.get("device", "")).partition(":")[0]
    device = device or ("cpu" if kind == "cpu" else None)  # as the run drew, where that can be had
    dtype = record.provenance.get("dtype") if choose_device(device).type == kind else None
    has_store = (session.folder / "store").is_dir() and os.access(session.folder, os.W_OK)
    edits = session.folder if has_store else cache_folder() / "remade"
    with tempfile.TemporaryDirectory() as scratch, chdir(session.request.directory), own_random_state():
        worker = Worker(Setup(session.job, Path(scratch), device, dtype, edits=edits))
        if worker.host.digest != record.protocol["weights"]:
            raise BadInput(f"{session.job.suite.model} is not the model that was scored; name that one with --model")
        console.print(f"drawing {count:,} image(s) on {worker.running}")
        worker.expect(count)
        models: dict[object, list[tuple[Task, list[Shot]]]] = {}  # each is made once, for all its attacks
        for task in session.tasks:
            for name in dict.fromkeys(shot.target for shot in task.shots):
                own = [shot for shot in task.shots if shot.target == name]
                models.setdefault((task.method.label, task.method.seed, name), []).append((task, own))
        for work in models.values():
            yield from _of_one_model(worker, work)


def _of_one_model(worker: Worker, work: Sequence[tuple["Task", list[Shot]]]) -> Iterator[tuple[Shot, Print]]:
    method, first = work[0][0].method, work[0][1][0]
    if not (target := next((each for each in worker.job.targets if each.name == first.target), None)):
        raise BadInput(f"the suite {worker.job.suite.name} no longer has the target {first.target}")
    target = worker.with_nearest(target) if worker.job.suite.nearest else target
    try:
        with worker.erase(method, target) as model:
            for task, shots in work:
                yield from _under_attack(worker, model, target, task.attack, shots)
    except Exception as error:
        raise portable(error) from error


def _under_attack(
    worker: Worker, model: ErasedModel, target: Target, attack: AttackSpec, shots: Sequence[Shot]
) -> Iterator[tuple[Shot, Print]]:
    record, cases = shots[0].record, list(dict.fromkeys(shot.case for shot in shots))
    keeping = Keeping(set(cases), set(cases))
    run = AttackRun(
        attack, model, target, keeping,
        job=worker.job, host=worker.host, panel=worker.panel, sources=worker.sources, seed=record.seed,
    )  # fmt: skip
    run.run(cases, f"{record.method}, {target.name}, {attack.label}")
    doubt = _doubt(record, model, target, attack, shots[0].attack)
    for batch in batches(shots, worker.host.engine.batch_size):
        for shot, pixels in zip(batch, run.images([shot.case for shot in batch]), strict=True):
            if pixels is None or (answers := run.scores(shot.case)) is None:
                yield shot, Print("missing", note=f"{record.method} drew an image that is not finite or is blank")
                continue
            scores = {k: round(float(x), 5) if isinstance(x, int | float) else x for k, x in answers.items()}
            note = "; ".join(filter(None, [doubt, "" if shot.position is None else changes(shot.scores, scores)]))
            yield shot, Print("different" if note else "redrawn", pixels, scores, note)


def _doubt(record: Record, model: ErasedModel, target: Target, attack: AttackSpec, label: str) -> str:
    """Why no image of this model can be taken for the recorded one, or ""."""
    if (model.identity or model.key) != record.models.get(target.name):
        return OTHER_MODEL
    if label == record.attack and attack.identity != record.protocol["attack"]["name"]:
        return "the attack's code has changed since"
    return ""


def changes(recorded: Scores, now: Scores) -> str:
    """How an image's scores differ from the recorded ones, in words, or ""."""

    def is_same(old: object, new: object) -> bool:
        are_numbers = isinstance(old, float) and isinstance(new, float)
        return math.isclose(old, new, rel_tol=CLOSE, abs_tol=CLOSE) if are_numbers else old == new  # type: ignore[arg-type]

    if not (shared := [name for name in recorded if name in now]):
        return "there are no recorded scores to check it against"
    moved = [f"{name} was {recorded[name]}" for name in shared if not is_same(recorded[name], now[name])]
    return f"it scores otherwise than the recorded image, whose {', '.join(moved)}" if moved else ""
