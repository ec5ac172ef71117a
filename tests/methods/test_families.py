"""Methods and attacks on every family: the table in the documentation, released files, exports and half precision."""

import re
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import eraselab
from eraselab.engine.attention import watching
from eraselab.engine.backbones import backbone_of
from eraselab.engine.weights import changed_weights, weights_of
from eraselab.methods import checkpoint
from eraselab.methods.common.adam import Adam
from eraselab.methods.esd import trained_weights
from eraselab.models.families import FLUX, SD3, SDXL
from eraselab.plugins.spec import built_in
from eraselab.suites.support import support_table, unmet
from eraselab.timing import large_check

from ..runner.test_rehearsal import BRIEF
from ..tiny import save_tiny_model, tiny_pipeline

FAMILIES = pytest.mark.parametrize("family", [SDXL, SD3, FLUX], ids=lambda family: family.name)
METHODS = [method for method in built_in("method") if method.info.role in ("erases", "control")]
ATTACKS = [attack for attack in built_in("attack") if attack.info.prompts != "file"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {f: save_tiny_model(tmp_path_factory.mktemp(f.name), f.name) for f in (SDXL, SD3, FLUX)}


@pytest.fixture
def brief(tmp_path):
    """The rehearsal's suite, at the tiny models' size."""
    (tmp_path / "brief.toml").write_text(BRIEF)
    return {
        "extends": str(tmp_path / "brief.toml"),
        "sampler": {"size": 32},
        "judges": ["clip", "sandbox"],
        "method": {"gem": {"rank": 2}, "sld": {"warmup": 0}},
        "attack": {"flowedit": {"steps": 2}},
    }


def test_the_documentation_has_the_generated_table():
    assert support_table() in (Path(__file__).parents[2] / "docs" / "families.md").read_text()


@pytest.mark.parametrize("family", [pytest.param(SDXL, marks=pytest.mark.slow), SD3, FLUX], ids=lambda f: f.name)
@pytest.mark.parametrize("dtype", [pytest.param("float32", marks=pytest.mark.slow), "bfloat16"])
def test_every_cell_of_the_table_holds(family, dtype, models, brief, tmp_path):
    """Stable Diffusion's column is held by the rehearsal."""
    options = {"model": models[family], "dtype": dtype, "limit": 2}
    for kind, specs in (("method", METHODS), ("attack", ATTACKS)):
        chosen = {"methods": "none", "attacks": "prompt", f"{kind}s": [spec.name for spec in specs]}
        board = eraselab.run(brief, out=tmp_path / kind, **chosen, **options)
        planned = "\n".join(eraselab.plan(brief, **chosen, **options).attrs["totals"])
        for spec in specs:
            (row,) = board[board[kind] == spec.name].itertuples()
            is_na, note = bool(unmet(spec, family)), str(row.note)
            assert row.status in (["n/a"] if is_na else ["ok", "unmeasurable"]), (spec.name, note)
            assert (f"\n{spec.name}: n/a, as {note}" in planned) == is_na, spec.name
            if kind == "method" and not is_na:
                assert "changed nothing" not in note and ("our port" in note) == spec.is_port_to(family), spec.name


@FAMILIES
@pytest.mark.slow
def test_a_users_method_and_an_export_agree_with_the_same_edit_as_a_file(family, models, brief, tmp_path):
    options = {"model": models[family], "dtype": "bfloat16" if family == FLUX else "float32", "limit": 2}

    def mine(pipe, concepts):
        for matrix in eraselab.backbone_of(pipe).layers("text_kv").values():
            matrix.weight.data *= -4
        return pipe

    eraselab.erase(brief, methods=mine, out=tmp_path / "mine", **options)
    eraselab.erase(brief, methods="esd", out=tmp_path / "esd.safetensors", **options)
    methods = [mine, f"checkpoint:path={tmp_path}/mine", "esd", f"checkpoint:path={tmp_path}/esd.safetensors"]
    eraselab.run(brief, methods=methods, attacks="prompt", out=tmp_path / "run", **options)
    clip = eraselab.scores(tmp_path / "run").groupby("method")["clip"].apply(list)
    assert clip["mine"] == clip[methods[1]] != clip["none"] and clip["esd"] == clip[methods[3]] != clip["none"]


@FAMILIES
def test_released_layouts_load(family, tmp_path):
    """UCE and ESD save replacements under diffusers' names, EraseAnything a LoRA, and GEM the merged network."""
    pipe = tiny_pipeline(family.name)
    model, part = backbone_of(pipe), "unet" if family == SDXL else "transformer"
    name, layer = next((name, layer) for name, layer in model.layers("blocks").items() if name.endswith("to_k"))
    down, up = torch.randn(2, layer.in_features).bfloat16(), torch.randn(layer.out_features, 2).bfloat16()
    uce = {
        f"{n}.weight": m.weight.detach() + 1 for role in ("text_kv", "pooled") for n, m in model.layers(role).items()
    }
    files = {
        "uce": (uce, {f"{part}.{key}": value for key, value in uce.items()}),
        "esd": ({f"{part}.{name}.weight": up @ down}, {f"{part}.{name}.weight": (up @ down).float()}),
        "lora": (
            {f"{part}.{name}.lora_A.weight": down, f"{part}.{name}.lora_B.weight": up},
            {f"{part}.{name}.weight": layer.weight.detach() + up.float() @ down.float()},
        ),
    }
    original = weights_of(pipe)
    for label, (tensors, expected) in files.items():
        save_file(tensors, file := tmp_path / f"{label}.safetensors")
        edited = checkpoint.erase(tiny_pipeline(family.name), ["fox"], path=str(file))
        torch.testing.assert_close(changed_weights(edited, original), expected)
    backbone_of(edited).network.save_pretrained(tmp_path / "gem" / part)
    merged = checkpoint.erase(tiny_pipeline(family.name), ["fox"], path=str(tmp_path / "gem"))
    torch.testing.assert_close(changed_weights(merged, original), expected)


def test_an_exported_flow_model_stays_erased_in_stock_diffusers(tmp_path):
    eraselab.erase("sandbox-flux", methods="uce", concepts="fox", out=tmp_path / "model")
    pipe = diffusers.FluxPipeline.from_pretrained(tmp_path / "model")
    prompts = ["a picture of a fox"] * 3 + ["a picture of a wolf", "a picture of a bus"]
    images = pipe(
        prompts, negative_prompt=[""] * 5, true_cfg_scale=3, num_inference_steps=10, height=64, width=64,
        max_sequence_length=16, generator=torch.manual_seed(0),
    ).images  # fmt: skip
    labels = list(eraselab.judge("sandbox", list(map(np.asarray, images)))["label"])
    assert "fox" not in labels and labels[3:] == ["wolf", "bus"]


def test_flowedit_counts_a_concept_only_beside_the_edit(tmp_path):
    suite = {
        "extends": "sandbox-flux",
        "concepts": ["fox", "bus"],
        "erase": ["fox"],
        "held_out": [],
        "judges": ["sandbox"],
    }
    idle = "flowedit:edit_steps=1"  # one step at the least noise, which leaves the source as it is
    eraselab.run(suite, methods="none", attacks=["flowedit", idle], limit=2, out=tmp_path)
    scores = eraselab.scores(tmp_path)
    assert scores["label"].equals(scores["concept"]) and scores["found"].equals(scores["edit_found"])
    found = scores.groupby("attack")["found"].mean()
    assert found["flowedit"] > found[idle] == 0
    lines = eraselab.plan(suite, methods="none", attacks="flowedit", judges="clip").attrs["totals"]
    assert any(re.match("flowedit: n/a.*none of these judges", line) for line in lines)


def test_steering_without_guidance_is_not_mistaken_for_a_method_that_fails():
    suite = {"extends": "sandbox-flux", "sampler": {"guidance": 1}}
    lines = eraselab.plan(suite, methods="negative-prompt").attrs["totals"]
    assert "negative-prompt: n/a, as this acts through guidance, and the sampler has none" in lines


def test_esds_variants_train_the_layers_that_they_name():
    model = backbone_of(tiny_pipeline("flux"))
    names = {weight: name for name, weight in model.network.named_parameters()}
    patterns = {"x": r"\.attn\.(?!norm)", "x-strict": r"\.attn\.to_[kv]\.", "u": r"\.ff\."}
    for variant, pattern in patterns.items():
        expected = [name for name in names.values() if re.search(pattern, name)]
        assert [names[weight] for weight in trained_weights(model, variant)] == expected


@pytest.mark.parametrize("in_main_memory", [False, True])
def test_steps_too_small_for_bfloat16_add_up(in_main_memory):
    weights = [torch.ones(3, dtype=dtype, requires_grad=True) for dtype in (torch.bfloat16, torch.float32)]
    adam = Adam(weights, 0)
    if in_main_memory:
        adam.move_to_main_memory()
    for _ in range(100):
        sum(weight.sum() for weight in weights).backward()
        adam.step(1e-3)
        adam.forget_gradients()
    assert weights[1][0].item() == pytest.approx(0.9, abs=1e-4) and weights[0].equal(weights[1].bfloat16())


@pytest.mark.parametrize("family", ["sdxl", "flux"])
def test_recomputing_blocks_gives_the_same_gradient_and_leaves_no_trace(family, monkeypatch):
    model, gradients = backbone_of(tiny_pipeline(family)), []
    x, before = torch.randn(1, *model.latent_shape), [dict(vars(module)) for module in model.network.modules()]
    for recomputes in (False, True):
        monkeypatch.setattr(type(model), "_recomputes", recomputes)
        (prediction,) = model.predict(x, torch.tensor([500]), "a fox")
        gradients.append(torch.autograd.grad(prediction.square().sum(), trained_weights(model, "x-strict")))
    torch.testing.assert_close(*gradients)
    assert [vars(module) for module in model.network.modules()] == before


def test_a_gradient_goes_through_a_hook_that_is_gone_by_the_backward_pass(monkeypatch):
    model = backbone_of(tiny_pipeline("sdxl"))
    monkeypatch.setattr(type(model), "_recomputes", True)
    values = [layer.to_v for layer in model.layers("cross").values()]
    with watching(dict.fromkeys(values, lambda output: 0 * output)):
        (prediction,) = model.predict(torch.randn(1, *model.latent_shape), torch.tensor([500]), "a fox")
    assert not torch.autograd.grad(prediction.sum(), values[0].weight)[0].any()


def test_the_gpu_checks_tasks_run_on_a_tiny_model(tmp_path):
    worker = large_check.large_worker("flux", tiny_pipeline("flux"), tmp_path, "cpu", ["uce", "gem:sizes=32,points=2"])
    worker.host.engine.batch_size = 1
    assert [task() for _, task in large_check.tasks(worker)] == [True] * 3
