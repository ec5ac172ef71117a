"""Folders of `{case_number}_{sample}.png`, as the papers' scripts write them."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from eraselab.core import Case, Pixels
from eraselab.errors import BadInput
from eraselab.files import digest, file_digest, read_image


def file_name(case: Case) -> str:
    return f"{case.number}_{case.sample}.png"


class ImageFolder:
    """Score images made elsewhere: a folder of {case_number}_{sample}.png. The path may hold {concept}."""

    def __init__(self, *, path: str, concepts: Sequence[str] = ()) -> None:
        self.path = Path(path.replace("{concept}", "+".join(concepts))).expanduser()
        if not self.path.is_dir():
            raise BadInput(f"the image folder {self.path} does not exist")
        self._files = {
            (int(match[1]), int(match[2])): file
            for file in sorted(self.path.iterdir())
            if (match := re.fullmatch(r"(\d+)_(\d+)\.(png|jpe?g|webp)", file.name, re.IGNORECASE))
        }
        if not self._files:
            raise BadInput(f"{self.path} holds no images named like 0_0.png")

    def digest(self) -> str:
        return digest([(file.name, file_digest(file)) for file in self._files.values()])

    def read(self, case: Case) -> Pixels | None:
        """None for a file that is missing or cannot be read."""
        try:
            return np.asarray(read_image(self._files[case.number, case.sample]))
        except (KeyError, BadInput):
            return None
