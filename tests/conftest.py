import pytest
import torch

from eraselab.engine.engine import Engine
from eraselab.erasure.erased_model import UNEDITED
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite

from .narrow import save_narrow_model

# Three concepts, four steps and one judge: a whole run takes a second or two.
SMALL = """
extends = "sandbox"
sampler = { steps = 4 }
concepts = ["fox", "wolf", "bus"]
methods = ["uce"]
attacks = ["prompt"]
judges = ["sandbox"]
generation = [{ templates = ["a picture of a {}", "a {} at night"], samples = 2, others = 2 }]
editing = [{ templates = ["a picture of a {}"], edits = { "wearing a crown" = "crown" } }]
attack = { ledits = { steps = 4 }, ledits-blind = { steps = 4 }, masactrl = { steps = 3 } }
"""


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ERASELAB_CACHE", str(tmp_path / "cache"))


@pytest.fixture(autouse=True)
def no_receipts(monkeypatch):
    """A test that runs twice is about the store, which a receipt would spare the second run from asking."""
    monkeypatch.setattr("eraselab.runner.receipt.Receipt.records", lambda self: None)


@pytest.fixture(autouse=True)
def one_process(monkeypatch):
    """Unless a test asks for workers, its work stays where its patches can see it."""
    monkeypatch.setattr("eraselab.runner.staffing.processes_that_pay", lambda setup: 1)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    path = tmp_path_factory.mktemp("suite") / "small.toml"
    path.write_text(SMALL)
    return path


@pytest.fixture
def suite_file(tmp_path, small):
    """Write a suite that changes some of the small one."""

    def write(changes, extends=small):
        path = tmp_path / "mine.toml"
        path.write_text(f"extends = '{extends}'\n{changes}")
        return path

    return write


@pytest.fixture(scope="session")
def narrow(tmp_path_factory):
    return save_narrow_model(tmp_path_factory.mktemp("narrow"))


@pytest.fixture
def drawn(monkeypatch):
    """The number of images in each batch that the engine finishes."""
    batches, images = [], Engine.images
    monkeypatch.setattr(Engine, "images", lambda self, latents: batches.append(len(latents)) or images(self, latents))
    return batches


@pytest.fixture(scope="session")
def worker():
    return Worker(Setup(Job(load_suite("sandbox"), judges=["sandbox"]), device="cpu"))


@pytest.fixture
def base_engine(worker):
    with worker.host.wearing(UNEDITED) as engine:
        yield engine


@pytest.fixture
def ctx(worker):
    return worker.context(worker.job.targets[0])


@pytest.fixture
def sandbox_pipe(worker):
    torch.manual_seed(0)
    return worker.host.copy()
