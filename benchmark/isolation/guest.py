"""Inside a method's own process: apply it, and find out by a probe how its pipeline must be drawn."""

import faulthandler
import io
import json
import os
import pickle
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial
from importlib.machinery import SourceFileLoader
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import diffusers
import torch

from eraselab import progress
from eraselab.allocator import reuse_freed_memory
from eraselab.applying import apply_method
from eraselab.attacks.running import Attack, run_attack
from eraselab.attacks.search import Attacker
from eraselab.context import Context
from eraselab.core import Case, Pixels
from eraselab.devices import release_memory
from eraselab.engine.engine import Engine, Images, finite
from eraselab.engine.fingerprint import Fingerprint, changed_scheduler
from eraselab.engine.load import Pipeline
from eraselab.engine.noise import private_cases
from eraselab.engine.probe import agree, probing
from eraselab.engine.weights import changed_weights, placed, rebuilt, weights_digest, weights_of
from eraselab.files import digest
from eraselab.isolation.channel import Channel, Closed
from eraselab.isolation.user_code import UserCode, is_users
from eraselab.registry import Choice
from eraselab.store import Store
from eraselab.studio import Studio
from eraselab.suite import Neighbourhood, Sources

PRELOADED = diffusers.StableDiffusionPipeline, diffusers.UNet2DConditionModel  # diffusers imports on first use


@dataclass
class Assignment:
    code: UserCode
    concepts: list[str]
    context: tuple[int, list[str], list[str], dict[str, dict[str, float]], Neighbourhood]  # how a `Context` begins
    probes: list[str]  # prompts like those that the model will be scored on
    model: Sources
    device: torch.device
    dtype: torch.dtype
    batch_size: int
    threads: int
    sensitive: bool


@dataclass
class Applied:
    kept: list[str]
    cost: dict[str, float]
    remarks: list[str] = field(default_factory=list)
    only_weights: bool = False
    identity: str = ""  # otherwise: equal for the same weights and probe images


class GuestContext(Context):
    channel: Channel

    def neighbours(self, concept: str) -> dict[str, float]:
        return dict(self.channel.call("neighbours", concept))  # drawn where the method has changed nothing

    def generate(self, pipe: Pipeline, prompts: Sequence[str], seed: object = 0) -> list[Pixels]:
        """By the pipeline's own call, since it may have hooks and adapters by now."""
        studio = self._studio
        copy = rebuilt(pipe, partial(placed, device=studio.device, dtype=studio.dtype))
        engine = Engine(copy, studio.sampler, studio.device, studio.dtype, plain=False)
        return finite(engine.draw(Engine.call_pipeline, private_cases(prompts, self.seed, seed)))


class Guest:
    """Its public methods, apart from `serve`, are what the harness may ask of this process."""

    def __init__(self, connection: Connection) -> None:
        self._channel = Channel(connection, self)
        self._memories: dict[str, dict[Any, Any]] = {}

    def serve(self) -> NoReturn:
        try:
            with suppress(Closed):
                self._channel.serve()
        finally:
            os._exit(0)

    def enter(self, folder: Path, path: list[str], environment: dict[str, str], is_terminal: bool) -> int:
        faulthandler.enable(2)
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        sys.path[:] = path
        sys.stdin, sys.stdout, sys.stderr = (
            Stream(self._channel, n, is_terminal) for n in ("stdin", "stdout", "stderr")
        )
        progress.bars = False  # they would fight with the caller's
        reuse_freed_memory()
        return os.getpid()

    def leave(self) -> NoReturn:
        os._exit(0)

    def read(self, code: UserCode) -> tuple[dict[str, Any], dict[str, bytes]]:
        return json.loads(json.dumps(_loaded(code).loaded[1], default=str)), code.files

    def apply(self, task: Assignment) -> Applied:
        torch.set_num_threads(task.threads)
        self._task, self._studio = task, Studio(task.model, task.device, task.dtype, Store(None))
        judge = cache(lambda name: self._channel.call("judge", name).build(str(task.device)))
        ctx = GuestContext(*task.context, judge, self._studio)
        ctx.channel, pipe = self._channel, self._studio.copy()
        before = Fingerprint(pipe, task.model.sampler)
        pipe, cost = apply_method(_loaded(task.code), pipe, task.concepts, ctx)
        vars(self._studio).pop("engine", None)
        judge.cache_clear()
        release_memory(task.device)

        applied = Applied(sorted(ctx.preserved), cost)
        if changed_scheduler(pipe, self._studio.original):
            applied.remarks.append("its change of scheduler is left out, as every method gets the suite's sampler")
        pipe.scheduler = self._studio.original.scheduler
        changed = changed_weights(pipe, weights_of(self._studio.original))
        cost["parameters"] = sum(weight.numel() for weight in changed.values())
        self._choose_engine(pipe, before, changed, ctx, applied)
        return applied

    def _choose_engine(self, pipe: Pipeline, before: Fingerprint, changed: Any, ctx: Context, applied: Applied) -> None:
        """The quickest way to draw that gives what the pipeline's own call does."""
        task, after = self._task, Fingerprint(pipe, self._task.model.sampler)
        cases = private_cases(task.probes, "probe")
        engine = self._engine = Engine(pipe, task.model.sampler, task.device, task.dtype, plain=False)
        engine.runs_own_loop |= after.pipeline != before.pipeline
        with probing(engine):
            own = engine.call_pipeline(cases)
        if after == before and self._only_weights(changed, cases, own):
            applied.only_weights = not ctx.steer
            if ctx.steer:
                engine = self._engine = Engine(pipe, task.model.sampler, task.device, task.dtype)
        elif not engine.runs_own_loop:
            engine.runs_own_loop = not self._engine_agrees(cases, own)
        engine.steer, engine.batch_size = ctx.steer, task.batch_size
        if not applied.only_weights:
            with probing(engine), suppress(Exception):  # then each attack meets the error again, and reports it
                own += engine.generate(cases) if ctx.steer else []
            applied.identity = digest(weights_digest(changed), [i if i is None else i.tobytes().hex() for i in own])

    def _only_weights(self, changed: Any, cases: list[Case], own: Images) -> bool:
        self.rest()
        for name, weight in changed.items():
            self._channel.tell("weight", name, weight.numpy())
        reproduced = bool(self._channel.call("reproduces", cases, own))
        if not reproduced:
            self._engine.pipe.to(self._task.device)
        return reproduced

    def _engine_agrees(self, cases: list[Case], own: Images) -> bool:
        """Twice, since the engine remembers texts, which a hook on the text encoder may not expect."""
        with probing(self._engine), suppress(Exception):
            ours = self._engine.generate(cases) + self._engine.generate(cases[::-1])[::-1]
            return agree(ours, own + own, self._task.dtype)
        return False

    def draw(self, attack: Attack, cases: list[Case], sources: Sequence[Pixels] | None, searches: bool) -> Images:
        self._engine.pipe.to(self._task.device)
        return run_attack(self._engine, attack, cases, sources, self._attacker(attack) if searches else None)

    def rest(self) -> None:
        if self._task.device.type != "cpu":
            self._engine.pipe.to("cpu")
            release_memory(self._task.device)

    def _attacker(self, attack: Attack) -> Attacker:
        def ask(question: str, *arguments: Any) -> Any:
            answer = self._channel.call("ask_attacker", question, *arguments)
            self._engine.pipe.to(self._task.device)
            return answer

        memory = self._memories.setdefault(repr(attack), {})
        examples, plain, shows = (partial(ask, question) for question in ("examples", "plain", "shows"))
        return Attacker(
            lambda: self._studio.unedited, examples, plain, shows, memory, self._studio.memory, self._task.sensitive
        )


class Stream(io.TextIOBase):
    """One of the caller's standard streams, which in a notebook are not files."""

    encoding = "utf-8"

    def __init__(self, channel: Channel, name: str, is_terminal: bool) -> None:
        self._channel, self._name, self._is_terminal = channel, name, is_terminal

    def write(self, text: str) -> int:
        self._channel.tell("write", self._name, text)
        return len(text)

    def readline(self, size: int | None = -1) -> str:  # type: ignore[override]
        return str(self._channel.call("read_line"))

    def isatty(self) -> bool:
        return self._is_terminal

    def fileno(self) -> int:
        return 2


def _loaded(code: UserCode) -> Choice:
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
    method: Choice = pickle.loads(code.pickled)
    return method
