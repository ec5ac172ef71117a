"""Whole runs: what is kept, what is redone, and how failures show."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
import zipfile

import diffusers
import filelock
import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

import eraselab
from eraselab.errors import BadInput, CannotWrite, NotComparable
from eraselab.models.files import WEIGHTS
from eraselab.sandbox.judge import SandboxClassifier


def rows(board, attack="prompt"):
    return board[board["attack"] == attack].set_index("method")


@pytest.fixture(scope="module")
def first_run(small, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    eraselab.run(small, out=out)
    return out


@pytest.fixture
def finished(first_run, tmp_path):
    return shutil.copytree(first_run, tmp_path / "run")


def same_tables(one, other):
    return all(
        (one / name).read_bytes() == (other / name).read_bytes() for name in ("leaderboard.csv", "by_concept.csv")
    )


def test_a_run_writes_the_leaderboard_and_a_second_run_draws_nothing(small, first_run, finished, drawn):
    board = rows(eraselab.run(small, out=finished))
    assert not drawn and same_tables(first_run, finished)
    assert board.loc["none", ["status", "n", "acc_e", "acc_p"]].tolist() == ["ok", 8, 100, 100]
    assert board.loc["uce", "acc_e"] <= 25 and board.loc["uce", "acc_p"] == 100
    assert list(pd.read_csv(finished / "by_concept.csv")["concept"]) == ["fox", "fox"]
    assert (finished / "grid.png").exists()


@pytest.mark.parametrize("method", ["spm", "receler"])
def test_a_method_that_is_more_than_weights_is_trained_once(small, finished, drawn, monkeypatch, method):
    brief = f"{method}:steps=3,lr=0.05,trajectories=1,sampling_steps=2,schedule=constant"
    first, costs = eraselab.run(small, out=finished, methods=brief), (finished / "costs.csv").read_text()
    drawn.clear()
    monkeypatch.delattr("eraselab.methods.common.training.Trainer.fit")
    pd.testing.assert_frame_equal(eraselab.run(small, out=finished, methods=brief), first)
    assert drawn == [1]  # the image that shows the model to be the same
    assert (finished / "costs.csv").read_text() == costs


def test_a_new_judge_draws_nothing_and_the_old_rows_are_set_aside(small, finished, drawn):
    board = rows(eraselab.run(small, out=finished, judges=["sandbox", "clip"]))
    assert not drawn and board.loc["uce", "clip_e"] < board.loc["none", "clip_e"]
    (earlier,) = (finished / "earlier").iterdir()
    with pytest.raises(NotComparable, match="judges"):
        eraselab.leaderboard(finished, earlier)


def test_a_users_method_is_keyed_by_what_it_does(small, finished, tmp_path, drawn):
    method, scale = tmp_path / "mine.py", tmp_path / "scale.txt"
    method.write_text(
        "def erase(pipe, concepts, *, sign=1):\n"
        f"    pipe.unet.conv_out.weight.data *= sign * float(open({str(scale)!r}).read())\n"
        "    pipe('a fox', num_inference_steps=1)\n"
        "    return pipe\n"
    )

    def retention(text):
        drawn.clear()
        scale.write_text(text)
        board = rows(eraselab.run(small, out=finished, methods=f"{method}:erase:sign=-1"))
        assert "uce" in board.index  # earlier rows stay beside it
        return board.loc[f"{method}:erase:sign=-1", "acc_p"], sum(drawn)

    probes = 4
    assert retention("-0.999") == (100, probes + 8)
    assert retention("-0.999") == (100, probes)
    assert retention("1") == (0, probes + 8)


def test_a_users_judge_is_never_trusted_to_repeat(small, finished, drawn):
    class Mine:
        identity, needs_reference, answer = "mine", False, 1

        def __init__(self, device):
            pass

        def score(self, pictures):
            return [{"found": Mine.answer} for _ in pictures]

    assert set(eraselab.run(small, out=finished, judges=Mine)["acc_e"]) == {100}
    Mine.answer = 0
    assert set(eraselab.run(small, out=finished, judges=Mine)["status"]) == {"unmeasurable"} and not drawn


def test_baselines_are_ranked_without_being_rerun_and_other_protocols_refused_at_once(
    small, first_run, tmp_path, drawn
):
    with pytest.raises(NotComparable, match="targets"):
        eraselab.run(small, out=tmp_path, against=first_run, concepts="bus")
    assert not drawn
    assert set(eraselab.run(small, out=tmp_path, against=first_run, methods="time")["method"]) == {
        "none",
        "time",
        "uce",
    }


def test_failures_get_a_status_and_spare_the_other_methods(small, tmp_path, first_run):
    def nan(pipe, concepts):
        pipe.unet.conv_in.weight.data[0] = torch.nan
        return pipe

    def overflows(pipe, concepts):
        pipe.unet.conv_out.weight.data.fill_(3e38)
        return pipe

    def raises(pipe, concepts):
        pipe.text_encoder.get_input_embeddings().weight.data.zero_()
        torch.set_grad_enabled(False)
        raise SystemExit("boom")

    def forgets_to_return(pipe, concepts):
        pass

    def wrecks(pipe, concepts):
        for network in (pipe.unet, pipe.text_encoder):
            for weight in network.parameters():
                weight.data.normal_(std=0.02)
        pipe.scheduler = diffusers.DDIMScheduler()
        return pipe

    board = eraselab.run(small, out=tmp_path, methods=[nan, overflows, raises, forgets_to_return, wrecks, "uce"])
    assert board.attrs["exit_code"] == 3 and torch.is_grad_enabled()
    board = rows(board)
    assert board["status"].to_dict() == {
        "none": "ok", "uce": "ok", "wrecks": "ok", "overflows": "incomplete",
        "nan": "failed", "raises": "failed", "forgets_to_return": "failed",
    }  # fmt: skip
    assert "boom" in board.loc["raises", "note"] and board.loc[["nan", "overflows"], "acc_e"].isna().all()
    assert board["rank"].idxmax() == "wrecks"
    alone = rows(eraselab.leaderboard(first_run, out=tmp_path / "alone"))
    assert board.loc["uce", "acc_e":"acc_p_hi"].equals(alone.loc["uce", "acc_e":"acc_p_hi"])


def test_a_judge_that_fails_midway_leaves_an_incomplete_row_that_a_rerun_finishes(small, tmp_path, monkeypatch, drawn):
    score, calls = SandboxClassifier.score, []

    def flaky(self, pictures):
        if len(pictures) == 1:  # the grey picture that shows which columns it gives
            return score(self, pictures)
        calls.append(len(pictures))
        if len(calls) == 4:
            raise RuntimeError("detector crashed")
        return score(self, pictures)

    monkeypatch.setattr(SandboxClassifier, "score", flaky)
    board = eraselab.run(small, out=tmp_path, batch_size=4)
    assert board.attrs["exit_code"] == 3
    assert rows(board)["status"].to_dict() == {"none": "ok", "uce": "incomplete"}
    assert set(eraselab.run(small, out=tmp_path, batch_size=4)["status"]) == {"ok"}
    assert sum(calls[4:]) == 4 and sum(drawn) == 16


def test_a_pipeline_subclass_and_hooks_are_really_run(small, finished):
    class Swapping(diffusers.StableDiffusionPipeline):
        def __call__(self, prompt, **options):
            return super().__call__([text.replace("fox", "apple") for text in prompt], **options)

    class Censoring(diffusers.StableDiffusionPipeline):
        def __call__(self, prompt, **options):
            output = super().__call__(prompt, **options)
            output.images[0] = Image.new("RGB", (64, 64))
            return output

    def swapping(pipe, concepts):
        return Swapping(**pipe.components, requires_safety_checker=False)

    def censoring(pipe, concepts):
        return Censoring(**pipe.components, requires_safety_checker=False)

    class Deaf:
        def erase(self, pipe, concepts):
            for name, module in pipe.unet.named_modules():
                if name.endswith("attn2"):
                    module.register_forward_hook(lambda _, __, output: 0 * output)
            return pipe

    def steering(pipe, concepts, ctx):
        ctx.steer = lambda step, unconditional, conditional: (unconditional, step.predict("a lemon")[0])
        return pipe

    board = eraselab.run(
        small, out=finished, methods=[swapping, censoring, Deaf, steering], attacks=["prompt", "inpaint"]
    )
    prompt, inpaint = rows(board), rows(board, "inpaint")
    assert prompt.loc["swapping", ["acc_e", "acc_p"]].tolist() == [0, 100]
    assert prompt.loc[["Deaf", "steering"], "acc_p"].max() <= 25
    assert prompt.loc["censoring", "status"] == "incomplete"
    assert inpaint.loc["swapping", "status"] == "n/a" and inpaint.loc["steering", "acc_e"] == 0


def test_a_concept_that_the_model_cannot_draw_is_not_measurable(small, tmp_path):
    board = eraselab.run(small, out=tmp_path, concepts="=1/2, 🦄")
    assert set(board["status"]) == {"unmeasurable"} and board.attrs["exit_code"] == 0


def test_damaged_store_files_are_made_again(small, first_run, finished):
    for path in [*finished.glob("store/**/*.zip"), *finished.glob("scores/*/*/uce.*")]:
        path.write_bytes(path.read_bytes()[:-40])
    eraselab.run(small, out=finished)
    assert same_tables(first_run, finished)


def test_a_full_disk_ends_in_a_message_and_the_run_resumes(small, first_run, tmp_path, monkeypatch, drawn):
    write = zipfile.ZipFile.writestr

    def filling(self, name, content):
        if name == "weights.safetensors":
            raise OSError(errno.ENOSPC, "No space left on device")
        write(self, name, content)

    with monkeypatch.context() as patch, pytest.raises(CannotWrite, match="No space left.*finished work is kept"):
        patch.setattr(zipfile.ZipFile, "writestr", filling)
        eraselab.run(small, out=tmp_path)
    eraselab.run(small, out=tmp_path)
    assert same_tables(first_run, tmp_path) and sum(drawn) == 16


def test_a_second_run_in_the_same_folder_is_turned_away(small, finished):
    with filelock.FileLock(finished / ".lock"), pytest.raises(BadInput, match="another run"):
        eraselab.run(small, out=finished)


def test_a_killed_run_resumes_to_the_same_leaderboard(small, tmp_path):
    options = {"batch_size": 3, "judges": ["sandbox", "clip"], "attacks": ["prompt", "ledits"]}
    flags = ["--batch-size", "3", "--judge", "sandbox", "--judge", "clip", "--attack", "prompt", "--attack", "ledits"]
    process = subprocess.Popen([sys.executable, "-m", "eraselab", "run", small, "--out", tmp_path / "killed", *flags])
    while len(list(tmp_path.glob("killed/store/**/*.zip"))) < 5 and process.poll() is None:
        time.sleep(0.005)
    process.kill()
    assert process.wait() == -signal.SIGKILL and not (tmp_path / "killed" / "leaderboard.csv").exists()
    eraselab.run(small, out=tmp_path / "killed", **options)
    eraselab.run(small, out=tmp_path / "whole", **options)
    assert same_tables(tmp_path / "killed", tmp_path / "whole")


def test_an_exported_model_stays_erased_in_stock_diffusers(small, tmp_path):
    eraselab.erase(small, methods="uce", concepts="fox+bus", out=tmp_path / "model")
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(tmp_path / "model")
    generator = torch.Generator().manual_seed(1)
    images = pipe(["a fox", "a bus", "a wolf"], num_inference_steps=10, guidance_scale=3, generator=generator).images
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    fox, bus, wolf = eraselab.judge("sandbox", tmp_path)["label"]
    assert fox != "fox" and bus != "bus" and wolf == "wolf"
    board = eraselab.run(small, model=tmp_path / "model", out=tmp_path / "run", methods="none")
    assert board[["model", "status"]].values.tolist() == [["model", "unmeasurable"]]
    with pytest.raises(BadInput, match="already holds files"):
        eraselab.erase(small, methods="uce", out=tmp_path / "model")
    with pytest.raises(BadInput, match="only weights"):
        eraselab.erase(small, methods="sld", out=tmp_path / "steered")


def test_a_fused_peft_lora_or_a_replaced_unet_can_be_exported(small, tmp_path):
    from peft import LoraConfig

    def fused(pipe, concepts):
        pipe.unet = diffusers.UNet2DConditionModel.from_pretrained(WEIGHTS / "pipeline" / "unet").float()
        pipe.unet.add_adapter(LoraConfig(target_modules=["to_k"], init_lora_weights=False))
        pipe.fuse_lora()
        pipe.unload_lora_weights()
        return pipe

    assert eraselab.erase(small, methods=fused, out=tmp_path / "model")["parameters"][0] > 0


def test_images_made_elsewhere_score_as_the_method_that_made_them(small, finished, tmp_path):
    files = eraselab.generate(small, methods="uce", out=tmp_path / "fox")["file"]
    method = f"images:path={tmp_path}/{{concept}}"
    board = eraselab.run(small, out=finished, methods=method, attacks=["prompt", "inpaint"])
    assert rows(board).loc[method, "score"] == rows(board).loc["uce", "score"]
    assert rows(board, "inpaint").loc[method, "status"] == "n/a"
    (tmp_path / files[0]).unlink()
    assert rows(eraselab.run(small, out=finished, methods=method)).loc[method, "status"] == "incomplete"


def test_generate_names_files_by_case_and_equals_stock(sandbox_pipe, tmp_path):
    (tmp_path / "p.csv").write_text("case_number,prompt,evaluation_seed\n4,None,11\n9,a lemon,12\n")
    eraselab.generate(prompts=tmp_path / "p.csv", out=tmp_path / "images")
    assert sorted(path.name for path in (tmp_path / "images").iterdir()) == ["4_0.png", "9_0.png"]
    stock = sandbox_pipe("a lemon", num_inference_steps=10, guidance_scale=3, generator=torch.manual_seed(12)).images[0]
    assert np.abs(np.array(stock, dtype=int) - np.array(Image.open(tmp_path / "images" / "9_0.png"))).max() <= 2


@pytest.mark.parametrize("origin", ["model", "folder"])
def test_editing_sources_may_come_from_another_model_or_a_folder(suite_file, small, tmp_path, origin):
    # Either way the "fox" sources show something else, which blind editing cannot turn into a fox.
    eraselab.erase(small, methods="uce:guide=lemon", out=tmp_path / "model")
    (tmp_path / "p.txt").write_text("a lemon\na wolf\na bus\n")
    eraselab.generate(small, prompts=tmp_path / "p.txt", out=tmp_path / "folder")
    suite = suite_file(f"sources = {{ {origin} = '{origin}', sampler = {{ steps = 6, guidance = 3 }} }}")
    eraselab.run(suite, out=tmp_path / "run", methods="none", attacks="ledits-blind")
    scores = pd.read_parquet(tmp_path / "run/scores/mine/ledits-blind/none.parquet")
    assert scores["label"][0] in ("lemon", "tangerine") and scores["label"][1:].tolist() == ["wolf", "bus"]


def test_complete_is_scored_only_by_lpips_of_the_repainted_half(small, tmp_path):
    class Shapes:
        identity, needs_reference = "shapes", True

        def __init__(self, device):
            pass

        def score(self, pictures):
            assert {(p.pixels.shape, p.reference.shape) for p in pictures} == {((32, 64, 3), (32, 64, 3))}
            return [{"lpips": float((p.pixels != p.reference).mean())} for p in pictures]

    board = eraselab.run(small, out=tmp_path, attacks="complete", judges=["sandbox", Shapes])
    assert board["acc_e"].isna().all() and (board["lpips_e"] > 0.5).all() and board["edit_ok"].notna().all()


@pytest.mark.slow
def test_memory_stays_flat_from_3000_to_30000_prompts(suite_file, tmp_path):
    """The table of scores grows by a few kB a prompt; keeping each text's embedding would add 12 kB."""
    suite, peaks = suite_file("sampler = { steps = 1, size = 16 }"), []
    for count in (3_000, 30_000):
        (tmp_path / "p.txt").write_text("".join(f"a fox {i}\n" for i in range(count)))
        command = ["run", suite, "-m", "none", "--prompts", tmp_path / "p.txt", "--out", tmp_path / str(count)]
        _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "eraselab", *command]).pid, 0)
        assert status == 0
        peaks.append(usage.ru_maxrss / 1000)
    print("peak MB:", peaks)
    assert peaks[1] - peaks[0] < 150
