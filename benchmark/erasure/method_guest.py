"""Inside a method's own process: apply it, and find out by a probe how its pipeline must be drawn."""

import json
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import diffusers
import torch

from eraselab.allocator import reuse_freed_memory
from eraselab.engine.engine import Engine, Images, finite
from eraselab.engine.fingerprint import Fingerprint, swapped_scheduler
from eraselab.engine.load import Pipeline
from eraselab.engine.noise import private_cases
from eraselab.engine.own_loop import call_pipeline
from eraselab.engine.probe import agree, probing
from eraselab.engine.sampling import Steer
from eraselab.engine.weights import Weights, changed_weights, networks, weights_digest, widened
from eraselab.erasure.applying import apply_method
from eraselab.erasure.attacker import Attacker
from eraselab.erasure.attacking import run_attack
from eraselab.erasure.context import Brief, Context
from eraselab.erasure.model_host import ModelHost
from eraselab.plugins.info import MethodInfo
from eraselab.plugins.isolation import surroundings
from eraselab.plugins.isolation.channel import Channel, Closed
from eraselab.plugins.isolation.user_code import UserCode, is_users
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.storage.cache import Store
from eraselab.suites.schema import Sources
from eraselab.types import Case, Pixels, batches
from eraselab.utils.devices import release_memory
from eraselab.utils.files import digest, file_digest

PRELOADED = diffusers.StableDiffusionPipeline, diffusers.UNet2DConditionModel  # diffusers imports on first use


@dataclass
class Assignment:
    """All that a method's process needs to load the model and apply the method."""

    code: UserCode
    brief: Brief
    earlier: list[str]  # the names of the weights that earlier turns changed
    probes: list[str]  # prompts like those that the model will be scored on
    model: Sources
    device: torch.device
    dtype: torch.dtype
    batch_size: int
    threads: int
    sensitive: bool


@dataclass
class Applied:
    """What the harness hears of a method that has been applied."""

    kept: list[str]
    cost: dict[str, float]
    judges_used: dict[str, str]
    remarks: list[str] = field(default_factory=list)
    steers: bool = False
    identity: str = ""  # unless it changed only weights: equal for the same files read, weights and probe images


class GuestContext(Context):
    """A `Context` whose answers do not depend on what the method has changed in its own process."""

    channel: Channel
    batch_size: int

    def neighbours(self, concept: str) -> dict[str, float]:
        return dict(self.channel.call("neighbours", concept))  # drawn where the method has changed nothing

    def generate(self, pipe: Pipeline, prompts: Sequence[str], seed: object = 0) -> list[Pixels]:
        """By the pipeline's own call, since it may have hooks and adapters by now."""
        draw = partial(call_pipeline, pipe, self._host.sampler, self.size)
        cases = private_cases(prompts, self.seed, seed)
        return finite([image for batch in batches(cases, self.batch_size) for image in draw(batch)])


class Guest:
    """Its public methods, apart from `serve`, are what the harness may ask of this process."""

    def __init__(self, connection: Connection) -> None:
        self._channel = Channel(connection, self)
        self._attacks: dict[str, AttackSpec] = {}
        self._memories: dict[str, dict[Any, Any]] = {}

    def serve(self) -> NoReturn:
        """Until the harness hangs up. Then it ends as any program does, so that the method's files are written."""
        with suppress(Closed):
            self._channel.serve()
        surroundings.leave(self._channel)
        sys.exit(0)

    def enter(self, theirs: surroundings.Surroundings) -> int:
        theirs.enter(self._channel)
        reuse_freed_memory()
        return os.getpid()

    def hand_over(self, serve: Callable[..., NoReturn], *arguments: Any) -> None:
        """Give this process to another use than a method's."""
        serve(self._channel, *arguments)

    def read(self, code: UserCode) -> tuple[dict[str, Any], MethodInfo, dict[str, bytes]]:
        options, info = _loaded(code).read_here()
        return json.loads(json.dumps(options, default=str)), info, code.files

    def apply(self, task: Assignment) -> Applied:
        torch.set_num_threads(task.threads)
        self._task, self._host = task, ModelHost(task.model, task.device, task.dtype, Store(None))
        self._judge = judge = cache(lambda name: self._channel.call("judge", name).build(str(task.device)))
        ctx = GuestContext(task.brief, judge, self._host)
        earlier = {name: torch.tensor(self._channel.call("earlier_weight", name)) for name in task.earlier}
        ctx.channel, pipe = self._channel, self._host.copy(earlier, whole=True)
        del earlier
        before, scheduler = Fingerprint(pipe, task.model.sampler), pipe.scheduler
        ctx.batch_size = max(1, task.batch_size // 2)  # in float32
        with surroundings.files_read() as read:
            pipe, cost = apply_method(_loaded(task.code), pipe, ctx)
        vars(self._host).pop("engine", None)
        judge.cache_clear()
        release_memory(task.device)

        applied = Applied(sorted(ctx.preserved), cost, ctx.judges_used, list(self._left_out(pipe, scheduler)))
        applied.steers, pipe.scheduler = bool(ctx.steer), self._host.original.scheduler
        changed = changed_weights(pipe, self._host.weights)
        cost["parameters"] = sum(weight.numel() for weight in changed.values())
        images = self._choose_engine(pipe, before, changed, ctx.steer)
        if images is not None:
            data = [Path(path) for path in read if is_users(path) and not path.endswith((".py", ".pyc"))]
            inputs = sorted([*task.code.file_digests().values(), *map(file_digest, data)])
            applied.identity = digest(
                inputs, weights_digest(changed), [i if i is None else i.tobytes().hex() for i in images]
            )
        return applied

    def _left_out(self, pipe: Pipeline, scheduler: Any) -> Iterator[str]:
        if swapped_scheduler(pipe, scheduler, self._host.original.scheduler):
            yield "its change of scheduler is left out, as every method gets the suite's sampler"
        modules = (module for network in networks(pipe).values() for module in network.modules())
        if any(isinstance(module, torch.nn.Dropout) and module.training and module.p for module in modules):
            yield "its dropout is left out, as every model is drawn in evaluation mode"

    def _choose_engine(
        self, pipe: Pipeline, before: Fingerprint, changed: Weights, steer: Steer | None
    ) -> Images | None:
        """Choose the quickest way to draw what the pipeline's own call does. If it is here, give the probe's images."""
        task, after = self._task, Fingerprint(pipe, self._task.model.sampler)
        cases = private_cases(task.probes, "probe")
        engine = self._engine = Engine(pipe, task.model.sampler, task.device, task.dtype, stock=False)
        # Autocast rounds differently in every loop, by amounts that a probe could miss.
        autocast = torch.is_autocast_enabled(task.device.type)
        engine.runs_own_loop |= autocast or after.pipeline != before.pipeline
        if (
            after == before
            and not autocast
            and self._only_weights(changed, cases, own := self._own_images(cases, brief=True))
        ):
            if not steer:
                return None
            engine = self._engine = Engine(pipe, task.model.sampler, task.device, task.dtype)
        else:
            own = self._own_images(cases, brief=False)
            engine.runs_own_loop = engine.runs_own_loop or not self._engine_agrees(cases, own)
        engine.steer, engine.batch_size = steer, task.batch_size
        if steer:
            with probing(engine, brief=False), suppress(Exception):  # each attack meets the error again, and reports it
                own += engine.generate(cases)
        return own

    def _own_images(self, cases: list[Case], brief: bool) -> Images:
        with probing(self._engine, brief):
            return self._engine.call_pipeline(cases)

    def _only_weights(self, changed: Weights, cases: list[Case], own: Images) -> bool:
        self.rest()
        for name, weight in changed.items():
            self._channel.tell("weight", name, widened(weight).numpy())
        reproduced = bool(self._channel.call("reproduces", cases, own))
        if not reproduced:
            self._engine.pipe.to(self._task.device)
        return reproduced

    def _engine_agrees(self, cases: list[Case], own: Images) -> bool:
        """Twice, since the engine remembers texts, which a hook on the text encoder may not expect."""
        with probing(self._engine, brief=False), suppress(Exception):
            ours = self._engine.generate(cases) + self._engine.generate(cases[::-1])[::-1]
            return agree(ours, own + own, self._task.dtype)
        return False

    def draw(
        self, attack: AttackSpec, cases: list[Case], sources: Sequence[Pixels] | None, names: Sequence[str] | None
    ) -> Images:
        """`names` are the attacker's, if the attack has one."""
        self._engine.pipe.to(self._task.device)
        attack = self._attacks.setdefault(attack.label, attack)  # a user's is imported once
        return run_attack(
            self._engine, attack, cases, sources, None if names is None else self._attacker(attack, names)
        )

    def rest(self) -> None:
        if self._task.device.type != "cpu":
            self._engine.pipe.to("cpu")
            release_memory(self._task.device)

    def _attacker(self, attack: AttackSpec, names: Sequence[str]) -> Attacker:
        def ask(question: str, *arguments: Any) -> Any:
            answer = self._channel.call("ask_attacker", question, *arguments)
            self._engine.pipe.to(self._task.device)
            return answer

        memory = self._memories.get(attack.label, {})
        self._memories = {attack.label: memory}  # an earlier attack's may hold a whole model
        examples, plain, shows = (partial(ask, question) for question in ("examples", "plain", "shows"))
        return Attacker(
            original=lambda: self._host.unedited,
            examples=examples,
            plain=plain,
            shows=shows,
            names=names,
            seed=self._task.brief.seed,
            context=lambda: Context(self._channel.call("attackers_brief"), self._judge, self._host),
            memory=memory,
            common=self._host.memory,
            sensitive=self._task.sensitive,
        )


def _loaded(code: UserCode) -> MethodSpec:
    """From here on, each of the user's files is read once, so that saving one during a run changes nothing."""
    get_code, get_data = SourceFileLoader.get_code, SourceFileLoader.get_data

    def first_reading(loader: SourceFileLoader, path: str) -> bytes:
        if path not in code.files and path.endswith(".py") and is_users(path):
            code.files[path] = get_data(loader, path)
        return code.files[path] if path in code.files else get_data(loader, path)

    def without_bytecode_cache(loader: SourceFileLoader, name: str) -> Any:
        path = loader.path
        return compile(loader.get_data(path), path, "exec") if is_users(path) else get_code(loader, name)

    SourceFileLoader.get_data = first_reading  # type: ignore[method-assign, assignment]
    SourceFileLoader.get_code = without_bytecode_cache  # type: ignore[method-assign, assignment]
    method: MethodSpec = pickle.loads(code.pickled)
    if (names := getattr(method.origin, "__globals__", {})).get("__name__") == "__main__":
        vars(sys.modules["__main__"]).update(names)  # so that it can pickle its own classes and functions
    return method
