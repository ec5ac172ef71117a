"""What `eraselab speed` reports. No test depends on a real clock."""

import subprocess
from pkgutil import resolve_name

import pytest

import eraselab
from eraselab.errors import BadInput, EraselabError
from eraselab.plugins.spec import AttackSpec
from eraselab.runner.worker import Setup
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.timing import drawing, processes, race, stock, training
from eraselab.timing.parts import PARTS


@pytest.fixture
def now(monkeypatch):
    """The clock, which only the test moves."""
    now = [0.0]
    monkeypatch.setattr(race.time, "perf_counter", lambda: now[0])
    return now


def race_on(suite="sandbox", images=5, full=False, **settings):
    return race.Race(Setup(Job(load_suite(suite)), device="cpu", **settings), images, full)


def test_paces_are_for_an_image_and_stock_gets_its_best_batch(small, monkeypatch, now):
    def draw(cases, seconds):
        now[0] += seconds * len(cases)
        return [[0]] * len(cases)

    timer = race_on(small, batch_size=4)
    monkeypatch.setattr(timer.worker.host, "generate", lambda edit, cases: draw(cases, 1))
    monkeypatch.setattr(stock, "generate", lambda pipe, sampler, cases, size: draw(cases, 2 + abs(size - 32)))
    laps = [(lap.seconds, lap.stock_seconds, lap.stock) for lap in drawing.generation(timer)]
    assert laps == [(1, 2, "float32, batch 32"), (1, 2, "float32, batch 32"), (1, 33, "float32, batch 1")]


def test_every_part_exists_and_a_wrong_one_is_refused():
    assert all(callable(resolve_name(f"eraselab.timing.{place}")) for place in PARTS.values())
    with pytest.raises(BadInput, match="whole-run"):
        eraselab.speed("whole-rum")


def test_work_is_cut_to_a_tenth_unless_the_race_is_full():
    attack = AttackSpec.parse("p4d:steps=61,tokens=3")
    assert race_on().shortened(attack, attack.label) == "p4d:steps=7,tokens=3"
    assert race_on(full=True).shortened(attack, attack.label) == attack.label


def test_a_repeat_uses_its_runs_folder_and_both_sides_get_the_same_options(monkeypatch, now):
    lines = []

    def start(line, **options):
        now[0] += 1 if line in lines else 50 if "eraselab.timing.stock_run" in line else 10
        lines.append(line)
        return subprocess.CompletedProcess(line, 0)

    timer = race_on(compile=False)
    monkeypatch.setattr(subprocess, "run", start)
    assert [(lap.seconds, lap.stock_seconds) for lap in processes.run(timer)] == [(10, 50), (1, 10)] * 2
    assert all(training.esd_grid(timer, ()) in " ".join(line) for line in lines)
    assert {"--no-compile", "--device=cpu", f"--limit={race.LIMIT}"} < set(lines[1])


def test_a_process_that_fails_is_not_timed(tmp_path):
    with pytest.raises(EraselabError, match="code 1: out of luck"):
        processes.Launcher(race_on(), tmp_path, "sandbox").python("-c", "raise SystemExit('out of luck')")


@pytest.mark.slow
def test_both_sides_do_the_same_work(monkeypatch):
    monkeypatch.setattr(race.Race, "stock_batch", 2)
    monkeypatch.setattr(drawing, "EDITS", ["hat", "crown"])
    table = eraselab.speed(["generation", "attacks", "flow", "judges", "whole-generate"], images=2, device="cpu")
    compared = table.dropna(subset="difference")
    assert {feature.split(",")[0] for feature in compared["feature"]} == {
        "generation", "complete", "img2img", "inpaint", "ledits", "ledits-blind", "masactrl", "flowedit", "generate",
        "judge clip", "judge lpips", "judge sandbox",
    }  # fmt: skip
    assert compared["difference"].max() == pytest.approx(0, abs=0.01)


@pytest.mark.slow
def test_the_other_parts_each_give_a_ratio(monkeypatch):
    monkeypatch.setattr(race.Race, "stock_batch", 2)
    monkeypatch.setattr(race, "LIMIT", 2)
    parts = ["suite", "tables", "scripts", "methods", "searches", "sweep", "whole-sweep", "cores"]
    table = eraselab.speed(parts, images=2, methods="esd:steps=10", judges="sandbox", device="cpu")
    assert len(table) > len(parts) and (table["ratio"] > 0).all() and table["stock"].all()
