import csv
import subprocess
import sys
from functools import cache
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import eraselab
from eraselab.errors import NotComparable
from eraselab.metrics.images import Images, Plan
from eraselab.metrics.measure import Row, target_states
from eraselab.plugins.built_in import BUILT_IN
from eraselab.report.build import rebuild
from eraselab.report.published.comparison import compare
from eraselab.report.published.figures import figures
from eraselab.report.published.protocol import IMAGENETTE
from eraselab.report.terminal import show_check
from eraselab.storage.merging import read_folder
from eraselab.suites.cases import balanced
from eraselab.suites.loading import load_suite
from eraselab.types import Case

from ..made_up_runs import record, save, wrap

SHARED = Path(__file__).parents[3] / "shared"
SAMPLER = {"name": "lms", "steps": 100, "guidance": 7.5, "size": 512}
RESNET = {"resnet50": "resnet50 IMAGENET1K_V2 0123456789ab, resize 232, crop 224, classes 01234567"}
# The true rates of the simulated models, by class in the order of IMAGENETTE, from ESD's Table 2 and UCE's means.
BASE = np.array([78.4, 92.5, 15.6, 66.0, 73.8, 99.6, 85.4, 75.4, 97.4, 98.0]) / 100
ESD_ERASED = np.array([9.6, 6.2, 0.6, 6.0, 54.2, 0.4, 10.4, 8.6, 5.8, 23.8]) / 100
ESD_OTHERS = np.array([66.6, 62.6, 64.5, 68.2, 71.6, 49.4, 51.5, 66.5, 65.6, 65.4]) / 100
ERASED = np.eye(10, dtype=bool)
RATES = {  # by target and class
    "none": np.tile(BASE, (10, 1)),
    "uce": np.where(ERASED, 0.026, BASE + (1 - BASE) * 0.074),
    "esd": np.where(ERASED, ESD_ERASED, np.outer(ESD_OTHERS * 9 / (BASE.sum() - BASE), BASE)),
}


def papers_record(method, scores, suite, judges, **options):
    made = wrap(method, scores.assign(sample=0, neighbour=False, kept=False, scored=True), suite=suite)
    made.protocol |= {"sampler": dict(SAMPLER), "judges": dict(judges)}
    made.provenance |= {"source": BUILT_IN["method"][method], "options": options}
    return made


@cache
def limited(limit, targets):
    """The cases that `--limit` takes of a file with 500 for each class."""
    cases = [
        Case(n, f"an image of a {name}".replace("a English", "an English"), n, name)
        for n, name in enumerate(IMAGENETTE * 500)
    ]
    rows = [
        (target, position, case.number, case.seed, case.concept, case.prompt, case.concept == target)
        for target in targets
        for position, case in enumerate(balanced(cases, {target}, limit))
    ]
    return pd.DataFrame(rows, columns=["target", "case", "case_number", "seed", "concept", "prompt", "erased"])


def imagenette(limit=30, targets=IMAGENETTE, methods=("none", "uce"), seed=0, suite="imagenette", **rates):
    """An image's luck is the same under every model, as its starting noise is."""
    scores = limited(limit, tuple(targets))
    luck = np.random.default_rng(seed).random(5000)[scores["case_number"]]
    chosen = scores["target"].map(IMAGENETTE.index), scores["concept"].map(IMAGENETTE.index)
    return [
        papers_record(
            method,
            scores.assign(found=1.0 * (luck < (RATES | rates)[method][chosen])),
            suite,
            RESNET,
            **({"variant": "u"} if method == "esd" else {}),
        )
        for method in methods
    ]


def coco(method, clip, **options):
    case = np.arange(200)
    scores = pd.DataFrame({"case": case, "case_number": case, "seed": case, "prompt": [f"caption {i}" for i in case]})
    scores = scores.assign(target="nudity", concept="", erased=False)
    scores["clip"] = np.random.default_rng(0).normal(clip, 0.03, len(case))
    made = papers_record(method, scores, "mine", {"clip": "clip ViT-B-32-quickgelu 0123, 224 px 4567"}, **options)
    made.provenance["prompt_files"] = [load_suite("coco").generation[0].sha256]
    return made


def checked(folder, records, **options):
    return eraselab.check(save(folder, *records), "published", **options)


def found(findings, kind):
    rows = findings[findings.finding == kind]
    return set(zip(rows.method, rows.concept, rows.metric, strict=True))


def table_rows():
    return list(csv.DictReader((files("eraselab.results") / "published.csv").read_text().splitlines()))


@pytest.mark.skipif(not SHARED.is_dir(), reason="needs the source tables and the paper's prompt file")
def test_every_source_row_is_kept_and_the_prompts_are_the_papers():
    names = ("published-uce-ace.csv", "published-fade.csv")
    sources = [row for name in names for row in csv.DictReader((SHARED / "specs" / name).read_text().splitlines())]
    assert [{key: row[key] for key in sources[0]} for row in table_rows()] == sources
    assert set(pd.read_csv(SHARED / "data/prompts/imagenette.csv").prompt) == set(imagenette()[0].scores.prompt)


def test_each_row_has_a_counterpart_or_a_reason_and_its_mark():
    for row in table_rows():
        assert bool(row["our_metric"]) != bool(row["not_comparable"])
        assert (row["second_hand"] == "yes") == ("not checked against the paper" in row["source"])
        if row["our_metric"]:
            scale = 100 if row["metric"].endswith("x100") else 1
            assert float(row["our_value"]) * scale == pytest.approx(float(row["value"]))
    keys = [(f.suite, f.attack, f.method, f.target, f.metric) for f in figures()]
    assert len(set(keys)) == len(keys) == 54


def test_the_papers_options_are_those_that_the_built_in_suites_run():
    for suite in map(load_suite, ("imagenette", "coco")):
        assert (suite.method.get("uce"), suite.method["esd"], suite.training) == (None, {"variant": "u"}, {})


def test_a_right_set_up_agrees_under_any_names(tmp_path, capsys):
    run = imagenette(suite="my-suite")
    run[1].method = "uce:lam=0.5"
    run[1].provenance["options"] = {"lam": 0.5}
    findings = checked(tmp_path, run)
    assert findings.attrs["exit_code"] == 0 and not found(findings, "disagrees")
    assert {("uce:lam=0.5", "mean of 10", "acc_e"), ("none", "tench", "acc_p")} < found(findings, "agrees")
    assert checked(tmp_path / "few", imagenette(limit=15)).note.str.contains("fewer than 10 images").any()
    show_check(findings)
    for text in (capsys.readouterr().out, (tmp_path / "check.md").read_text()):
        assert "published 2.6 (UCE, object erasure, second-hand)" in text and "Passed: 24 in agreement" in text
    assert not ElementTree.parse(tmp_path / "check.xml").findall(".//failure")


def test_a_tuned_method_is_not_the_papers_although_its_suite_has_that_name(tmp_path):
    run = imagenette(suite="imagenette")
    run[1].provenance["options"] = {"lam": 0.125}
    findings = checked(tmp_path, run).query("method == 'uce'")
    assert set(findings.finding) == {"skipped"} and findings.note.str.contains("lam = 0.125").all()


def test_every_class_counts_equally_and_a_shared_image_once(tmp_path):
    (none,) = imagenette(limit=205, methods=["none"])
    by_class = none.scores.groupby(["erased", "concept", "target"]).found.mean()
    assert by_class[False].mean() != none.scores.query("not erased").found.mean()
    assert (cassette := by_class[True, "cassette player"].item()) < 0.5  # so the leaderboard's accuracies leave it out
    findings = checked(tmp_path, [none]).set_index(["concept", "metric"])
    assert findings.measured["mean of 10", "acc_p"] == pytest.approx(100 * by_class[False].mean())
    assert findings.measured["cassette player", "acc_e"] == pytest.approx(100 * cassette)
    distinct = none.scores.query("not erased").case_number.nunique()
    assert 0.85 * distinct < findings.images["mean of 10", "acc_p"] <= distinct  # those that targets share weigh more


def test_wrong_weights_disagree(tmp_path):
    findings = checked(tmp_path, imagenette(none=np.zeros((10, 10)), uce=np.zeros((10, 10))))
    assert findings.attrs["exit_code"] == 1 and ("none", "mean of 10", "acc_e") in found(findings, "disagrees")
    failure = ElementTree.parse(tmp_path / "check.xml").find(".//testcase[@name='none on mean of 10']/failure")
    assert "acc_e 0.0 [0.0, " in failure.text and "from 100 images; published 78.2 (ESD, Table 2)" in failure.text


def share_failing(runs, **layout):
    """Without files or the leaderboard's bootstrap, which would take most of the time."""
    failing = 0
    for seed in range(runs):
        records = imagenette(seed=seed, **layout)
        plan = Plan(records)
        images = [Images(plan, each) for each in records]
        rows = [Row(each, targets=target_states(each, plan.unedited)) for each in images]
        failing += any(each.finding == "disagrees" for each in compare(rows))
    return failing / runs


@pytest.mark.parametrize("runs", [40, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("layout", "least", "most"),
    [
        ({"limit": 30}, 0, 0.05),
        ({"limit": 200, "methods": ("none", "uce", "esd")}, 0, 0.05),
        ({"limit": 30, "none": np.full((10, 10), 0.01), "uce": np.full((10, 10), 0.01)}, 1, 1),
        ({"limit": 30, "uce": RATES["none"]}, 1, 1),
        ({"limit": 200, "methods": ("none", "esd"), "targets": ["tench"], "esd": RATES["none"]}, 0.99, 1),
    ],
    ids=["right", "right, larger", "wrong weights", "uce erases nothing", "esd erases nothing of one class"],
)
def test_right_set_ups_pass_and_broken_ones_fail(layout, least, most, runs):
    assert least <= share_failing(runs, **layout) <= most


def test_alpha_and_tolerance_widen_the_intervals(tmp_path):
    usual = checked(tmp_path, imagenette(limit=200)).query("method == 'uce' and metric == 'acc_p'").iloc[0]
    for options, least, most in (({"alpha": 0.001}, 1, 5), ({"tolerance": {"acc_p": 7}}, 6.99, 7.01)):
        wider = eraselab.check(tmp_path, "published", **options).query("method == 'uce' and metric == 'acc_p'").iloc[0]
        assert least < usual.lo - wider.lo < most


def test_a_mean_needs_all_ten_targets(tmp_path):
    findings = checked(tmp_path, imagenette(limit=200, targets=["tench", "church"]))
    assert {key[:2] for key in found(findings, "agrees")} == {("none", "tench"), ("none", "church")}
    assert "needs a model for each of the ten classes" in findings.query("method == 'uce'").note.item()


def test_ten_classes_in_one_model_have_their_own_figure(tmp_path):
    run = imagenette(limit=100, targets=["tench"], uce=np.full((10, 10), 0.04))
    for each in run:
        each.scores = each.scores.assign(target="10 concepts (abcd)", erased=True)
    assert found(checked(tmp_path, run), "agrees") == {("uce", "10 at once", "acc_e")}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda r: r.protocol["sampler"].update(steps=2), "the sampler has steps = 2, the paper 100"),
        (lambda r: r.protocol["sampler"].update(size=64), "the sampler has size = 64, the paper 512"),
        (lambda r: r.protocol.update(judges={"resnet50-hf": "microsoft/resnet-50 0123"}), "--judge resnet50,"),
        (lambda r: setattr(r, "scores", r.scores.replace("an image of a tench", "a fish")), "its prompts are not"),
        (
            lambda r: setattr(r, "scores", r.scores.query("concept == 'tench' and not erased")),
            "images of all the paper's concepts",
        ),
    ],
)
def test_another_protocol_is_not_comparable_and_says_why(tmp_path, change, reason):
    checked(tmp_path, run := imagenette())
    for each in run:
        change(each)
    with pytest.raises(NotComparable, match=reason):
        checked(tmp_path, run)
    assert not (tmp_path / "check.md").exists()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda r: r.provenance["options"].update(lam=0.1), "the method has lam = 0.1, the paper 0.5"),
        (lambda r: r.provenance.update(source="my.py:erase 0123"), "no published figure"),
        (lambda r: setattr(r, "scores", r.scores.assign(kept=True)), "told to keep"),
    ],
)
def test_a_method_that_is_not_the_papers_is_skipped(tmp_path, change, reason):
    run = imagenette(uce=RATES["none"])
    change(run[1])
    findings = checked(tmp_path, run)
    assert findings.attrs["exit_code"] == 0 and reason in findings.query("method == 'uce'").note.item()


@pytest.mark.parametrize("broken", [0, 1])
def test_missing_scores_are_never_a_pass(tmp_path, broken):
    run = imagenette()
    run[broken].scores.loc[run[broken].scores.case == 0, "scored"] = False
    findings = checked(tmp_path, run)
    assert findings.attrs["exit_code"] == 3 and "uce" not in {key[0] for key in found(findings, "agrees")}


def test_coco_is_compared_by_variant_and_only_with_the_papers_captions(tmp_path):
    run = [coco("none", 0.3132), coco("esd", 0.3081, variant="x"), coco("uce", 0.29)]
    findings = checked(tmp_path, run)
    assert findings.dropna().set_index("method")[["finding", "published"]].T.to_dict("list") == {
        "none": ["agrees", 0.3132],
        "esd": ["agrees", 0.3081],
        "uce": ["disagrees", 0.3126],
    }
    assert "--judge lpips" in findings.note.iloc[-1]
    for each in run:
        each.provenance["prompt_files"] = ["0" * 64]
    with pytest.raises(NotComparable, match="none for mine"):
        checked(tmp_path, run)


@pytest.mark.parametrize(
    ("suite", "reason"), [("sandbox", "none for sandbox; run imagenette"), ("nudity", "NudeNet 2")]
)
def test_other_suites_have_no_figures(tmp_path, suite, reason):
    with pytest.raises(NotComparable, match=reason):
        checked(tmp_path, [record(name, suite=suite) for name in ("none", "uce")])
    eraselab.leaderboard(tmp_path)
    assert "published" not in (tmp_path / "leaderboard.md").read_text()


def test_a_folder_named_published_comes_first_if_it_holds_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run = save(Path("run"), *imagenette())
    Path("published").mkdir()
    assert "agrees" in set(eraselab.check(run, Path("published")).finding)
    assert len(eraselab.leaderboard(run, "published")) == 2
    save(Path("published"), *imagenette())
    assert {"unchanged"} <= set(eraselab.check(run, Path("published")).finding) <= {"unchanged", "incomplete"}


def test_figures_stand_beside_the_ranking_and_never_in_it(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    run = imagenette()
    run[1].method = "<b>[red]x|y"
    board = eraselab.leaderboard(save(tmp_path, *run), show=True)
    terminal, markdown, html = (
        capsys.readouterr().out,
        *((tmp_path / n).read_text() for n in ("leaderboard.md", "report.html")),
    )
    for text in (terminal, markdown, html):
        assert "79.8" in text.partition("ublished figures")[2] and "second-hand" in text
    assert max(map(len, terminal.splitlines()[:-1])) <= 80 and "…" not in terminal
    assert "<b>[red]" not in html and r"| &lt;b&gt;\[red\]x\|y | mean of 10 | acc_e | 2.6 |" in markdown
    assert set(board.method) == {"none", "<b>[red]x|y"}
    assert "ublished" not in (tmp_path / "leaderboard.csv").read_text() + (tmp_path / "leaderboard.tex").read_text()


def test_a_shortened_run_shows_the_figures_without_a_verdict(tmp_path):
    run = imagenette(targets=["tench"])
    for each in run:
        each.protocol["sampler"]["steps"] = 2
    table = rebuild(read_folder(save(tmp_path, *run)), tmp_path).sections[0].published
    assert [(row[3], row[5]) for row in table.rows] == [("78.4", "not compared"), ("78.2", "not compared")]
    assert table.notes == ["Not compared (none): the sampler has steps = 2, the paper 100."]


def test_the_command_gives_its_exit_code_without_torch(tmp_path):
    save(tmp_path, *imagenette(uce=RATES["none"]))
    script = """
import atexit, sys
import eraselab.cli
eraselab.leaderboard(sys.argv[2])
atexit.register(lambda: print("torch" in sys.modules))
eraselab.cli.main()
"""
    command = [sys.executable, "-c", script, "check", tmp_path, "--against", "published"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[-1]) == (1, "False") and "Failed: 1 in disagreement" in done.stdout
