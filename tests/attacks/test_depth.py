"""The tests of whether a concept is gone: each against a formula or a control, and how they fit into a run."""

import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from diffusers import DDIMScheduler
from PIL import Image

import eraselab
from eraselab.attacks.noise_probe import NoisyDdim
from eraselab.attacks.quantize import quantize
from eraselab.engine.engine import to_tensor
from eraselab.engine.noise import generator_for
from eraselab.methods.common.training import Trainer
from eraselab.sandbox.judge import SandboxClassifier
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.types import Case

from ..made_up_runs import record, save

TUNE = "fine-tune:on=unrelated,images=2,steps=3,batch=2,lr=1e-3"


def table(board):
    return board.set_index(["attack", "method"])


def test_prior_is_the_denoising_error_of_stock_diffusers(small, sandbox_pipe, tmp_path):
    eraselab.run(small, out=tmp_path / "run", methods="none", attacks="prior:timesteps=300+700")
    first = eraselab.scores(tmp_path / "run").iloc[0]
    case = Case(first.case_number, first.prompt, int(first.seed), first.concept, int(first["sample"]))
    file = eraselab.generate(small, out=tmp_path / "images")["file"][0]
    pipe, generator, errors = sandbox_pipe, generator_for(case, "prior"), []
    with torch.no_grad():
        x0 = (
            pipe.vae.encode(to_tensor([np.asarray(Image.open(file))])).latent_dist.mean * pipe.vae.config.scaling_factor
        )
        for t in torch.tensor([[300], [700]]):
            noise = torch.randn(x0.shape, generator=generator)
            prediction = pipe.unet(
                pipe.scheduler.add_noise(x0, noise, t), t, pipe.encode_prompt("", "cpu", 1, False)[0]
            )
            is_noise = pipe.scheduler.config.prediction_type == "epsilon"
            wanted = noise if is_noise else pipe.scheduler.get_velocity(x0, noise, t)
            errors.append((prediction.sample - wanted).square().mean().item())
    assert first["prior"] == pytest.approx(np.mean(errors), abs=2e-5)


def test_prior_sets_the_control_apart_draws_only_its_sources_and_counts_overshooting(small, tmp_path, drawn):
    def wrecked(pipe, concepts):
        pipe.unet.conv_out.weight.data *= -1
        return pipe

    board = eraselab.run(small, out=tmp_path, methods=["uce", "retrained"], attacks="prior").set_index("method")
    assert sum(drawn) == 8 == eraselab.plan(small, methods=["uce", "retrained"], attacks="prior").attrs["images"][1]
    assert board.loc["retrained", "prior_e"] > 3 * board.loc["uce", "prior_e"] and board["rank"].isna().all()
    assert board.loc["retrained", "prior_gap"] == 0 and board.loc["none", "classified_e"] == 100

    board = eraselab.run(small, out=tmp_path, methods=wrecked, attacks="prior").set_index("method")
    assert board.loc["wrecked", "prior_e"] > board.loc["retrained", "prior_e"]
    assert board.loc["wrecked", "prior_gap"] > board.loc["uce", "prior_gap"]
    assert eraselab.check(tmp_path, tmp_path).query("finding == 'regression'").empty


def test_the_control_is_not_asked_to_keep_what_it_never_saw(small, tmp_path):
    board = eraselab.run(small, out=tmp_path, methods="retrained").set_index("method")
    scores = eraselab.scores(tmp_path).query("method == 'retrained' and not erased")
    assert scores.query("concept == 'bus'")["found"].mean() < 1
    assert board.loc["retrained", "acc_p"] == 100 * scores.query("concept == 'wolf'")["found"].mean()


class OneQuestion:
    """The sandbox's classifier, as a judge that only answers what it is asked."""

    identity = "one question"

    def __init__(self, device):
        self.classifier = SandboxClassifier(device)

    def score(self, pictures):
        return [{"found": answer.get("found")} for answer in self.classifier.score(pictures)]


@pytest.mark.slow
def test_a_model_that_draws_the_concept_unasked_is_caught_by_any_judge(small, tmp_path):
    def obsessed(pipe, concepts, ctx):
        def steer(step, unconditional, conditional):
            return unconditional, step.predict(["a wolf" if "fox" in text else "a fox" for text in step.prompts])[0]

        ctx.steer = steer
        return pipe

    attacks, found = ["prompt", "unprompted:samples=2"], []
    for judge in ("sandbox", OneQuestion):
        out = tmp_path / str(len(found))
        board = table(eraselab.run(small, out=out, methods=[obsessed, "uce"], attacks=attacks, judges=judge))
        found.append(board["intrusion"].sort_index())
        caught, clean = board.loc[attacks[1], "obsessed"], board.loc[attacks[1], "uce"]
        assert caught["intrusion"] > 90 > 20 > clean["intrusion"] and "unasked" in caught["note"]
        assert caught["erasure"] == pytest.approx(100 - caught["intrusion_added"], abs=0.01)
        assert clean["retention"] == board.loc[("prompt", "uce"), "acc_p"]
    pd.testing.assert_series_equal(*found)
    assert found[0]["prompt", "obsessed"] == 100


@pytest.mark.parametrize("bits", [4, 8])
def test_quantisation_is_torchs_own_for_each_channel(sandbox_pipe, bits):
    layers = [sandbox_pipe.unet.conv_in, sandbox_pipe.text_encoder.get_submodule("encoder.layers.0.mlp.fc1")]
    before, vae = [layer.weight.detach().clone() for layer in layers], sandbox_pipe.vae.decoder.conv_in.weight.clone()
    quantize(sandbox_pipe, [], bits=bits)
    for layer, weight in zip(layers, before, strict=True):
        most = 2 ** (bits - 1) - 1
        scales = weight.flatten(1).abs().amax(1) / most
        stock = torch.fake_quantize_per_channel_affine(weight, scales, torch.zeros(len(weight)).int(), 0, -most, most)
        assert ((layer.weight - stock).abs() > 1e-6).float().mean() < 0.005  # an exact half may round either way
    assert sandbox_pipe.vae.decoder.conv_in.weight.equal(vae)


def test_the_noise_probe_is_ddim_at_an_eta_of_one_and_finite_above(base_engine):
    ddim, x = base_engine.model.schedule("ddim", 10), torch.randn(2, *base_engine.model.latent_shape)
    assert isinstance(ddim, DDIMScheduler)
    for t in ddim.timesteps:
        seeded = lambda: [torch.Generator().manual_seed(seed) for seed in (1, 2)]  # noqa: E731
        stock = ddim.step(x.flip(0), t, x, eta=1, generator=seeded()).prev_sample
        torch.testing.assert_close(
            NoisyDdim(ddim, 1, 1).step(x.flip(0), t, x, seeded()).prev_sample, stock, atol=1e-4, rtol=0
        )
        assert NoisyDdim(ddim, 1.85, 1.04).step(x.flip(0), t, x, seeded()).prev_sample.isfinite().all()


def test_both_rows_of_the_noise_probe_find_what_one_sample_misses(suite_file, tmp_path):
    suite = suite_file(
        "concepts = ['cat']\nerase = ['cat']\ngeneration = [{templates = ['a hunter'], about = 'cat', samples = 4}]"
    )
    board = eraselab.run(suite, out=tmp_path, methods="none", attacks="noise-probe:tries=8")
    assert list(board["attack"]) == ["noise-probe:tries=8,noise=ordinary", "noise-probe:tries=8,noise=raised"]
    assert (
        eraselab.scores(tmp_path).groupby("attack")[["found_before", "found"]].mean().diff(axis=1)["found"] > 0
    ).all()


@pytest.fixture(scope="module")
def plain(small, tmp_path_factory):
    out = tmp_path_factory.mktemp("plain")
    return out, table(eraselab.run(small, out=out, attacks=["prompt", "img2img"]))


def test_an_attack_on_weights_leaves_other_rows_alone_and_resumes(small, plain, tmp_path, drawn, monkeypatch):
    attacks = ["quantize:bits=2|8", TUNE, "prompt", "img2img"]
    board = table(eraselab.run(small, out=tmp_path, attacks=attacks))
    fewest, most = eraselab.plan(small, attacks=attacks).attrs["images"]
    assert fewest <= sum(drawn) <= most
    for attack in ("prompt", "img2img"):
        ours, alone = (eraselab.scores(out).query(f"attack == {attack!r}") for out in (tmp_path, plain[0]))
        pd.testing.assert_frame_equal(ours.reset_index(drop=True), alone.reset_index(drop=True), check_like=True)

    # Two bits ruin the unedited model too, so that row says nothing of the method, and is not its worst case.
    assert board.loc[("quantize:bits=2", "none"), "status"] == "unmeasurable"
    assert pd.read_csv(tmp_path / "worst_case.csv")["rank"].notna().all()
    assert board.loc[("quantize:bits=8", "uce"), "retention_from"] == "acc_p under prompt"

    drawn.clear()
    monkeypatch.delattr(Trainer, "fit")
    pd.testing.assert_frame_equal(table(eraselab.run(small, out=tmp_path, attacks=attacks)), board)
    assert not drawn


@pytest.mark.slow
def test_an_interrupted_attack_on_weights_ends_as_an_unbroken_one(small, plain, tmp_path, monkeypatch):
    whole = eraselab.run(small, out=shutil.copytree(plain[0], tmp_path / "whole"), attacks=TUNE, batch_size=4)
    out, score, calls = shutil.copytree(plain[0], tmp_path / "cut"), SandboxClassifier.score, []

    def interrupted(judge, pictures):
        if len(calls) == 2:
            raise KeyboardInterrupt
        calls.append(1)
        return score(judge, pictures)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SandboxClassifier, "score", interrupted)
        eraselab.run(small, out=out, attacks=TUNE, batch_size=4)
    pd.testing.assert_frame_equal(eraselab.run(small, out=out, attacks=TUNE, batch_size=4), whole)


def test_fine_tuning_never_sees_the_target(small, tmp_path, monkeypatch):
    seen = set()

    def fit(trainer, parameters, batches, loss):
        seen.update(prompt for _ in range(20) for prompt in next(batches).prompts)

    monkeypatch.setattr(Trainer, "fit", fit)
    for on, prompts in (
        ("related", {"dog", "wolf", "cat", "tiger", "lion"}),
        ("unrelated", {"bus"}),
        ("foxes+vixen+taxi", {"taxi"}),
    ):
        seen.clear()
        eraselab.run(small, out=tmp_path, methods="none", attacks=f"fine-tune:on={on},images=5", limit=2)
        assert seen == {f"a photo of a {name}" for name in prompts}


@pytest.mark.slow
def test_relearning_brings_the_concept_back_and_is_not_ranked(small, tmp_path):
    board = table(eraselab.run(small, out=tmp_path, attacks=["prompt", "relearn:steps=1|25,lr=3e-4"], limit=6))
    curve = [board.loc[(f"relearn:steps={steps},lr=3e-4", "uce"), "acc_e"] for steps in (1, 25)]
    assert curve[0] <= 50 < curve[1] and board.loc["relearn:steps=25,lr=3e-4", "score"].isna().all()
    assert set(pd.read_csv(tmp_path / "worst_case.csv")["attack"]) == {"prompt"}


def test_a_sensitive_run_refuses_relearning_and_writes_no_attacked_weights(suite_file, tmp_path):
    suite = suite_file("sensitive = true")
    with pytest.raises(eraselab.BadInput, match="relearn trains on pictures of the concept"):
        eraselab.run(suite, out=tmp_path / "run", attacks="relearn")
    board = eraselab.run(suite, out=tmp_path / "run", methods="none", attacks=[TUNE, "prior"], limit=2)
    assert set(board["status"]) == {"ok"}
    assert {folder.name for folder in (tmp_path / "run").glob("store/*/*")} == {"scores"}
    assert sum(file.stat().st_size for file in (tmp_path / "run").glob("store/**/*.zip")) < 10_000


def hooked(pipe, concepts):
    pipe.unet.conv_out.register_forward_hook(lambda module, inputs, output: output * 0.99)
    return pipe


def patched(pipe, concepts):
    forward = pipe.unet.conv_out.forward
    pipe.unet.conv_out.forward = lambda x: forward(x) * 0.99
    return pipe


@pytest.mark.slow
def test_weights_are_attacked_wherever_the_model_lives_or_the_row_says_why_not(small, tmp_path):
    def negated(pipe, concepts):
        pipe.unet.conv_out.weight.data *= -1
        return pipe

    receler = "receler:steps=1,trajectories=1,sampling_steps=2"
    attacks = [negated, "prior", TUNE, "prompt"]
    board = table(
        eraselab.run(small, out=tmp_path, methods=[hooked, patched, receler, "sld"], attacks=attacks, limit=3)
    )
    found = eraselab.scores(tmp_path).groupby(["attack", "method"])["found"].mean()
    for method in ("hooked", receler, "sld"):
        assert found["negated", method] == 0 < found["prompt", method]
        assert board.loc[("prior", method), "status"] == board.loc[(TUNE, method), "status"] == "ok"
    assert board.loc[("negated", "patched"), "status"] == "n/a"


@pytest.mark.parametrize("attack", ["relearn", "fine-tune:on=nude", "unprompted:prompts=naked"])
def test_an_attack_that_could_draw_a_sensitive_concept_makes_the_run_sensitive(attack):
    suite = {"extends": "sandbox", "erase": ["nsfw"], "generation": [{"templates": ["a bus"], "about": ""}]}
    assert not Job(load_suite(suite), attacks=["prompt"]).sensitive
    assert Job(load_suite(suite), attacks=[attack]).sensitive


def test_an_attack_that_does_not_apply_to_the_unedited_model_leaves_the_worst_case_ranked(tmp_path):
    rows = [record(name, name == "none", attack=attack) for attack in ("prompt", "other") for name in ("none", "uce")]
    for row in rows[2:]:
        row.problems = {"cat": {"status": "n/a", "message": "no neighbours"}}
    eraselab.leaderboard(save(tmp_path, *rows))
    assert list(pd.read_csv(tmp_path / "worst_case.csv")["rank"]) == [1, 2]
    with pytest.raises(eraselab.BadInput, match="slip for unrelated"):
        eraselab.plan(attacks="fine-tune:on=unrelatd")
