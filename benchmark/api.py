"""The verbs, as Python functions. Each checks its input before it imports torch or loads a model."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict, TypeVar, Unpack

import filelock
import pandas as pd

from eraselab.core import DTYPES, batches
from eraselab.errors import BadInput, EraselabError, cannot_write, one_line, unknown
from eraselab.files import slug, written_aside
from eraselab.folders import file_name
from eraselab.job import Job, Wanted
from eraselab.judges.files import image_paths, judge_files
from eraselab.planning import plan_job
from eraselab.preflight import check_cases, check_choices
from eraselab.progress import console, progress
from eraselab.registry import Choice
from eraselab.report.sources import read_folder
from eraselab.sensitive import DROPPED
from eraselab.suite import Sampler, load_suite

if TYPE_CHECKING:
    from eraselab.bench import Bench, Setup
    from eraselab.studio import Edit

T = TypeVar("T")
Place = str | Path
TIMED = ("generation", "attacks", "judges", "scripts", "methods", "suite")


class Options(TypedDict, total=False):
    """These override the suite. Each list may also be a single value."""

    methods: Wanted | Sequence[Wanted] | None
    concepts: str | Sequence[str] | None
    attacks: str | Sequence[str] | None
    judges: Wanted | Sequence[Wanted] | None
    model: Place | None
    prompts: Place | Sequence[Place] | None
    limit: int | None
    device: str | None
    dtype: str | None
    batch_size: int | None
    compile: bool | None


def plan(suite: Place = "sandbox", **options: Unpack[Options]) -> pd.DataFrame:
    """The cases that a run would draw, with its totals in `attrs["totals"]`."""
    return plan_job(_job(suite, options))


def run(
    suite: Place = "sandbox",
    *,
    out: Place | None = None,
    against: Place | Sequence[Place] | None = None,
    workers: int | None = None,
    ray_address: str | None = None,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Score the methods and return the leaderboard, ranked with the stored runs in `against` if any."""
    job = _job(suite, options)
    folder = Path(out or Path("runs", slug(job.suite.name))).expanduser().resolve()
    if workers is not None and workers < 1:
        raise BadInput(f"there must be at least 1 worker, not {workers}")
    baselines = [record for place in _listed(against) for record in read_folder(Path(place))]
    check_cases(job)
    check_choices(job)
    setup = _setup(job, options, folder)
    from eraselab.report.build import leaderboard
    from eraselab.runner import OneWorker, run_job

    with _only_writer(folder):
        if ray_address or (workers or 1) > 1:
            from eraselab.cluster import ray_workers

            with ray_workers(setup, workers, ray_address) as many:
                run_job(job, many, folder, baselines)
        else:
            run_job(job, OneWorker(setup), folder, baselines)
        board = leaderboard(folder, *_listed(against))
    ours = board[(board["suite"] == job.suite.name) & board["method"].isin([m.label for m in job.methods])]
    ours = ours[ours["attack"].isin([attack.label for attack in job.attacks])]
    board.attrs |= {"exit_code": 3 if ours["status"].isin(["incomplete", "failed"]).any() else 0}
    return board


def erase(suite: Place = "sandbox", *, out: Place, **options: Unpack[Options]) -> pd.DataFrame:
    """Save the pipeline that one method makes as a diffusers folder, and return the edit's cost."""
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} already holds files; name a new or empty folder")
    if not options.get("methods"):
        raise BadInput("name the method to erase with")
    bench, edit = _edited(_job(suite, options), options)
    if edit.engine or edit.steer or edit.folder:
        raise BadInput("this method does more than change weights, and a diffusers folder holds only weights")
    with _writing(folder):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as aside:
            bench.studio.copy(edit.weights).save_pretrained(Path(aside, "model"))
            if folder.exists():
                folder.rmdir()
            Path(aside, "model").rename(folder)
    return pd.DataFrame([{"folder": str(folder), **edit.cost}])


def generate(suite: Place = "sandbox", *, out: Place, **options: Unpack[Options]) -> pd.DataFrame:
    """Write `{case_number}_{sample}.png` for each case, from the base model or one method's."""
    job, folder = _job(suite, {**options, "attacks": "prompt"}, []), Path(out).expanduser()
    if job.sensitive:
        raise BadInput("these prompts are sensitive: their images are only scored, by `run`, and never written")
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"{folder} is a file, not a folder")
    bench, edit = _edited(job, options)
    from eraselab.studio import png

    targets = job.targets[:1] if len(job.methods) > 1 else job.targets
    cases = list(dict.fromkeys(case for target in targets for case in job.cases(job.attacks[0], target)))
    bench.expect(len(cases))
    size, lost = bench.studio.engine.batch_size, 0
    with progress("generating", len(cases)) as advance, _writing(folder):
        for batch in batches(cases, size):
            for case, image in zip(batch, bench.studio.generate(edit, batch), strict=True):
                lost += image is None
                if image is not None:
                    with written_aside(folder / file_name(case)) as aside:
                        aside.write_bytes(png(image))
            advance(len(batch))
    if lost:
        raise EraselabError(f"{lost} of {len(cases)} images were not finite or blacked out, and were not written")
    rows = [(str(folder / file_name(case)), case.number, case.sample, case.prompt, case.seed) for case in cases]
    return pd.DataFrame(rows, columns=["file", "case_number", "sample", "prompt", "seed"])


def judge(
    name: Wanted,
    images: Place | Sequence[Place],
    *,
    text: str | None = None,
    reference: Place | None = None,
    suite: Place | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Score image files with one judge, set up as in `suite` if one is named."""
    paths = image_paths(_listed(images))
    choice = Choice.parse("judge", name, load_suite(suite).judge if suite else None)
    from eraselab.devices import choose_device

    return judge_files(choice.build(str(choose_device(device))), paths, text, reference)


def neighbours(suite: Place = "sandbox", **options: Unpack[Options]) -> pd.DataFrame:
    """Each target's Concept Neighborhood: the suite's candidates, nearest first."""
    job = _job(suite, options)
    setup = _setup(job, options)
    from eraselab.bench import Bench

    bench = Bench(setup)
    rows = [
        (concept, rank, name, round(similarity, 4))
        for target in job.targets
        for concept in target.concepts
        for rank, (name, similarity) in enumerate(bench.context(target).neighbours(concept).items(), 1)
    ]
    return pd.DataFrame(rows, columns=["concept", "rank", "neighbour", "similarity"])


def speed(
    parts: str | Sequence[str] | None = None, *, sd14: bool = False, images: int = 256, **options: Unpack[Options]
) -> pd.DataFrame:
    """Time features beside the stock way, on the sandbox or on Stable Diffusion 1.4's networks with random weights."""
    parts = _listed(parts) or [part for part in TIMED if not sd14 or part not in ("methods", "suite")]
    if strangers := set(parts) - set(TIMED):
        raise unknown("part", min(strangers), TIMED)
    if images < 1:
        raise BadInput(f"there must be at least 1 image, not {images}")
    job = _job("sandbox", options)
    setup = _setup(job, options)
    from eraselab.devices import choose_device
    from eraselab.timing.architecture import save_random_stable_diffusion
    from eraselab.timing.race import Race

    with tempfile.TemporaryDirectory() as folder:
        if sd14:
            save_random_stable_diffusion(Path(folder), str(choose_device(setup.device)))
            job.suite.model, job.suite.sampler, job.suite.attack = folder, Sampler(name="ddim"), {}
        race, laps = Race(setup, images), []
        for lap in (lap for part in parts for lap in getattr(race, part)()):
            console.print(f"{lap.feature}: {lap.seconds:.4g} s, stock {lap.stock_seconds or float('nan'):.4g} s")
            laps.append(asdict(lap))
    table = pd.DataFrame(laps).astype({"stock_seconds": float, "difference": float})
    table.insert(4, "ratio", (table["stock_seconds"] / table["seconds"]).round(2))
    return table.round(5)


def _listed(value: Any) -> list[Any]:
    single = isinstance(value, str | Path) or callable(value)
    return [value] if single else list(() if value is None else value)


def _job(name: Place, options: Options, default_methods: list[str] | None = None) -> Job:
    if extra := options.keys() - Options.__annotations__.keys():
        raise unknown("argument", min(extra), Options.__annotations__)
    suite = load_suite(name)
    suite.model = str(options.get("model") or suite.model)
    suite.methods = suite.methods if default_methods is None else default_methods
    wanted = {kind: _listed(options.get(kind)) for kind in ("methods", "attacks", "judges", "concepts")}
    prompts = [Path(place).expanduser() for place in _listed(options.get("prompts"))]
    return Job(suite, prompts, options.get("limit"), **wanted)


def _setup(job: Job, options: Options, out: Path | None = None) -> "Setup":
    dtype, batch_size = options.get("dtype"), options.get("batch_size")
    if dtype and dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    if batch_size is not None and batch_size < 1:
        raise BadInput(f"the batch size must be at least 1, not {batch_size}")
    if job.sensitive:
        console.print(DROPPED.format(job.dropped_rows))
    from eraselab.bench import Setup

    return Setup(job, out, options.get("device"), dtype, batch_size, options.get("compile"))


def _edited(job: Job, options: Options) -> tuple["Bench", "Edit"]:
    """The one model that `erase` and `generate` work on."""
    if len(job.methods) > 2 or (len(job.methods) == 2 and len(job.targets) > 1):
        raise BadInput("name one method and one concept; 'a+b' erases two concepts in one model")
    check_choices(job)
    setup = _setup(job, options)
    from eraselab.bench import Bench

    bench = Bench(setup)
    try:
        return bench, bench.edit(job.methods[-1], job.targets[0])
    except EraselabError:
        raise
    except Exception as error:
        raise EraselabError(f"{job.methods[-1].label} failed: {one_line(error)}") from error


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise cannot_write(folder, error) from error


@contextmanager
def _only_writer(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock").acquire(blocking=False)
    except filelock.Timeout as error:
        raise BadInput(f"another run is writing to {folder}; wait for it, or choose another --out") from error
    except OSError as error:
        raise BadInput(f"cannot use {folder} as the output folder: {error.strerror}") from error
    with lock, _writing(folder):
        for leftover in folder.rglob(f".{'?' * 32}.part"):  # what a killed run was in the middle of writing
            leftover.unlink()
        yield
