"""The larger families' compiled passes. Only the tracing is real here: `make gpu-check` runs the generated kernels."""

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
