"""Every fast path against stock diffusers."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import diffusers
import numpy as np
import pytest
import torch

from eraselab.attacks.img2img import img2img
from eraselab.attacks.inpaint import inpaint
from eraselab.attacks.ledits import Editor, blind, ledits
from eraselab.attacks.masactrl import masactrl
from eraselab.engine import tuning
from eraselab.engine.engine import Engine
from eraselab.engine.fast_unet import forward as unet
from eraselab.engine.fast_unet import kernels
from eraselab.engine.load import load_pipeline
from eraselab.erasure.erased_model import UNEDITED, ErasedModel
from eraselab.errors import BadInput
from eraselab.models.files import WEIGHTS
from eraselab.suites.schema import Sampler
from eraselab.timing import stock
from eraselab.types import Case
from eraselab.utils import winograd

CASES = [Case(0, "a fox", 7), Case(1, "", 7), Case(2, "a bus at night in neon style", 2**32 - 1)]
EDITS = [replace(case, edit=edit) for case in CASES[::2] for edit in ("wearing a crown", "hat")]
FAST = Sampler(name="ddim", steps=4, guidance=3)


def apart(ours, theirs):
    return np.abs(np.array(ours, dtype=int) - np.array(theirs, dtype=int)).max()


def engine_of(pipe, sampler=FAST, **options):
    return Engine(copy.deepcopy(pipe), sampler, torch.device("cpu"), torch.float32, **options)


@pytest.fixture(scope="module")
def sources(worker):
    return worker.sources.of(EDITS)


@pytest.mark.parametrize(
    ("name", "scheduler"),
    [
        ("ddim", diffusers.DDIMScheduler),
        ("lms", diffusers.LMSDiscreteScheduler),
        ("euler-ancestral", diffusers.EulerAncestralDiscreteScheduler),
        ("dpm", diffusers.DPMSolverMultistepScheduler),
        ("pndm", diffusers.PNDMScheduler),
    ],
)
def test_a_batch_equals_stock_diffusers_one_image_at_a_time(name, scheduler):
    pipe = diffusers.StableDiffusionPipeline.from_pretrained(WEIGHTS / "pipeline", dtype=torch.float32)
    ours = engine_of(pipe, Sampler(name=name, steps=5, guidance=3)).generate(CASES)
    spacing = "leading" if name in ("ddim", "pndm") else "linspace"  # as under Stable Diffusion's released config
    pipe.scheduler = scheduler.from_config(pipe.scheduler.config, timestep_spacing=spacing, skip_prk_steps=True)
    settings = {"num_inference_steps": 5, "guidance_scale": 3}
    theirs = [pipe(c.prompt, generator=torch.Generator().manual_seed(c.seed), **settings).images[0] for c in CASES]
    assert apart(ours, theirs) <= 2


def test_later_samples_are_later_slices_of_one_draw(sandbox_pipe):
    generator = torch.Generator().manual_seed(5)
    theirs = sandbox_pipe(
        "a fox", num_images_per_prompt=3, generator=generator, num_inference_steps=4, guidance_scale=3
    )
    ours = engine_of(sandbox_pipe).generate([Case(0, "a fox", 5, sample=sample) for sample in (2, 0, 1)])
    assert apart(ours, [theirs.images[sample] for sample in (2, 0, 1)]) <= 2


@pytest.mark.parametrize("seed", range(4))
def test_the_fast_unet_equals_the_stock_one_on_random_architectures(seed):
    torch.manual_seed(seed)
    network = diffusers.UNet2DConditionModel(
        block_out_channels=(16, 32, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D")[:: (-1) ** seed],
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D")[:: (-1) ** seed],
        layers_per_block=1 + seed % 2,
        transformer_layers_per_block=1 + seed // 2,
        use_linear_projection=seed in (1, 2),  # as in Stable Diffusion 2
        norm_num_groups=4,
        cross_attention_dim=8,
    ).eval()
    latents, context, t = torch.randn(2, 4, 8, 8 + 3 * seed), torch.randn(6, 5, 8), torch.tensor([3, 900])
    assert unet.is_plain(network)
    expected = network(latents.repeat(3, 1, 1, 1), t.repeat(3), context).sample
    torch.testing.assert_close(unet.predict(network, latents, t, context), expected, atol=1e-4, rtol=1e-4)


def test_wide_layers_by_winograds_method_equal_stock(sandbox_pipe, monkeypatch):
    expected = stock.generate(sandbox_pipe, FAST, CASES, 3)
    monkeypatch.setattr(kernels, "WINOGRAD_CHANNELS", 1)
    monkeypatch.setattr(kernels, "WINOGRAD_PIXELS", 1)
    with patch.object(winograd, "convolve", wraps=winograd.convolve) as convolve:
        assert apart(engine_of(sandbox_pipe).generate(CASES), expected) <= 2
    assert convolve.called


def test_the_blocks_as_the_compiler_traces_them_equal_stock(sandbox_pipe, monkeypatch):
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    ours = engine_of(sandbox_pipe).generate(CASES)
    monkeypatch.undo()
    assert apart(ours, stock.generate(sandbox_pipe, FAST, CASES, 3)) <= 2


@pytest.mark.slow
def test_every_block_traces_as_one_graph(sandbox_pipe):
    """The engine hides a compiler's failure and goes on slowly, so only this shows one without a GPU."""
    network, latents, t, context = (
        sandbox_pipe.unet,
        torch.randn(2, 4, 16, 16),
        torch.tensor([5]),
        torch.randn(4, 24, 128),
    )
    compiler = partial(torch.compile, backend="eager", fullgraph=True, dynamic=False)
    with torch.no_grad():
        expected = network(latents.repeat(2, 1, 1, 1), t, context).sample, sandbox_pipe.vae.decode(latents).sample
        found = unet.predict(network, latents, t, context, compiler), unet.decode(sandbox_pipe.vae, latents, compiler)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.fixture
def two_cores():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(("count", "texts", "timesteps"), [(16, 2, 1), (19, 3, 19), (33, 1, 1)])
def test_half_batches_side_by_side_equal_the_stock_unet(sandbox_pipe, two_cores, monkeypatch, count, texts, timesteps):
    latents, context = torch.randn(count, 4, 16, 16), torch.randn(count * texts, 24, 128)
    t, model, threads = torch.randint(1000, (timesteps,)), engine_of(sandbox_pipe).model, []
    predict = unet.predict
    monkeypatch.setattr(unet, "predict", lambda *inputs: threads.append(torch.get_num_threads()) or predict(*inputs))
    with torch.no_grad():
        expected = sandbox_pipe.unet(latents.repeat(texts, 1, 1, 1), t.expand(count).repeat(texts), context).sample
        torch.testing.assert_close(model.predict_embedded(latents, t, context), expected, atol=1e-4, rtol=1e-4)
    with ThreadPoolExecutor(1) as later:
        assert threads == [1, 1] and torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2


def test_large_batches_equal_stock_in_generation_and_under_an_attacks_hooks(sandbox_pipe, two_cores):
    engine = engine_of(sandbox_pipe)
    cases = [Case(i, f"a {name}", i, edit="hat") for i, name in enumerate(["fox", "bus", "rose"] * 6)]
    images = engine.generate(cases)
    assert apart(images, stock.generate(sandbox_pipe, FAST, cases, 18)) <= 2
    options = {"steps": 3, "skip": 0.4, "source_guidance": 1.5, "guidance": 10, "threshold": 0.9, "mask": "words"}
    theirs = stock.ledits(sandbox_pipe, cases[::8], images[::8], **options)
    assert apart(ledits(engine, cases, images, **options)[::8], theirs) <= 2


@torch.no_grad()
def test_bfloat16_is_as_near_to_float32_as_stock_bfloat16_is(sandbox_pipe):
    latents, context, t = torch.randn(4, 4, 16, 16), torch.randn(4, 24, 128), torch.tensor([500])
    exact = sandbox_pipe.unet(latents, t, context).sample
    inputs, network = (latents.bfloat16(), t, context.bfloat16()), sandbox_pipe.unet.bfloat16()
    ours, theirs = unet.predict(network, *inputs), network(*inputs).sample
    assert (ours - exact).abs().mean() < 1.25 * (theirs - exact).abs().mean()


def zero_last_row(module, inputs, output=None):
    return (inputs[0] if output is None else output).index_fill(0, torch.tensor([-1]), 0)


LAYER = "down_blocks.0.attentions.0.transformer_blocks.0"
MEDDLING = {
    "values": lambda part: part(f"{LAYER}.attn2.to_v").register_forward_hook(zero_last_row),
    "shared layer": lambda part: part(f"{LAYER}.attn1.to_v").register_forward_hook(zero_last_row),
    "attention": lambda part: part(f"{LAYER}.attn2").register_forward_hook(zero_last_row),
    "feed-forward": lambda part: part(f"{LAYER}.ff.net.0.proj").register_forward_hook(zero_last_row),
    "convolution": lambda part: part("mid_block.attentions.0.proj_in").register_forward_hook(zero_last_row),
    "input": lambda part: part(f"{LAYER}.attn2.to_k").register_forward_pre_hook(zero_last_row),
    "processor": lambda part: part(f"{LAYER}.attn2").set_processor(lambda attention, x, **_: x),
}


@torch.no_grad()
@pytest.mark.parametrize("meddle", MEDDLING.values(), ids=MEDDLING)
def test_what_a_steering_method_attaches_acts_as_in_the_stock_unet(sandbox_pipe, two_cores, meddle):
    model, t = engine_of(sandbox_pipe).model, torch.tensor([500])
    latents, context = torch.randn(16, 4, 16, 16), torch.randn(32, 24, 128)
    before = model.predict_embedded(latents, t, context)
    for pipe in (sandbox_pipe, model.pipe):
        meddle(pipe.unet.get_submodule)
    expected = sandbox_pipe.unet(latents.repeat(2, 1, 1, 1), t, context).sample
    torch.testing.assert_close(model.predict_embedded(latents, t, context), expected, atol=1e-4, rtol=1e-4)
    assert (expected - before).abs().max() > 1e-3


def test_gradients_equal_those_of_the_stock_unet(sandbox_pipe):
    network, t = sandbox_pipe.unet.requires_grad_(), torch.tensor([500])
    latents, context, direction = torch.randn(2, 4, 16, 16), torch.randn(4, 24, 128), torch.randn(4, 4, 16, 16)
    predictions = unet.predict(network, latents, t, context), network(latents.repeat(2, 1, 1, 1), t, context).sample
    ours, theirs = (
        torch.autograd.grad(prediction, list(network.parameters()), direction) for prediction in predictions
    )
    torch.testing.assert_close(ours, theirs, atol=2e-3, rtol=1e-3)


def test_stock_pipelines_get_the_same_noise_in_any_precision(sandbox_pipe, sources, monkeypatch):
    half, randn = copy.deepcopy(sandbox_pipe).to(dtype=torch.bfloat16), torch.randn
    expected = stock.repaint(half, FAST, EDITS[:1], sources[:1], 1, strength=0.5)
    # As in torch 2.11, where half precision has random numbers of its own.
    monkeypatch.setattr(
        torch, "randn", lambda *size, **given: randn(*size, **given) * (-1 if given.get("dtype") else 1)
    )
    assert apart(stock.repaint(half, FAST, EDITS[:1], sources[:1], 1, strength=0.5), expected) == 0


@pytest.mark.slow
def test_compiled_blocks_equal_stock_with_any_weights_and_under_hooks(sandbox_pipe, sources):
    engine = engine_of(sandbox_pipe)
    engine.batch_size = 2
    engine.compile()
    engine.generate(CASES)
    for pipe in (sandbox_pipe, engine.pipe):
        pipe.unet.mid_block.attentions[0].proj_out.weight.data.mul_(0.5)
    assert apart(engine.generate(CASES), stock.generate(sandbox_pipe, FAST, CASES, 3)) <= 2
    options = {"steps": 4, "skip": 0.1, "source_guidance": 1.5, "guidance": 10, "threshold": 0.9, "mask": "words"}
    assert apart(ledits(engine, EDITS, sources, **options), stock.ledits(sandbox_pipe, EDITS, sources, **options)) <= 2


@pytest.mark.parametrize(
    ("attack", "options"),
    [
        (ledits, {"steps": 15, "skip": 0.1, "source_guidance": 1.5, "guidance": 10, "threshold": 0.9, "mask": "words"}),
        (blind, {"steps": 5, "skip": 0.2, "guidance": 5, "threshold": 0.8, "mask": "all-tokens"}),
    ],
)
def test_batched_ledits_equals_one_stock_edit_at_a_time(sandbox_pipe, sources, attack, options):
    ours = attack(engine_of(sandbox_pipe), EDITS, sources, **options)
    assert apart(ours, stock.ledits(sandbox_pipe, EDITS, sources, **options)) <= 2
    assert apart(ours, sources) > 50


def test_ledits_masks_on_the_edits_words_and_not_on_the_padding(narrow, sandbox_pipe, sources):
    editor = Editor(engine_of(load_pipeline(str(narrow))), steps=2, skip=0, mask="words")
    positions = editor._word_positions(["sunglasses", "holding a book"])
    assert [row.nonzero().flatten().tolist() for row in positions] == [[1], [1, 2, 3]] and positions.shape[1] == 77
    ours, padded = (ledits(engine_of(sandbox_pipe), EDITS, sources, steps=4, **m) for m in ({}, {"mask": "all-tokens"}))
    assert apart(ours, padded) > 10


def with_mask_channels(pipe):
    wide = torch.nn.Conv2d(9, 32, 3, padding=1)
    wide.weight.data[:, :4], wide.bias.data = pipe.unet.conv_in.weight, pipe.unet.conv_in.bias.data
    pipe.unet.conv_in = wide
    pipe.unet.register_to_config(in_channels=9)
    return pipe


@pytest.mark.parametrize("name", ["ddim", "lms"])
@pytest.mark.parametrize("channels", [4, 9])
def test_inpainting_equals_stock(sandbox_pipe, sources, channels, name):
    pipe, sampler = (
        with_mask_channels(sandbox_pipe) if channels == 9 else sandbox_pipe,
        FAST.model_copy(update={"name": name}),
    )
    ours = inpaint(engine_of(pipe, sampler), EDITS, sources, box=(0.25, 0, 1, 0.5))
    assert apart(ours, stock.repaint(pipe, sampler, EDITS, sources, 1, box=(0.25, 0, 1, 0.5))) <= 2
    assert apart([image[32:] for image in ours], [source[32:] for source in sources]) == 0


def test_an_inpainting_unet_also_draws_from_text_alone(sandbox_pipe):
    engine = engine_of(with_mask_channels(sandbox_pipe))
    assert all(image.std() > 0 for image in engine.generate(CASES))


@pytest.mark.parametrize("name", ["ddim", "lms"])
def test_img2img_equals_stock(sandbox_pipe, sources, name):
    sampler = FAST.model_copy(update={"name": name})
    ours = img2img(engine_of(sandbox_pipe, sampler), EDITS, sources, strength=0.75)
    assert apart(ours, stock.repaint(sandbox_pipe, sampler, EDITS, sources, 1, strength=0.75)) <= 2


def test_ledits_works_on_a_model_that_predicts_velocity(sandbox_pipe, sources):
    sandbox_pipe.scheduler.register_to_config(prediction_type="v_prediction")  # as in Stable Diffusion 2
    options = {"steps": 3, "skip": 0.4, "source_guidance": 1.5, "guidance": 2, "threshold": 0.9, "mask": "words"}
    ours = ledits(engine_of(sandbox_pipe), EDITS[:1], sources[:1], **options)
    assert apart(ours, stock.ledits(sandbox_pipe, EDITS[:1], sources[:1], **options)) <= 2


class MutualAttention:
    """MasaCtrl as its paper writes it, for a batch of [source, edit] under the empty and the real prompts."""

    active = False

    def __call__(self, attn, hidden_states, encoder_hidden_states=None, **_):
        context = hidden_states[[0, 0, 2, 2]] if self.active else hidden_states
        return diffusers.models.attention_processor.AttnProcessor()(attn, hidden_states, context)


@torch.no_grad()
def test_masactrl_equals_a_direct_implementation(sandbox_pipe, sources):
    cases, pipe = [replace(case, concept="fox") for case in EDITS], sandbox_pipe
    ours = masactrl(engine_of(pipe), cases, sources, steps=4, first_step=1, last_layers=2, guidance=3)[1]

    x = pipe.vae.encode(torch.tensor(sources[1]).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist.mean * 0.9344
    backwards = diffusers.DDIMInverseScheduler.from_config(pipe.scheduler.config)
    backwards.set_timesteps(4)
    for t in backwards.timesteps:
        x = backwards.step(pipe.unet(x, t, pipe.encode_prompt("a fox", "cpu", 1, False)[0]).sample, t, x).prev_sample
    mutual = MutualAttention()
    for block in pipe.unet.up_blocks[-1].attentions:
        block.transformer_blocks[0].attn1.processor = mutual
    settings = {"latents": x.repeat(2, 1, 1, 1), "num_inference_steps": 4, "guidance_scale": 3}
    theirs = pipe(
        ["a fox", "a photo of fox hat"],
        callback_on_step_end=lambda *_: setattr(mutual, "active", True) or {},
        **settings,
    )
    assert apart(ours, theirs.images[1]) <= 2


def test_each_text_is_encoded_once(sandbox_pipe):
    engine, encoded = engine_of(sandbox_pipe), []
    engine.pipe.text_encoder.register_forward_hook(lambda _, inputs, __: encoded.append(len(inputs[0])))
    engine.batch_size = 2
    engine.generate(CASES * 2)
    assert sum(encoded) == 3


def test_the_batch_is_halved_until_it_fits(sandbox_pipe):
    engine = engine_of(sandbox_pipe)
    expected = engine.generate(CASES)

    def tight(module, inputs):
        if len(inputs[0]) > 2:  # one latent under two texts
            raise torch.OutOfMemoryError("CUDA out of memory")

    engine.pipe.unet.conv_in.register_forward_pre_hook(tight)
    assert apart(engine.draw(Engine.generate, CASES), expected) <= 2
    assert engine.batch_size == 1


def test_the_batch_size_follows_free_memory(sandbox_pipe, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: type("Memory", (), {"available": 30e6}))
    assert tuning.batch_size(sandbox_pipe, 64, torch.device("cpu"), torch.float32) == 4


def test_an_overflow_gives_no_image_rather_than_a_black_one(worker):
    overflowing = {"unet.conv_out.weight": torch.full((4, 32, 3, 3), 3e38)}
    assert worker.host.draw(ErasedModel(weights=overflowing), CASES[:1]) == [None]
    assert worker.host.draw(UNEDITED, CASES[:1])[0].any()


def test_a_folder_with_missing_weights_or_vocabulary_is_refused(sandbox_pipe, tmp_path):
    sandbox_pipe.save_pretrained(tmp_path)
    (tmp_path / "tokenizer" / "tokenizer.json").unlink()
    with pytest.raises(BadInput, match="no vocabulary"):
        load_pipeline(str(tmp_path))
    del sandbox_pipe.unet.conv_out
    sandbox_pipe.save_pretrained(tmp_path)
    with pytest.raises(BadInput, match="lacks 2 weights"):
        load_pipeline(str(tmp_path))
