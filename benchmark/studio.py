"""The studio holds the base model, puts edits on it, and draws whatever images the store lacks."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from eraselab.core import Case
from eraselab.engine.denoiser import Denoiser
from eraselab.engine.engine import Engine, Images
from eraselab.engine.identity import configs_digest, model_digest
from eraselab.engine.load import Pipeline, load_pipeline
from eraselab.engine.sampling import Steer, make_scheduler
from eraselab.engine.weights import Weights, placed, rebuilt, tensors_of, weights_of
from eraselab.files import digest
from eraselab.folders import ImageFolder
from eraselab.image_store import ImageShelf
from eraselab.store import Store
from eraselab.suite import Sources, Suite
from eraselab.workload import worth_compiling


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
    code: tuple[str, ...] = ()  # the method's modules, when they also act during sampling

    @property
    def owner(self) -> str | None:
        """Whom the store files its work under. The base model's serves every method."""
        return None if self.key == UNEDITED.key else self.key


UNEDITED = Edit()


class Studio:
    def __init__(self, origin: Suite | Sources, device: torch.device, dtype: torch.dtype, store: Store) -> None:
        assert origin.model
        self.original = load_pipeline(origin.model, origin.revision)  # float32, on the CPU, never handed to a method
        self.digest = model_digest(self.original)
        self.configs = configs_digest(self.original, make_scheduler(self.original, origin.sampler.name))
        self.key = digest(self.digest, self.configs, origin.sampler.model_dump(), str(dtype), device.type)
        self.store, self._sampler = store, origin.sampler
        self._placed = partial(placed, device=device, dtype=dtype)
        if (device.type, dtype) == ("cpu", torch.float32):  # then the engine needs no copy of its own
            for tensor in tensors_of(self.original).values():
                tensor.data = self._placed(tensor.data)
        self.engine = Engine(rebuilt(self.original, self._placed), origin.sampler, device, dtype)
        self._worn: Weights | None = UNEDITED.weights
        self._replaced: set[str] = set()
        self._expected = 0
        self.compile: bool | None = None  # None: when it pays
        self.memory: dict[Any, Any] = {}  # for work on the base model that serves every method

    @cached_property
    def unedited(self) -> Denoiser:
        """The base model once more, for attacks that use it beside the edited one."""
        return Engine(rebuilt(self.original, self._placed), self._sampler, self.engine.device, self.engine.dtype).model

    def copy(self, weights: Weights | None = None) -> Pipeline:
        """A float32 pipeline that its taker may change at will, with these weights in place of the base model's."""
        device = self.engine.device
        pipe = rebuilt(self.original, lambda w: w.to(device, memory_format=torch.contiguous_format, copy=True))
        live = weights_of(pipe)
        for name, weight in (weights or {}).items():
            live[name].copy_(weight)
        return pipe

    def expect(self, image_steps: int) -> None:
        """Hear of work to come, and compile once there is enough of it to repay the wait."""
        self._expected += image_steps
        pays = self.engine.device.type == "cuda" and worth_compiling(self._expected, self.engine.size)
        if pays if self.compile is None else self.compile:
            self.engine.compile()

    def wearing(self, weights: Weights, steer: Steer | None = None) -> Engine:
        """The one engine, with these weights in place of the base model's, so that it is compiled once for all."""
        if weights is not self._worn:
            self.wearing_each(weights.items())
            self._worn = weights
        self.engine.steer = steer
        return self.engine

    def wearing_each(self, weights: Iterable[tuple[str, Tensor]]) -> Engine:
        """The same for weights that come one at a time, so that they need never all exist at once."""
        original, live, before = weights_of(self.original), tensors_of(self.engine.pipe), set(self._replaced)
        self._worn, self.engine.steer, names = None, None, set()
        for name, weight in weights:
            self._replaced.add(name)
            names.add(name)
            live[name].data = self._placed(weight.detach())  # never in place: the engine may share the original's
        for name in before - names:
            live[name].data = self._placed(original[name])
        self._replaced = names
        if not all(name.startswith("unet.") for name in before | names):
            self.engine.forget()
        return self.engine

    def engine_for(self, edit: Edit) -> Engine:
        return edit.engine or self.wearing(edit.weights, edit.steer)

    def shelf(self, edit: Edit, attack_key: object = "prompt", code: Sequence[str] = ()) -> ImageShelf:
        """Where a model's images under one attack are kept. `code` names the attack's modules."""
        return ImageShelf(
            self.store.shelf("images", [__name__, *edit.code, *code], self.key, attack_key, edit=edit.owner)
        )

    def generate(self, edit: Edit, cases: Sequence[Case]) -> Images:
        """Plain images that will be wanted again, and so are all stored."""
        if edit.folder:
            return [edit.folder.read(case) for case in cases]
        return self.images(edit, cases, Engine.generate, self.shelf(edit), set(cases))

    def images(
        self,
        edit: Edit,
        cases: Sequence[Case],
        attack: Callable[[Engine, list[Case]], Images],
        shelf: ImageShelf,
        keep: Container[Case],
    ) -> Images:
        """The images that are on the shelf, and the rest newly drawn. Those in `keep` go onto it."""
        found = dict(zip(cases, shelf.get(cases), strict=True))
        if missing := [case for case, image in found.items() if image is None]:
            found |= zip(missing, self.engine_for(edit).draw(attack, missing), strict=True)
            shelf.put({case: found[case] for case in missing if case in keep})
        return [found[case] for case in cases]
