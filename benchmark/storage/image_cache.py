"""Images on a bucket of the store, as lossless PNG files named by their case."""

import io
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np
from PIL import Image

from eraselab.judges.batches import on_threads
from eraselab.storage.cache import Bucket
from eraselab.types import Case, Pixels
from eraselab.utils.files import case_key, png_text


class ImageBucket:
    """A bucket that holds an image for each case."""

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket

    def __contains__(self, case: Case) -> bool:
        return _name(case) in self._bucket

    @property
    def place(self) -> str:
        """Its folder within the run's, or ""."""
        return "/".join(self._bucket.folder.parts[-4:]) if self._bucket.folder else ""

    def get(self, case: Case) -> Pixels | None:
        return _decoded(self._bucket.get(_name(case)))

    def get_or_draw(
        self, cases: Sequence[Case], draw: Callable[[list[Case]], list[Pixels | None]], keep: Container[Case]
    ) -> list[Pixels | None]:
        """The images that are here, and the rest newly drawn. Of those, the ones in `keep` stay."""
        found = dict(zip(cases, on_threads(self.get, cases), strict=True))
        if missing := [case for case, image in found.items() if image is None]:
            found |= zip(missing, draw(missing), strict=True)
            self.put({case: found[case] for case in missing if case in keep})
        return [found[case] for case in cases]

    def put(self, images: Mapping[Case, Pixels | None]) -> None:
        finite = {_name(case): image for case, image in images.items() if image is not None}
        if self._bucket.folder and finite:
            self._bucket.put(dict(zip(finite, on_threads(png, list(finite.values())), strict=True)))


def png(pixels: Pixels, **texts: str) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=1, pnginfo=png_text(**texts))
    return file.getvalue()


def _name(case: Case) -> str:
    return f"{case_key(case)}.png"


def _decoded(file: bytes | None) -> Pixels | None:
    return None if file is None else np.asarray(Image.open(io.BytesIO(file)))
