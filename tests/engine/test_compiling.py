"""The larger families' compiled passes. Only the tracing is real here: `make gpu-check` runs the generated kernels."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from eraselab.engine import compiling
from eraselab.engine.attention import watching
from eraselab.engine.engine import Engine
from eraselab.engine.fingerprint import Fingerprint
from eraselab.engine.noise import private_cases
from eraselab.suites.schema import Sampler

from ..tiny import tiny_pipeline

CASES = private_cases(["a fox", "a bus"])


@pytest.fixture(params=["not traced", pytest.param("traced", marks=pytest.mark.slow)])
def compiled_calls(request, monkeypatch):
    calls, compile = [], torch.compile

    def counted(function, **options):
        traced = compile(function, backend="eager", **options) if request.param == "traced" else function
        return lambda block, *inputs, **named: calls.append(block) or traced(block, *inputs, **named)

    monkeypatch.setattr(torch, "compile", counted)
    compiling.compiled.cache_clear()
    yield calls
    compiling.compiled.cache_clear()


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
def test_compiled_blocks_draw_as_the_pipeline_does_with_other_weights_and_under_hooks(family, compiled_calls):
    engine = Engine(tiny_pipeline(family), Sampler(steps=2, guidance=3), torch.device("cpu"), torch.float32)
    layer, before = list(engine.model.layers("cross").values())[1].to_v, Fingerprint(engine.pipe, engine.sampler)
    engine.batch_size = len(CASES)
    engine.compile()

    def checked():
        ours = np.array(engine.generate(CASES), int)
        assert np.abs(ours - engine.call_pipeline(CASES)).max() <= 1
        return ours

    plain = checked()
    assert compiled_calls and Fingerprint(engine.pipe, engine.sampler) == before
    layer.weight.data = layer.weight.data * 100
    assert np.abs((swapped := checked()) - plain).max() > 2
    compiled_calls.clear()
    with watching({layer: lambda output: -output}):
        assert np.abs(checked() - swapped).max() > 2
    assert compiled_calls and not any(layer in block.modules() for block in compiled_calls)


@pytest.mark.slow
def test_the_fused_geglu_is_diffusers_own():
    """In Triton's interpreter, which must be chosen before Triton is imported."""
    pytest.importorskip("triton")
    script = """
import torch
from diffusers.models.activations import GEGLU
from eraselab.engine.fast_unet.fused_geglu import fused_geglu
torch.manual_seed(0)
layer, x = GEGLU(128, 512).requires_grad_(False), torch.randn(3, 128, 50).mT  # the last tile is not full
ours = fused_geglu(x.half(), layer.proj.weight.half(), layer.proj.bias.half())
torch.testing.assert_close(ours.float(), layer(x), atol=2e-3, rtol=2e-3)
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"TRITON_INTERPRET": "1"})
