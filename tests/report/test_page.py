import html
import json
import re
import shlex
from dataclasses import replace

import pytest

from eraselab import leaderboard
from eraselab.metrics.ranking import standings
from eraselab.planning.workload import with_failures
from eraselab.report.failures import failures
from eraselab.report.page import charts, pictures
from eraselab.runner.typed import typed
from eraselab.types import Case, Target

from ..made_up_runs import png, record, save

TARGETS = ("cat", "dog")


def made(method, survives=1.0, seed=0, **layout):
    return replace(record(f"{method} {seed}", survives, targets=TARGETS, **layout), method=method, seed=seed)


def page_of(folder):
    """Without the scripts."""
    return (folder / "report.html").read_text().partition("<script>")[0]


def words(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page.partition("<body>")[2])).split())


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Mine has two seeds and pictures, and lets far more dogs through than cats. The baselines have no pictures."""
    folder, mine = tmp_path_factory.mktemp("run"), []
    for attack in ("prompt", "ledits"):
        save(folder, made("none", attack=attack), made("uce", 0.1, attack=attack))
        save(folder, replace(made("retrained", 0.05, attack=attack), never_saw=list(TARGETS)))
        for seed in (0, 1):
            each = replace(made("Ours", 0.1, seed, attack=attack), spec="my.py:erase:name=Ours")
            each.arguments, each.papers = ["my suite.toml", "--limit", "64"], {"method": "https://example.org/ours"}
            if attack == "ledits":
                each.scores.loc[(each.scores.concept == "dog") & (each.scores.seed > 0), "found"] = 1.0
            each.save(folder, {row: png("green") for row in each.scores.index[each.scores.erased]})
            mine.append(each)
    leaderboard(folder)
    return folder, mine


def test_the_verdict_comes_first_and_then_the_failures(run):
    folder, mine = run
    back = sum(int(each.scores.query("erased").found.sum()) for each in mine if each.attack == "ledits")
    text = words(page_of(folder))
    assert text.startswith("eraselab concept erasure report toy Ours ")
    summary = text.partition("The worst case, by what")[0]
    assert f"{back} of 64 images still show the erased concept. A sample of 6 is shown." in summary
    listed = re.findall(r"(\w+ \d) (\w+) erased, seed (\d), method seed (\d)", summary)
    assert len(listed) == 6
    for prompt, target, seed, method_seed in listed:
        (scores,) = (each.scores for each in mine if (each.attack, each.seed) == ("ledits", int(method_seed)))
        case = scores[(scores.prompt == prompt) & (scores.target == target) & (scores.seed == int(seed))]
        assert case.found.tolist() == [1]
    assert "eraselab figure DIR --method uce" in text and "eraselab images DIR --method Ours --failures" in text


def test_a_miss_that_the_unedited_model_shares_is_no_failure():
    none, edit = record("none"), record("edit", 0)
    others = none.scores.index[~none.scores.erased]
    none.scores.loc[others[0], "found"] = edit.scores.loc[others[:3], "found"] = 0.0
    (row,) = (row for row in standings([none, edit])[0].attacks["prompt"] if row.record.method == "edit")
    assert [kind.share for kind in failures(row)] == ["0 of 16", "2 of 48"]


def test_each_target_stands_on_its_own_below_the_control(run):
    folder, mine = run
    back = sum(int(each.scores.query("concept == 'dog'").found.sum()) for each in mine if each.attack == "ledits")
    table = words(page_of(folder)).partition("Target: dog")[2].partition("Two methods")[0]
    assert "ledits control retrained" in table
    assert re.search(rf"Ours [\d.]+ \d+ of 32 [\d.]+ {back} of 32", table)


def test_the_pairs_are_those_of_the_verdict(run):
    page = page_of(run[0])
    pairs = json.loads(re.search(r"data-pairs='([^']*)'", page)[1])
    assert pairs["methods"][:2] == ["uce", "Ours"] and [each["name"] for each in pairs["targets"]] == list(TARGETS)
    gap, lo, hi = pairs["tables"][0]["pairs"]["0 1"][1]
    assert f"(score {-gap:+.1f}, paired 95% interval {-hi:+.1f} to {-lo:+.1f})" in words(page)[:300]


def test_each_row_has_a_line_a_paper_and_a_command(run):
    page = page_of(run[0])
    commands = [shlex.split(html.unescape(text)) for text in re.findall(r"<pre>(eraselab run [^<]*)</pre>", page)]
    mine = ["eraselab", "run", "my suite.toml", "--limit", "64", "--method", "my.py:erase:name=Ours"]
    assert [*mine, "--attack", "ledits", "--seed", "0", "--seed", "1"] in commands
    assert "UCE (Gandikota" in page and "LEDITS++" in page
    assert 'href="https://example.org/ours"' in page and 'href="https://arxiv.org/' in page


def test_a_runs_arguments_hold_no_absolute_path_and_no_object():
    options = {"concepts": "a b", "in_turn": True, "model": "/home/me/sd", "judges": ["clip", object()], "out": "x"}
    assert typed("tuned/best.toml", options | {"columns": {"prompt": "text"}, "limit": None}) == shlex.split(
        "tuned/best.toml --model sd --concept 'a b' --in-turn --judge clip --judge JUDGE --column prompt=text"
    )


def test_the_report_rebuilds_byte_for_byte(run):
    before = (run[0] / "report.html").read_bytes()
    leaderboard(run[0])
    assert (run[0] / "report.html").read_bytes() == before


def test_one_sensitive_row_leaves_only_the_counts(tmp_path):
    leaderboard(save(tmp_path, made("none"), made("uce", 0.5), replace(made("esd"), sensitive=True), pictures=True))
    page = page_of(tmp_path)
    assert "<img" not in page and not re.search(r"(cat|dog) \d", words(page).partition("Methods by targets")[0])
    assert "of 32 images still show" in page and "eraselab images" not in page


def test_the_pictures_do_not_grow_with_the_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(pictures, "MOST_FAILURES", 8)
    records = [record(name, others=2) for name in ("none", "a", "b", "c", "d", "e")]
    for each in records:
        each.save(tmp_path, dict.fromkeys(range(16), png("green")))
    found = pictures.samples(standings(records)[0], ["a"], sensitive=False)
    assert [len(found[name]["prompt"][0].examples) for name in "abcde"] == [6, 2, 2, 2, 2]


def test_a_record_keeps_failures_beside_the_shared_cases():
    cats, dogs = ([Case(i, f"a {name}", i, name) for i in range(20)] for name in ("cat", "dog"))
    shown = with_failures(cats[:4], [*cats[10:], cats[3], *dogs], Target("cat", ("cat",)))
    assert shown == [*cats[:4], *cats[10:13], *dogs[:2]]


def test_the_plot_has_the_pareto_front_and_a_curve_for_a_grid():
    assert charts.pareto_front([(0, 100), (90, 90), (90, 80), (50, 50), (90, 90)]) == [True, True, False, False, True]
    rows = standings([record("none"), record("uce", 0), record("esd:lr=1", 0.5), record("esd:lr=2", 0, 0.5)])[0].worst
    curves = {point["method"]: point["curve"] for point in charts.trade_off(rows, [])}
    assert curves == {"none": None, "uce": None, "esd:lr=1": "esd", "esd:lr=2": "esd"}
