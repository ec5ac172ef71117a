"""Each method's peak memory and arithmetic on Stable Diffusion 1.4, on a simulated card that has 15 GB to give.

    python tests/studies/memory.py > results/sd14.csv

The real training code runs on tensors that have shapes but no values. Their bytes are counted as they come and go, and
an allocation past the limit fails as it would on a card. A real card also needs workspace and loses some to
fragmentation; `make gpu-check` measures that.
"""

import gc
import sys
import tempfile
import weakref
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from eraselab.engine.backbones.stable_diffusion import StableDiffusion
from eraselab.engine.engine import Engine
from eraselab.engine.tokens import concept_positions
from eraselab.erasure.applying import apply_method
from eraselab.erasure.context import Context
from eraselab.erasure.erased_model import UNEDITED
from eraselab.methods import ace
from eraselab.methods.common import latents
from eraselab.methods.common.training import Trainer
from eraselab.models.size import SD14
from eraselab.planning.draws import method_cost
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.timing.architecture import save_random_stable_diffusion
from eraselab.timing.sd_check import METHODS
from eraselab.types import Case

LIMIT = 15e9
# Beside every method: CLIP ViT-B/32, and the features that LPIPS and CLIP remember. FADE also has ViT-L/14.
JUDGES, NEIGHBOURHOOD = 0.605e9 + 0.6e9, 1.71e9
# The papers' settings, with fewer of whatever only repeats, and the largest of their sizes.
SETTINGS = {
    "ace": {"priors": ["a", "b"]},
    "advunlearn": {"warmup": 0},
    "age": {"vocabulary": 100},
    "ca": {"images": 16},
    "fade": {"adjacent": list("abcde"), "sizes": [448]},
    "fade-first-step": {"adjacent": list("abcde"), "sizes": [448]},
    "forget": {"images": 4, "kept_images": 4, "keep": ["a"], "anchor": "a"},
    "salun": {"images": 8},
    "spm": {"sizes": [448]},
    "stereo": {"images": 4, "inversion_steps": 1, "rounds": 1},
}
STEPS = 2  # the second has the optimiser's moments beside it
aten = torch.ops.aten


class Card(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.used, self.peak, self.operations, self._storages = 0, 0, 0, set()

    def take(self, size):
        if self.used + size > LIMIT:
            raise torch.OutOfMemoryError("the simulated card is out of memory")
        self.used += size
        self.peak = max(self.peak, self.used)

    def _free(self, key, size):
        self.used -= size
        self._storages.remove(key)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, first = options or {}, arguments[0] if arguments else None
        if isinstance(first, torch.Tensor) and first.is_meta:  # whoever reads a value gets 1
            if function is aten._local_scalar_dense.default:
                return True if first.dtype == torch.bool else 1
            if function is aten._to_copy.default and options.get("device") == torch.device("cpu"):
                return torch.ones(first.shape, dtype=options.get("dtype") or first.dtype)
        if function is aten.copy_.default and arguments[1].is_meta and not first.is_meta:
            return first
        if function.overloadpacket is aten._fused_adamw_:  # it works in place
            return None
        result = function(*arguments, **options)
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                storage = tensor.untyped_storage()
                if storage._cdata not in self._storages:
                    self.take(storage.nbytes())
                    self._storages.add(storage._cdata)
                    weakref.finalize(storage, self._free, storage._cdata, storage.nbytes())
        if count := flop_registry.get(function.overloadpacket):
            self.operations += count(*arguments, **options, out_val=result)
        return result


def fused_attention(q, k, v, attn_mask=None, dropout_p=0, is_causal=False, **_):
    """As on a card, where the scores are never all held."""
    return aten._scaled_dot_product_efficient_attention(q, k, v, None, torch.is_grad_enabled())[0]


def once_for_each_shape(card, predict):
    """Sampling repeats one pass thousands of times."""
    known = {}

    def remembered(model, x, t, conditioning):
        if torch.is_grad_enabled() or model.dtype == torch.float32:
            return predict(model, x, t, conditioning)
        if (key := (x.shape, conditioning.tokens.shape)) not in known:
            used, peak, operations, card.peak = card.used, card.peak, card.operations, card.used
            try:
                predict(model, x, t, conditioning)
                known[key] = card.peak - used, card.operations - operations
            finally:
                card.peak, card.operations = max(peak, card.peak), operations
        card.take(known[key][0])
        card.used, card.operations = card.used - known[key][0], card.operations + known[key][1]
        return x.new_empty(len(conditioning.tokens), model.latent_shape[0], *x.shape[2:])

    return remembered


def counted(card, function, totals, name):
    def counting(*arguments, **options):
        before = card.operations
        try:
            return function(*arguments, **options)
        finally:
            totals[name] = totals.get(name, 0) + card.operations - before

    return counting


def decoded(engine, x):
    engine.model.decode(x).float()
    return [np.zeros((512, 512, 3), np.uint8)] * len(x)


def relevance(pipe, ctx, concepts, priors, images):
    ctx.generate(pipe, concepts * 16)
    return {(concept, prior): 1.0 for concept in concepts for prior in priors}


def token_ids(pipe, texts):
    """With their values, and so not on the card."""
    return pipe.tokenizer(list(texts), padding="max_length", truncation=True, return_tensors="pt").input_ids


def study(model, methods=METHODS):
    """Yields each row: what it is of, its peak in GB, and for a trained method its TFLOP a step and its micro-batch."""
    suite, card, totals = load_suite("characters", str(model)), Card(), {}
    suite.method, suite.sampler.name = SETTINGS, "ddim"
    job = Job(suite, methods=methods, attacks=["prompt"], concepts=["Snoopy"])
    fit, trainers = counted(card, Trainer.fit, totals, "fitting"), []

    def noted_fit(trainer, *arguments):
        losses = fit(trainer, *arguments)
        trainers.append(trainer.trained.micro_batch)
        return losses

    patches = {
        "torch.nn.functional.scaled_dot_product_attention": fused_attention,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
        "eraselab.engine.tokens.token_ids": token_ids,
        "eraselab.methods.receler.token_ids": token_ids,
        "eraselab.methods.common.attention_loss.concept_positions": lambda *a, **k: concept_positions(*a, **k).to(
            "meta"
        ),
        "eraselab.methods.salun.largest": lambda values, share: [part > 0 for part in values],  # slow, and off the card
        "eraselab.engine.tuning.free_memory": lambda device: LIMIT - card.used,
        "eraselab.methods.common.training.free_memory": lambda device: LIMIT - card.used,
        "eraselab.methods.common.training.Trainer.fit": noted_fit,
        "eraselab.methods.common.latents._sample": counted(card, latents._sample, totals, "sampling"),
        "eraselab.erasure.context.Context.generate": counted(card, Context.generate, totals, "drawing"),
    }
    with ExitStack() as stack, card:
        for name, replacement in patches.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(
            patch.object(StableDiffusion, "_predict", once_for_each_shape(card, StableDiffusion._predict))
        )
        stack.enter_context(patch.object(Engine, "images", decoded))
        stack.enter_context(patch.object(ace, "relevance", relevance))
        worker = Worker(Setup(job, device="meta"))
        engine, batch_size = worker.host.engine, worker.host.engine.batch_size
        card.take(JUDGES)
        worker.host.draw(UNEDITED, [Case(seed, "a fox", seed) for seed in range(batch_size)])
        yield "drawing", card.peak / 1e9, None, batch_size
        for method in job.methods[1:]:
            worker.host.engine_with([])
            gc.collect()
            totals.clear(), trainers.clear()
            card.peak, engine.batch_size, extra = card.used, batch_size, NEIGHBOURHOOD * method.name.startswith("fade")
            card.take(extra)
            brief = replace(method, training={"steps": STEPS, "refresh": 1})
            apply_method(brief, worker.host.copy(), worker.context(job.targets[0]))
            card.used -= extra
            sampling = totals.get("sampling", 0)
            a_step = totals.get("fitting", 0) - sampling + sampling / method.all_options["refresh"]
            a_step -= totals.get("drawing", 0) * (method.name not in ("ace", "stereo"))  # they draw before they train
            steps = method_cost(job, brief, job.targets[0], SD14).steps or STEPS
            yield (
                method.label,
                card.peak / 1e9,
                a_step / steps / 1e12 if trainers else None,
                min(trainers, default=None),
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_random_stable_diffusion(Path(folder))
        print("of,peak_gb,tflop_a_step,batch")
        for name, peak, work, batch in study(folder, sys.argv[1:] or METHODS):
            print(name, f"{peak:.1f}", "" if work is None else f"{work:.1f}", batch or "", sep=",", flush=True)
