"""What a run says of the machine, and of its own progress."""

import threading

import pytest
import torch

import eraselab
from eraselab.engine.engine import Engine
from eraselab.errors import BadInput
from eraselab.judges import batches
from eraselab.utils import devices, progress


@pytest.fixture
def old_driver(monkeypatch):
    """A card that torch sees, and fails on at the first calculation."""
    ones = torch.ones

    def failing(*size, device=None, **options):
        if str(device).startswith("cuda"):
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return ones(*size, device=device, **options)

    monkeypatch.setattr(devices.shutil, "which", lambda name: name)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr(torch, "ones", failing)


def test_a_run_begins_with_its_device_and_why_the_card_is_not_it(small, tmp_path, old_driver, capsys):
    eraselab.run(small, out=tmp_path, methods="none", batch_size=4)
    why, device = capsys.readouterr().err.splitlines()[:2]
    assert "NVIDIA" in why and "no kernel image" in why
    assert device.startswith("running on cpu") and device.endswith("in float32, with batches of 4")


def test_days_on_a_cpu_must_be_asked_for(tmp_path, old_driver, monkeypatch):
    class Started(Exception):
        pass

    def start(job):
        raise Started

    monkeypatch.setattr("eraselab.runner.whole_run.fetch_downloads", start)
    with pytest.raises(BadInput, match=r"about [\d.]+ days on the CPU: add --device cpu.*no kernel image"):
        eraselab.run("characters", out=tmp_path / "run")
    with pytest.raises(BadInput, match="add --device cpu"):
        eraselab.generate("characters", concepts="Snoopy", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()
    for options in ({"device": "cpu"}, {"limit": 2, "concepts": "Snoopy", "methods": "uce"}):
        with pytest.raises(Started):
            eraselab.run("characters", out=tmp_path / "run", **options)


def test_a_log_gets_the_time_left_now_and_then(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    with progress.progress("uce, fox", 1000) as advance:
        for _ in range(13):
            now[0] += 10
            advance(10)
    assert capsys.readouterr().err.splitlines() == [
        "uce, fox: 60 of 1,000, about 16 minutes left",
        "uce, fox: 120 of 1,000, about 15 minutes left",
    ]


def test_a_judge_never_changes_the_precision_that_images_are_drawn_in(small, tmp_path, monkeypatch):
    """On a GPU it works in another thread, while the next batch is drawn."""
    seen, images = set(), Engine.images

    def watched(engine, latents):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        judging = threading.Thread(target=batches.in_batches, args=(note, torch.clone, [torch.ones(1)], "cpu"))
        judging.start()
        judging.join()
        return images(engine, latents)

    def note(batch):
        seen.add(torch.backends.cudnn.conv.fp32_precision)
        return batch

    before = torch.backends.cudnn.conv.fp32_precision
    monkeypatch.setattr(Engine, "images", watched)
    eraselab.run(small, out=tmp_path, methods="none")
    assert seen == {"ieee"} and torch.backends.cudnn.conv.fp32_precision == before != "ieee"
