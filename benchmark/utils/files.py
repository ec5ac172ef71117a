"""Naming and writing files safely."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import astuple
from pathlib import Path

import filelock
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from eraselab.errors import BadInput, cannot_write
from eraselab.types import Case


def digest(*values: object) -> str:
    """A key for any JSON-like values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:32]


def case_key(case: Case) -> str:
    return digest(astuple(case))


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def slug(text: str) -> str:
    """A file name for a user's text: harmless, and distinct for distinct texts."""
    plain = re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:48]
    return text if plain == text and text else f"{plain}_{digest(text)[:8]}"


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` on success, so that a crash never leaves half a file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".eraselab-{uuid.uuid4().hex}.part")
    try:
        yield aside
        aside.replace(path)
    finally:
        aside.unlink(missing_ok=True)


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Turn a full disk or a read-only folder into one line."""
    try:
        yield
    except OSError as error:
        raise cannot_write(folder, error) from error


def remove_leftovers(folder: Path) -> None:
    """What a killed process was in the middle of writing in a run's folder."""
    for place in ("", "scores/**/", "store/**/"):
        for leftover in folder.glob(f"{place}.eraselab-{'?' * 32}.part"):
            leftover.unlink()


def png_text(**texts: str) -> PngInfo:
    info = PngInfo()
    for key, text in texts.items():
        info.add_text(key, text)
    return info


def read_image(path: Path | Image.Image) -> Image.Image:
    """An image as a viewer shows it: upright, in RGB, with transparency on white."""
    image = read_rgba(path)
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")


def read_rgba(path: Path | Image.Image) -> Image.Image:
    try:
        with nullcontext(path) if isinstance(path, Image.Image) else Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
            if image.mode.startswith("I;16"):  # Pillow would clip 16-bit grey to white
                image = image.point(lambda value: value / 257)
            return image.convert("RGBA")
    except (OSError, Image.DecompressionBombError) as error:
        raise BadInput(f"cannot read the image {path}: {error}") from error


@contextmanager
def only_writer(folder: Path) -> Iterator[None]:
    file = folder / ".lock"
    if file.is_file() and file.stat().st_size:  # locking would empty it
        raise BadInput(f"{file} is not eraselab's; choose another --out")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(file).acquire(blocking=False)
    except filelock.Timeout as error:
        raise BadInput(f"another run is writing to {folder}; wait for it, or choose another --out") from error
    except OSError as error:
        raise BadInput(f"cannot use {folder} as the output folder: {error.strerror}") from error
    with lock, writing_to(folder):
        remove_leftovers(folder)
        yield
