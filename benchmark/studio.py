"""The studio holds the base model, puts edits on it, and draws whatever images the store lacks."""

import copy
import io
import logging
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image

from eraselab.core import Case, Pixels
from eraselab.engine import tuning
from eraselab.engine.denoiser import Denoiser
from eraselab.engine.engine import Engine, Images
from eraselab.engine.load import Pipeline, load_pipeline
from eraselab.engine.sampling import Steer
from eraselab.engine.weights import Weights, model_digest, weights_of
from eraselab.files import digest
from eraselab.folders import ImageFolder
from eraselab.judges.batches import on_threads
from eraselab.store import Store
from eraselab.suite import Sampler

log = logging.getLogger(__name__)


@dataclass
class Edit:
    """What a method did to the base model."""

    key: str = "unedited"  # equal keys give equal images
    weights: Weights = field(default_factory=dict)  # the changed ones, when nothing else changed
    engine: Engine | None = None  # the method's own pipeline, when more than weights changed
    steer: Steer | None = None
    folder: ImageFolder | None = None  # images made elsewhere
    kept: list[str] = field(default_factory=list)  # the concepts that the method preserved on purpose
    cost: dict[str, float] = field(default_factory=dict)


UNEDITED = Edit()


class Studio:
    def __init__(self, model: str, sampler: Sampler, device: torch.device, dtype: torch.dtype, store: Store) -> None:
        self.original = load_pipeline(model)  # float32, on the CPU, never handed to a method
        self.digest = model_digest(self.original)
        self.engine = Engine(copy.deepcopy(self.original), sampler, device, dtype)
        self.store = store
        self.key = digest(self.digest, self._configs(), sampler, str(dtype), device.type)
        self._worn: Weights = {}
        self._expected = 0
        self.compile: bool | None = None  # None: when it pays
        self.memory: dict[Any, Any] = {}  # for work on the base model that serves every method

    @cached_property
    def unedited(self) -> Denoiser:
        """A second copy of the base model, for attacks that use it beside the edited one."""
        return Engine(self.copy(), self.engine.sampler, self.engine.device, self.engine.dtype).model

    def copy(self, weights: Weights | None = None) -> Pipeline:
        """A float32 pipeline that its taker may change at will, with these weights in place of the base model's."""
        pipe = copy.deepcopy(self.original).to(self.engine.device)
        live = weights_of(pipe)
        for name, weight in (weights or {}).items():
            live[name].copy_(weight)
        return pipe

    def expect(self, image_steps: int) -> None:
        """Hear of work to come, and compile once there is enough of it to repay the wait."""
        self._expected += image_steps
        pays = tuning.worth_compiling(self.engine.device, self._expected, self.engine.size)
        if pays if self.compile is None else self.compile:
            self.engine.compile()

    def wearing(self, weights: Weights, steer: Steer | None = None) -> Engine:
        """The one engine, with these weights in place of the base model's, so that it is compiled once for all."""
        if weights is not self._worn:
            original, live = weights_of(self.original), weights_of(self.engine.pipe)
            names = self._worn.keys() | weights.keys()
            for name in names:
                live[name].copy_(weights.get(name, original[name]).detach())
            if not all(name.startswith("unet.") for name in names):
                self.engine.forget()
            self._worn = weights
        self.engine.steer = steer
        return self.engine

    def engine_for(self, edit: Edit) -> Engine:
        return edit.engine or self.wearing(edit.weights, edit.steer)

    def generate(self, edit: Edit, cases: Sequence[Case]) -> Images:
        """Plain generation, stored."""
        if edit.folder:
            return [edit.folder.read(case) for case in cases]
        return self.images(edit, "prompt", cases, Engine.generate)

    def images(
        self, edit: Edit, attack_key: object, cases: Sequence[Case], draw: Callable[[Engine, list[Case]], Images]
    ) -> Images:
        shelf = self.store.shelf("images", self.key, edit.key, attack_key)
        stored = on_threads(lambda case: _decoded(shelf.get(f"{case_key(case)}.png")), cases)
        found = dict(zip(cases, stored, strict=True))
        if missing := [case for case, image in found.items() if image is None]:
            found |= zip(missing, within_memory(self.engine_for(edit), draw, missing), strict=True)
            if shelf.folder:
                finite = {case: image for case in missing if (image := found[case]) is not None}
                files = on_threads(png, list(finite.values()))
                shelf.put({f"{case_key(case)}.png": file for case, file in zip(finite, files, strict=True)})
        return [found[case] for case in cases]

    def _configs(self) -> list[Any]:
        parts = [part for _, part in sorted(self.original.components.items()) if hasattr(part, "config")]
        return [type(self.original).__name__, *(str(part.config) for part in parts)]


def within_memory(engine: Engine, draw: Callable[[Engine, list[Case]], Images], cases: list[Case]) -> Images:
    """Draw the cases, halving the batch size for as long as memory runs out."""
    try:
        return draw(engine, cases)
    except (RuntimeError, MemoryError) as error:
        if not tuning.is_out_of_memory(error) or len(cases) == engine.batch_size == 1:
            raise
    engine.batch_size = max(1, engine.batch_size // 2)
    log.warning("out of memory; going on with batches of %d", engine.batch_size)
    return engine.in_batches(lambda batch: within_memory(engine, draw, batch), cases)


def case_key(case: Case) -> str:
    return digest(astuple(case))


def png(pixels: Pixels) -> bytes:
    Image.fromarray(pixels).save(file := io.BytesIO(), "png", compress_level=1)
    return file.getvalue()


def _decoded(file: bytes | None) -> Pixels | None:
    return None if file is None else np.asarray(Image.open(io.BytesIO(file)))
