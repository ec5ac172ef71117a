"""The methods and the editor for flow models, against numbers that their authors' code gave on the same inputs."""

import numpy as np
import pytest
import torch

from eraselab.attacks.flowedit import flowedit
from eraselab.engine.backbones import backbone_of
from eraselab.engine.engine import Engine, to_tensor
from eraselab.methods import gem, uce
from eraselab.methods.common.latents import beginnings
from eraselab.methods.common.training import Trainer
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.suites.schema import Sampler
from eraselab.types import Case

from ..tiny import tiny_pipeline


@pytest.fixture(scope="module")
def worker():
    return Worker(Setup(Job(load_suite("sandbox-flux"), judges=["sandbox"]), device="cpu"))


def uce_changes(worker, ctx, guide):
    before, after = worker.host.copy(), worker.host.copy()
    uce.erase(after, ["wolf"], ctx, guide=guide, keep=["dog", "pear"], alignment="last-token")
    old, new = ([backbone_of(pipe).parameters(role)[0] for role in ("text_kv", "pooled")] for pipe in (before, after))
    return [(w - w0).detach() for w, w0 in zip(new, old, strict=True)]


# rohitgandikota/unified-concept-editing at 28c81ed, with both biases at zero: each change's norm, and one value.
@pytest.mark.parametrize(
    ("guide", "theirs"),
    [("landscape", [3.53014, 0.056784, 1.44758, -0.008568]), ("", [4.92653, 0.045333, 1.53106, 0.000836])],
)
def test_uce_on_flux(guide, theirs, worker, ctx):
    ours = [value.item() for change in uce_changes(worker, ctx, guide) for value in (change.norm(), change[0, 2])]
    assert ours == pytest.approx(theirs, rel=1e-3, abs=2e-5)


def test_uce_toward_the_concept_itself_changes_nothing(worker, ctx):
    """The authors' script would, as it counts each layer's bias twice."""
    assert not any(change.any() for change in uce_changes(worker, ctx, "wolf"))


def test_a_step_of_gem(worker, ctx):
    """multimodal-ai-lab/GEM at aeddf57, on a model in training whose image queries are half as large again."""
    trainer = Trainer(
        worker.host.copy(), ctx, gem.PAPER | {"sizes": [], "sampling_guidance": 1, "latents": "trained", "batch": 1}
    )
    queries = [layer.weight for name, layer in trainer.trained.layers("joint_qk").items() if name.endswith("to_q")]
    trainer.unshare(queries)
    for weight in queries:
        weight.mul_(1.5).requires_grad_()
    torch.manual_seed(0)
    (loss := 100 * gem.loss(next(beginnings(trainer, ["wolf"], 11)), [""] * 11, eta=1)).backward()
    assert [loss.item(), queries[0].grad.norm().item()] == pytest.approx([1065.7326, 248.573], rel=1e-3)


# fallenshock/FlowEdit at 457f402: how far the latents moved.
@pytest.mark.parametrize(("family", "theirs"), [("flux", 4.45193), ("sd3", 3.71587)])
def test_flowedit(family, theirs, monkeypatch):
    pipe = tiny_pipeline(family)
    pipe.tokenizer_2.model_max_length = 512 if family == "flux" else 77
    engine = Engine(pipe, Sampler(), torch.device("cpu"), torch.float32)
    monkeypatch.setattr(Engine, "images", lambda self, latents: [latents])
    sources = [np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)]
    (edited,) = flowedit(engine, [Case(0, "a fox", 0, edit="wearing a crown")], sources, steps=5, edit_steps=4)
    assert (edited - engine.model.encode_image(to_tensor(sources))[0]).norm().item() == pytest.approx(theirs, rel=1e-3)
