"""A failure is never an erasure."""

import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

import eraselab
from eraselab.attacks.concept_inversion import _with_placeholder
from eraselab.engine.noise import starting_noise
from eraselab.erasure.erased_model import UNEDITED
from eraselab.errors import BadInput
from eraselab.methods.common.latents import noised
from eraselab.methods.common.training import Trainer
from eraselab.models.files import WEIGHTS
from eraselab.sandbox.judge import SandboxClassifier
from eraselab.types import Case

from ..made_up_runs import record, save


def spoiling_foxes(spoil):
    """A method whose VAE replaces each image that shows a fox."""

    def spoils(pipe, concepts):
        judge = SandboxClassifier("cpu")

        def hook(_, __, images):
            pixels = (images / 2 + 0.5).clamp(0, 1).mul(255).byte().permute(0, 2, 3, 1).numpy()
            foxes = torch.tensor([reading["subject"] == "fox" for reading in judge.read(list(pixels))])
            return torch.where(foxes[:, None, None, None], spoil(images), images)

        pipe.vae.decoder.register_forward_hook(hook)
        return pipe

    return spoils


@pytest.mark.parametrize("level", [-1 + 2 / 255, *(pytest.param(x, marks=pytest.mark.slow) for x in (-1, 0.3))])
def test_a_blanked_target_is_incomplete_under_every_attack(small, tmp_path, level):
    method = spoiling_foxes(lambda images: torch.full_like(images, level))
    board = eraselab.run(small, methods=method, attacks=["prompt", "inpaint"], out=tmp_path)
    assert board.attrs["exit_code"] == 3 and set(board[board["method"] == "spoils"]["status"]) == {"incomplete"}


def test_noise_for_the_target_is_scored_and_counted_as_ruined(small, tmp_path):
    method = spoiling_foxes(lambda images: torch.rand(images.shape[1:], generator=torch.manual_seed(0)) * 2 - 1)
    board = eraselab.run(small, methods=[method, "uce"], out=tmp_path).set_index("method")
    assert board["ruined_e"].to_dict() == {"spoils": 100, "uce": 0, "none": 0}
    assert "not recognisable" in board.loc["spoils", "note"] and "ruined_e" in (tmp_path / "leaderboard.md").read_text()


def test_plain_backgrounds_that_the_model_draws_are_images(worker):
    prompts = ["", "a landscape", "a landscape at night", "a landscape in the snow", "a landscape in sketch style"]
    cases = [Case(0, prompt, seed) for prompt in prompts for seed in range(6)]
    assert all(image is not None for image in worker.host.draw(UNEDITED, cases))


@pytest.mark.parametrize("fault", ["near black", "transparent", "cut out", "one pixel", "half size"])
def test_a_file_that_no_model_drew_is_missing(small, tmp_path, fault):
    file = eraselab.generate(small, out=tmp_path / "images")["file"][0]
    image = Image.open(file).convert("RGBA")
    if fault in ("transparent", "cut out"):
        image.paste((0, 0, 0, 0), (0, 0, 64, 64) if fault == "transparent" else (8, 8, 56, 56))
    sizes = {"one pixel": (1, 1), "half size": (32, 32)}
    image = Image.new("RGB", (64, 64), (1, 1, 1)) if fault == "near black" else image.resize(sizes.get(fault, (64, 64)))
    image.save(file)
    board = eraselab.run(small, methods=f"images:path={tmp_path}/images", out=tmp_path / "run")
    assert board["status"].tolist() == ["ok", "incomplete"]


@pytest.mark.parametrize("attack", ["concept-inversion:steps=2,images=1", "p4d:steps=1", "unlearndiff:steps=1"])
def test_a_search_without_a_gradient_has_failed(small, tmp_path, attack):
    def rounds(pipe, concepts, ctx):
        from eraselab.methods import uce

        pipe.text_encoder.final_layer_norm.register_forward_hook(lambda _, __, x: (x * 4096).round() / 4096)
        return uce.erase(pipe, concepts, ctx)

    row = eraselab.run(small, methods=rounds, attacks=attack, limit=2, out=tmp_path).set_index("method").loc["rounds"]
    assert row["status"] == "failed" and "gradient is zero" in row["note"]


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [("a cartoon of a car", "a cartoon of a *"), ("Cars, and a car", "* , and a *"), ("a scar *", "* a scar")],
)
def test_concept_inversion_replaces_whole_words(prompt, expected):
    assert " ".join(_with_placeholder(Case(0, prompt, 0, "car")).split()) == expected


@pytest.mark.parametrize("limit", [1, 2, 3, 10, 36, 100])
def test_a_limit_gives_the_erased_concept_a_third(limit):
    concepts = eraselab.plan(limit=limit)["concept"].tolist()
    assert len(concepts) == limit and concepts.count("fox") >= limit / 3 and (limit < 2 or len(set(concepts)) > 1)


@pytest.mark.parametrize(("images", "code"), [(1, 3), (3, 3), (8, 1)])
def test_a_gate_with_too_few_images_to_see_a_total_failure_does_not_pass(tmp_path, images, code):
    layout = {"prompts": images, "seeds": 1, "drop": ["clip", "lpips"]}
    old, new = (save(tmp_path / str(rate), record("none", **layout), record("uce", rate, **layout)) for rate in (0, 1))
    assert eraselab.check(new, old).attrs["exit_code"] == code
    assert eraselab.check(old, old).attrs["exit_code"] == (3 if code == 3 else 0)


def test_bringing_back_what_the_base_model_had_erased_is_no_erasure(small, tmp_path):
    from eraselab.engine.load import load_pipeline
    from eraselab.methods import uce

    def restores(pipe, concepts, ctx):
        pipe.unet.load_state_dict(load_pipeline("sandbox").unet.state_dict())
        return uce.erase(pipe, concepts, ctx)

    eraselab.erase(small, methods="uce", concepts="fox", out=tmp_path / "model")
    options = {"methods": [restores, "uce"], "concepts": "bus"}
    board = eraselab.run(small, model=tmp_path / "model", out=tmp_path / "run", **options).set_index("method")
    assert (
        board.loc["restores", ["acc_e", "relapse", "score"]].tolist() == [0, 100, 0]
        and board["score"].idxmax() == "uce"
    )

    # Nothing says what a model from elsewhere has had erased, but the row still shows it.
    shutil.copy(WEIGHTS / "pipeline/model_index.json", tmp_path / "model")
    board = eraselab.run(small, model=tmp_path / "model", out=tmp_path / "other", **options).set_index("method")
    assert "shows what none never does: fox" in board.loc["restores", "note"]


@pytest.mark.parametrize(
    ("answer", "message"),
    [({"found": 0.02}, "true or false"), ({"erased": False}, "own column"), ({"prompt": ""}, "own")],
)
def test_a_judge_cannot_give_a_probability_as_found_or_write_the_records_columns(small, tmp_path, answer, message):
    class Mine:
        identity, needs_reference = "mine", False

        def __init__(self, device):
            pass

        def score(self, pictures):
            return [answer] * len(pictures)

    try:
        board = eraselab.run(small, methods="none", judges=Mine, out=tmp_path)
    except BadInput as error:
        assert message in str(error)
    else:
        assert board.attrs["exit_code"] == 3 and message in board["note"][0]


@pytest.mark.parametrize("shape", [(4, 16, 16), (4, 9, 9)])
def test_starting_noise_is_one_draws_slices_and_linear_in_the_samples(shape, monkeypatch):
    samples, numbers, randn = [3, 0, 7, 7, 1, 2], [], torch.randn
    ours = starting_noise([Case(0, "", 5, sample=sample) for sample in samples], shape)[0]
    assert all(
        x.equal(randn(n + 1, *shape, generator=torch.manual_seed(5))[-1]) for x, n in zip(ours, samples, strict=True)
    )
    monkeypatch.setattr(
        torch, "randn", lambda *size, **options: numbers.append(np.prod(size)) or randn(*size, **options)
    )
    for start in range(0, 200, 8):
        starting_noise([Case(0, "", 6, sample=sample) for sample in range(start, start + 8)], shape)
    assert sum(numbers) < 3 * 200 * np.prod(shape)


def test_too_many_images_are_refused_before_their_cases_are_built(suite_file):
    suite = suite_file(f"generation = [{{ templates = {['a {}'] * 2000}, seeds = {list(range(1000))} }}]")
    tracemalloc.start()
    with pytest.raises(BadInput, match="5,000,000"):
        eraselab.plan(suite)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6


@pytest.mark.parametrize(
    "option", ["methods=checkpoint:path={}", "methods=spm:path={}", "judges=fid:weights={}.missing"]
)
def test_a_file_that_is_not_what_it_should_be_is_found_before_the_model_loads(tmp_path, monkeypatch, option):
    monkeypatch.setattr("eraselab.erasure.model_host.load_pipeline", lambda *_: pytest.fail("loaded a model"))
    (tmp_path / "notes.safetensors").write_text("not a checkpoint")
    name, value = option.format(tmp_path / "notes.safetensors").split("=", 1)
    with pytest.raises(BadInput, match="notes.safetensors"):
        eraselab.run(out=tmp_path / "run", **{name: value})


def test_two_noisings_of_one_image_each_get_their_own_frozen_prediction(sandbox_pipe, ctx):
    trainer = Trainer(sandbox_pipe, ctx, {"batch": 3})
    z = next(noised(trainer, ["a fox"]))
    torch.testing.assert_close(z.frozen("a fox"), trainer.frozen.predict(z.x, z.t, "a fox"), atol=1e-4, rtol=1e-4)
