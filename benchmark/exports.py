"""An edited model written out for use elsewhere: as a diffusers folder, or as images."""

import tempfile
from pathlib import Path

from eraselab.bench import Bench
from eraselab.core import Case, batches
from eraselab.errors import BadInput, EraselabError
from eraselab.files import case_key, digest, writing_to, written_aside
from eraselab.folders import file_name
from eraselab.image_store import png
from eraselab.model_files import INDEX, erased_before, note_erased
from eraselab.progress import progress
from eraselab.studio import Edit


def save_model(bench: Bench, edit: Edit, folder: Path) -> None:
    """Into a new or empty folder, which is a model only once it is whole."""
    if edit.engine or edit.process or edit.steer or edit.folder:
        raise BadInput("this method does more than change weights, and a diffusers folder holds only weights")
    job = bench.job
    erased = [concept for concept in job.targets[0].concepts if edit.weights and not job.shares(concept)]
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as aside:
            bench.studio.copy(edit.weights).save_pretrained(aside)
            note_erased(Path(aside), sorted({*erased_before(job.suite.model, job.suite.revision), *erased}))
            for part in sorted(Path(aside).iterdir(), key=lambda part: part.name == INDEX):
                part.rename(folder / part.name)


def save_images(bench: Bench, edit: Edit, cases: list[Case], folder: Path, model_there: str | None) -> None:
    """Each file names its model and case, so that a folder never mixes two models' images."""
    model, lost = digest(bench.studio.key, edit.identity or edit.key), 0
    if model_there not in (None, model):
        raise BadInput(f"{folder} already holds images of another model or sampler; name a new folder")
    bench.expect(len(cases))
    with progress("generating", len(cases)) as advance, writing_to(folder):
        for batch in batches(cases, bench.studio.engine.batch_size):
            for case, image in zip(batch, bench.studio.draw(edit, list(batch)), strict=True):
                lost += image is None
                if image is not None:
                    with written_aside(folder / file_name(case)) as aside:
                        aside.write_bytes(png(image, model=model, case=case_key(case)))
            advance(len(batch))
    if lost:
        raise EraselabError(f"{lost} of {len(cases)} images were not finite or blank, and were not written")
