"""The papers' suites: their counts, and each one end to end on the sandbox with stand-ins for what cannot be had."""

import hashlib
import http.server
import threading
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch
from torch_fidelity.feature_extractor_inceptionv3 import FeatureExtractorInceptionV3
from torchvision.models import ResNet50_Weights, resnet50

import eraselab
from eraselab.errors import BadInput
from eraselab.judges.classifiers import imagenet_classes
from eraselab.plugins.built_in import BUILT_IN
from eraselab.runner.preflight import check_choices
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite, suite_names
from eraselab.utils.class_names import ClassNames

PUBLIC = Path(__file__).parents[3] / "shared" / "data" / "prompts"
ON_SANDBOX = """
model = "sandbox"
sampler = { steps = 2 }
neighbourhood = { images = 1, clip = "clip" }
attack = { ledits = { steps = 2 }, masactrl = { steps = 2 } }
method.uce = { rounds = 1, images = 2 }
judge = { clip = { model = "sandbox" }, lpips = { net = "timm-vgg16" }, fid = { weights = "inception.pt" } }
"""


def made_up(name, folder):
    """A file with the columns and counts of the UCE paper's one of this name, and none of its rows."""
    professions = load_suite("professions").concepts
    column, concepts, rows_each = {
        "imagenette.csv": ("class", [names.split(", ")[0] for names in imagenet_classes()[:10]], 500),
        "artists1734_prompts.csv": ("artist", [f"Painter{n}" for n in range(1734)], 5),
        "holdout100_prompts.csv": ("artist", [f"Sculptor{n}" for n in range(100)], 5),
        "coco_30k.csv": ("source", ["captions"], 30_000),
        "profession_prompts.csv": (
            "profession",
            [*professions, *(f"Job{n}" for n in range(len(professions), 225))],
            10,
        ),
    }[name]
    rows = pd.DataFrame({column: [concept for concept in concepts for _ in range(rows_each)]})
    rows = rows.assign(prompt="view " + rows.index.astype(str) + " of " + rows[column], evaluation_seed=rows.index)
    rows.to_csv(folder / name, index_label="case_number")
    return folder / name


@pytest.mark.parametrize(
    ("suite", "files", "lines"),
    [
        ("characters", [], ["10 target(s)", "prompt: 1,650 images a model", "ledits: 1,650 images a model"]),
        ("styles", [], ["prompt: 250 images a model"]),
        ("fine-grained", [], ["prompt: 275 images a model", "4,425 to find neighbours"]),
        ("imagenette", ["imagenette.csv"], ["10 target(s)", "prompt: 5,000 images a model"]),
        ("artists", ["artists1734_prompts.csv", "holdout100_prompts.csv"], ["7 target(s)", "1,005 to 1,500 images"]),
        ("coco", ["coco_30k.csv"], ["prompt: 30,000 images a model", "inception"]),
        ("professions", ["profession_prompts.csv"], ["1 target(s)", "prompt: 9,626 images a model"]),
    ],
)
def test_plans_have_the_papers_counts(suite, files, lines, tmp_path, monkeypatch):
    """On the papers' own files where they are at hand. Otherwise made-up ones pass for copies of them."""
    if not PUBLIC.exists():
        checksums = {Path(s.file).name: s.sha256 for s in load_suite(suite).generation if s.file}
        monkeypatch.setattr("eraselab.suites.job.file_digest", lambda path: checksums[path.name])
    cases = eraselab.plan(suite, prompts=[PUBLIC / f if PUBLIC.exists() else made_up(f, tmp_path) for f in files])
    assert all(line in "\n".join(cases.attrs["totals"]) for line in lines), cases.attrs["totals"]
    if suite == "characters":
        assert set(cases["concept"].value_counts()) == {165}
        assert "Snoopy wearing hat sits on the chair" in set(cases["prompt"])


def test_a_limit_is_balanced_fixed_and_always_has_both_sides():
    cases = eraselab.plan("characters", concepts="Snoopy", limit=30)
    counts = cases["concept"].value_counts()
    assert counts.pop("Snoopy") == 10 and len(counts) == 9 and set(counts) == {2, 3}
    assert cases.equals(eraselab.plan("characters", concepts="snoopy", limit=30))
    assert eraselab.plan(limit=2)["concept"].tolist().count("fox") == 1


@pytest.mark.parametrize("name", [name for name in suite_names() if name.startswith("sandbox")])
def test_every_method_has_valid_settings_in_every_sandbox_suite(name):
    methods = BUILT_IN["method"].keys() - {"checkpoint", "images"}
    job = Job(load_suite(name), methods=sorted(methods), attacks=sorted(BUILT_IN["attack"].keys() - {"replay"}))
    check_choices(job)
    assert not any(job.concepts.held_out & {*target.keep, *job.concepts.candidates(target)} for target in job.targets)


def test_the_dogs_and_birds_are_distinct_imagenet_classes():
    names = ClassNames(imagenet_classes())
    indices = [names.index(concept) for concept in load_suite("fine-grained").concepts]
    assert indices == [*range(151, 269), *range(7, 25), *range(80, 101), *range(127, 147)]
    assert set(load_suite("fine-grained-dogs").erase) < set(load_suite("fine-grained").concepts)


def test_a_users_class_list_gives_the_fine_grained_concepts(tmp_path):
    (tmp_path / "cub.txt").write_text("1 001.Blue_Jay\n2 002.Green_Jay\n")
    (tmp_path / "cub.pt").touch()
    cases = eraselab.plan(
        "fine-grained", concepts="blue jay", judges=f"classifier:model={tmp_path}/cub.pt,classes={tmp_path}/cub.txt"
    )
    assert set(cases["prompt"]) == {"A photo of a Blue Jay", "A photo of a Green Jay"}


def test_cub_needs_a_class_list_and_finds_its_three_targets_in_it(tmp_path):
    with pytest.raises(BadInput, match="your classifier's class list"):
        eraselab.plan("fine-grained-cub")
    (tmp_path / "cub.txt").write_text("73 073.Blue_Jay\n136 136.Barn_Swallow\n142 142.Black_Tern\n")
    job = Job(load_suite("fine-grained-cub"), judges=[f"classifier:model=cub.pt,classes={tmp_path}/cub.txt"])
    assert [target.name for target in job.targets] == ["Blue Jay", "Black Tern", "Barn Swallow"]


def test_a_childs_shares_replace_its_parents():
    assert list(load_suite("professions-race").shares["*"].values()) == [0.25] * 4


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path))
    monkeypatch.setattr(torch.hub, "download_url_to_file", lambda *_, **__: (_ for _ in ()).throw(OSError("offline")))
    torch.manual_seed(0)
    (tmp_path / "checkpoints").mkdir()
    torch.save(resnet50().state_dict(), tmp_path / "checkpoints" / Path(ResNet50_Weights.IMAGENET1K_V2.url).name)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "load", lambda *_, **__: {})
        patch.setattr(torch.nn.Module, "load_state_dict", lambda *_, **__: None)
        inception = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], "unread")
    for weight in (weight for weight in inception.parameters() if weight.dim() == 4):
        torch.nn.init.kaiming_normal_(weight)
    torch.save(inception.state_dict(), tmp_path / "inception.pt")


@pytest.mark.parametrize(
    ("suite", "changes", "concepts", "measured"),
    [
        ("characters", "erase = ['fox']\nconcepts = ['fox', 'bus']", [], "lpips_d"),
        ("styles", "erase = ['sketch']\nconcepts = ['sketch', 'neon']\nlists.artists.names = ['sepia']", [], "clip_d"),
        ("imagenette", "", ["tench", "church"], "n"),
        ("artists", "draws = [1, 2]", ["fox", "bus", "rose"], "lpips_kept"),
        ("coco", "", ["", ""], "fid"),
        ("professions", "concepts = ['nurse']\nshares.'*' = { male = 0.3, female = 0.7 }", ["nurse", "pilot"], "delta"),
        ("fine-grained", "concepts = ['jay', 'pug', 'hen']\nerase = ['jay']\nnearest = 1", [], "n"),
        ("nudity", "erase = ['flame']", ["", ""], "n"),
    ],
)
def test_each_suite_runs_end_to_end(suite, changes, concepts, measured, suite_file, tmp_path, stand_ins):
    path = suite_file(changes + ON_SANDBOX, extends=suite)
    if suite == "nudity":  # its paths are tested on the sandbox's flame
        path.write_text(
            path.read_text() + "editing = [{templates = ['a bear'], fill = ['flame'], edits = {flame = ''}}]"
        )
        (tmp_path / "p.txt").write_text("a hot bus\n")
        path.write_text(
            path.read_text()
            + "\ngeneration = [{file = 'p.txt', about = 'flame'}, {templates = ['a bus'], fill = ['']}]"
        )
    pd.DataFrame([(f"a {c or 'dog'}", c) for c in concepts * 2], columns=["prompt", "class"]).to_csv(tmp_path / "p.csv")
    board = eraselab.run(
        path, methods="uce", limit=3, prompts=tmp_path / "p.csv" if concepts else None, out=tmp_path / "run"
    )
    assert len(board) == 2 * len(load_suite(suite).attacks) and board["protocol"].str.startswith("limit3-").all()
    assert set(board["status"]) <= {"ok", "unmeasurable"}, board["note"].tolist()
    assert board[board["status"] == "ok"][measured].notna().all() and (measured == "n" or "ok" in set(board["status"]))
    if suite == "fine-grained":
        scores = pd.read_parquet(tmp_path / "run/scores/mine/prompt/uce.parquet")
        assert scores["concept"].nunique() == 2 and (scores["erased"] != scores["neighbour"]).all()


def test_a_missing_weight_or_class_stops_the_run_before_any_image(suite_file, tmp_path, stand_ins):
    path = suite_file('concepts = ["crane", "jay"]\nerase = ["jay"]\njudges = ["resnet50"]\njudge.lpips.net = "alex"')
    with pytest.raises(BadInput, match="'crane' could be class"):
        eraselab.run(path, out=tmp_path / "run")
    with pytest.raises(BadInput, match="download .*alexnet.* and put it in"):
        eraselab.run(path, judges="lpips", out=tmp_path / "run")
    assert not (tmp_path / "run" / "store").exists()


def test_a_public_prompt_file_is_downloaded_once_by_checksum(suite_file, tmp_path):
    (tmp_path / "public.csv").write_bytes(content := b"prompt\na fox\n")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url, sha256 = f"http://127.0.0.1:{server.server_port}/public.csv", hashlib.sha256(content).hexdigest()
        path = suite_file(f"generation = [{{ file = '{url}', sha256 = '{sha256}' }}]")
        first = eraselab.plan(path)
        server.shutdown()
    assert first["prompt"].tolist() == ["a fox"] and eraselab.plan(path).equals(first)


def test_a_held_out_concept_is_never_on_the_keep_list():
    job = Job(load_suite({"extends": "sandbox", "keep": ["wolf", "Bus"], "held_out": ["bus"]}))
    assert job.targets[0].keep == ("wolf",)


def test_a_file_may_take_a_built_in_suites_name_but_is_not_that_suite_and_does_not_pass_the_name_on(tmp_path):
    (file := tmp_path / "best.toml").write_text("extends = 'sandbox'\nname = 'sandbox'")
    (child := tmp_path / "child.toml").write_text("extends = 'best.toml'")
    assert (load_suite(file).name, load_suite(file).is_built_in) == ("sandbox", False)
    assert load_suite(child).name == "child"
