"""Gets a method's erased model: from the cache if it is there, and else by applying the method."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import safetensors.torch
from torch import Tensor

from eraselab.engine.engine import Engine
from eraselab.engine.fingerprint import Fingerprint
from eraselab.engine.noise import private_cases
from eraselab.engine.weights import Weights, changed_weights, tensors_of, with_low_rank
from eraselab.erasure.applying import apply_method
from eraselab.erasure.context import Context
from eraselab.erasure.erased_model import ErasedModel
from eraselab.erasure.model_host import ModelHost
from eraselab.plugins.spec import MethodSpec
from eraselab.storage.cache import Bucket, one_run_key
from eraselab.utils.files import digest

Apply = Callable[[], tuple[ErasedModel, Weights]]  # gives the model, and its weights packed for the cache
# Ours that a user's method may be built on, besides what this module imports.
HELPERS = ("eraselab.erasure.method_guest", "eraselab.methods.common.latents")


def cached(host: ModelHost, ctx: Context, recipe: str, modules: Sequence[str], apply: Apply) -> ErasedModel:
    """`recipe` is a digest of all that the method is told, and `modules` hold our code that it runs."""
    code = (__name__, *modules)
    bucket = host.store.bucket("edits", code, recipe)
    if stored := _stored(bucket, host, ctx):
        return stored
    if (cost := bucket.get("cost.json")) and (trained := bucket.get("trained.safetensors")):
        ctx.trained_before = safetensors.torch.load(trained)
    erased, packed = apply()
    if erased.process:
        erased.key, erased.code = digest(recipe, erased.identity), code
    elif not erased.is_only_weights:
        # On a GPU no two trainings are quite alike: an image tells them apart.
        with host.wearing(erased) as engine:
            (probe,) = engine.generate(private_cases(ctx.concepts[:1]))
        erased.key, erased.code = digest(recipe, None if probe is None else probe.tolist()), code
    bucket.label["edit"] = erased.owner
    if ctx.trained:
        trained = safetensors.torch.save(ctx.trained)
        bucket.put({"cost.json": json.dumps(erased.cost).encode(), "trained.safetensors": trained})
    elif cost:
        erased.cost = json.loads(cost)  # of the run that did the training
    elif bucket.folder and erased.is_only_weights:
        known = {"key": erased.key, "kept": erased.kept, "cost": erased.cost, "remarks": erased.remarks}
        facts = json.dumps([known, ctx.judges_used]).encode()
        bucket.put({"edit.json": facts, "weights.safetensors": safetensors.torch.save(packed)})
    return erased


def _stored(bucket: Bucket, host: ModelHost, ctx: Context) -> ErasedModel | None:
    """A model that is only weights, if the judges that its method asked are still the same."""
    if (facts := bucket.get("edit.json")) and (weights := bucket.get("weights.safetensors")):
        known, judges_used = json.loads(facts)
        if all(ctx.judge(name).identity == identity for name, identity in judges_used.items()):
            return ErasedModel(**known, weights=_unpacked(safetensors.torch.load(weights), host.weights))
    return None


def apply_here(host: ModelHost, method: MethodSpec, ctx: Context) -> tuple[ErasedModel, Weights]:
    """Apply a built-in method. A model that is more than weights gets a key for this run alone."""
    pipe, original = host.copy(ctx.earlier), host.weights
    before = Fingerprint(pipe, host.sampler)
    ctx.shares_work = True
    pipe, cost = apply_method(method, pipe, ctx)
    changed = changed_weights(pipe, original)
    cost["parameters"] = sum(weight.numel() for weight in changed.values())
    if Fingerprint(pipe, host.sampler) != before:
        engine = Engine(pipe, host.sampler, host.device, host.dtype, stock=False)
        engine.steer, engine.batch_size = ctx.steer, host.engine.batch_size
        erased = ErasedModel(one_run_key(), engine=engine)
    elif ctx.steer:
        erased = ErasedModel(one_run_key(), changed, steer=ctx.steer)
    else:
        erased = ErasedModel.of_weights(changed)
    erased = replace(
        erased, steers=bool(ctx.steer), kept=sorted(ctx.preserved), cost=cost, remarks=erased.remarks + ctx.remarks
    )
    factors = {name: ctx.low_rank[weight] for name, weight in tensors_of(pipe).items() if weight in ctx.low_rank}
    return erased, _packed(changed, factors, original)


def _packed(changed: Weights, factors: dict[str, tuple[Tensor, Tensor]], original: Mapping[str, Tensor]) -> Weights:
    """A weight that is exactly the original plus a LoRA gives way to the two factors."""
    packed = {}
    for name, weight in changed.items():
        if name in factors and with_low_rank(original[name], *factors[name]).equal(weight):
            packed[f"{name}:up"], packed[f"{name}:down"] = factors[name]
        else:
            packed[name] = weight
    return packed


def _unpacked(packed: Weights, original: Mapping[str, Tensor]) -> Weights:
    merged = [name.removesuffix(":up") for name in packed if name.endswith(":up")]
    return {name: weight for name, weight in packed.items() if ":" not in name} | {
        name: with_low_rank(original[name], packed[f"{name}:up"], packed[f"{name}:down"]) for name in merged
    }
