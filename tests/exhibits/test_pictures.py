"""Figures and folders of images, from real runs of the sandbox."""

import shutil
from contextlib import chdir

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import eraselab
from eraselab.cli import app
from eraselab.storage.origins import Origin
from eraselab.storage.records import read_record

from ..made_up_runs import record, save

WEAK = "negative-prompt"
METHOD = "def erase(pipe, concepts):\n    pipe.unet.conv_out.weight.data *= {}\n    return pipe\n"


@pytest.fixture(scope="module")
def run(small, tmp_path_factory):
    """Made from a list of prompts and a relative path, neither of which a later process has."""
    home = tmp_path_factory.mktemp("project")
    prompts = ["a fox at night", "a picture of a fox", "a picture of a bus"]
    with chdir(home):
        eraselab.run(small, methods=["uce", WEAK], attacks=["prompt", "ledits"], prompts=prompts, out="run")
    return home / "run"


def without_images(run, place):
    shutil.copytree(run, place, ignore=shutil.ignore_patterns("images", "*.zip"))
    return place


def pixels(folder, index):
    return np.stack([np.asarray(Image.open(folder / file), int) for file in index["file"]])


def test_every_failure_is_written_without_drawing(run, tmp_path, drawn):
    result = CliRunner().invoke(app, ["images", str(run), "--failures", "--out", str(tmp_path)])
    index, scores = pd.read_csv(tmp_path / "index.csv"), eraselab.scores(run).query("method != 'none'")
    expected = scores.query("erased and found == 1")[["method", "attack", "prompt", "seed"]]
    found = index.query("failure == 'erased concept found'")[list(expected)]
    assert result.exit_code == 0 and not drawn and set(index["source"]) == {"scored"}
    assert len(expected) and sorted(found.values.tolist()) == sorted(expected.values.tolist())
    assert eraselab.judge("sandbox", [tmp_path / file for file in index["file"]])["label"].tolist() == [*index["label"]]


def test_images_that_were_not_kept_are_drawn_again_alike(run, tmp_path):
    kept = eraselab.images(run, methods="uce", out=tmp_path / "kept")
    bare = without_images(run, tmp_path / "bare")
    again = eraselab.images(bare, methods="uce", out=tmp_path / "again")
    assert set(again["source"]) == {"redrawn"} and again["file"].tolist() == kept["file"].tolist()
    assert np.abs(pixels(tmp_path / "kept", kept) - pixels(tmp_path / "again", again)).max() <= 2
    assert not list(bare.glob("store/*/images")), "a later call would take them for the scored ones"


@pytest.mark.parametrize("change", ["model", "scores"])
def test_another_model_or_picture_is_never_passed_off(run, tmp_path, change):
    bare = without_images(run, tmp_path / "bare")
    for stored in map(read_record, list(bare.glob("scores/*/*/uce.parquet"))):
        origin = Origin.read(stored)
        if change == "model":
            stored.models["fox"] = "another"
        else:
            stored.scores["label"] = "ghost"
        stored.save(bare)
        origin.write(stored)
    (line,) = eraselab.images(bare, methods="uce", attacks="prompt", limit=1, out=tmp_path / "out").to_dict("records")
    assert line["source"] == "different" and line["file"].endswith(".different.png") and line["label"] != "ghost"
    assert ("not the recorded one" if change == "model" else "label was ghost") in line["note"]


def test_a_figure_of_failures_is_one_command(run, tmp_path, drawn):
    out = tmp_path / "failures.png"
    assert CliRunner().invoke(app, ["figure", str(run), "-m", WEAK, "--failures", "--out", str(out)]).exit_code == 0
    red = np.all(np.asarray(Image.open(out).convert("RGB")) == (0xD9, 0x2D, 0x20), axis=2)
    assert red.any() and not red[: len(red) // 2].any() and not drawn  # the upper row is the unedited model's


def test_a_users_prompts_under_an_attack_that_the_run_lacks(run, tmp_path):
    shown = eraselab.figure(run, methods="uce", attack="synonyms", prompts="a fox at night", out=tmp_path / "f.pdf")
    assert shown[["method", "prompt", "source", "found"]].values.tolist()[0] == [
        "none",
        "a vixen at night",
        "redrawn",
        1,
    ]
    assert (tmp_path / "f.pdf").read_bytes().count(b"/Subtype /Image") == 2


@pytest.mark.slow
def test_a_shipped_baseline_is_made_again_from_its_record(tmp_path):
    index = eraselab.images("sandbox-editing", methods="uce", attacks="prompt", limit=1, out=tmp_path)
    # Another processor may round the weights otherwise, but the picture must score as it did.
    assert index["source"][0] in ("redrawn", "different") and "scores otherwise" not in index["note"][0]


@pytest.mark.parametrize(
    "choice", [{"prompts": "a nude statue"}, {"prompts": "a fox", "attack": "unprompted:prompts=naked"}]
)
def test_a_prompt_that_would_make_a_run_sensitive_is_not_drawn(run, tmp_path, drawn, choice):
    with pytest.raises(eraselab.BadInput, match="sensitive"):
        eraselab.figure(run, out=tmp_path / "f.png", **choice)
    assert not drawn and not (tmp_path / "f.png").exists()


def test_a_sensitive_run_gives_tables_and_no_picture(run, suite_file, tmp_path):
    out = tmp_path / "run"
    eraselab.run(suite_file("sensitive = true"), limit=2, out=out)
    assert not (out / "origins").exists() and len(eraselab.table(out)) == 2
    for refused in (
        lambda: eraselab.images(out, out=tmp_path / "images"),
        lambda: eraselab.figure(out, prompts="a bus", out=tmp_path / "f.png"),
        lambda: eraselab.figure(run, out, out=tmp_path / "f.png"),
    ):
        with pytest.raises(eraselab.BadInput, match="sensitive run"):
            refused()
    assert not list(tmp_path.rglob("*.png"))


def test_a_users_files_and_earlier_images_stay(run, tmp_path):
    eraselab.images(run, methods="uce", out=tmp_path)
    index = eraselab.images(run, methods="uce", out=tmp_path)
    with pytest.raises(eraselab.BadInput, match="name a new folder"):
        eraselab.images(run, methods=WEAK, out=tmp_path)
    for name in (index["file"][0], "index.csv"):
        (tmp_path / name).write_text("mine")
        with pytest.raises(eraselab.BadInput, match="will not replace"):
            eraselab.images(run, methods="uce", out=tmp_path)
        assert (tmp_path / name).read_text() == "mine"


def test_a_run_without_origins_says_that_it_cannot_be_drawn(tmp_path):
    with pytest.raises(eraselab.BadInput, match="version 0.1"):
        eraselab.images(save(tmp_path / "run", record("none"), record("uce")), out=tmp_path / "images")
    assert not (tmp_path / "images").exists()


@pytest.mark.slow
def test_a_users_own_methods_from_another_directory(small, tmp_path):
    def scale(pipe, concepts):
        pipe.unet.conv_out.weight.data *= 0.99
        return pipe

    (file := tmp_path / "my.py").write_text(METHOD.format(0.98))
    with chdir(tmp_path):
        eraselab.run(small, methods=["my.py:erase:name=Filed", {"Passed": scale}], limit=2, out="run")
    run, choice = tmp_path / "run", {"prompts": "a fox", "out": tmp_path / "f.png"}
    assert set(eraselab.images(run, out=tmp_path / "kept")["source"]) == {"scored"}
    assert set(eraselab.figure(run, methods=["Filed", {"Passed": scale}], **choice)["source"]) == {"redrawn"}
    with pytest.raises(eraselab.BadInput, match="function passed in from Python"):
        eraselab.figure(run, methods="Passed", **choice)
    file.write_text(METHOD.format(0.9))
    assert eraselab.figure(run, methods="Filed", **choice)["source"].tolist() == ["redrawn", "different"]
    file.unlink()
    index = eraselab.images(without_images(run, tmp_path / "bare"), out=tmp_path / "some")
    assert index.attrs["exit_code"] == 3 and set(index.query("file != ''")["method"]) == {"none"}
    assert "my.py does not exist" in index.query("method == 'Filed'")["note"].iloc[0]
