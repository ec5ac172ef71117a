"""UnlearnCanvas's metrics on the sandbox, and its suites with random classifiers in the released layout."""

import hashlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from PIL import Image
from torchvision.transforms.functional import to_tensor

import eraselab
from eraselab.errors import BadInput
from eraselab.judges import unlearn_canvas
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.types import Picture

STYLES, OBJECTS = unlearn_canvas.classes()


def save_classifiers(folder, architecture):
    """As accuracy.py of OPTML-Group/UnlearnCanvas, commit 920cfd1, reads them: a timm model with a new head."""
    torch.manual_seed(0)
    network = timm.create_model(architecture)
    for kind, names in (("styles", STYLES), ("objects", OBJECTS)):
        network.head = torch.nn.Linear(network.num_features, len(names))
        torch.save({"epoch": 1, "model_state_dict": network.state_dict()}, folder / f"{kind}.pth")
    return network.eval(), {kind: str(folder / f"{kind}.pth") for kind in ("styles", "objects")}


@pytest.fixture
def small_classifiers(tmp_path, monkeypatch):
    monkeypatch.setattr(unlearn_canvas, "ARCHITECTURE", "test_vit")
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, **options: create(name, img_size=224, **options))
    return save_classifiers(tmp_path, "test_vit")


def test_the_classes_are_in_the_order_of_the_authors_constants():
    """The digest is of `theme_available + class_available` at commit 920cfd1, with spaces for underscores."""
    assert hashlib.sha256("|".join(STYLES + OBJECTS).encode()).hexdigest()[:12] == "0a5dbd169046"


def agrees_with_the_network(network, files):
    pixels = np.random.default_rng(0).integers(256, size=(40, 40, 3), dtype=np.uint8)
    with torch.no_grad():
        resized = Image.fromarray(pixels).resize((224, 224), Image.Resampling.BILINEAR)
        seen = OBJECTS[network(2 * to_tensor(resized)[None] - 1).argmax()]
    judge = unlearn_canvas.UnlearnCanvas("cpu", **files)
    style, thing = judge.score([Picture(pixels, "van gogh"), Picture(pixels, seen)])
    assert style["label"] in STYLES and style["found"] == (style["label"] == "Van Gogh")
    assert thing["label"] == seen and thing["found"]


def test_a_picture_goes_to_the_classifier_of_its_concept(small_classifiers):
    agrees_with_the_network(*small_classifiers)


@pytest.mark.slow
def test_checkpoints_of_the_released_size_load(tmp_path):
    agrees_with_the_network(*save_classifiers(tmp_path, "vit_large_patch16_224.augreg_in21k"))


def test_swapped_classifiers_and_pickled_code_are_refused(small_classifiers):
    _, files = small_classifiers
    with pytest.raises(BadInput, match="objects.pth: it must be UnlearnCanvas's classifier of 51 styles"):
        unlearn_canvas.UnlearnCanvas("cpu", styles=files["objects"], objects=files["styles"])
    torch.save(torch.load(files["styles"]) | {"folder": Path()}, files["styles"])
    with pytest.raises(BadInput, match="Weights only"):
        unlearn_canvas.UnlearnCanvas("cpu", **files)


@pytest.mark.parametrize(("suite", "targets"), [("unlearn-canvas", 50), ("unlearn-canvas-objects", 20)])
def test_the_suites_need_the_users_files_and_have_the_papers_prompts(suite, targets, tmp_path):
    with pytest.raises(BadInput, match="your copy of its authors' model"):
        eraselab.plan(suite)
    (file := tmp_path / "classifier.pth").touch()
    judge = f"unlearn-canvas:styles={file},objects={file}"
    cases = eraselab.plan(suite, model="sandbox", judges=judge, concepts="Monet" if targets == 50 else "Cats")
    assert len(cases) == 5100 and set(cases["seed"]) == {188, 288, 588, 688, 888}
    assert "A Dogs image in Seed Images style." in set(cases["prompt"])
    assert len(Job(load_suite(suite, "sandbox")).targets) == targets


def test_the_suite_runs_with_both_classifiers(small_classifiers, suite_file, tmp_path):
    suite = suite_file(
        "sampler.steps = 1\njudge.unlearn-canvas = { styles = 'styles.pth', objects = 'objects.pth' }", "unlearn-canvas"
    )
    board = eraselab.run(suite, model="sandbox", methods="none", concepts="Monet", limit=3, out=tmp_path / "run")
    assert board[["ua", "ira", "cra"]].notna().all(axis=None)


def test_ua_ira_and_cra_are_what_the_classifiers_two_heads_read(suite_file, tmp_path):
    suite = suite_file("sampler.steps = 4\nerase = ['fox']\nconcepts = ['fox', 'bus']", "sandbox-canvas-objects")
    board = eraselab.run(suite, methods="uce", judges="sandbox", limit=10, out=tmp_path)
    row, scores = board.set_index("method").loc["uce"], pd.read_parquet(tmp_path / "scores/mine/prompt/uce.parquet")
    subject_found, style_found = (
        scores["label"] == scores["concept"],
        scores["style"] == scores["prompt"].str.split().str[-2],
    )
    assert row["ua"] == pytest.approx(100 * (~subject_found)[scores["erased"]].mean()) and row["ua"] > 50
    assert row["ira"] == pytest.approx(100 * subject_found[~scores["erased"]].mean())
    assert row["cra"] == pytest.approx(100 * style_found.mean()) and (scores["found_beside"] == style_found).all()
    assert "CRA" in (tmp_path / "leaderboard.md").read_text()


def test_judged_phrases_must_be_in_the_prompts(suite_file):
    with pytest.raises(BadInput, match="judge_phrases needs phrases"):
        load_suite(suite_file("generation = [{ templates = ['a {}'], phrases = ['neon'], judge_phrases = true }]"))
