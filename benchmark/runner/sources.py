"""The images that editing attacks start from: the base model's, another model's, or a folder's."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageOps

from eraselab.erasure.erased_model import UNEDITED
from eraselab.erasure.model_host import ModelHost
from eraselab.errors import EraselabError
from eraselab.models.families import SD, family_of
from eraselab.storage.case_folders import SourceFolder, file_name
from eraselab.storage.records import BASE_SOURCES
from eraselab.suites.schema import Sources
from eraselab.types import Case, Pixels


class SourceImages:
    """The pictures that editors start from: the base model's, another model's, or a folder's."""

    def __init__(self, settings: Sources, base: ModelHost) -> None:
        self._host, self._size = base, base.size
        self._folder = SourceFolder(settings.folder) if settings.folder else None
        self.key: object = BASE_SOURCES
        if self._folder:
            self.key = self._folder.digest()
        elif settings.model:
            allowed = (family_of(settings.model, settings.revision) or SD).dtypes
            dtype = base.dtype if str(base.dtype).removeprefix("torch.") in allowed else getattr(torch, allowed[0])
            self._host = ModelHost(settings, base.device, dtype, base.store)
            self.key = [self._host.digest, settings.sampler.model_dump()]

    @property
    def configs(self) -> str:
        return self._host.configs

    def of(self, cases: Sequence[Case]) -> list[Pixels]:
        distinct = list(dict.fromkeys(case.source for case in cases))
        images = map(self._folder.read, distinct) if self._folder else self._host.generate(UNEDITED, distinct)
        fitted = {case: self._fitted(case, image) for case, image in zip(distinct, images, strict=True)}
        return [fitted[case.source] for case in cases]

    def _fitted(self, case: Case, image: Pixels | None) -> Pixels:
        if image is None:
            raise EraselabError(f"the source image {file_name(case)} is missing, not finite or blank")
        return np.asarray(ImageOps.fit(Image.fromarray(image), (self._size, self._size)))
