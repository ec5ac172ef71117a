"""A user's method, seen from the harness: it is applied elsewhere, and drawn there unless it only changed weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from eraselab.engine.engine import Images
from eraselab.engine.probe import agree, probing
from eraselab.engine.weights import Weights, widened
from eraselab.erasure.attacker import Attacker
from eraselab.erasure.context import Brief, Context
from eraselab.erasure.erased_model import ErasedModel
from eraselab.erasure.method_guest import Applied, Assignment
from eraselab.erasure.model_host import ModelHost
from eraselab.plugins.isolation.process import Process
from eraselab.plugins.isolation.server import server
from eraselab.plugins.spec import AttackSpec, JudgeSpec
from eraselab.storage.cache import one_run_key
from eraselab.types import Case, Pixels
from eraselab.utils.files import digest


class MethodProcess(Process):
    """Its public methods, apart from `apply`, `draw` and `rest`, are what the other process may ask of this one."""

    def __init__(self, host: ModelHost, ctx: Context, judge: Callable[[str], JudgeSpec]) -> None:
        super().__init__(server(on_cpu=host.device.type == "cpu"))
        self._host, self._ctx, self.judge = host, ctx, judge
        self._weights: Weights = {}
        self._attackers: list[Attacker | None] = []

    def apply(self, assignment: Assignment) -> ErasedModel:
        """The process ends here, unless the model needs it to be drawn."""
        try:
            self._host.make_room()
            applied: Applied = self.channel.call("apply", assignment)
        except BaseException:
            self.close()
            raise
        weights, self._weights = self._weights, {}
        self._ctx.judges_used |= applied.judges_used
        if applied.identity:  # code may do anything, so its images are reused only if it asks for that
            model = ErasedModel(one_run_key(), process=self, identity=digest(applied.identity, assignment.code.digest))
        else:
            self.close()
            model = ErasedModel.of_weights(weights)
        model.steers = applied.steers
        return replace(model, kept=applied.kept, cost=applied.cost, remarks=applied.remarks or model.remarks)

    def draw(
        self, attack: AttackSpec, cases: list[Case], sources: Sequence[Pixels] | None, attacker: Attacker | None
    ) -> Images:
        self._attackers.append(attacker)  # a search asks for plain images, and so comes back here
        try:
            self._host.make_room(self.rest)
            images: Images = self.channel.call("draw", attack, cases, sources, attacker.names if attacker else None)
        finally:
            self._attackers.pop()
        return images

    def rest(self) -> None:
        """Take the method's model off the card."""
        self.channel.call("rest")

    def close(self) -> None:
        self._host.occupant = None
        super().close()

    def neighbours(self, concept: str) -> dict[str, float]:
        found = self._ctx.neighbours(concept)
        self._host.make_room()
        return found

    def weight(self, name: str, values: np.ndarray) -> None:
        weight = torch.tensor(values)
        self._weights[name] = weight.to(self._host.working_dtype) if weight.is_floating_point() else weight

    def reproduces(self, cases: list[Case], images: Images) -> bool:
        """Whether this clean process draws the same from the method's weights alone."""
        with self._host.wearing(ErasedModel(weights=self._weights)) as engine, probing(engine, brief=True):
            return agree(engine.generate(cases), images, engine.dtype)

    def earlier_weight(self, name: str) -> np.ndarray:
        return widened(self._ctx.earlier[name]).numpy()

    def attackers_brief(self) -> Brief:
        attacker = self._attackers[-1]
        assert attacker and attacker.context
        return attacker.context().brief

    def ask_attacker(self, question: str, *arguments: Any) -> Any:
        answer = getattr(self._attackers[-1], question)(*arguments)
        self._host.make_room(self.rest)
        return answer
