"""A user's method runs in a process of its own: whatever it does is honoured or refused, and reaches nobody else."""

import ctypes
import io
import logging
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch

import eraselab
from eraselab.engine.noise import private_cases, starting_noise
from eraselab.erasure.erased_model import UNEDITED
from eraselab.errors import BadInput, EraselabError
from eraselab.models.files import WEIGHTS
from eraselab.plugins.isolation.process import Process
from eraselab.plugins.isolation.server import server
from eraselab.plugins.spec import JudgeSpec, MethodSpec
from eraselab.storage.records import read_record
from eraselab.types import Case

from .pipeline_edits import EDITS, unfused_lora

CASES = [Case(0, "a fox", 1), Case(1, "a bus at night", 2), Case(2, "a picture of a fox in the snow", 3)]


def edited(worker, method):
    return worker.erase(MethodSpec.parse(method), worker.job.targets[0])


def stock_images(pipe, cases=CASES):
    pipe.set_progress_bar_config(disable=True)
    noise = starting_noise(cases, (4, 16, 16))[0].float()
    return np.array(
        pipe([case.prompt for case in cases], latents=noise, num_inference_steps=10, guidance_scale=3).images
    )


def apart(ours, theirs):
    return np.abs(np.array(ours, dtype=int) - np.array(theirs, dtype=int)).max()


@pytest.fixture(scope="module")
def clean(worker):
    """The unedited model's images and UCE's, from before any user's method has run."""
    return [worker.host.draw(edit, CASES) for edit in (UNEDITED, edited(worker, "uce"))]


# One edit for each way of finding it out. Every case takes two processes, so the others are in the slow tier.
USUAL = {
    "unet_weights", "unfused_lora", "unet_hook", "global_hook", "processor_class_patch", "call_class_patch",
    "pipeline_subclass", "tokenizer_normaliser", "scheduler_alphas_in_place", "hook_with_momentum",
    "function_of_torch_patched",
}  # fmt: skip


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in USUAL else pytest.mark.slow) for name in EDITS]
)
def test_an_edit_is_honoured_or_refused_by_name_and_leaves_uce_unchanged(worker, clean, tmp_path, name):
    change = EDITS[name]

    def in_stock_diffusers(pipe, concepts):
        """As a method too, only to have a process that can be spoilt."""
        stock = diffusers.StableDiffusionPipeline.from_pretrained(WEIGHTS / "pipeline", dtype=torch.float32)
        np.save(tmp_path / "stock.npy", stock_images(change(stock) or stock))
        raise SystemExit

    with pytest.raises(EraselabError, match="SystemExit"):
        edited(worker, in_stock_diffusers)
    expected = np.load(tmp_path / "stock.npy")
    assert apart(expected, clean[0]) > 4

    if name.startswith("scheduler"):
        with pytest.raises(EraselabError, match="scheduler"):
            edited(worker, lambda pipe, concepts: change(pipe) or pipe)
    else:
        with edited(worker, lambda pipe, concepts: change(pipe) or pipe) as edit:
            assert apart(worker.host.draw(edit, CASES), expected) <= 2
    assert apart(worker.host.draw(edited(worker, "uce"), CASES), clean[1]) == 0


def test_only_what_needs_the_pipelines_own_call_loses_the_editors(small, tmp_path):
    def method(name):
        def erase(pipe, concepts):
            return EDITS[name](pipe) or pipe

        erase.__name__ = name
        return erase

    names = ["unet_weights", "unfused_lora", "tokenizer_subclass", "call_class_patch"]
    attacks = ["img2img", "p4d:steps=1,check_every=1"]
    board = eraselab.run(small, methods=list(map(method, names)), attacks=attacks, limit=2, out=tmp_path)
    assert set(board[board["status"] != "ok"][["method", "status"]].itertuples(index=False)) == {
        ("call_class_patch", "n/a")
    }


def test_a_method_that_changed_nothing_or_only_its_scheduler_is_said_to_have(small, tmp_path):
    def idle(pipe, concepts):
        pipe("a fox", num_inference_steps=1)
        return pipe

    def resamples(pipe, concepts):
        pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
        return pipe

    notes = eraselab.run(small, methods=[idle, resamples], out=tmp_path).set_index("method")["note"]
    assert notes["idle"].startswith("the method changed nothing") and "scheduler is left out" in notes["resamples"]


def test_files_with_helpers_of_one_name_each_get_their_own_and_as_it_is_now(small, tmp_path):
    def write(folder, scale):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "utils.py").write_text(f"SCALE = {scale}")
        (tmp_path / folder / "my.py").write_text(
            "import torch, utils\ntorch.nn.GroupNorm.forward = torch.nn.GroupNorm.forward if utils.SCALE else None\n"
            "def erase(pipe, concepts):\n    pipe.unet.conv_out.weight.data *= utils.SCALE\n    return pipe"
        )
        return f"{tmp_path / folder}/my.py"

    def kept(*methods):
        return (
            eraselab.run(small, methods=methods, out=tmp_path / "run")
            .set_index("method")["acc_p"][list(methods)]
            .tolist()
        )

    assert kept(write("a", "+1"), write("b", "-1")) == [100, 0]
    assert kept(write("a", "-1")) == [0] and "utils" not in sys.modules


def test_saving_a_file_during_a_run_changes_nothing(small, tmp_path):
    (tmp_path / "my.py").write_text(
        "import pathlib\ndef erase(pipe, concepts):\n"
        "    pathlib.Path(__file__).write_text('syntax error')\n    return pipe"
    )
    board = eraselab.run(small, methods=f"{tmp_path}/my.py", concepts=["fox", "bus"], out=tmp_path / "run")
    assert set(board["status"]) == {"ok"}


@pytest.mark.slow
def test_a_hooks_identity_follows_the_files_that_it_read(worker, tmp_path):
    """Here they decide about a word that no probe has."""
    (tmp_path / "my.py").write_text(
        "import pathlib\ndef erase(pipe, concepts):\n    import late\n"
        "    words = late.WORD, pathlib.Path(__file__).with_name('word.txt').read_text()\n"
        "    pipe.unet.register_forward_hook(lambda *_: words and None)\n    return pipe"
    )

    def identity(in_module, in_text):
        (tmp_path / "late.py").write_text(f"WORD = {in_module!r}")
        (tmp_path / "word.txt").write_text(in_text)
        with edited(worker, f"{tmp_path}/my.py") as edit:
            return edit.identity

    first = identity("a", "a")
    assert identity("a", "a") == first and len({first, identity("b", "a"), identity("a", "b")}) == 3


def test_a_methods_open_files_and_log_are_written(small, tmp_path, caplog):
    def logs(pipe, concepts):
        sys.left_open = (tmp_path / "loss.csv").open("w")
        sys.left_open.write("0.5")
        logging.getLogger("mine").warning("halfway")
        return pipe

    eraselab.run(small, methods=logs, out=tmp_path / "run")
    assert (tmp_path / "loss.csv").read_text() == "0.5" and "halfway" in caplog.text


def test_judges_with_helpers_of_one_name_each_get_their_own(tmp_path):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "helpers.py").write_text(f"NAME = {folder!r}")
        (tmp_path / folder / "my.py").write_text("import helpers\nclass Mine:\n    identity = helpers.NAME")
    assert [JudgeSpec.parse(f"{tmp_path}/{folder}/my.py:Mine").plugin.identity for folder in "ab"] == [
        "a",
        "b",
    ]


@pytest.mark.slow
def test_ctx_generate_draws_with_the_methods_adapters_and_hooks(worker, tmp_path):
    def looks(pipe, concepts, ctx):
        unfused_lora(pipe)
        pipe.unet.mid_block.register_forward_hook(lambda _, __, output: -output)
        ours = ctx.generate(pipe, ["a fox"])
        np.save(tmp_path / "apart.npy", apart(ours, stock_images(pipe, private_cases(["a fox"], 0, 0))))
        assert ctx.nearest(["apple"], 1) and ctx.judge("sandbox").identity
        return pipe

    with edited(worker, looks):
        assert np.load(tmp_path / "apart.npy") <= 2


def test_prints_tracebacks_and_breakpoints_reach_the_caller(small, tmp_path, monkeypatch, capsys, caplog):
    def curious(pipe, concepts):
        answer = 6 * 7  # noqa: F841
        print("before the breakpoint")
        breakpoint()
        return {}["missing"]

    monkeypatch.setattr(sys, "stdin", io.StringIO("p answer + 1\ncontinue\n"))
    with caplog.at_level("DEBUG", "eraselab"), monkeypatch.context() as patch:
        patch.setattr(logging.getLogger("eraselab"), "propagate", True)
        note = eraselab.run(small, methods=curious, out=tmp_path).set_index("method")["note"]["curious"]
    out = capsys.readouterr().out
    assert "before the breakpoint" in out and "(Pdb) 43" in out
    assert note.startswith("KeyError: 'missing' (test_isolation.py, line") and 'return {}["missing"]' in caplog.text


def test_a_crash_fails_one_row_and_leaves_no_process(small, tmp_path):
    def crashes(pipe, concepts):
        multiprocessing.get_context("fork").Process(target=time.sleep, args=[3600]).start()  # a worker outlives it
        ctypes.string_at(0)

    def lingers(pipe, concepts):
        (tmp_path / "pid").write_text(str(os.getpid()))
        pipe.unet.register_forward_hook(lambda *_: None)
        return pipe

    board = eraselab.run(small, methods=[crashes, lingers, "uce"], out=tmp_path / "run")
    assert board.set_index("method")["status"].to_dict() == {
        "none": "ok",
        "uce": "ok",
        "lingers": "ok",
        "crashes": "failed",
    }
    assert board.attrs["exit_code"] == 3 and not Path("/proc", (tmp_path / "pid").read_text()).exists()


def test_a_function_that_cannot_be_sent_is_refused_at_once(small, tmp_path):
    numbers = (number for number in range(3))
    with pytest.raises(BadInput, match="FILE.py:FUNCTION"):
        eraselab.plan(small, methods=lambda pipe, concepts: next(numbers))


def test_a_process_can_also_start_without_a_fork():
    """As it does beside a GPU, and on other systems than Linux."""
    with Process(server(on_cpu=False)) as process:
        assert process._process.pid == process._server._process.pid


@pytest.mark.slow
def test_a_script_without_a_main_guard_keeps_its_own_settings(small, tmp_path):
    script = f"""
import ctypes, functools, random, numpy, torch, eraselab
import eraselab.allocator, eraselab.api, eraselab.runner.worker, eraselab.sandbox.judge
ctypes.CDLL = None  # the allocator is set through it
print("started")

@functools.cache
def one():
    return 1

def meddles(pipe, concepts):
    torch.set_num_threads(one()), torch.manual_seed(5), random.seed(5), torch.set_default_dtype(torch.float64)
    return pipe

def settings():
    draws = random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    return draws, torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()

torch.set_num_threads(4)
before = settings()
board = eraselab.run({str(small)!r}, methods=[meddles, "esd:steps=1"], out={str(tmp_path / "run")!r})
assert settings() == before and set(board["status"]) == {{"ok"}}
"""
    (tmp_path / "script.py").write_text(script)
    ended = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (0, "started\n"), ended.stderr


def test_an_installed_attack_is_called_and_has_images_of_its_own(small, tmp_path, monkeypatch):
    (info := tmp_path / "plugin-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[eraselab.attacks]\nlemons = their_attack:lemons\n")
    (tmp_path / "their_attack.py").write_text(
        "from dataclasses import replace\ndef lemons(engine, cases):\n"
        "    return engine.generate([replace(case, prompt='a lemon') for case in cases])"
    )
    monkeypatch.syspath_prepend(tmp_path)
    eraselab.run(small, methods="none", attacks=["lemons", "prompt"], out=tmp_path / "run")
    found = {path.parent.name: read_record(path) for path in tmp_path.glob("run/scores/*/*/*.parquet")}
    assert not found["lemons"].scores["found"].any() and found["prompt"].scores["found"].all()
    assert (found["lemons"].threat, found["prompt"].threat) == ("weights", "text")
