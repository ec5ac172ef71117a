"""SDXL, SD3 and FLUX beside stock diffusers, on tiny random networks and on the bundled flow model."""

import json
from dataclasses import replace

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import eraselab
from eraselab.attacks.flowedit import flowedit
from eraselab.attacks.img2img import img2img
from eraselab.attacks.inpaint import inpaint
from eraselab.attacks.ledits import ledits
from eraselab.engine.backbones import backbone_of
from eraselab.engine.engine import Engine, to_tensor
from eraselab.engine.load import load_pipeline
from eraselab.engine.new_words import encode_with_word, word_for
from eraselab.engine.noise import generator_for
from eraselab.engine.schedulers import make_scheduler
from eraselab.engine.weights import lent, networks, plus_low_rank, weights_of
from eraselab.errors import BadInput
from eraselab.models.families import FLUX, SCHNELL, SD, SD3, SDXL, family_of
from eraselab.models.files import BUNDLED
from eraselab.suites.loading import load_suite
from eraselab.suites.schema import Sampler
from eraselab.timing.large_architectures import in_bfloat16, write_index
from eraselab.types import Case

from ..tiny import save_tiny_model, tiny_pipeline

CASES = [Case(0, "a fox", 3, edit="wearing a crown"), Case(1, "", 4, edit="wearing a hat")]


def engine_of(pipe, **sampler):
    return Engine(pipe, Sampler(**{"steps": 3, "guidance": 3} | sampler), torch.device("cpu"), torch.float32)


def levels(ours, theirs):
    return np.abs(np.array(ours, int) - np.array(theirs, int)).max()


@pytest.fixture(scope="module")
def bundled():
    return engine_of(load_pipeline("sandbox-flux"), steps=6)


@pytest.mark.parametrize(
    ("family", "changes", "sampler", "call"),
    [
        ("sdxl", {}, {}, {"guidance_scale": 3}),
        ("sdxl", {}, {"name": "dpm", "guidance": 1, "size": 48}, {"guidance_scale": 1}),
        ("sd3", {}, {}, {"guidance_scale": 3}),
        ("sd3", {}, {"name": "euler", "guidance": 1}, {"guidance_scale": 1}),
        ("flux", {}, {"size": 48}, {"guidance_scale": 3, "max_sequence_length": 24}),
        ("flux", {"guidance_embeds": False}, {"guidance": 1}, {"max_sequence_length": 24}),
        (
            "flux",
            {"guidance_embeds": False},
            {},
            {"max_sequence_length": 24, "true_cfg_scale": 3, "negative_prompt": ""},
        ),
    ],
)
def test_our_loop_draws_what_stock_diffusers_does(family, changes, sampler, call):
    engine = engine_of(pipe := tiny_pipeline(family, **changes), **sampler)
    assert not engine.runs_own_loop
    ours, by_call = engine.generate(CASES), engine.call_pipeline(CASES)
    pipe.scheduler, size = make_scheduler(pipe, engine.sampler.name), {"height": engine.size, "width": engine.size}
    theirs = [
        pipe(case.prompt, num_inference_steps=3, generator=torch.manual_seed(case.seed), **size, **call).images[0]
        for case in CASES
    ]
    assert levels(ours, theirs) <= 1 and levels(by_call, theirs) <= 1
    assert levels(ours, engine.generate([replace(case, prompt="a bus at night") for case in CASES])) > 2


@pytest.mark.parametrize(("family", "changes", "guidance"), [("flux", {}, 3), ("flux", {"guidance_embeds": False}, 1)])
def test_a_distilled_or_unguided_model_takes_one_pass_a_step(family, changes, guidance):
    engine, rows = engine_of(tiny_pipeline(family, **changes), guidance=guidance), []
    engine.model.network.register_forward_hook(lambda _, __, output: rows.append(len(output[0])))
    engine.generate(CASES)
    assert rows == [2, 2, 2]


def test_steering_reaches_a_distilled_model_and_idle_steering_changes_nothing():
    engine = engine_of(tiny_pipeline("flux"))
    plain = engine.generate(CASES)
    engine.steer = lambda step, unconditional, conditional: (unconditional, conditional)
    assert levels(engine.generate(CASES), plain) == 0
    engine.steer = lambda step, unconditional, conditional: (step.predict("a bus")[0], conditional)
    assert levels(engine.generate(CASES), plain) > 2


def test_editors_give_what_stock_diffusers_does_on_the_bundled_flow_model(bundled):
    case, pipe = CASES[0], bundled.pipe
    (source,) = bundled.generate([case])
    options = {
        "prompt": "a fox wearing a crown", "negative_prompt": "", "true_cfg_scale": 3, "num_inference_steps": 6,
        "height": 64, "width": 64, "max_sequence_length": 16, "image": Image.fromarray(source),
    }  # fmt: skip
    stock = diffusers.FluxImg2ImgPipeline(**pipe.components)
    theirs = stock(strength=0.5, generator=generator_for(case, "img2img"), **options).images
    assert levels(img2img(bundled, [case], [source], strength=0.5), theirs) <= 2

    (ours,), mask = inpaint(bundled, [case], [source], box=(0, 0, 1, 0.5)), np.zeros((64, 64), np.uint8)
    mask[:32], generator = 255, generator_for(case, "inpaint")
    noise, start = torch.randn(1, 4, 16, 16, generator=generator), generator.get_state()
    stock, randn = diffusers.FluxInpaintPipeline(**pipe.components), torch.randn
    draws = iter([randn(1, 4, 16, 16, generator=generator.set_state(start)), noise])  # it draws in the other order
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "randn", lambda *size, **_: next(draws, noise))
        (theirs,) = stock(strength=1, mask_image=Image.fromarray(mask), **options).images
    assert levels(ours[:32], np.asarray(theirs)[:32]) <= 2


def test_flowedit_returns_its_source_when_nothing_is_asked(bundled):
    sources = bundled.generate(CASES[:1])
    options = {"steps": 6, "edit_steps": 5, "source_guidance": 3, "guidance": 3}
    same = bundled.images(bundled.model.encode_image(to_tensor(sources))[0])
    assert levels(flowedit(bundled, [replace(CASES[0], edit="")], sources, **options), same) <= 1
    assert levels(flowedit(bundled, CASES[:1], sources, **options), same) > 50


@pytest.mark.parametrize("source_guidance", [3.5, None])
def test_ledits_on_sdxl_is_diffusers_own(source_guidance):
    engine, case = engine_of(pipe := tiny_pipeline("sdxl")), CASES[0]
    sources, options = engine.generate([case]), {"steps": 6, "skip": 0.2, "source_guidance": source_guidance}
    ours = ledits(engine, [case], sources, guidance=5, mask="no-attention", **options)
    assert levels(ours, ledits(engine, [case], sources, guidance=5, **options)) > 0
    solver = make_scheduler(pipe, "dpm", algorithm_type="sde-dpmsolver++", solver_order=2)
    stock = diffusers.LEditsPPPipelineStableDiffusionXL(**pipe.components | {"scheduler": solver})
    prompt = case.prompt if source_guidance else ""
    stock.invert(
        Image.fromarray(sources[0]), prompt, num_inversion_steps=6, skip=0.2, generator=generator_for(case, "ledits")
    )
    assert levels(ours, stock(editing_prompt=[case.edit]).images) <= 2


@pytest.mark.parametrize("family", ["sdxl", "sd3", "flux"])
def test_a_new_word_reaches_every_text_encoder(family):
    model = backbone_of(tiny_pipeline(family))
    word = word_for(model, "fox").requires_grad_()
    tokens, pooled = encode_with_word(model, ["a * at night"], word)
    torch.testing.assert_close((tokens, pooled), tuple(model.encode_text(["a fox at night"])))
    (gradient,) = torch.autograd.grad(tokens.square().sum() + pooled.sum(), word)
    assert gradient.all()


def test_lent_weights_go_back_untouched_and_stay_tied():
    encoder = tiny_pipeline("flux").text_encoder_2
    before = list(encoder.parameters())
    with lent([encoder], torch.device("meta")):
        assert [weight.is_meta for weight in encoder.parameters()] == [True] * len(before)
    assert all(now is then for now, then in zip(encoder.parameters(), before, strict=True))


def test_a_large_family_loads_in_its_files_precision(tmp_path):
    pipe = load_pipeline(str(save_tiny_model(tmp_path, "flux", torch.bfloat16)))
    assert {weight.dtype for weight in weights_of(pipe).values() if weight.is_floating_point()} == {torch.bfloat16}


def test_the_bundled_flow_model_stores_only_its_own_networks(bundled):
    assert {path.parent.name for path in BUNDLED["sandbox-flux"].rglob("*.safetensors")} == {
        "transformer",
        "text_encoder_2",
    }
    assert (bundled.size, bundled.model.embed(["a fox"]).shape) == (64, (1, 16, 64))


def test_a_family_is_known_before_anything_loads(tmp_path):
    names = {
        "black-forest-labs/FLUX.1-dev": FLUX, "black-forest-labs/FLUX.1-schnell": SCHNELL, "sandbox-flux": SCHNELL,
        "stabilityai/stable-diffusion-3.5-medium": SD3, "stabilityai/stable-diffusion-xl-base-1.0": SDXL,
        "CompVis/stable-diffusion-v1-4": SD, "sandbox": SD, write_index(tmp_path / "a", "sd3"): SD3,
    }  # fmt: skip
    assert {name: family_of(name) for name in names} == names
    weights = {"conditioner.embedders.1.model.ln_final.bias": torch.zeros(1)}
    save_file(weights, tmp_path / "b.safetensors")
    torch.save(weights, tmp_path / "b.ckpt")
    assert family_of(str(tmp_path / "b.safetensors")) == family_of(str(tmp_path / "b.ckpt")) == SDXL
    (tmp_path / "a" / "model_index.json").write_text(json.dumps({"_class_name": "SanaPipeline"}))
    assert family_of(str(tmp_path / "a")) is None


def test_the_papers_suites_take_a_familys_settings_and_keep_their_task():
    suite = load_suite("styles", "black-forest-labs/FLUX.1-dev")
    assert (suite.sampler.name, suite.sampler.steps, suite.sampler.guidance) == ("default", 28, 3.5)
    assert (suite.method["uce"]["guide"], suite.method["esd"]["steps"]) == ("art", 1400)
    assert "steps" not in suite.method["ace"] and "FLUX's own sampler" in suite.remark
    assert load_suite("imagenette", "stabilityai/stable-diffusion-xl-base-1.0").method["esd"]["variant"] == "u"
    mine = {"extends": "styles", "sampler": {"steps": 9}, "method": {"esd": {"lr": 1}}, "training": {"steps": 5}}
    suite = load_suite(mine, "stabilityai/stable-diffusion-3-medium-diffusers")
    assert (suite.sampler.steps, suite.sampler.guidance, suite.method["esd"]["lr"]) == (9, 7, 1)
    assert "steps" not in suite.method["esd"]
    ours, other = load_suite("sandbox-flux"), load_suite("sandbox-editing", "sandbox-flux")
    assert (other.sampler, other.training, other.method["esd"]) == (ours.sampler, ours.training, ours.method["esd"])
    assert not ours.remark and load_suite("sandbox-flux", "sandbox").sampler == load_suite("sandbox").sampler


def test_what_a_flow_model_cannot_honour_is_refused(bundled):
    with pytest.raises(BadInput, match='flow model, so its sampler is "default" or "euler", not ddim'):
        load_suite({"extends": "sandbox-flux", "sampler": {"name": "ddim"}})
    with pytest.raises(BadInput, match="sampler lms cannot follow"):
        make_scheduler(bundled.pipe, "lms")
    with pytest.raises(BadInput, match="can overflow in float16"):
        eraselab.plan("sandbox-flux", dtype="float16")
    with pytest.raises(BadInput, match="multiple of 8 px"):
        backbone_of(bundled.pipe, 68)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "millions"), [("sdxl", 3469), ("sd3", 7693), ("flux", 16871)])
def test_the_random_architectures_have_the_released_sizes(family, millions):
    parts = networks(in_bfloat16(family, "meta")).values()
    assert round(sum(weight.numel() for part in parts for weight in part.parameters()) / 1e6) == millions


def test_a_lora_smaller_than_a_step_of_bfloat16_survives_and_has_its_gradient():
    torch.manual_seed(0)
    weight, down = (torch.randn(256, 256) / 50).bfloat16(), torch.randn(4, 256) / 16
    up = (torch.randn(256, 4) * 3e-5).requires_grad_()
    update, merged = (up @ down).detach(), plus_low_rank(weight, up, down)

    def surviving(total):
        return float(((total.detach().float() - weight.float()) * update).sum() / update.square().sum())

    assert surviving((weight + update).bfloat16()) < 0.5 and surviving(merged) == pytest.approx(1, abs=0.1)
    assert plus_low_rank(weight, 0 * up, down).equal(weight)
    merged.float().sum().backward()
    torch.testing.assert_close(up.grad, down.sum(1).expand(256, 4))
