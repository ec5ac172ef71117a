import hashlib
import subprocess
import sys
from dataclasses import replace

import pandas as pd
import pytest

from eraselab import leaderboard
from eraselab.errors import BadInput, NotComparable

from ..made_up_runs import record, save

STABLE = ["leaderboard.csv", "by_concept.csv", "worst_case.csv", "leaderboard.md", "leaderboard.tex"]
STABLE += ["by_threat.csv", "by_seed.csv", "controls.csv"]
RATES = {"none": (1, 1), "uce": (0.1, 0.95), "esd": (0.2, 0.8), "my.py:erase": (0, 0.9)}


def run(*methods):
    return [record(m, *RATES[m], attack=attack, targets="ab") for m in methods for attack in ("prompt", "ledits")]


def test_the_csv_files_have_the_promised_columns(tmp_path):
    board = leaderboard(save(tmp_path, record("none", drop=["clip"]), record("uce", 0, drop=["clip"])))
    stored = pd.read_csv(tmp_path / "leaderboard.csv")
    assert list(stored)[:7] == ["suite", "model", "protocol", "method", "attack", "status", "n"]
    for name in ["clip_e", "clip_p", "clip_d", "lpips_e", "lpips_p", "lpips_d", "acc_e", "acc_p", "erb"]:
        for column in (name, f"{name}_lo", f"{name}_hi"):
            assert stored[column].isna().all() == name.startswith("clip")
            pd.testing.assert_series_equal(stored[column], board[column])
    assert stored[["method", "n", "rank"]].to_numpy().tolist() == [["uce", 64, 1], ["none", 64, 2]]
    assert pd.read_csv(tmp_path / "by_concept.csv").concept.tolist() == ["cat", "cat"]
    assert pd.read_csv(tmp_path / "costs.csv").seconds.tolist() == [1.5, 1.5]


def test_files_do_not_depend_on_folders_row_order_or_costs(tmp_path):
    leaderboard(save(tmp_path / "whole", *run(*RATES)))
    shuffled = run("none", "my.py:erase")
    for each in shuffled:
        each.scores = each.scores.sample(frac=1, random_state=0)
        each.costs, each.provenance = {}, {"device": "cuda", "model": "toy"}
    mine, theirs = save(tmp_path / "runs/mine", *shuffled), save(tmp_path / "runs/theirs", *run("none", "uce", "esd"))
    for folders in ([mine, theirs], [theirs, mine], [tmp_path / "runs"]):
        leaderboard(*folders, out=tmp_path / "merged")
        for name in STABLE:
            assert (tmp_path / "merged" / name).read_bytes() == (tmp_path / "whole" / name).read_bytes()


def test_intervals_are_the_same_on_every_machine(tmp_path):
    made = [record("none"), record("uce")]
    for step, each in enumerate(made):  # no random numbers, whose streams may change with NumPy
        case = each.scores.case
        each.scores = each.scores.assign(found=1.0 * (case % 7 >= 3 * step), clip=case % 11 / 30, lpips=case % 5 / 9)
    leaderboard(save(tmp_path, *made))
    assert hashlib.sha256((tmp_path / "leaderboard.csv").read_bytes()).hexdigest()[:12] == "6d3ffa7be82f"


def test_adding_a_method_changes_no_other_row(tmp_path):
    before = leaderboard(save(tmp_path, *run("none", "esd")))
    after = leaderboard(save(tmp_path, *run("uce", "my.py:erase")))
    before, after = (
        board.set_index(["method", "attack"]).drop(columns=["rank", "tied", "tier"]) for board in (before, after)
    )
    pd.testing.assert_frame_equal(before, after.loc[before.index], check_exact=True)


def test_the_first_complete_record_of_a_method_wins(tmp_path):
    broken = record("uce", 1)
    broken.scores.loc[0, "scored"] = False
    made = {"broken": broken, "erases": record("uce", 0), "idle": record("uce", 1)}
    broken, erases, idle = (save(tmp_path / name, record("none"), each) for name, each in made.items())
    assert leaderboard(broken, erases, idle).set_index("method").acc_e["uce"] == 0
    assert leaderboard(idle, erases).set_index("method").acc_e["uce"] == 100


def test_mixed_protocols_are_refused_by_field(tmp_path):
    other = record("uce")
    other.protocol["sampler"] = {"steps": 50}
    with pytest.raises(NotComparable, match=r"sampler\.steps is 10 against 50"):
        leaderboard(save(tmp_path / "a", record("none")), save(tmp_path / "b", other))
    other = record("none", attack="ledits")
    other.protocol["weights"] = "w2"
    with pytest.raises(NotComparable, match="^the base model's weights differ"):
        leaderboard(tmp_path / "a", save(tmp_path / "c", other))
    assert not (tmp_path / "a/leaderboard.csv").exists()


def test_bad_folders_are_named(tmp_path):
    with pytest.raises(BadInput, match="holds no scores"):
        leaderboard(tmp_path)
    with pytest.raises(BadInput, match="nowhere is not a folder"):
        leaderboard(tmp_path / "nowhere")
    with pytest.raises(BadInput, match="no scores for the unedited model"):
        leaderboard(save(tmp_path, only := record("uce")))
    only.path.write_bytes(only.path.read_bytes()[:200])
    with pytest.raises(BadInput, match="uce.parquet is damaged"):
        leaderboard(tmp_path)


def test_a_run_in_which_everything_failed_still_gets_its_files(tmp_path):
    made = [record(method, drop=["found", "clip", "lpips"]) for method in ("none", "uce")]
    for each in made:
        each.scores["scored"] = False
        each.problems, each.costs = {"cat": {"status": "failed", "message": "the judge broke"}}, {}
    board = leaderboard(save(tmp_path, *made))
    assert board[["status", "n", "note"]].to_numpy().tolist() == [["failed", 0, "the judge broke"]] * 2
    assert "judge broke" in (tmp_path / "report.html").read_text()


def test_neither_command_imports_torch(tmp_path):
    save(tmp_path, *run("none", "uce"), pictures=True)
    script = """
import sys
import eraselab
from eraselab.report import terminal
eraselab.leaderboard(sys.argv[1], show=True)
terminal.show_check(eraselab.check(sys.argv[1], sys.argv[1]))
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True, capture_output=True)


def test_a_seed_that_erased_in_turn_is_not_pooled_with_one_that_did_not(tmp_path):
    at_once = replace(record("mine", 0), models={"cat": "a"})
    in_turn = replace(at_once, models={"cat": "b"}, seed=1, last_turns={"cat": "cat"})
    board = leaderboard(save(tmp_path, record("none"), at_once, in_turn))
    assert list(board.seeds) == [1, 1, 1]


def test_a_name_that_begins_like_a_built_in_one_counts_as_the_users(tmp_path):
    leaderboard(save(tmp_path, record("none"), record("uce", 0), record("uce (tuned)", 0.8)))
    assert "the best baseline, uce" in (tmp_path / "leaderboard.md").read_text()
