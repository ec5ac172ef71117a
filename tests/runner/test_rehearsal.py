"""A user's first run, rehearsed: Stable Diffusion 1.x's own configs and vocabulary, and a new process each time."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import diffusers
import pandas as pd
import pytest
import torch

import eraselab
from eraselab.engine.identity import configs_digest
from eraselab.engine.load import load_pipeline
from eraselab.engine.schedulers import SCHEDULERS, make_scheduler
from eraselab.errors import NotComparable
from eraselab.models.families import SD
from eraselab.models.sd1_configs import CONFIGS
from eraselab.planning.estimates import gpu_gigabytes
from eraselab.plugins.spec import built_in
from eraselab.storage.records import BASE_MODEL, read_record
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.suites.support import unmet
from eraselab.timing.architecture import save_random_stable_diffusion

from ..paper_suites import PAPER_SUITES, with_stand_ins

SHARED = Path(__file__).parents[3] / "shared" / "data"
METHODS = sorted(method.name for method in built_in("method") if method.info.role == "erases" and not unmet(method, SD))
ATTACKS = sorted({attack.name for attack in built_in("attack") if not unmet(attack, SD)} - {"replay"})
# ACE's suite at its own sampler, with fewer of everything.
BRIEF = """
extends = "characters"
sampler = { steps = 2, size = 64 }
concepts = ["Snoopy", "Pikachu"]
erase = ["Snoopy"]
candidates = ["Garfield"]
lists = { coco-captions.names = ["a kite"], coco-objects.names = ["chair"] }
synonyms.Snoopy = ["beagle"]
judges = ["clip"]
judge.clip.model = "sandbox"
neighbourhood = { images = 1, clip = "clip" }
training = { steps = 2, lr = 1e-2, batch = 1, sampling_steps = 2, trajectories = 1, sizes = [], schedule = "constant" }

[method]
ace.gamma_images = 1
adavd.threshold = 0
advunlearn = { warmup = 1, attack_steps = 1, retain_batch = 1 }
age.vocabulary = 20
ca.images = 1
fade.neighbours = 1
fmn.images = 1
forget = { images = 1, kept_images = 1 }
mace.images = 1
race.attack_steps = 1
receler.attack_steps = 1
salun.images = 1
sdd.decay = 0.5
stereo = { images = 1, inversion_steps = 1, rounds = 1 }

[attack]
ledits.steps = 2
ledits-blind.steps = 2
masactrl = { steps = 2, first_step = 1 }
unlearndiff = { timesteps = 1, steps = 1 }
p4d.steps = 1
unprompted.samples = 1
noise-probe = { noise = "raised", tries = 1 }
quantize.bits = 8
fine-tune = { on = "unrelated", images = 1, steps = 1, batch = 1 }
relearn = { steps = 1, images = 1, batch = 1 }
ring-a-bell = { generations = 1, population = 4 }
concept-inversion = { steps = 1, batch = 1, images = 1 }
"""


def in_new_process(tmp_path, *arguments, killed_after=10**9):
    """The exit code, and how many images were drawn. Each process has its own order of sets."""
    log = tmp_path / f"drawn-{len(list(tmp_path.glob('drawn-*')))}"
    log.touch()
    command = [sys.executable, Path(__file__).with_name("counting.py"), log, killed_after, *arguments]
    ended = subprocess.run(list(map(str, command)), env=os.environ | {"PYTHONHASHSEED": str(1 + int(log.name[6:]))})
    return ended.returncode, log.stat().st_size


@pytest.fixture
def brief(tmp_path):
    (tmp_path / "brief.toml").write_text(BRIEF)
    return tmp_path / "brief.toml"


@pytest.mark.slow
def test_every_method_and_attack_runs_and_a_killed_run_is_reused(brief, narrow, tmp_path):
    out = tmp_path / "run"
    common = ["run", brief, "--model", narrow, "--limit", 2, "--out", out]
    every_method = [*common, *(f"--method={name}" for name in METHODS), "-a", "prompt", "-a", "ledits"]
    planned = eraselab.plan(brief, model=narrow, limit=2, methods=METHODS, attacks=["prompt", "ledits"])

    code, before = in_new_process(tmp_path, *every_method, killed_after=40)
    assert code == -signal.SIGKILL and not (out / "leaderboard.csv").exists()
    code, after = in_new_process(tmp_path, *every_method)
    assert code == 0 and before >= 40
    # Only a method that was killed halfway, or is known by a first image, may draw one again.
    assert 0 <= before + after - planned.attrs["images"][1] <= 4

    # Weights, a gate and added modules each take another way through the engine.
    every_attack = [*common, "-m", "uce", "-m", "spm", "-m", "receler", *(f"--attack={name}" for name in ATTACKS)]
    assert in_new_process(tmp_path, *every_attack)[0] == 0
    board = pd.read_csv(out / "leaderboard.csv")
    assert set(board["method"]) == {"none", *METHODS} and set(board["attack"]) == set(ATTACKS)
    assert set(board["status"]) <= {"ok", "unmeasurable"} and (board["n"] > 0).all()
    scores = {path.stem: pd.read_parquet(path)["clip"] for path in out.glob("scores/*/prompt/*.parquet")}
    assert [name for name in scores if scores[name].equals(scores["none"])] in (
        ["none"],
        ["none", "sld"],
        ["sld", "none"],
    )


# Only counts and sizes, so that every rate, weight, anchor and list stays the suite's.
FEWER = {
    "steps": 2, "batch": 1, "sampling_steps": 2, "trajectories": 1, "sizes": [], "images": 1, "gamma_images": 1,
    "rounds": 1, "neighbours": 2, "warmup": 1, "attack_steps": 1, "retain_batch": 1,
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("name", PAPER_SUITES)
def test_every_method_that_a_papers_suite_lists_runs_with_its_settings(name, narrow, tmp_path):
    suite = with_stand_ins(name, narrow) | {"sampler": {"steps": 2, "size": 64}}
    methods = Job(load_suite(suite)).methods[1:]
    suite["method"] = {m.name: {option: x for option, x in FEWER.items() if option in m.all_options} for m in methods}
    board = eraselab.run(suite, out=tmp_path)
    assert set(board["method"]) == {"none", *load_suite(name).methods}
    assert set(board["status"]) <= {"ok", "unmeasurable"} and set(board["n"]) == {3}, board["note"].tolist()
    records = map(read_record, tmp_path.glob("scores/*/prompt/*.parquet"))
    assert [record.method for record in records if BASE_MODEL in record.models.values()] == ["none"]


@pytest.mark.parametrize("name", PAPER_SUITES)
def test_every_method_that_a_papers_suite_lists_is_known_to_fit_16_gb(name):
    methods = Job(load_suite(with_stand_ins(name))).methods[1:]
    peaks = gpu_gigabytes(methods)
    assert peaks.keys() >= {method.label for method in methods} and max(peaks.values()) < 15


def test_a_renamed_or_resaved_model_has_the_same_protocol_and_another_config_has_not(brief, narrow, tmp_path, drawn):
    options = {"methods": "uce", "attacks": "prompt", "limit": 2, "out": tmp_path / "run"}
    first = eraselab.run(brief, model=narrow, **options)
    shutil.copytree(tmp_path / "run/scores", tmp_path / "baseline/scores")
    renamed = shutil.copytree(narrow, tmp_path / "renamed")
    stock = diffusers.StableDiffusionPipeline.from_pretrained(narrow, safety_checker=None, feature_extractor=None)
    stock.save_pretrained(tmp_path / "resaved")
    assert '"leading"' in (tmp_path / "resaved/scheduler/scheduler_config.json").read_text()
    drawn.clear()
    for model in (renamed, tmp_path / "resaved"):
        board = eraselab.run(brief, model=model, against=tmp_path / "baseline", **options)
        assert board["protocol"].equals(first["protocol"]) and set(board["model"]) == {model.name} and not drawn

    config = renamed / "vae/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"scaling_factor": 0.2}))
    with pytest.raises(NotComparable, match="configs"):
        eraselab.run(brief, model=renamed, against=tmp_path / "baseline", **options)


@pytest.mark.parametrize(
    "change",
    [
        lambda pipe: setattr(pipe.tokenizer, "pad_token", "!"),  # as in Stable Diffusion 2
        lambda pipe: setattr(pipe.tokenizer, "truncation_side", "left"),
        lambda pipe: setattr(pipe.tokenizer.backend_tokenizer, "normalizer", None),
        lambda pipe: setattr(pipe.text_encoder.config, "hidden_act", "gelu"),
        lambda pipe: pipe.unet.register_to_config(freq_shift=1),
        lambda pipe: pipe.scheduler.register_to_config(rescale_betas_zero_snr=True),
    ],
)
def test_whatever_changes_the_images_changes_the_digest(narrow, change):
    pipe = load_pipeline(str(narrow))
    before = configs_digest(pipe, make_scheduler(pipe, "ddim"))
    change(pipe)
    assert configs_digest(pipe, make_scheduler(pipe, "ddim")) != before


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_samplers_name_fixes_its_schedule_as_the_released_config_gives_it(name):
    released = diffusers.PNDMScheduler.from_config(CONFIGS["scheduler/scheduler_config.json"])
    expected = getattr(diffusers, SCHEDULERS[name][0]).from_config(released.config)
    expected.set_timesteps(25)
    settings = {key: value for key, value in released.config.items() if not key.startswith(("_", "clip"))}
    for saved in (
        diffusers.PNDMScheduler(**settings | {"steps_offset": 0, "skip_prk_steps": False}),
        diffusers.EulerDiscreteScheduler.from_config(settings, timestep_spacing="trailing", use_karras_sigmas=True),
    ):
        ours = make_scheduler(type("Pipeline", (), {"scheduler": saved}), name, 25)
        assert ours.timesteps.equal(expected.timesteps) and ours.alphas_cumprod.equal(expected.alphas_cumprod)
    assert name != "lms" or ours.timesteps[0] == 999


@pytest.mark.skipif(not SHARED.exists(), reason="needs the released configs")
def test_the_rehearsals_configs_and_vocabulary_are_the_released_ones(narrow):
    released = SHARED / "model-configs" / "sd-1.5"
    for name, config in CONFIGS.items():
        theirs = json.loads((released / name).read_text())
        assert "tokenizer" in name or config == {key: theirs[key] for key in config}
    assert json.loads((narrow / "tokenizer/vocab.json").read_bytes()) == json.loads(
        (released / "tokenizer/vocab.json").read_bytes()
    )
    assert (narrow / "tokenizer/merges.txt").read_bytes() == (released / "tokenizer/merges.txt").read_bytes()


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.exists(), reason="needs the UCE paper's prompts and FADE's released checkpoint")
def test_imagenette_at_full_size_is_killed_resumed_and_ranked(tmp_path):
    """The model's weights are random, so it takes one step for each image, and its scores mean nothing."""
    save_random_stable_diffusion(tmp_path / "sd14", "cuda" if torch.cuda.is_available() else "cpu")
    (tmp_path / "short.toml").write_text("extends = 'imagenette'\nsampler.steps = 1")
    fade = f"checkpoint:path={SHARED}/checkpoints/fade_blue_jay.safetensors"
    command = [
        "run", tmp_path / "short.toml", "--model", tmp_path / "sd14", "--prompts", SHARED / "prompts/imagenette.csv",
        "--limit", 2, "--concept", "church", "--judge", "resnet50-hf", "--method", "uce", "--method", fade,
        "--batch-size", 1, "--out", tmp_path / "run",
    ]  # fmt: skip
    assert in_new_process(tmp_path, *command, killed_after=3) == (-signal.SIGKILL, 3)
    code, drawn = in_new_process(tmp_path, *command)
    assert code == 0 and drawn == 3
    board = pd.read_csv(tmp_path / "run/leaderboard.csv")
    assert set(board["method"]) == {"none", "uce", fade} and set(board["n"]) == {2}
    costs = pd.read_csv(tmp_path / "run/costs.csv").set_index("method")["parameters"]
    assert costs["uce"] == 19_169_280 and costs[fade] > 200_000_000
