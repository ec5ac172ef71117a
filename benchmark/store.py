"""The store keeps finished work under keys made from its content, so resuming is doing the missing keys.

A shelf is a folder of zip files, one for each batch. A batch is written aside and renamed, so after a crash it is
whole or absent, the rest is batched as before, and several workers can fill one shelf without locks.
"""

import time
import zipfile
from collections.abc import Mapping
from functools import cache
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path

import eraselab
from eraselab import methods
from eraselab.errors import cannot_write
from eraselab.files import digest, file_digest, written_aside

FORMAT = 1
LIBRARIES = (
    "torch", "torchvision", "diffusers", "transformers", "tokenizers", "peft", "timm", "open-clip-torch", "lpips",
    "nudenet", "onnxruntime", "opencv-python-headless", "torch-fidelity", "numpy", "scipy", "pillow",
)  # fmt: skip


@cache
def versions() -> dict[str, str]:
    """The libraries that results depend on, and a digest of our own code."""
    folders = {Path(package.__file__ or "").parent for package in (eraselab, methods)}
    installed = {name: found.version for name in LIBRARIES for found in islice(distributions(name=name), 1)}
    sources = sorted({file_digest(path) for folder in folders for path in folder.rglob("*.py")})
    return {"eraselab": f"{eraselab.__version__}+{digest(sources)[:8]}"} | installed


class Shelf:
    """Bytes by name. With no folder it keeps nothing."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self._batch_of: dict[str, Path] = {}
        for path in sorted(folder.glob("*.zip")) if folder else ():
            try:
                with zipfile.ZipFile(path) as batch:
                    self._batch_of |= dict.fromkeys(batch.namelist(), path)
            except (OSError, zipfile.BadZipFile):
                continue  # a truncated batch is missing work, and is done again

    def get(self, name: str) -> bytes | None:
        if name not in self._batch_of:
            return None
        try:
            with zipfile.ZipFile(self._batch_of[name]) as batch:
                return batch.read(name)
        except (OSError, zipfile.BadZipFile, EOFError):
            return None

    def put(self, items: Mapping[str, bytes]) -> None:
        if not self.folder or not items:
            return
        path = self.folder / f"{time.time_ns()}-{digest(list(items))[:8]}.zip"  # a later batch replaces a damaged one
        try:
            with written_aside(path) as aside, zipfile.ZipFile(aside, "w") as batch:
                for name, content in items.items():
                    batch.writestr(name, content)
        except OSError as error:
            raise cannot_write(self.folder, error) from error
        self._batch_of |= dict.fromkeys(items, path)


class Store:
    def __init__(self, folder: Path | None, sensitive: bool = False) -> None:
        self._root = folder and folder / "store" / f"v{FORMAT}"
        self._sensitive = sensitive
        self._shelves: dict[str, Shelf] = {}

    def refresh(self) -> None:
        """See what other workers have stored since."""
        self._shelves = {}

    def shelf(self, kind: str, *key: object) -> Shelf:
        """The shelf of "edits", "images" or "scores" for `key`, under today's code and libraries."""
        if not self._root or (self._sensitive and kind == "images"):
            return Shelf(None)
        name = f"{kind}/{digest(versions(), key)}"
        if name not in self._shelves:
            self._shelves[name] = Shelf(self._root / name)
        return self._shelves[name]
