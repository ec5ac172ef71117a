"""A finished run repeats from its records, and only while nothing that could change a row has changed."""

import os
import shutil
import subprocess
import sys

import pandas as pd
import pytest

import eraselab
from eraselab.models.files import BUNDLED, WEIGHTS
from eraselab.runner import receipt
from eraselab.runner.receipt import Receipt
from eraselab.runner.request import plan_of


@pytest.fixture
def no_receipts():
    """In this file they count."""


@pytest.fixture
def files(tmp_path, suite_file, monkeypatch):
    """The options of a run that reads a file of each kind."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(BUNDLED["sandbox"], "model")
    shutil.copy(WEIGHTS / "classifier.safetensors", "judge.safetensors")
    shutil.copy(WEIGHTS / "retrained" / "diffusion_pytorch_model.safetensors", "fox.safetensors")
    (tmp_path / "prompts.csv").write_text("prompt,concept\na fox,fox\na bus,bus\n")
    (tmp_path / "keep.txt").write_text("wolf\n")
    (tmp_path / "fox-images").mkdir()
    (tmp_path / "fox-images" / "0_0.png").write_bytes(b"first")
    suite = suite_file("[lists.mine]\nfile = 'keep.txt'")
    methods = ["uce:keep=@mine", "checkpoint:path={concept}.safetensors", "images:path={concept}-images"]
    judges = "sandbox:weights=judge.safetensors"
    return suite, {"model": "model", "prompts": "prompts.csv", "methods": methods, "judges": judges, "out": "out"}


def receipt_of(suite, options):
    planned, folder, baselines = plan_of(suite, options)
    return Receipt(planned.workload, options, folder, baselines)


def test_a_repeat_prints_the_same_without_torch_and_a_changed_result_is_made_again(small, tmp_path, capsys):
    out = tmp_path / "out"
    first = eraselab.run(small, out=out, limit=2, show=True)
    printed, report = capsys.readouterr().out, (out / "report.html").read_bytes()
    (out / "report.html").unlink()
    command = [sys.executable, "-X", "importtime", "-m", "eraselab", "run", small, "--out", out, "--limit", "2"]
    again = subprocess.run(command, capture_output=True, text=True, check=True)
    assert again.stdout.split() == printed.split() and (out / "report.html").read_bytes() == report
    assert "nothing has changed" in again.stderr and " pandas." in again.stderr and " torch" not in again.stderr

    record = out / "scores" / "small" / "prompt" / "uce.parquet"
    for harm in (record.unlink, lambda: record.write_bytes(b"damaged"), lambda: shutil.rmtree(out / "store" / "v2")):
        harm()
        pd.testing.assert_frame_equal(eraselab.run(small, out=out, limit=2), first)
        assert "running on" in capsys.readouterr().err
        pd.testing.assert_frame_equal(eraselab.run(small, out=out, limit=2), first)
        assert "nothing has changed" in capsys.readouterr().err


def test_a_failed_row_is_tried_again(small, tmp_path, monkeypatch):
    with monkeypatch.context() as broken:
        broken.setattr("eraselab.runner.eraser.apply_here", None)
        assert eraselab.run(small, out=tmp_path, limit=2).attrs["exit_code"] == 3
    assert eraselab.run(small, out=tmp_path, limit=2).attrs["exit_code"] == 0


def test_any_change_to_what_a_run_is_made_from_voids_its_receipt(files, tmp_path, monkeypatch):
    suite, options = files
    monkeypatch.setattr(receipt, "ROOTS", {"eraselab": tmp_path / "code"})
    (tmp_path / "code").mkdir()

    def rewrite(name):  # as large and as old as before
        before = (file := tmp_path / name).stat()
        file.write_bytes(file.read_bytes()[:-1] + b" ")
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))

    changes = [
        lambda: rewrite("model/unet/diffusion_pytorch_model.safetensors"),
        lambda: rewrite("judge.safetensors"),
        lambda: rewrite("fox.safetensors"),
        lambda: rewrite("fox-images/0_0.png"),
        lambda: (tmp_path / "fox-images" / "1_0.png").write_bytes(b"second"),
        lambda: (tmp_path / "prompts.csv").write_text("prompt,concept\nthe fox,fox\na bus,bus\n"),
        lambda: (tmp_path / "keep.txt").write_text("bus\n"),
        lambda: suite.write_text(suite.read_text() + "\n[method.uce]\nlam = 0.2"),
        lambda: (tmp_path / "code" / "new.py").touch(),
        lambda: monkeypatch.setattr(receipt, "versions", lambda: {"torch": "3"}),
        lambda: monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7"),
        lambda: options.update(dtype="bfloat16"),
        lambda: options.update(device="cpu"),
        lambda: options.update(seeds=[5]),
    ]
    for number, change in enumerate(changes):
        (written := receipt_of(suite, options)).write([])
        assert written.records() is not None
        change()
        assert receipt_of(suite, options).records() is None, number


def test_a_users_code_leaves_no_receipt(small, tmp_path):
    def attack(engine, cases): ...

    receipt_of(small, {"attacks": attack, "out": tmp_path}).write([])
    assert not (tmp_path / "store").exists()


def test_a_damaged_receipt_is_no_receipt(small, tmp_path):
    (tmp_path / "store").mkdir()
    (tmp_path / "store" / "receipt.json").write_text("0")
    assert receipt_of(small, {"out": tmp_path}).records() is None
