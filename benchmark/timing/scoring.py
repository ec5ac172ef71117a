"""The races in judging images, and in making tables of their scores."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import pandas as pd

from eraselab.engine.engine import finite
from eraselab.erasure.erased_model import UNEDITED
from eraselab.judges.lpips import stock_network
from eraselab.judges.weights import frozen
from eraselab.planning.workload import Workload
from eraselab.plugins.spec import JudgeSpec
from eraselab.report.build import rebuild
from eraselab.runner.worker import Worker
from eraselab.storage.merging import read_folder
from eraselab.storage.records import Record
from eraselab.suites.job import Job
from eraselab.timing import stock, stock_run
from eraselab.timing.race import Lap, Race, apart
from eraselab.types import Picture, Scores


def judges(race: Race) -> Iterator[Lap]:
    """Against an image at a time, as the papers' scripts score."""
    cases = race.cases[: 64 if race.full or not race.on_cpu else 32]
    images = finite(race.worker.host.generate(UNEDITED, cases))
    # Flipped and inverted, so that no picture is one that a judge has seen.
    first = [
        Picture(image, case.concept, reference=image[::-1].copy()) for case, image in zip(cases, images, strict=True)
    ]
    warming = [replace(picture, pixels=~picture.pixels, reference=~picture.pixels[::-1]) for picture in first]
    second = [replace(picture, pixels=picture.pixels[:, ::-1].copy()) for picture in first]
    for spec in race.job.judges:
        ours = spec.build(str(race.device))
        theirs, how = _one_at_a_time(spec, str(race.device))
        ours.score(warming)
        theirs(warming[:1])
        rounds = {", new references": first, ", a second method": second} if ours.needs_reference else {"": first}
        for which, pictures in rounds.items():
            seconds, together = race.timed(partial(ours.score, pictures), len(pictures))
            singly, alone = race.timed(partial(theirs, pictures), len(pictures))
            difference = apart(_numbers(together), _numbers(alone))
            yield Lap(f"judge {spec.name}{which}", "image", seconds, singly, how, difference)


def _one_at_a_time(spec: JudgeSpec, device: str) -> tuple[Any, str]:
    if spec.name == "lpips":
        network = frozen(stock_network(spec.options["net"]), device)
        return partial(stock.lpips, network, spec.options["size"]), "the lpips package, a pair at a time"
    judge = spec.build(device)
    return lambda pictures: [judge.score([picture])[0] for picture in pictures], "an image at a time"


def _numbers(answers: Sequence[Scores]) -> list[list[Any]]:
    return [[value for value in answer.values() if not isinstance(value, str)] for answer in answers]


def suite(race: Race) -> Iterator[Lap]:
    """The unedited model under the suite's attacks and judges, drawing, storing and scoring."""
    job = Job(race.job.suite, limit=race.limit)
    job.attacks, job.judges, target = race.job.attacks, race.job.judges, job.targets[0]
    with tempfile.TemporaryDirectory() as folder:
        worker = Worker(replace(race.setup, job=job, out=Path(folder)))
        worker.begin(workload := Workload(job, [target], race.engine.size, worker.describe().references))
        seconds = race.timed(partial(worker.evaluate, job.methods[0], target))[0]
    judges, best = list(worker.panel.judges.values()), race.stock_batch
    theirs = race.timed(partial(stock_run.score, race.stock_pipe, job, target, judges, best, {}))[0]
    feature = f"suite {job.suite.name}, {workload.size} images"
    yield Lap(feature, "model", seconds, theirs, f"{race.how(best)}; the same judges")


def tables(race: Race) -> Iterator[Lap]:
    """Every table and the report, from the committed scores of the default suite and from ten times as many."""
    records = read_folder(Path(str(files("eraselab.results") / "sandbox")))

    def seconds_for(copies: int) -> float:
        with tempfile.TemporaryDirectory() as folder:
            for record in records:
                _repeated(record, copies).save(Path(folder))
            return race.timed(partial(rebuild, [], Path(folder)))[0]

    _, small, large = map(seconds_for, (1, 1, 10))  # the first imports and compiles templates
    count = sum(len(record.scores) for record in records)
    yield Lap(f"tables of {10 * count:,} scores", "rebuild", large, 10 * small, f"ten rebuilds of {count:,} scores")


def _repeated(record: Record, copies: int) -> Record:
    """With each case so many times, as if under other prompts."""
    scores = record.scores
    step = int(scores[["case", "case_number"]].to_numpy().max()) + 1
    parts = [
        scores.assign(
            case=scores["case"] + copy * step,
            case_number=scores["case_number"] + copy * step,
            prompt=scores["prompt"] + " " * copy,
        )
        for copy in range(copies)
    ]
    return replace(record, scores=pd.concat(parts, ignore_index=True))
