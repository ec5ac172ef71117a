"""An edited model written out for use elsewhere: as a diffusers folder, as a single file, or as images."""

import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from eraselab.engine.load import Pipeline
from eraselab.engine.weights import rebuilt_by_name
from eraselab.erasure.erased_model import ErasedModel
from eraselab.errors import BadInput, EraselabError
from eraselab.methods.formats.writing import is_stable_diffusion_1, single_file
from eraselab.models.files import ERASED, INDEX, erased_before, note_erased
from eraselab.runner.worker import Worker
from eraselab.storage.case_folders import file_name
from eraselab.storage.image_cache import png
from eraselab.types import Case, Pixels, batches
from eraselab.utils.files import case_key, digest, writing_to, written_aside
from eraselab.utils.progress import console, progress


def save_model(worker: Worker, model: ErasedModel, out: Path, as_file: bool = False) -> None:
    if not model.is_only_weights:
        raise BadInput("this method does more than change weights, and a saved model holds only weights")
    job = worker.job
    now = [concept for concept in job.targets[0].concepts if model.weights and not job.shares(concept)]
    erased = sorted({*erased_before(job.suite.model, job.suite.revision), *now})
    # From the original, so that what the method left alone keeps the precision of its files.
    pipe = rebuilt_by_name(worker.host.original, lambda name, w: model.weights.get(name, w).to(w.dtype).contiguous())
    with writing_to(out):
        (_save_file if as_file else _save_folder)(pipe, erased, out)


def _save_folder(pipe: Pipeline, erased: list[str], folder: Path) -> None:
    """Into a new or empty folder, which is a model only once it is whole."""
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as aside:
        pipe.save_pretrained(aside)
        note_erased(Path(aside), erased)
        for part in sorted(Path(aside).iterdir(), key=lambda part: part.name == INDEX):
            part.rename(folder / part.name)


def _save_file(pipe: Pipeline, erased: list[str], file: Path) -> None:
    with written_aside(file) as aside:
        try:
            save_file(single_file(pipe), aside, {"format": "pt", ERASED: json.dumps(erased)})
        except SafetensorError as error:  # as it reports a full disk
            raise OSError(str(error)) from error
        file.touch(exist_ok=False)  # one may have appeared while the method trained
        aside.chmod(file.stat().st_mode)  # safetensors lets only the owner read
    if not is_stable_diffusion_1(pipe):
        console.print(
            f"the model is not Stable Diffusion 1.x, so web UIs and --model cannot load {file.name}: "
            "apply it to the same base model with checkpoint:path=, or save a folder"
        )


def save_images(worker: Worker, model: ErasedModel, cases: list[Case], folder: Path, model_there: str | None) -> None:
    """Each file names its model and case, so that a folder never mixes two models' images."""
    identity, lost = digest(worker.host.key, model.identity or model.key), 0
    if model_there not in (None, identity):
        raise BadInput(f"{folder} already holds images of another model or sampler; name a new folder")
    worker.expect(len(cases))

    def write(drawn: tuple[Case, Pixels]) -> None:
        case, image = drawn
        with written_aside(folder / file_name(case)) as aside:
            aside.write_bytes(png(image, model=identity, case=case_key(case)))

    # A batch is written while the next is drawn, or a GPU would stand idle while its images are compressed.
    with progress("generating", len(cases)) as advance, writing_to(folder), ThreadPoolExecutor(1) as background:
        writing: Iterator[None] = iter(())
        for batch in batches(cases, worker.host.engine.batch_size):
            images = worker.host.draw(model, list(batch))
            drawn = [(case, image) for case, image in zip(batch, images, strict=True) if image is not None]
            lost += len(batch) - len(drawn)
            list(writing)  # waits, and raises what went wrong
            writing = background.map(write, drawn)
            advance(len(batch))
        list(writing)
    if lost:
        raise EraselabError(f"{lost} of {len(cases)} images were not finite or blank, and were not written")
