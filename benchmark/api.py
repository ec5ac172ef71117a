"""The verbs, as Python functions. Each checks its input before it imports torch or loads a model."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from eraselab.errors import BadInput, EraselabError, portable
from eraselab.judges.files import ImageLike, checked_images, judge_files
from eraselab.metrics.own import checked_metrics
from eraselab.planning.downloads import fetch_downloads, job_to_fetch
from eraselab.planning.plan import Plan
from eraselab.plugins.spec import JudgeSpec, Wanted
from eraselab.report.published.figures import names_published
from eraselab.runner.arguments import Options, Place, Plugins, RunOptions, TuneOptions, listed, verb
from eraselab.runner.request import check_device, check_job, job_of, metrics_of, plan_of, require_gpu_for_days, setup_of
from eraselab.runner.whole_run import finished_run
from eraselab.storage import cache
from eraselab.storage.baselines import names_shipped, scores_folder
from eraselab.storage.case_folders import file_name, model_of_images
from eraselab.storage.history import replaced_models
from eraselab.storage.merging import read_folder
from eraselab.suites.job import Job
from eraselab.suites.schema import SuiteLike, load_suite
from eraselab.utils.files import only_writer
from eraselab.utils.progress import console

if TYPE_CHECKING:
    from eraselab.erasure.erased_model import ErasedModel
    from eraselab.report.build import Leaderboard
    from eraselab.runner.worker import Worker


@verb
def run(suite: SuiteLike = "sandbox", *, show: bool = False, **options: Unpack[RunOptions]) -> pd.DataFrame:
    """Score methods, write the tables and the report, and return the leaderboard.

    Args:
        suite: A built-in suite's name, a TOML file, or a dictionary like one.
        show: Print the tables, as the command line does.
        **options

    Returns:
        A row for each method and attack. `attrs["exit_code"]` is 3 if one of this run's is incomplete or failed, and
        `attrs["tracebacks"]` has the traceback of each method's first failure.

    Example:
        >>> board = eraselab.run("sandbox", methods=["uce", my_method], concepts="fox", attacks="prompt")
        >>> board[["method", "acc_e", "acc_p"]]
    """
    planned, folder, baselines = plan_of(suite, options, job_to_fetch)
    job, theirs = planned.job, [record for records in baselines for record in records]
    from eraselab.report.build import rebuild

    with finished_run(planned, options, folder, baselines) as (own, tracebacks):
        board = _shown(rebuild(theirs, folder, metrics=metrics_of(job, options), own=own), show)
    ours = board[(board["suite"] == job.suite.name) & board["method"].isin([m.label for m in job.methods])]
    ours = ours[ours["attack"].isin([attack.label for attack in job.attacks])]
    board.attrs |= {"exit_code": _exit_code(ours), "tracebacks": tracebacks}
    return board


@verb
def plan(suite: SuiteLike = "sandbox", **options: Unpack[RunOptions]) -> pd.DataFrame:
    """The cases that a run would draw, and what it would cost. It refuses what `run` would, and loads no model.

    Args:
        suite: As for `run`.
        **options

    Returns:
        The cases of the first attack. `attrs["totals"]` has the run's cost in words, `attrs["images"]` the fewest and
        most images, and `attrs["bytes"]` the disk.

    Example:
        >>> print(*eraselab.plan("characters", methods="uce").attrs["totals"], sep="\\n")
    """
    planned = plan_of(suite, options)[0]
    if not options.get("ray_address"):
        check_device(options)
    return planned.table(options.get("compile"))


@verb
def fetch(suite: SuiteLike = "sandbox", **options: Unpack[RunOptions]) -> pd.DataFrame:
    """Download all that a run needs, so that it can go on without a network, and list it.

    Args:
        suite: As for `run`.
        **options

    Example:
        >>> eraselab.fetch("imagenette")["bytes"].sum()
    """
    job = plan_of(suite, options, job_to_fetch)[0].job
    rows = [(download.name, download.size) for download in fetch_downloads(job)]
    return pd.DataFrame(rows, columns=["name", "bytes"]).astype({"bytes": "Int64"})


@verb
def tune(suite: SuiteLike = "sandbox", *, out: Place, trials: int = 10, **options: Unpack[TuneOptions]) -> pd.DataFrame:
    """Search each method's options on the suite's development concepts, and write `trials.csv` and `best.toml`.

    Args:
        suite: As for `run`. `concepts`, `attacks` and `limit` take the place of those in its `[tuning]` table.
        out: The folder to write. Tuning again resumes.
        trials: How many each method gets.
        **options

    Returns:
        A row for each trial. `attrs["best"]` has each method's best options, and `attrs["exit_code"]` is 3 if all the
        trials of one failed.

    Example:
        >>> eraselab.tune("sandbox-robustness", methods="my.py:erase", out="tuned").attrs["best"]
    """
    from eraselab.tuning import request

    return request.tune(suite, trials, Path(out).expanduser().resolve(), options)


def leaderboard(
    *folders: Place,
    out: Place | None = None,
    mine: Collection[str] | None = None,
    metrics: Plugins = None,
    show: bool = False,
) -> pd.DataFrame:
    """Rank the methods of several runs together, and write the tables and the report from their stored scores.

    Args:
        folders: Runs' folders, folders of those, or the names of built-in suites whose scores ship.
        out: Where to write, by default the first folder.
        mine: The methods to compare with the best of the others, by default those that are not built in.
        metrics: Metrics of your own for the tables, as "my.py:name" or functions.
        show: Print the tables, as the command line does.

    Example:
        >>> eraselab.leaderboard("runs/mine", "results/sandbox").to_parquet("board.parquet")
    """
    if not folders:
        raise BadInput("name at least one folder of scores")
    if not out and names_shipped(folders[0]):
        raise BadInput(f"{folders[0]} stands for scores in the package, so name a folder to write to with --out")
    from eraselab.report.build import rebuild

    own = checked_metrics(listed(metrics))
    runs = [folders[0], *(folder for folder in folders[1:] if not names_published(folder))]  # those are shown anyway
    records = [record for folder in runs for record in read_folder(scores_folder(folder))]
    mine = None if mine is None else listed(mine)
    board = _shown(rebuild(records, Path(out or folders[0]).expanduser(), metrics=own, mine=mine), show)
    board.attrs["exit_code"] = _exit_code(board)
    return board


def scores(folder: Place) -> pd.DataFrame:
    """The per-image scores of all the records in a folder, each row with its suite, attack, method and `method_seed`.

    Args:
        folder: A run's folder, or a folder of those.

    Example:
        >>> images = eraselab.scores("runs/sandbox")
        >>> images.query("erased and found == 1 and method != 'none'")[["method", "prompt", "seed"]]
    """
    records = read_folder(Path(folder).expanduser())
    labels = [(record.suite, record.attack, record.method, record.seed) for record in records]
    names = ["suite", "attack", "method", "method_seed", None]
    table = pd.concat([record.scores for record in records], keys=labels, names=names)
    return table.reset_index(level=[0, 1, 2, 3], allow_duplicates=True).reset_index(drop=True)


def check(
    folder: Place,
    against: Place,
    *,
    out: Place | None = None,
    tolerance: Mapping[str, float] | None = None,
    alpha: float = 0.05,
    metrics: Plugins = None,
) -> pd.DataFrame:
    """Find what has become worse than in a baseline, and write `check.md` and `check.xml`.

    Args:
        folder: The new run.
        against: The baseline's folder, a built-in suite's name, or "published" for the papers' figures.
        out: Where to write, by default `folder`.
        tolerance: The change that passes, by metric, where that is not the metric's own.
        alpha: The chance of any false alarm, over all comparisons together.
        metrics: Metrics of your own to compare too, as "my.py:name" or functions.

    Returns:
        A finding for each comparison, worst first. `attrs["exit_code"]` is 0, or 1 for a regression or a disagreement,
        or 3 when rows are missing.

    Example:
        >>> findings = eraselab.check("runs/tonight", "runs/baseline", tolerance={"acc_p": 2})
        >>> findings.query("finding == 'regression'")
    """
    from eraselab.report import gate

    new, place = (Path(each).expanduser() for each in (folder, out or folder))
    return gate.check(new, scores_folder(against), place, tolerance or {}, alpha, checked_metrics(listed(metrics)))


def clean(folder: Place, *, everything: bool = False) -> pd.DataFrame:
    """Delete what is stale in a run's cache, and return the bytes freed. The scores stay.

    Args:
        folder: A run's folder.
        everything: Empty the whole cache.

    Example:
        >>> eraselab.clean("runs/sandbox")["bytes"].sum()
    """
    folder = Path(folder).expanduser()
    if not (folder / "store").is_dir():
        raise BadInput(f"{folder} holds no store; give the --out folder of an `eraselab run`")
    with only_writer(folder):
        freed = list(cache.clean(folder, () if everything else replaced_models(folder), everything))
    return pd.DataFrame([(k, sum(n for kind, n in freed if kind == k)) for k in cache.KINDS], columns=["kind", "bytes"])


@verb
def erase(suite: SuiteLike = "sandbox", *, out: Place, **options: Unpack[Options]) -> pd.DataFrame:
    """Save one method's model, and return what the erasing cost.

    Args:
        suite: As for `run`. It gives the base model and the method's settings.
        out: A new folder for a diffusers pipeline, or a new file whose name ends in .safetensors.
        **options

    Example:
        >>> eraselab.erase(methods="uce", concepts="fox", out="no-fox")
    """
    folder = Path(out).expanduser().resolve()
    as_file = folder.suffix == ".safetensors" and not folder.is_dir()
    if as_file and folder.exists():
        raise BadInput(f"{folder} already exists; name a new file")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise BadInput(f"{folder} already holds files; name a new or empty folder")
    if not options.get("methods"):
        raise BadInput("name the method to erase with")
    job = job_of(suite, options)
    with _erased(job, options) as (worker, model):
        from eraselab.runner.exports import save_model

        save_model(worker, model, folder, as_file)
    return pd.DataFrame([{"file" if as_file else "folder": str(folder), **model.cost}])


@verb
def generate(suite: SuiteLike = "sandbox", *, out: Place, **options: Unpack[Options]) -> pd.DataFrame:
    """Write `{case_number}_{sample}.png` for each case, from the base model or one method's, and list the files.

    Args:
        suite: As for `run`.
        out: The folder to write.
        **options

    Example:
        >>> eraselab.generate(prompts=["a fox", "a wolf at night"], methods="uce", concepts="fox", out="pictures")
    """
    if any(attack != "prompt" for attack in listed(options.get("attacks"))):
        raise BadInput("generate draws from prompts alone; to put a model under an attack, use run")
    job, folder = job_of(suite, {**options, "attacks": "prompt"}, []), Path(out).expanduser()
    if job.sensitive:
        raise BadInput("these prompts are sensitive: their images are only scored, by `run`, and never written")
    targets = job.targets[:1] if len(job.methods) > 1 else job.targets
    cases = list(dict.fromkeys(case for target in targets for case in job.cases(job.attacks[0], target)))
    model_there = model_of_images(folder, cases)
    with _erased(job, options, draws_cases=True) as (worker, model):
        from eraselab.runner.exports import save_images

        save_images(worker, model, cases, folder, model_there)
    rows = [(str(folder / file_name(case)), case.number, case.sample, case.prompt, case.seed) for case in cases]
    return pd.DataFrame(rows, columns=["file", "case_number", "sample", "prompt", "seed"])


def judge(
    name: Wanted,
    images: ImageLike | Sequence[ImageLike],
    *,
    text: str | None = None,
    reference: ImageLike | Sequence[ImageLike] | None = None,
    suite: SuiteLike | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Score images with one judge, and return a row for each.

    Args:
        name: A judge's name with options, or a class or an instance.
        images: Files, folders, PIL images, or arrays of height x width x 3 bytes.
        text: The concept that the images should show.
        reference: For a judge that compares: one image for all, one for each, or a folder with the same file names.
        suite: Set the judge up as this suite does.
        device: By default a GPU, if there is one.

    Example:
        >>> eraselab.judge("resnet50-hf", [Image.open("a.png"), "photos/"], text="golf ball")
    """
    found, references = checked_images(_images(images)), _images(reference)
    spec = JudgeSpec.parse(name, load_suite(suite).judge if suite else None)
    from eraselab.utils.devices import choose_device, own_random_state

    with own_random_state():
        return judge_files(spec.build(str(choose_device(device))), found, text, references)


@verb
def neighbours(suite: SuiteLike = "sandbox", **options: Unpack[Options]) -> pd.DataFrame:
    """Each target's Concept Neighborhood: the suite's candidates, nearest first.

    Args:
        suite: As for `run`.
        **options

    Example:
        >>> eraselab.neighbours(concepts="fox").head(5)
    """
    job = job_of(suite, options, [])
    with _worker(job, options) as worker:
        rows = [
            (concept, rank, name, round(similarity, 4))
            for target in job.targets
            for concept in target.concepts
            for rank, (name, similarity) in enumerate(worker.context(target).neighbours(concept).items(), 1)
        ]
    return pd.DataFrame(rows, columns=["concept", "rank", "neighbour", "similarity"])


@verb
def speed(
    parts: str | Sequence[str] | None = None,
    *,
    sd14: bool = False,
    images: int = 128,
    full: bool = False,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Time features beside the stock way, and return the ratios.

    Args:
        parts: Some of those that `eraselab speed --help` lists. By default all.
        sd14: Use Stable Diffusion 1.4's networks with random weights, instead of the sandbox.
        images: The size of the generation job, which decides whether to compile.
        full: Run whole suites, trainings and searches. By default they are cut short.
        **options

    Example:
        >>> eraselab.speed("generation")[["feature", "stock", "ratio"]]
    """
    from eraselab.timing import request

    return request.speed(listed(parts), sd14, images, full, options)


def _images(value: Any) -> list[Any]:
    is_one_array = isinstance(value, np.ndarray) and value.ndim < 4
    return [value] if is_one_array else listed(value)


def _shown(board: "Leaderboard", show: bool) -> pd.DataFrame:
    if show:
        from eraselab.report import terminal

        terminal.show(board)
    return board.rows


def _exit_code(rows: pd.DataFrame) -> int:
    return EraselabError.exit_code if rows["status"].isin(["incomplete", "failed"]).any() else 0


@contextmanager
def _worker(job: Job, options: Options, draws_cases: bool = False) -> Iterator["Worker"]:
    check_job(job, options)
    check_device(options)
    require_gpu_for_days(Plan(job), options, draws_cases)
    setup = setup_of(job, options)
    from eraselab.runner.worker import Worker
    from eraselab.utils.devices import own_random_state

    with own_random_state():
        worker = Worker(setup)
        console.print(f"running on {worker.running}")
        yield worker


@contextmanager
def _erased(job: Job, options: Options, draws_cases: bool = False) -> Iterator[tuple["Worker", "ErasedModel"]]:
    """The one model that `erase` and `generate` work on."""
    if len(job.methods) > 2 or (len(job.methods) == 2 and len(job.targets) > 1):
        raise BadInput("name one method, one seed and one concept; 'a+b' erases two concepts in one model")
    with _worker(job, options, draws_cases) as worker:
        try:
            model = worker.erase(job.methods[-1], job.targets[0])
        except Exception as error:
            raise portable(error) from error
        for remark in model.remarks:
            console.print(remark)
        with model:
            yield worker, model
