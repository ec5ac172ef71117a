import math
import tomllib
from dataclasses import replace

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eraselab
from eraselab import BadInput, Range
from eraselab.plugins.spec import MethodSpec, built_in
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite, suite_names
from eraselab.tuning.best import write_best
from eraselab.tuning.development import development_job
from eraselab.tuning.proposals import SPREAD_TRIALS, propose
from eraselab.tuning.search import OpenTrial, check_space, space_of
from eraselab.tuning.trials import Trial, best, read_trials, write_trials

SPACE = {"lr": Range(1e-6, 1e-1, log=True), "rank": Range(1, 5), "kind": ["a", "b"]}


def searched(count, seed, objective=lambda options: 0.0):
    trials = []
    for number in range(1, count + 1):
        options = propose(SPACE, trials, seed)
        score = objective(options)
        trials.append(Trial("=m", number, "complete", score, 0, 0, [score], options, "m", "1e5"))
    return trials


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 2**32 - 1))
def test_the_first_trials_cover_every_fifth_of_a_range(seed):
    options = [trial.options for trial in searched(SPREAD_TRIALS, seed)]
    assert sorted(each["rank"] for each in options) == [1, 2, 3, 4, 5]
    for decade, lr in enumerate(sorted(each["lr"] for each in options), -6):
        assert decade <= math.log10(lr) <= decade + 1


def test_later_trials_close_in_on_the_optimum_and_survive_their_file(tmp_path):
    def miss(options):
        return abs(math.log10(options["lr"]) + 2)

    runs = [searched(15, seed, lambda options: 100 - miss(options)) for seed in range(4)]
    early, late = ([miss(t.options) for trials in runs for t in trials[part]] for part in (slice(5), slice(10, None)))
    assert sum(late) < 0.7 * sum(early)
    write_trials(runs[0], tmp_path)
    assert read_trials(tmp_path) == runs[0] and "\n'=m," in (tmp_path / "trials.csv").read_text()


@pytest.mark.parametrize("name", ["sandbox", "sandbox-robustness", "characters", "styles"])
def test_tuning_sees_nothing_that_the_suite_scores_a_method_by(name):
    real, job = Job(load_suite(name), methods=["esd"]), development_job(load_suite(name), {"methods": "esd"})
    reserved = real.concepts.held_out.union(*(target.concepts for target in real.targets))
    for target in job.targets:
        drawn = {case.concept for attack in job.attacks for case in job.cases(attack, target)}
        told = {*target.keep, *job.concepts.candidates(target)}
        assert drawn > {*target.concepts} and not (drawn | told) & reserved
        assert not (real.concepts.held_out and drawn & told)


def test_every_erasing_method_has_a_space_that_it_accepts():
    for suite in ("sandbox", "characters"):
        erasing = [method.name for method in built_in("method") if method.info.role == "erases"]
        job = Job(load_suite(suite), methods=erasing)
        for method in job.methods[1:]:
            check_space(method, space_of(method, job))
    assert all(set(load_suite(name).space) <= set(erasing) for name in suite_names())


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ("", {"concepts": "fox"}, "scores methods on 'fox'"),
        ("", {"concepts": "Foxes"}, "scores methods on 'fox'"),
        ("", {"concepts": "vixen"}, "scores methods on 'fox'"),
        ("held_out = ['wolf']", {}, "scores methods on 'wolf'"),
        ("tuning.concepts = []", {}, "no development concepts"),
        ("", {"trials": 0}, "from 1 to 1,000"),
        ("", {"methods": "retrained"}, "no option to search"),
        ("", {"methods": "time:lam=1"}, "no option to search"),
        ("", {"methods": "gem"}, "cannot be tuned here"),
        ("", {"attacks": "prior"}, "gives no score"),
        ("space.uce.lamb = [1, 2]", {}, "lamb"),
        ("space.uce.lam = { low = -1.0, high = 1.0 }", {}, "greater than 0"),
        ("space.uce.lam = { low = 2, high = 1 }", {}, "lower one first"),
        ("space.uce.lam = 3", {}, "search lam in a Range"),
        ("space.ucee.lam = [1]", {}, "ucee"),
    ],
)
def test_what_is_refused_leaves_no_folder(suite_file, tmp_path, changes, options, message):
    with pytest.raises(BadInput, match=message):
        eraselab.tune(suite_file(changes), out=tmp_path / "tuned", **options)
    assert not (tmp_path / "tuned").exists()


@pytest.mark.parametrize("name", ["best.toml", "trials.csv"])
def test_a_users_file_is_never_replaced(small, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(BadInput, match="choose another --out"):
        eraselab.tune(small, out=tmp_path)
    assert (tmp_path / name).read_text() == "mine"


def test_it_finds_the_setting_that_erases_resumes_and_writes_a_suite_that_gives_its_objective(suite_file, tmp_path):
    suite = suite_file("tuning = { concepts = ['wolf'], attacks = ['prompt'] }\nspace.time.lam = [1e6, 0.1]")
    eraselab.tune(suite, methods="time", trials=1, out=tmp_path / "twice")
    resumed = eraselab.tune(suite, methods="time", trials=4, out=tmp_path / "twice")
    at_once = eraselab.tune(suite, methods="time", trials=4, out=tmp_path / "once")
    pd.testing.assert_frame_equal(resumed, at_once)
    assert at_once.attrs["best"] == {"time": {"lam": 0.1}} and at_once["objective"].min() == 0
    assert not list(tmp_path.glob("once/store/*/edits/*"))

    tuned = tmp_path / "once/best.toml"
    assert tomllib.loads(tuned.read_text())["method"] == {"time": {"lam": 0.1}}
    with pytest.raises(BadInput, match="another suite or model"):
        eraselab.tune("sandbox", methods="time", out=tmp_path / "once")
    assert load_suite(tuned).name == load_suite(suite).name
    only = {"extends": tuned, "score_only": ["bus"]}
    board = eraselab.run(only, concepts="wolf", out=tmp_path / "run").set_index("method")
    assert board.loc["time", "score"] == pytest.approx(best(read_trials(tmp_path / "once")).objective, abs=0.01)


def test_the_best_suite_keeps_the_names_of_a_grid_and_of_a_dictionary(tmp_path):
    rows = [*MethodSpec.rows("uce:name=G,guide=art|dog,erase_scale=1|2"), *MethodSpec.rows({"Mine": "uce"})]
    trials = [
        replace(OpenTrial.of(row, "s", {"lam": lam}, []).trial, status="complete") for lam, row in enumerate(rows, 1)
    ]
    write_best({"extends": "sandbox"}, trials, {}, tmp_path)
    tuned = Job(load_suite(tmp_path / "best.toml")).methods[1:]
    assert [method.options["lam"] for method in tuned] == [1, 2, 3, 4, 5]
    assert [method.label for method in tuned][::4] == ["G:guide=art;erase_scale=1", "Mine"]


@pytest.mark.slow
def test_a_file_that_changes_during_a_search_adds_no_trial_to_it(tmp_path):
    (file := tmp_path / "my.py").write_text("def erase(pipe, concepts, strength=1): ...")
    method = MethodSpec.parse(str(file))
    assert OpenTrial.of(method, "s", {"strength": 2}, []).method.options == {"strength": 2}
    file.write_text("def erase(pipe, concepts, strength=1): return pipe")
    with pytest.raises(BadInput, match="has changed since tuning began"):
        OpenTrial.of(method, "s", {"strength": 3}, [])


def test_an_unlisted_target_is_held_out_and_keeps_tuning_sensitive(suite_file, tmp_path):
    (tmp_path / "prompts.csv").write_text("prompt\na flame\na flame at night\n")
    suite = load_suite(suite_file("erase = ['nudity']\ngeneration = [{ file = 'prompts.csv' }]"))
    assert Job(suite).sensitive and not Job(suite, concepts=["wolf"]).sensitive
    job = development_job(suite, {"concepts": "wolf"})
    assert job.sensitive and job.concepts.candidates(job.targets[0]) == ["fox", "bus"]
