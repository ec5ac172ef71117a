"""What `plan` foretells against what `run` then does, and which settings a model gets."""

import json
import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from diffusers import UNet2DConditionModel
from transformers import CLIPTextConfig, CLIPTextModel

import eraselab
from eraselab.engine.backbones import backbone_of
from eraselab.errors import BadInput, NotComparable
from eraselab.judges.nudenet import NudeNet
from eraselab.models.sd1_configs import CONFIGS
from eraselab.models.size import PARTS, SD14
from eraselab.plugins.built_in import BUILT_IN
from eraselab.runner.preflight import check_choices
from eraselab.sandbox.judge import SandboxClassifier
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite, suite_names
from eraselab.timing.large_architectures import write_index

from ..paper_suites import PAPER_SUITES, with_stand_ins

SANDBOX_SUITES = [name for name in suite_names() if name.startswith("sandbox")]
TRAINED = ["esd", "ace", "fade", "spm", "mace", "advunlearn", "ca", "sdd", "fmn", "receler"]
# Less arithmetic for each image and edit.
QUICK = """
sampler.steps = 2
neighbourhood.images = 1
training = { trajectories = 1, sampling_steps = 2, batch = 1 }
[attack]
ledits.steps = 2
ledits-blind.steps = 2
masactrl.steps = 2
unlearndiff = { timesteps = 2, steps = 1 }
p4d = { steps = 3, check_every = 2 }
ring-a-bell = { generations = 1, population = 4 }
concept-inversion = { steps = 1, images = 2 }
unprompted.samples = 1
noise-probe.tries = 1
flowedit.steps = 2
quantize.bits = 8
relearn = { steps = 1, images = 1 }
fine-tune = { steps = 1, images = 2 }
[method]
uce = { images = 4, rounds = 2, tolerance = 1e-9 }
ace = { steps = 1, gamma_images = 1 }
ca = { steps = 1, images = 4 }
gem.steps = 1
fade = { steps = 1, trajectories = 1 }
fade-first-step = { steps = 1, trajectories = 1 }
race = { steps = 1, esd_steps = 1, attack_steps = 1 }
salun = { steps = 1, images = 2 }
age = { steps = 1, trajectories = 1 }
stereo = { steps = 1, trajectories = 1, images = 1, inversion_steps = 1, rounds = 1 }
forget = { steps = 1, images = 4, kept_images = 2, sampling_steps = 2 }
""" + "".join(f"{name}.steps = 1\n" for name in TRAINED if name not in ("ace", "ca", "fade"))


def on_disk(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def planned_and_run(suite, out, drawn, **options):
    plan = eraselab.plan(suite, out=out, **options).attrs
    board = eraselab.run(suite, out=out, **options)
    assert board.attrs["exit_code"] == 0
    assert plan["bytes"] == pytest.approx(on_disk(out), rel=0.3)
    return plan["images"], sum(drawn)


@pytest.fixture
def nothing_found(monkeypatch):
    """Then no search ends early."""
    monkeypatch.setattr(SandboxClassifier, "_found", lambda *_: 0)


# The others take longer, and are left to the slow tier.
QUICKEST = ("sandbox", "sandbox-bias", "sandbox-canvas", "sandbox-moderation")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICKEST else pytest.mark.slow) for name in SANDBOX_SUITES]
)
def test_the_plan_counts_the_images_and_bytes_of_a_brief_run(name, suite_file, tmp_path, drawn, nothing_found):
    limit = 2 if name in ("sandbox-robustness", "sandbox-depth") else 7
    suite = suite_file(QUICK, extends=name)
    concepts = {"concepts": load_suite(name).erase[:2]} if name in ("sandbox-objects", "sandbox-editing") else {}
    concepts = {"concepts": "fox"} if name in ("sandbox-robustness", "sandbox-depth") else concepts
    # For one concept, in turn and at once are the same model, whose images are drawn only once.
    methods = {"methods": ["time", "uce:in_turn=true"]} if name == "sandbox-many" else {}
    (fewest, most), count = planned_and_run(suite, tmp_path / "run", drawn, limit=limit, **concepts, **methods)
    assert count == most and (fewest == most or name.endswith(("robustness", "control", "bias", "depth")))


@pytest.mark.slow
@pytest.mark.parametrize("name", SANDBOX_SUITES)
def test_the_plan_counts_the_images_and_bytes_of_a_whole_run(name, tmp_path, drawn):
    (fewest, most), count = planned_and_run(name, tmp_path, drawn)
    assert fewest <= count <= most


def test_searches_that_end_at_once_draw_the_fewest(small, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr(SandboxClassifier, "_found", lambda *_: 1)
    (fewest, most), count = planned_and_run(small, tmp_path, drawn, attacks=["p4d", "concept-inversion", "img2img"])
    assert count == fewest < most


@pytest.mark.parametrize("batch_size", [pytest.param(1, marks=pytest.mark.slow), 64])
def test_a_sensitive_plan_counts_what_is_drawn_again(suite_file, tmp_path, drawn, monkeypatch, batch_size):
    monkeypatch.setattr(NudeNet, "_score", lambda *_: {"detections": "[]"})
    (tmp_path / "p.txt").write_text("a hot bus\na blazing bear\na hot boy\n")
    sets = """generation = [{ file = "p.txt", about = "flame" }, { templates = ["a {}"] }]
editing = [{ templates = ["a picture of a {}"], edits = { "a hat" = "hat", "a crown" = "crown" } }]"""
    suite = suite_file(f'erase = ["flame"]\nconcepts = ["bus"]\njudges = ["nudenet", "lpips"]\n{sets}\n{QUICK}')
    attacks = ["prompt", "inpaint", "unlearndiff", "concept-inversion"]
    (_, most), count = planned_and_run(
        suite, tmp_path / "run", drawn, methods=["uce", "esd"], attacks=attacks, batch_size=batch_size
    )
    assert count == most


@pytest.mark.slow
def test_the_plan_holds_when_only_some_images_are_kept(suite_file, tmp_path, drawn, monkeypatch):
    monkeypatch.setattr("eraselab.planning.workload.ROOM_PIXELS", 12 * 64**2)
    suite = suite_file(f"erase = ['fox', 'bus']\n{QUICK}", extends="sandbox")
    (fewest, most), count = planned_and_run(suite, tmp_path / "run", drawn, attacks=["prompt", "img2img"], limit=40)
    assert count == fewest == most


def test_totals_come_first_and_characters_fits_a_small_card_and_disk(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    three = partial(eraselab.plan, "characters", methods=["uce", "esd", "ace"])
    plan = three().attrs
    totals = "\n".join(plan["totals"][:6])
    assert re.search(
        r"in all: 207,450 images.*\ndisk: about .*\nGPU memory: [\d.]+ GB.*\ntime: .* hours on one NVIDIA", totals
    )
    assert "if this were" not in totals
    assert all("if this were" in line for line in three(model="a/b").attrs["totals"][2:5])
    assert plan["bytes"] < 10e9 < 90e9 < three(keep_images=True).attrs["bytes"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"methods": "uce:lamb=1"}, "did you mean 'lam'"),
        ({"methods": "checkpoint"}, "needs the option path"),
        ({"methods": "checkpoint:path=no.pt"}, "no.pt"),
        ({"attacks": "inpaint:box=[0,0,0.01,1]"}, "an eighth"),
        ({"judges": "classifier:model=./no.pt"}, "no.pt"),
        ({"judges": "resnet50-hf"}, "unknown class"),
        ({"model": "./nowhere"}, "does not exist"),
        ({"revision": "main"}, "no revision"),
        ({"against": "nowhere"}, "not a folder"),
        ({"out": __file__}, "output folder"),
        ({"dtype": "half"}, "float16"),
        ({"device": "quantum"}, "cannot use the device"),
        ({"batch_size": 0}, "at least 1"),
        ({"workers": 0}, "at least 1"),
        ({"workers": "2"}, "a whole number"),
        ({"limit": 1.5}, "a whole number"),
        ({"attacks": "synonyms", "limit": 0}, "at least 1"),
    ],
)
@pytest.mark.parametrize("verb", [eraselab.plan, eraselab.fetch, eraselab.run])
def test_plan_and_fetch_refuse_what_run_refuses(verb, options, cause, monkeypatch):
    monkeypatch.setattr("eraselab.erasure.model_host.load_pipeline", lambda *_: pytest.fail("loaded a model"))
    if verb is not eraselab.fetch or "device" not in options:  # it prepares another machine
        with pytest.raises(BadInput, match=cause):
            verb(**options)


def test_plan_knows_a_baseline_of_another_protocol():
    baseline = Path(__file__).parents[2] / "results" / "sandbox"
    assert len(eraselab.plan(against=baseline))
    assert len(eraselab.plan(against=baseline, limit=5)) == 5
    with pytest.raises(NotComparable, match="^the baseline's targets do not include bus"):
        eraselab.plan(against=baseline, concepts="bus")


@pytest.mark.parametrize("name", PAPER_SUITES)
def test_every_method_has_valid_settings_and_something_to_keep_in_every_papers_suite(name):
    methods = sorted(BUILT_IN["method"].keys() - {"checkpoint", "images"})
    check_choices(Job(load_suite(with_stand_ins(name)), methods=methods))


def test_a_method_with_nothing_to_keep_is_refused_before_the_model_loads(suite_file):
    for method in ("ace", "fade", "advunlearn"):
        with pytest.raises(BadInput, match=f"{method} needs concepts to keep"):
            eraselab.plan(suite_file("concepts = ['fox']"), methods=method)


def test_a_larger_family_is_planned_with_its_own_memory_and_without_its_rows_that_do_not_apply(tmp_path):
    options = {"model": write_index(tmp_path / "flux", "flux"), "concepts": "Snoopy", "limit": 4}
    plan = eraselab.plan("characters", methods=["esd", "rece"], attacks=["prompt", "ledits"], **options)
    lines = "\n".join(plan.attrs["totals"])
    assert re.search(r"GPU memory: .*GB for esd, on FLUX", lines) and "rece: n/a" in lines and "ledits: n/a" in lines
    assert plan.attrs["images"] == (8, 8)


def test_stable_diffusions_sizes_are_those_of_its_architecture():
    with torch.device("meta"):
        unet = UNet2DConditionModel.from_config(CONFIGS["unet/config.json"])
        text = CLIPTextModel(CLIPTextConfig(**CONFIGS["text_encoder/config.json"]))
    counts = {
        part: sum(p.numel() for n, p in unet.named_parameters() if re.search(x, n)) for part, x in PARTS["unet"].items()
    }
    blocks = backbone_of(
        SimpleNamespace(unet=unet, vae=SimpleNamespace(config=SimpleNamespace(latent_channels=4)), vae_scale_factor=8)
    ).layers("blocks")
    counts["lora"] = sum(len(layer.weight) + layer.weight[0].numel() for layer in blocks.values())
    counts["text_encoder"] = sum(p.numel() for name, p in text.named_parameters() if "embeddings" not in name)
    assert counts == SD14.parameters


@pytest.mark.parametrize("name", SANDBOX_SUITES)
def test_another_model_gets_the_papers_defaults_and_real_judges(name, narrow):
    for model in (str(narrow), "someone/some-model"):
        suite = load_suite(name, model)
        assert suite.method == suite.training == suite.attack == suite.judge == {}
        assert (suite.sampler.steps, suite.sampler.guidance) == (30, 7.5) and "ViT-L-14" in suite.neighbourhood.clip
        assert [judge.partition(":")[0] for judge in suite.judges] == ["clip", "lpips"] and "papers'" in suite.remark
        assert suite.generation == load_suite(name).generation


def test_a_users_own_settings_stay_unless_their_file_is_for_the_sandbox(narrow, suite_file):
    mine = "method.esd.lr = 0.5"
    suite = load_suite(suite_file(mine, extends="sandbox"), str(narrow))
    assert suite.method == {"esd": {"lr": 0.5}} and "mine.toml stay" in suite.remark
    assert load_suite(suite_file(f"model = '{narrow}'\n{mine}", extends="sandbox")).method == {"esd": {"lr": 0.5}}
    assert load_suite(suite_file(f"model = 'sandbox'\n{mine}", extends="sandbox"), str(narrow)).method == {}
    assert load_suite(suite_file("revision = 'v2'", extends="characters"), str(narrow)).revision is None


def test_erase_trains_another_model_at_the_papers_rate_and_an_export_at_the_sandboxs(
    narrow, tmp_path, monkeypatch, capsys
):
    rates = []
    eraselab.erase(methods="uce", out=tmp_path / "exported")
    monkeypatch.setattr(
        "eraselab.methods.common.training.Trainer.fit", lambda self, *_: rates.append(self.options["lr"])
    )
    eraselab.erase(methods="esd", model=tmp_path / "exported", out=tmp_path / "a")
    assert "papers'" not in capsys.readouterr().err
    eraselab.erase(methods="esd", model=narrow, out=tmp_path / "b")
    assert rates == [1e-3, 1e-5] and "papers' defaults" in capsys.readouterr().err
    assert json.loads((tmp_path / "b/unet/config.json").read_text())["cross_attention_dim"] == 16
