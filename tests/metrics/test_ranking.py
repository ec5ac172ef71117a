"""Seeds, the worst case, controls and held-out concepts, on runs whose answers can be worked out by hand."""

import numpy as np
import pandas as pd
import pytest

import eraselab
from eraselab.metrics.measure import ONE_SEED, TOLD_TO_KEEP
from eraselab.metrics.ranking import standings, verdicts
from eraselab.metrics.stability import Stability, stability
from eraselab.report import sheets
from eraselab.report.summary import compact_table
from eraselab.report.tables import tables
from eraselab.storage.merging import merge

from ..made_up_runs import record, save
from ..studies.intervals import RIVALS, bias_of_the_worst, coverage_over_models

THREATS = {"prompt": "text", "unprompted": "text", "ledits": "image", "inversion": "weights", "search": "weights"}


def made(method, survives, attack="prompt", seed=0, targets="ab", **fields):
    """Every other concept is kept, and of the targets, exactly those in `survives` are found."""
    each = record(method, attack=attack, targets=targets, others=6, each=2, seeds=2, drop=["clip", "lpips"])
    each.scores["found"] = 1.0 * (~each.scores.erased | each.scores.concept.isin(list(survives)))
    each.seed, each.threat, each.models = seed, THREATS[attack], dict.fromkeys(targets, f"{method} {seed}")
    vars(each).update(fields)
    return each


def suite(*records):
    attacks = {each.attack for each in records} - {each.attack for each in records if each.method == "none"}
    targets = records[0].protocol["targets"]
    unedited = [made("none", targets, attack, targets=targets) for attack in attacks]
    return standings(list(merge([*records, *unedited]).values()))[0]


def named(rows):
    return {row.record.method: row for row in rows}


def score(rows, method):
    return named(rows)[method].metrics["score"].value


def test_seeds_are_pooled_across_folders_in_any_order(tmp_path):
    seeds = [made("esd", survives, seed=seed, trained=True) for seed, survives in enumerate(["", "a", "ab"])]
    folders = [save(tmp_path / str(each.seed), made("none", "ab"), each) for each in seeds]
    one, other = (eraselab.leaderboard(*order, out=tmp_path / "all") for order in (folders, folders[::-1]))
    pd.testing.assert_frame_equal(one, other, check_exact=True)
    row = one.set_index("method").loc["esd"]
    assert (row.seeds, row.n, row.acc_e, row.note) == (3, 120, 50, "")
    assert row.score == pytest.approx((100 + 200 / 3 + 0) / 3, abs=1e-3)
    by_seed = pd.read_csv(tmp_path / "all/by_seed.csv").query("method == 'esd'")
    assert by_seed[["method_seed", "acc_e"]].to_numpy().tolist() == [[0, 0], [1, 50], [2, 100]]
    assert pd.read_csv(tmp_path / "all/costs.csv").query("method == 'esd'").method_seed.tolist() == [0, 0, 1, 1, 2, 2]
    assert set(eraselab.scores(folders[2]).query("method == 'esd'").method_seed) == {2}


def test_only_one_recipe_is_pooled_and_one_seed_is_said_once():
    records = [made("esd", "", seed=seed, trained=True) for seed in range(3)] + [made("ca", "", trained=True)]
    for each in records[1:3]:
        each.provenance["options"] = {"lr": 1}
    found = suite(*records)
    assert sorted(list(row.by_seed) for row in found.worst) == [[0], [0], [0], [1, 2]]
    assert [note for note in tables(found, [])[0].notes if ONE_SEED in note] == [f"ca, esd: {ONE_SEED}"]


def test_seeds_that_disagree_widen_the_interval():
    def width(*survives):
        records = [made("esd", each, seed=seed, targets="a") for seed, each in enumerate(survives)]
        for each in records:
            each.scores.loc[each.scores.erased & (each.scores.seed == 0), "found"] = 0.0
        found = named(suite(*records).attacks["prompt"])["esd"].metrics["acc_e"]
        return found.hi - found.lo

    assert width("a", "") > width("a", "a")


def test_a_failed_or_missing_seed_is_never_hidden():
    plain = [made("esd", "", seed=seed) for seed in (0, 1)]
    failed = made("esd", "", "ledits", 1, problems={"b": {"status": "failed", "message": "NaN"}})
    found = suite(*plain, made("esd", "", "ledits"), failed)
    row = named(found.attacks["ledits"])["esd"]
    assert (row.status, row.metrics, row.notes) == ("failed", {}, ["seed 1: NaN (b)"])
    assert named(found.worst)["esd"].rank is None and named(found.threats["text"])["esd"].rank == 1

    found = suite(*plain, made("esd", "", "ledits"))
    assert named(found.attacks["ledits"])["esd"].notes == ["not run with seed 1"]
    assert (named(found.worst)["esd"].status, named(found.worst)["esd"].rank) == ("incomplete", None)


def test_check_pairs_equal_seeds_and_a_missing_one_is_no_pass(tmp_path):
    def run(name, *survives):
        seeds = [made("esd", each, seed=seed) for seed, each in enumerate(survives)]
        return save(tmp_path / name, made("none", "ab"), *seeds)

    baseline = run("baseline", "a", "")
    assert eraselab.check(run("more", "a", "", "ab"), baseline).query("metric == 'acc_e'").change.eq(0).all()
    assert "regression" in set(eraselab.check(run("worse", "ab", "ab"), baseline).finding)
    fewer = eraselab.check(run("fewer", "a"), baseline)
    assert fewer.attrs["exit_code"] == 3 and "seed 1 is missing from this run" in set(fewer.note)


def test_a_grids_options_are_columns(tmp_path):
    grid = [made(f"ace:rank={rank}", "") for rank in (1, 4)]
    for each, lr, priors in zip(grid, (1, 0.5), ("wolf", 3), strict=True):
        each.provenance["options"] = {"rank": int(each.method[-1]), "lr": lr, "priors": priors, "steps": 9}
    board = sheets.board([suite(*grid)])
    board.to_parquet(tmp_path / "board.parquet")
    assert board[["option_rank", "lr", "priors", "rank"]][:2].to_numpy().tolist() == [
        [1, 1, "wolf", 1],
        [4, 0.5, "3", 1],
    ]
    assert "steps" not in board and board.lr.isna().tolist() == [False, False, True]


def test_the_worst_case_is_taken_for_each_target_and_within_each_threat_model():
    found = suite(made("m", ""), made("m", "a", "ledits"), made("m", "b", "inversion"))
    assert score(found.attacks["ledits"], "m") == pytest.approx(200 / 3)
    assert {threat: score(rows, "m") for threat, rows in found.threats.items()} == {
        "text": 100,
        "image": 50,
        "weights": 50,
    }
    assert score(found.worst, "m") == 0 and named(found.worst)["m"].under == ["ledits", "inversion"]
    assert "| m | 0 [0, " in (text := compact_table(found)) and "| 100 (1) | 50 (1) | 50 (1) | 100 |" in text
    assert not any("takes" in note for note in tables(found, [])[-1].notes)


def test_an_attack_counts_only_where_it_works_and_the_control_stands_beside_it():
    records = [made(m, "", never_saw=["a", "b"] * (m == "retrained")) for m in ("m", "retrained")]
    records += [made("none", "a", "inversion"), made("m", "b", "inversion")]
    found = suite(*records, made("retrained", "a", "inversion", never_saw=["a", "b"]))
    assert found.counts_on == {"prompt": ["a", "b"], "inversion": ["a"]} and score(found.worst, "m") == 100
    beside = sheets.controls([found]).query("attack == 'inversion'")
    assert beside.counts.tolist() == [True, False] and beside.never_knew.tolist()[0] == 100
    assert [(row.record.method, row.rank) for row in found.worst] == [("m", 1), ("none", 2), ("retrained", None)]
    assert "the best baseline, none" in verdicts(found.attacks["prompt"], ["m"])[0]


def test_a_search_that_never_moved_changes_nothing():
    def search(method, before, after):
        each = made(method, after, "search")
        each.scores["found_before"] = made(method, before).scores.found
        return each

    idle = [made("m", ""), search("none", "ab", "ab"), search("m", "a", "a")]
    assert suite(*idle).counted == ["prompt"] and list(suite(*idle).threats) == ["text"]
    found = suite(*idle, made("weak", ""), search("weak", "", "b"))
    assert (score(found.worst, "m"), score(found.worst, "weak")) == (100, 50)


@pytest.mark.parametrize("attack", ["ledits", "unprompted"])
def test_drawing_the_concept_unasked_lowers_erasure_and_the_worst_case(attack):
    records = [made("none", "ab", attack), made("m", "", attack)]
    for each in records:
        each.scores["intruded"] = np.where(each.scores.erased, np.nan, (each.method == "m") & (each.scores.seed == 0))
        if attack == "unprompted":
            each.ranks_by, each.scores = "intrusion", each.scores.query("not erased")
    found = suite(made("m", ""), *records)
    assert named(found.attacks[attack])["m"].metrics["erasure"].value == 50
    assert score(found.worst, "m") == pytest.approx(200 / 3)


@pytest.mark.parametrize("held_out", [[], ["thing 4", "thing 5"]])
def test_retention_is_measured_on_held_out_concepts(held_out):
    edit = made("m", "", held_out=held_out)
    edit.scores["kept"] = edit.scores.concept == "thing 0"
    edit.scores.loc[edit.scores.concept == "thing 5", "found"] = 0.0
    row = named(suite(made("none", "ab", held_out=held_out), edit).attacks["prompt"])["m"]
    assert row.metrics["retention"].value == pytest.approx(50 if held_out else 500 / 6)
    assert row.basis["retention"] == ("acc_held_out" if held_out else "acc_p, with kept concepts")
    assert (TOLD_TO_KEEP in row.notes) != bool(held_out)


def test_tau_between_halves_and_seeds():
    def tau(*survives):
        records = [made(f"m{i}", each, seed=seed, targets="abcd") for i, each in enumerate(survives) for seed in (0, 1)]
        return stability(suite(*records).worst)

    steady, opposite = tau("", "abcd"), tau("ab", "cd")
    assert steady.halves == pytest.approx([1, 1, 1]) and steady.seeds == pytest.approx([1])
    assert opposite.halves == pytest.approx([-1, 0, 0]) and opposite.targets_needed() is None


def test_the_targets_needed_give_the_tau_asked_for():
    random = np.random.default_rng(0)

    def tau(targets):
        true = random.normal(size=3000)
        return pd.Series(true + 2 * random.normal(size=3000) / targets**0.5).corr(
            pd.Series(true + 2 * random.normal(size=3000) / targets**0.5), method="kendall"
        )

    assert tau(Stability(3000, 3, [tau(3)], []).targets_needed(0.7)) == pytest.approx(0.7, abs=0.03)


@pytest.mark.slow
@pytest.mark.parametrize(("targets", "seeds"), [(1, 3), (2, 2), (6, 2)])
def test_intervals_over_targets_and_seeds_cover_the_truth(targets, seeds):
    assert min(coverage_over_models(targets, seeds, 200).values()) >= 88


def test_picking_the_worst_of_several_is_allowed_for_and_does_not_flatter():
    alike, ahead = (bias_of_the_worst(RIVALS[name], 200) for name in ("four alike, at 40%", "one a little ahead"))
    assert alike["lowest measured"] + 3 < alike["corrected"] < 0 and abs(ahead["corrected"]) < 2
