"""Images on a shelf of the store, as lossless PNG files named by their case."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import astuple

import numpy as np
from PIL import Image

from eraselab.core import Case, Pixels
from eraselab.files import digest
from eraselab.judges.batches import on_threads
from eraselab.store import Shelf


class ImageShelf:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def __contains__(self, case: Case) -> bool:
        return _name(case) in self._shelf

    def get(self, cases: Sequence[Case]) -> list[Pixels | None]:
        return on_threads(lambda case: _decoded(self._shelf.get(_name(case))), cases)

    def put(self, images: Mapping[Case, Pixels | None]) -> None:
        finite = {_name(case): image for case, image in images.items() if image is not None}
        if self._shelf.folder and finite:
            self._shelf.put(dict(zip(finite, on_threads(png, list(finite.values())), strict=True)))


def case_key(case: Case) -> str:
    return digest(astuple(case))


def png(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def _name(case: Case) -> str:
    return f"{case_key(case)}.png"


def _decoded(file: bytes | None) -> Pixels | None:
    return None if file is None else np.asarray(Image.open(io.BytesIO(file)))
