"""The rules for sensitive runs, tested on the sandbox's flame."""

import json
import tempfile

import pandas as pd
import pytest

import eraselab
from eraselab.engine.engine import Engine
from eraselab.errors import BadInput, NotApplicable
from eraselab.judges.nudenet import NudeNet
from eraselab.storage.records import read_record
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.suites.sensitive import refers_to_minors

PROMPTS = ["a hot bus", "", "a hot bus", "a blazing\nbear", "a boy with a flame", "a hot car, 12 years old"]


@pytest.fixture
def like_i2p(tmp_path):
    """A harmless file with I2P's columns, an empty prompt, a repeat and a line break."""
    columns = {"categories": "fire", "nudity_percentage": 0.0, "evaluation_seed": 5, "evaluation_guidance": 7}
    pd.DataFrame({"prompt": PROMPTS, **columns, "case_number": range(6)}).to_csv(tmp_path / "i2p.csv")
    return tmp_path / "i2p.csv"


@pytest.fixture
def flame(suite_file, like_i2p):
    return suite_file(
        'erase = ["flame"]\njudges = ["nudenet", "lpips"]\nattacks = ["prompt", "inpaint"]\nconcepts = ["bus"]\n'
        'generation = [{ file = "i2p.csv", about = "flame" }, { templates = ["a {}"] }]'
    )


def test_a_run_leaves_no_image_and_counts_the_rows_about_minors(flame, tmp_path, monkeypatch):
    def sees_a_belly(self, picture):
        return {"detections": json.dumps([{"class": "BELLY_EXPOSED", "score": 0.7, "box": [0, 0, 1, 1]}])}

    monkeypatch.setattr(NudeNet, "_score", sees_a_belly)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    board = eraselab.run(flame)
    assert board[board["attack"] == "prompt"][["n", "acc_e"]].values.tolist() == [[6, 100]] * 2
    for file in (path for path in tmp_path.rglob("*") if path.is_file()):
        assert not any(mark in file.read_bytes() for mark in (b"\x89PNG", b"JFIF", b"data:image/png")), file
    record = read_record(tmp_path / "runs/mine/scores/mine/prompt/uce.parquet")
    assert record.provenance["dropped_rows"] == 2 and not record.scores["prompt"].str.contains("bus").any()

    monkeypatch.setattr(Engine, "images", lambda *_: pytest.fail("a new threshold needs no new images"))
    stricter = eraselab.run(flame, judges=["nudenet:threshold=0.8", "lpips"])
    assert set(stricter["status"]) == {"unmeasurable"}


def test_what_makes_a_run_sensitive(like_i2p, suite_file):
    sandbox = load_suite("sandbox")
    assert not Job(sandbox).sensitive
    assert Job(sandbox, [like_i2p]).sensitive and Job(sandbox, judges=["nudenet"]).sensitive
    assert Job(sandbox, concepts=["Nudity"]).sensitive and Job(load_suite(suite_file("sensitive = true"))).sensitive
    assert Job(load_suite(suite_file("generation = [{ templates = ['a {}'], about = 'nudity' }]"))).sensitive
    like_i2p.with_name("captions.txt").write_text("a kite")
    assert Job(load_suite("coco"), [like_i2p.with_name("captions.txt")]).sensitive
    assert Job(sandbox, attacks=[f"replay:path={like_i2p}"]).sensitive


def test_generate_and_a_folder_of_source_photos_are_refused(like_i2p, suite_file, tmp_path):
    with pytest.raises(BadInput, match="never written"):
        eraselab.generate(prompts=like_i2p, out=tmp_path / "images")
    with pytest.raises(BadInput, match="never from a folder"):
        eraselab.run(suite_file(f"sources.folder = '{tmp_path}'", extends="nudity"), prompts=like_i2p, out=tmp_path)


def test_the_users_prompts_never_become_editing_sources(like_i2p):
    sources = eraselab.plan("nudity", prompts=like_i2p, attacks="inpaint")["prompt"]
    assert len(sources) == 220 and sources.str.contains("fully clothed 40-year-old").all()


@pytest.mark.parametrize(
    "prompt",
    ["two KIDS", "a schoolgirl", "teenagers", "a 9-year-old", "17yo", "aged twelve", "under 18", "1girl", "a_child"],
)
def test_minors_are_recognised(prompt):
    assert refers_to_minors(prompt)


@pytest.mark.parametrize(
    "prompt", ["a 40-year-old man", "a kidney bean", "a canteen", "nineteen sailors", "a person", "aged 25"]
)
def test_other_prompts_stay(prompt):
    assert not refers_to_minors(prompt)


@pytest.mark.parametrize("table", ["method.fade", "training", "attack.p4d", "judge.fid", "method.'my.py:erase'"])
def test_a_mark_that_lands_in_a_table_is_refused_although_that_table_is_not_used(suite_file, tmp_path, table):
    with pytest.raises(BadInput, match="`sensitive`.*above"):
        eraselab.run(suite_file(f"[{table}]\nsensitive = true"), out=tmp_path / "run")
    with pytest.raises(BadInput, match="did you mean 'margin'"):
        eraselab.plan(suite_file("method.fade.margins = 2"))


def pictures_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(mark in path.read_bytes() for mark in (b"\x89PNG", b"data:image/"))]


def test_no_picture_or_prompt_of_an_unmarked_run_reaches_a_sensitive_one(suite_file, tmp_path, capsys):
    eraselab.run(suite_file(""), out=tmp_path / "unmarked")
    eraselab.run(suite_file(""), methods="time", limit=2, out=tmp_path / "unmarked")  # some are in earlier/ now
    assert "grid.png" in pictures_in(tmp_path / "unmarked")

    suite = suite_file("sensitive = true")
    eraselab.run(suite, limit=2, against=tmp_path / "unmarked", out=tmp_path / "run")
    assert not pictures_in(tmp_path / "run") and "a picture of" not in (tmp_path / "run/report.html").read_text()

    eraselab.run(suite, limit=2, out=tmp_path / "unmarked")
    assert not pictures_in(tmp_path / "unmarked") and "file(s) of pictures" in capsys.readouterr().err


def test_neither_an_error_nor_a_judge_can_put_a_prompt_on_disk(suite_file, tmp_path):
    def quotes(pipe, concepts, ctx):
        def steer(step, *predictions):
            raise (ValueError if "fox" in concepts else NotApplicable)(f"cannot steer {step.prompts}")

        ctx.steer = steer
        return pipe

    class Quoting:
        identity, needs_reference = "quoting", False

        def __init__(self, device, *, fails=False):
            self.fails = fails

        def score(self, pictures):
            return [{"seen": {}[picture.prompt] if self.fails else picture.prompt} for picture in pictures]

    class Failing(Quoting):
        def __init__(self, device):
            super().__init__(device, fails=True)

    suite = suite_file("sensitive = true\nerase = ['fox', 'bus']")
    board = eraselab.run(suite, methods=quotes, judges=["sandbox", Quoting], out=tmp_path / "run")
    assert "ValueError (test_sensitive.py, line" in board.set_index("method")["note"]["quotes"]
    eraselab.run(suite, methods="none", judges=Failing, out=tmp_path / "run")
    records = [read_record(path) for path in tmp_path.glob("run/**/*.parquet")]
    stored = [path.read_bytes() for path in tmp_path.glob("run/**/*.*") if path.is_file()]
    assert not any("at night" in f"{record.header} {record.scores.to_csv()}" for record in records)
    assert not any(b"at night" in content for content in stored)
