"""Applies a method to a copy of the base model, and finds out what it did."""

import copy
import inspect
import json
import random
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import safetensors.torch
import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from eraselab.context import Context
from eraselab.engine.engine import Engine
from eraselab.engine.load import Pipeline
from eraselab.engine.noise import private_cases
from eraselab.engine.weights import (
    Weights,
    changed_weights,
    structure,
    tensors_of,
    weights_digest,
    weights_of,
    with_low_rank,
)
from eraselab.errors import EraselabError
from eraselab.files import digest
from eraselab.folders import ImageFolder
from eraselab.registry import Choice
from eraselab.studio import UNEDITED, Edit, Studio


def make_edit(
    studio: Studio, method: Choice, concepts: list[str], ctx: Context, inputs: object, judges: list[Choice]
) -> Edit:
    """`inputs` and `judges` are all that the method can learn through `ctx`."""
    function, options = method.loaded
    if method.name == "none":
        return UNEDITED
    if function is ImageFolder:
        folder = ImageFolder(**options, concepts=concepts)
        return Edit(folder.digest(), folder=folder)
    if not method.is_repeatable:
        return _apply(studio, function, options, concepts, ctx, uuid.uuid4().hex)[0]

    recipe = digest(studio.key, method.name, options, concepts, inputs)
    code = (__name__, *(choice.module for choice in (method, *judges)))
    shelf = studio.store.shelf("edits", code, recipe)
    if (facts := shelf.get("edit.json")) and (weights := shelf.get("weights.safetensors")):
        stored, judges_used = json.loads(facts)
        if all(ctx.judge(name).identity == identity for name, identity in judges_used.items()):
            return Edit(**stored, weights=_unpacked(safetensors.torch.load(weights), weights_of(studio.original)))
    if (cost := shelf.get("cost.json")) and (trained := shelf.get("trained.safetensors")):
        ctx.trained_before = safetensors.torch.load(trained)
    edit, packed = _apply(studio, function, options, concepts, ctx, recipe)
    if ctx.trained:
        trained = safetensors.torch.save(ctx.trained)
        shelf.put({"cost.json": json.dumps(edit.cost).encode(), "trained.safetensors": trained})
    elif cost:
        edit.cost = json.loads(cost)  # of the run that did the training
    if edit.engine or edit.steer:
        # On a GPU no two trainings are quite alike: an image tells them apart.
        (probe,) = studio.engine_for(edit).generate(private_cases(concepts[:1]))
        edit.key, edit.code = digest(recipe, None if probe is None else probe.tolist()), code
    elif shelf.folder:
        facts = json.dumps([{"key": edit.key, "kept": edit.kept, "cost": edit.cost}, ctx.judges_used]).encode()
        shelf.put({"edit.json": facts, "weights.safetensors": safetensors.torch.save(packed)})
    return edit


def _apply(
    studio: Studio, function: Any, options: dict[str, Any], concepts: list[str], ctx: Context, key: str
) -> tuple[Edit, Weights]:
    """The edit, and its weights packed for the store. An edit that is more than weights is known by the `key` given."""
    engine, pipe = studio.engine, studio.copy()
    before = structure(pipe)
    with _seeded(ctx.seed), torch.enable_grad(), _measured(engine.device) as cost:
        options = {name: copy.copy(value) for name, value in options.items()}  # other targets get them too
        if inspect.isclass(function):
            instance = function(**options)
            function, options = getattr(instance, "erase", instance), {}
        if "ctx" in inspect.signature(function).parameters:
            options = options | {"ctx": ctx}
        pipe = function(pipe, list(concepts), **options)
    if not isinstance(pipe, DiffusionPipeline):
        raise EraselabError(f"a method must return the pipeline, not {type(pipe).__name__}")
    _require_finite(pipe)

    edit = Edit(key, steer=ctx.steer, kept=sorted(ctx.preserved), cost=cost)
    original = weights_of(studio.original)
    changed = changed_weights(pipe, original)
    cost["parameters"] = sum(weight.numel() for weight in changed.values())
    if structure(pipe) != before:
        pipe.scheduler = copy.deepcopy(studio.original.scheduler)  # every method gets the suite's sampler
        edit.engine = Engine(pipe, engine.sampler, engine.device, engine.dtype, plain=False)
        edit.engine.steer, edit.engine.batch_size = ctx.steer, engine.batch_size
    else:
        edit.weights = changed
        if not ctx.steer:
            edit.key = weights_digest(changed) if changed else UNEDITED.key
    factors = {name: ctx.low_rank[weight] for name, weight in tensors_of(pipe).items() if weight in ctx.low_rank}
    return edit, _packed(changed, factors, original)


def _packed(changed: Weights, factors: dict[str, tuple[Tensor, Tensor]], original: Weights) -> Weights:
    """A weight that is exactly the original plus a LoRA gives way to the two factors."""
    packed = {}
    for name, weight in changed.items():
        if name in factors and with_low_rank(original[name], *factors[name]).equal(weight):
            packed[f"{name}:up"], packed[f"{name}:down"] = factors[name]
        else:
            packed[name] = weight
    return packed


def _unpacked(packed: Weights, original: Weights) -> Weights:
    merged = [name.removesuffix(":up") for name in packed if name.endswith(":up")]
    return {name: weight for name, weight in packed.items() if ":" not in name} | {
        name: with_low_rank(original[name], packed[f"{name}:up"], packed[f"{name}:down"]) for name in merged
    }


def _require_finite(pipe: Pipeline) -> None:
    for name, weight in weights_of(pipe).items():
        if weight.is_floating_point() and not weight.isfinite().all():
            raise EraselabError(f"the method left NaN or infinite weights in {name}")


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the method, and give the caller's back afterwards."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


@contextmanager
def _measured(device: torch.device) -> Iterator[dict[str, float]]:
    """Seconds, and peak memory: the GPU's, or else the process's."""
    process, done, peak = psutil.Process(), threading.Event(), 0

    def watch() -> None:
        nonlocal peak
        while not (peak and done.wait(0.05)):
            peak = max(peak, process.memory_info().rss)

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    cost: dict[str, float] = {}
    watcher, start = threading.Thread(target=watch, daemon=True), time.perf_counter()
    watcher.start()
    try:
        yield cost
    finally:
        done.set()
        watcher.join()
    if device.type == "cuda":
        torch.cuda.synchronize(device)
        peak = torch.cuda.max_memory_allocated(device)
    cost.update(seconds=round(time.perf_counter() - start, 2), peak_mb=round(peak / 1e6))
