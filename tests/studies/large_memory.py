"""Peak memory on the released architectures of SDXL, SD3 and FLUX, on simulated cards of 24, 24 and 48 GB.

    python tests/studies/large_memory.py > results/large.csv

As in `memory.py`, the real code runs on tensors that have shapes but no values. A card gives all but 1 GB of its size.
"""

import gc
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import memory
import torch
from torch.utils._pytree import tree_flatten

from eraselab.engine.engine import Engine
from eraselab.engine.weights import rebuilt
from eraselab.methods import ace
from eraselab.timing.large_architectures import GIGABYTES, in_bfloat16
from eraselab.timing.large_check import METHODS, large_worker, tasks

aten = torch.ops.aten
PORTS = ("ace:priors=a+b", "fade:adjacent=a+b+c+d+e")


def hollow(shape, dtype):
    """A tensor in main memory that takes none."""
    return torch.ones((), dtype=dtype, device="cpu").expand(shape)


class Quick(torch.utils._python_dispatch.TorchDispatchMode):
    """Beneath the card. torch works out the shape of a valueless result slowly, so each is worked out once."""

    def __init__(self):
        super().__init__()
        self._known = {}

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, leaves = options or {}, tree_flatten((arguments, options))[0]
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if function.is_view or function._schema.is_mutable or function is aten._unsafe_view.default:
            return function(*arguments, **options)
        if not any(tensor.is_meta for tensor in tensors):
            return function(*arguments, **options)
        key = function, *((x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else x for x in leaves)
        if key in self._known:
            shape, stride, dtype = self._known[key]
            return torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if isinstance(result := function(*arguments, **options), torch.Tensor) and result.is_meta:
            self._known[key] = result.shape, result.stride(), result.dtype
        return result


class Card(memory.Card):
    """Whatever is large and goes to main memory is hollow there."""

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        options, first = options or {}, arguments[0] if arguments else None
        copies = function.overloadpacket in (aten._to_copy, aten.clone, aten.empty_like) and first.numel() > 500
        if copies and first.is_floating_point() and (options.get("device") or first.device).type == "cpu":
            is_valueless = first.is_meta or not any(first.stride())
            if is_valueless:
                return hollow(first.shape, options.get("dtype") or first.dtype)
        return super().__torch_dispatch__(function, types, arguments, options)


def fused_attention(query, key, value, **_):
    return memory.fused_attention(query, key, value)


def decoded(engine, x):
    engine.model.decode(x).float()
    return [torch.zeros(1, 1, 3).numpy()] * len(x)


def study(family, methods):
    """Yields each row: what it is of, and its peak in GB."""
    pipe = rebuilt(in_bfloat16(family, "meta"), lambda weight: hollow(weight.shape, weight.dtype))
    card, limit = Card(), GIGABYTES[family] * 1e9 - 1e9
    patches = {
        "torch.nn.functional.scaled_dot_product_attention": fused_attention,
        "torch.optim.adam._device_dtype_check_for_fused": lambda *_: None,
        "eraselab.engine.tuning.free_memory": lambda device: limit - card.used,
        "eraselab.methods.common.training.free_memory": lambda device: limit - card.used,
        # These only read weights, one at a time and in main memory.
        "eraselab.erasure.applying.require_sound": lambda *_: None,
        "eraselab.erasure.erasing.changed_weights": lambda *_: {},
        "eraselab.methods.common.training.with_low_rank": lambda weight, *_: weight,
        "eraselab.methods.common.closed_form.precise": lambda tensor: tensor.detach().to("meta", torch.float64),
    }
    with ExitStack() as stack, tempfile.TemporaryDirectory() as folder, Quick(), card:
        for name, replacement in patches.items():
            stack.enter_context(patch(name, replacement))
        stack.enter_context(patch.object(memory, "LIMIT", limit))
        stack.enter_context(patch.object(Engine, "images", decoded))
        stack.enter_context(patch.object(ace, "relevance", memory.relevance))
        worker = large_worker(family, pipe, Path(folder), "meta", methods)
        backbone = type(worker.host.engine.model)
        stack.enter_context(patch.object(backbone, "_predict", memory.once_for_each_shape(card, backbone._predict)))
        card.take(memory.JUDGES)
        for name, task in tasks(worker):
            gc.collect()
            card.peak = card.used
            task()
            yield name, card.peak / 1e9


if __name__ == "__main__":
    print("family,of,peak_gb")
    for family in sys.argv[1:2] or GIGABYTES:
        for name, peak in study(family, sys.argv[2:] or [*METHODS, *PORTS]):
            print(family, name if name in METHODS else name.partition(":")[0], f"{peak:.1f}", sep=",", flush=True)
