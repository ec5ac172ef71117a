"""Runs on a part of a baseline, and the baselines that ship."""

from dataclasses import replace

import pytest

import eraselab
from eraselab.errors import BadInput, NotComparable

from ..made_up_runs import record, save

LAYOUT = {"targets": ("cat", "dog"), "prompts": 6, "seeds": 6}


def whole(method, survives=1.0, attack="prompt"):
    made = record(method, survives, attack=attack, **LAYOUT)
    return replace(made, told={"cat": "a", "dog": "b"}, set_scores={"cat": {"fid": 3.0}, "dog": {"fid": 5.0}})


def part(made, query="target == 'cat' and seed < 3", limit=54, **changes):
    """In another order and under other numbers, so that only their content can match the cases."""
    scores = made.scores.query(query).iloc[::-1]
    scores = scores.assign(case=scores.groupby("target").cumcount(), case_number=scores.case_number + 500)
    protocol = made.protocol | {"targets": sorted(set(scores.target)), "cases": query, "limit": limit}
    chosen = {"concepts": ["cat"], "attacks": ["prompt"]}
    return replace(made, **{"scores": scores, "protocol": protocol, "set_scores": {}, "chosen": chosen} | changes)


@pytest.fixture
def baseline(tmp_path):
    rows = [whole(m, rate, attack) for m, rate in (("none", 1), ("uce", 0.4)) for attack in ("prompt", "ledits")]
    return save(tmp_path / "baseline", *rows, pictures=True)


@pytest.mark.parametrize("step", [1, -1])
def test_a_baseline_is_ranked_on_the_runs_subset(baseline, tmp_path, step):
    quick = save(tmp_path / "quick", part(whole("none")), part(whole("mine", 0)))
    board = eraselab.leaderboard(*[quick, baseline][::step], out=tmp_path / "out").set_index("method")
    expected = whole("uce", 0.4).scores.query("target == 'cat' and seed < 3 and erased").found.mean()
    assert board.acc_e["uce"] == pytest.approx(100 * expected, abs=1e-3) and set(board.n) == {54}
    assert list(board.attack) == ["prompt"] * 3 and "fid" not in board
    assert "compared on a subset: 54 of its 168" in board.note["uce"] and "ledits" in board.note["uce"]


def test_a_samples_promise_does_not_pass_to_the_baseline(baseline, tmp_path):
    quick = save(tmp_path / "quick", *(part(whole(method), promise="within 3") for method in ("none", "mine")))
    notes = eraselab.leaderboard(quick, baseline).set_index("method").note
    assert "within 3" in notes["mine"] and "within 3" not in notes["uce"]


def test_a_baseline_is_ranked_under_the_attacks_that_the_runs_have(baseline, tmp_path):
    save(baseline, *(record(method, attack="p4d", targets=("cat", "dog"), others=0) for method in ("none", "uce")))
    one, two = (save(tmp_path / a, whole("none", 1, a), whole("mine", 0, a)) for a in ("prompt", "ledits"))
    assert set(eraselab.leaderboard(one, baseline).attack) == {"prompt"}
    assert "not run under" not in (one / "worst_case.csv").read_text()
    assert set(eraselab.leaderboard(one, two, baseline).attack) == {"prompt", "ledits"}


@pytest.mark.parametrize(
    "spoil",
    [
        lambda r: replace(r, told={"cat": "other candidates"}),
        lambda r: replace(r, scores=r.scores.assign(kept=~r.scores.erased)),
        lambda r: replace(r, scores=r.scores.assign(seed=r.scores.seed + 4)),
        lambda r: replace(r, protocol=r.protocol | {"judges": {"clip": "another"}}),
        lambda r: replace(r, protocol=r.protocol | {"attack": {"name": "prompt", "strength": 2}}),
    ],
)
def test_all_else_must_still_agree(baseline, tmp_path, spoil):
    quick = save(tmp_path / "quick", spoil(part(whole("none"))))
    for verb in (eraselab.leaderboard, eraselab.check):
        with pytest.raises(NotComparable):
            verb(quick, baseline)


def test_check_passes_only_on_a_subset_that_was_asked_for(baseline, tmp_path):
    def checked(name, survives=0.4, **changes):
        rows = [part(whole("none"), **changes), part(whole("uce", survives), **changes)]
        return eraselab.check(save(tmp_path / name, *rows), baseline)

    for _ in range(2):  # the second finds the first's files
        assert checked("asked").attrs["exit_code"] == 0
    assert (tmp_path / "asked/check.md").read_text().startswith("# Passed on a subset")
    assert checked("worse", survives=1).attrs["exit_code"] == 1
    unasked = [{"limit": None}, {"chosen": {"attacks": ["prompt"]}}, {"chosen": {"concepts": ["cat"]}}]
    unasked.append({"chosen": {"concepts": ["cat"], "attacks": ["prompt", "ledits"]}})
    assert [checked(f"shrank{n}", **each).attrs["exit_code"] for n, each in enumerate(unasked)] == [3] * 4


def test_a_suites_name_stands_for_its_shipped_scores_unless_a_folder_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert len(eraselab.plan("sandbox-editing", against="sandbox-editing", concepts="fox", limit=9)) == 9
    assert "uce" in set(eraselab.leaderboard("sandbox-canvas", out="shipped").method)
    with pytest.raises(BadInput, match="--out"):
        eraselab.leaderboard("sandbox-canvas")
    with pytest.raises(BadInput, match="no scores of characters ship .* sandbox-robustness"):
        eraselab.plan(against="characters")
    save(tmp_path / "sandbox-canvas", record("none"), record("mine"))
    assert set(eraselab.leaderboard("sandbox-canvas").method) == {"none", "mine"}
    assert eraselab.check("sandbox-canvas", "sandbox-canvas").attrs["exit_code"] == 0
