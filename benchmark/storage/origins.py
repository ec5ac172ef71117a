"""What it takes to draw a record's images again in a later process, and where its kept ones are.

It names this machine's files, so it lies in `DIR/origins/` and not in the record. A sensitive run has none.
"""

import os
import shutil
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel

from eraselab.storage.records import Record
from eraselab.suites.job import Job
from eraselab.utils.files import file_digest, written_aside

ORIGINS = "origins"


class Request(BaseModel):
    """A run as it was asked for, apart from its methods and attacks."""

    directory: str = ""  # the working directory, as seen from the run's folder
    suite: dict[str, Any]  # as it was read, so that later changes to its file do not count
    prompts: list[str] = []  # copies of the user's prompt files, in the run's folder
    reading: dict[str, Any] = {}
    concepts: list[str] = []
    in_turn: bool = False
    judges: list[str] = []  # without those that were passed in from Python

    @classmethod
    def of(cls, job: Job, folder: Path) -> Self:
        """This copies the prompt files, which may be temporary ones."""
        asked = job.asked
        copies = [f"{ORIGINS}/{file_digest(path)[:32]}{path.suffix}" for path in asked.prompts]
        for path, copy in zip(asked.prompts, copies, strict=True):
            if not (folder / copy).exists():
                with written_aside(folder / copy) as aside:
                    shutil.copyfile(path, aside)
        return cls(
            directory=os.path.relpath(Path.cwd(), folder),
            suite=job.suite.model_dump(mode="json"),
            prompts=copies,
            reading=asked.reading,
            concepts=asked.concepts,
            in_turn=asked.in_turn,
            judges=[judge.label for judge in job.judges if isinstance(judge.origin, str)],
        )


class Origin(BaseModel):
    """Of one record."""

    request: Request
    images: dict[str, str] = {}  # target: the bucket of its kept images, in the run's folder
    from_python: list[str] = []  # "method" and "attack", if they were functions that were passed in

    def write(self, record: Record) -> None:
        with written_aside(_place(record)) as aside:
            aside.write_text(self.model_dump_json(), encoding="utf-8")

    @classmethod
    def read(cls, record: Record) -> Self | None:
        try:
            return cls.model_validate_json(_place(record).read_bytes())
        except (OSError, ValueError):
            return None


def run_folder(record: Record) -> Path:
    """The folder of the run that made it, also if it has since moved to `earlier/`."""
    assert record.path
    folder = record.path.resolve().parents[3]
    return folder.parents[1] if folder.parent.name == "earlier" else folder


def _place(record: Record) -> Path:
    """By the file's content, which stays the same wherever it moves."""
    assert record.path
    return run_folder(record) / ORIGINS / f"{file_digest(record.path)[:32]}.origin.json"
