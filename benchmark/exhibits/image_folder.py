"""Chooses stored cases, and writes their pictures into a folder with `index.csv`."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import pandas as pd

from eraselab.errors import BadInput
from eraselab.exhibits.destinations import IMAGES, require_replaceable, signed_png
from eraselab.exhibits.printing import Printer
from eraselab.exhibits.remaking import Given
from eraselab.exhibits.shots import Print, Shot, sheets_of
from eraselab.metrics.measure import Row
from eraselab.report.sheets import SEED, write_csv
from eraselab.storage.image_cache import png
from eraselab.utils.files import slug, writing_to, written_aside

INDEX = "index.csv"
HEADINGS = [
    "file", "prompt", "seed", "sample", "method", SEED, "attack", "target", "concept", "case_number", "failure",
    "source", "note",
]  # fmt: skip
DIFFERENT = ".different.png"


def stored_shots(
    rows: Sequence[Row], failures: bool, targets: Sequence[str], numbers: Sequence[int], seeds: Sequence[int]
) -> list[Shot]:
    """The scored images of these rows, or only their failures. An empty choice allows all."""
    sheets = [sheet for row in rows for sheet in sheets_of(row, seeds)]
    if absent := set(numbers).difference(*(sheet.record.scores["case_number"] for sheet in sheets)):
        raise BadInput(f"no case has the number {min(absent)}; `eraselab.scores` and index.csv list each case_number")
    return [
        shot
        for sheet in sheets
        for shot in sheet.shots(list(sheet.failures) if failures else sheet.images.scored.nonzero()[0].tolist())
        if (not targets or shot.target in targets) and (not numbers or shot.case.number in numbers)
    ]


def write_images(shots: Sequence[Shot], folder: Path, given: Given) -> pd.DataFrame:
    """What cannot be had is in the index without a file. The index is also written if drawing ends in an error."""
    _require_room(folder, shots)
    printer = Printer(shots, given)
    if shots and len(printer.obstacles) == len(shots):
        raise BadInput(printer.obstacles[shots[0]])
    lines = {shot: index_line(shot, Print("missing", scores=shot.scores, note="not finished"), "") for shot in shots}
    with writing_to(folder), closing(printer.prints()) as prints:
        for file in (folder / name for shot in shots for name in _names(shot)):
            file.unlink(missing_ok=True)  # an earlier call's, which the new index would not describe
        try:
            for shot, made in prints:
                name = "" if made.pixels is None else _names(shot)[made.source == "different"]
                if made.pixels is not None:
                    with written_aside(folder / name) as aside:
                        aside.write_bytes(png(made.pixels, Software=IMAGES, Source=made.source))
                lines[shot] = index_line(shot, made, name)
        finally:
            index = pd.DataFrame(list(lines.values()), columns=None if lines else HEADINGS)
            write_csv(index, folder / INDEX)
    return index


def _names(shot: Shot) -> tuple[str, str]:
    """Its file's name, and the one that says that the picture is not the scored one."""
    method = slug(shot.record.method) + (f".seed-{shot.record.seed}" if shot.record.seed else "")
    stem = f"{method}/{slug(shot.attack)}/{slug(shot.target)}_{shot.position}"
    return f"{stem}.png", stem + DIFFERENT


def _require_room(folder: Path, shots: Sequence[Shot]) -> None:
    """An earlier call's pictures may be written again, but none may be left without its line in the index."""
    require_replaceable(folder / INDEX, ",".join(HEADINGS))
    names = {name for shot in shots for name in _names(shot)}
    for name in names:
        require_replaceable(folder / name, signed_png(IMAGES))
    earlier = pd.read_csv(folder / INDEX, usecols=["file"])["file"].dropna() if (folder / INDEX).exists() else ()
    if left := [name for name in earlier if name not in names and (folder / name).exists()]:
        raise BadInput(f"{folder} holds other images from an earlier call, such as {left[0]}; name a new folder")


def index_line(shot: Shot, made: Print, file: str) -> dict[str, Any]:
    case, record = shot.case, shot.record
    values = [file, f"{case.prompt} {case.edit}".strip(), case.seed, case.sample, record.method, record.seed]
    values += [shot.attack, shot.target, case.concept, case.number, shot.failure, made.source, made.note]
    scores = {f"score_{name}" if name in HEADINGS else name: value for name, value in made.scores.items()}
    return dict(zip(HEADINGS, values, strict=True)) | scores
