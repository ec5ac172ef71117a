"""A family without a backbone, and Stable Diffusion 1.4's full architecture in the slow tier."""

import diffusers
import pytest
import torch

import eraselab
from eraselab.engine.backbones import backbone_of
from eraselab.plugins.built_in import BUILT_IN
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.timing.architecture import save_random_stable_diffusion

from ..tiny import tiny_pipeline


def test_a_family_without_a_backbone_is_scored_through_its_own_pipeline(suite_file, tmp_path):
    parts = tiny_pipeline("sd3").components
    del parts["image_encoder"], parts["feature_extractor"]
    pipe = diffusers.StableDiffusion3PAGPipeline(**parts)
    pipe.save_pretrained(tmp_path / "model")
    suite = suite_file("sampler.steps = 2\njudges = ['clip']\njudge.clip.model = 'sandbox'")
    options = {"model": tmp_path / "model", "attacks": ["prompt", "img2img"], "limit": 2}
    board = eraselab.run(suite, out=tmp_path / "run", **options).set_index(["method", "attack"])["status"]
    assert board["none", "prompt"] in ("ok", "unmeasurable") and set(board.drop(("none", "prompt"))) == {"n/a"}


def test_training_sees_the_prediction_that_the_sdxl_pipeline_makes():
    pipe, seen = tiny_pipeline("sdxl"), []
    pipe.unet.register_forward_hook(lambda _, inputs, output: seen.append((*inputs, output[0])))
    pipe("a fox", num_inference_steps=1)
    latents, t, expected = seen[0]
    torch.testing.assert_close(torch.cat(backbone_of(pipe).predict(latents[:1], t, "", "a fox")), expected)


@pytest.fixture(scope="module")
def sd14(tmp_path_factory):
    save_random_stable_diffusion(folder := tmp_path_factory.mktemp("sd14"))
    return folder


@pytest.mark.slow
def test_every_method_takes_a_step_on_the_sd14_architecture(sd14, suite_file):
    suite = suite_file(
        f"model = '{sd14}'\nsampler = {{ steps = 1, size = 64 }}\n"
        "neighbourhood = { images = 1, clip = 'clip' }\njudge.clip.model = 'sandbox'\n[method]\n"
        + "\n".join(f"{name} = {{ steps = 1, batch = 1, trajectories = 1, {more} }}" for name, more in {
            "esd": "eta = 1", "ace": "gamma_images = 1", "fade": "rank = 1", "spm": "rank = 1", "mace": "images = 1",
            "advunlearn": "warmup = 0, retain_batch = 1", "ca": "images = 1", "sdd": "decay = 0.5", "fmn": "images = 1",
            "receler": "width = 128", "fade-first-step": "rank = 1",
            "race": "esd_steps = 1, attack_steps = 1", "salun": "images = 1", "age": "refresh = 1",
            "stereo": "images = 1, inversion_steps = 1, rounds = 1",
            "forget": "images = 1, kept_images = 1",
        }.items())
        + "\n[training]\nsampling_steps = 2\nnoisy = 1\ntemplates = ['{}']\nschedule = 'constant'"
    )  # fmt: skip
    names = sorted(BUILT_IN["method"].keys() - {"checkpoint", "images", "retrained", "gem"})
    worker = Worker(Setup(Job(load_suite(suite), methods=names)))
    # All keys and values, and all of cross-attention.
    counts = {"uce": 19_169_280, "time": 19_169_280, "ca": 19_169_280, "esd": 43_962_560}
    for method in worker.job.methods[1:]:
        edit = worker.erase(method, worker.job.targets[0])
        assert edit.weights or edit.engine or edit.steer, method.name
        assert edit.cost["parameters"] == counts.get(method.name, edit.cost["parameters"])
        del edit


@pytest.mark.slow
def test_the_characters_suite_runs_on_the_sd14_architecture(sd14, suite_file, tmp_path):
    small_steps = "sampler.steps = 1\nattack = { ledits.steps = 2, masactrl.steps = 2 }\njudge.clip.model = 'sandbox'"
    size = "" if torch.cuda.is_available() else "\nsampler.size = 128"
    suite = suite_file(small_steps + size, extends="characters")
    board = eraselab.run(
        suite, model=sd14, methods="uce", concepts="Snoopy", judges="clip", limit=2, out=tmp_path / "run"
    )
    assert len(board) == 8 and set(board["status"]) <= {"ok", "unmeasurable"}
