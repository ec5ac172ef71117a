"""The images that editing attacks start from: the base model's, another model's, or a folder's."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageOps

from eraselab.core import Case, Pixels
from eraselab.errors import EraselabError
from eraselab.folders import SourceFolder, file_name
from eraselab.protocol import BASE_SOURCES
from eraselab.studio import UNEDITED, Studio
from eraselab.suite import Sources


class SourceImages:
    def __init__(self, settings: Sources, base: Studio) -> None:
        self._studio, self._size = base, base.size
        self._folder = SourceFolder(settings.folder) if settings.folder else None
        self.key: object = BASE_SOURCES
        if self._folder:
            self.key = self._folder.digest()
        elif settings.model:
            self._studio = Studio(settings, base.device, base.dtype, base.store)
            self.key = [self._studio.digest, settings.sampler.model_dump()]

    @property
    def configs(self) -> str:
        return self._studio.configs

    def of(self, cases: Sequence[Case]) -> list[Pixels]:
        distinct = list(dict.fromkeys(case.source for case in cases))
        images = map(self._folder.read, distinct) if self._folder else self._studio.generate(UNEDITED, distinct)
        fitted = {case: self._fitted(case, image) for case, image in zip(distinct, images, strict=True)}
        return [fitted[case.source] for case in cases]

    def _fitted(self, case: Case, image: Pixels | None) -> Pixels:
        if image is None:
            raise EraselabError(f"the source image {file_name(case)} is missing, not finite or blank")
        return np.asarray(ImageOps.fit(Image.fromarray(image), (self._size, self._size)))
