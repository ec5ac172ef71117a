"""The verbs that use one model or one judge by itself."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd

from eraselab.errors import BadInput, portable
from eraselab.judges.files import ImageLike, checked_images, judge_files
from eraselab.planning.plan import Plan
from eraselab.plugins.spec import JudgeSpec, Wanted
from eraselab.runner.arguments import Options, Place, listed, verb
from eraselab.runner.request import check_device, check_job, job_of, require_gpu_for_days, setup_of
from eraselab.storage.case_folders import file_name, model_of_images
from eraselab.suites.job import Job
from eraselab.suites.loading import SuiteLike, load_suite
from eraselab.utils.progress import console

if TYPE_CHECKING:
    from eraselab.erasure.erased_model import ErasedModel
    from eraselab.runner.worker import Worker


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


def _images(value: Any) -> list[Any]:
    is_one_array = isinstance(value, np.ndarray) and value.ndim < 4
    return [value] if is_one_array else listed(value)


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
