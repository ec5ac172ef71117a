"""Workers on one machine: when there are several, who gets which task, and how they end."""

import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future

import pandas as pd
import psutil
import pytest
import torch

import eraselab
from eraselab.planning.workload import Workload
from eraselab.runner import staffing
from eraselab.runner.pool import Pool
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite

MINE = """
import os, pathlib, time

def erase(pipe, concepts, wait: bool = False):
    print("erasing", concepts[0])
    if wait:
        pathlib.Path(__file__).with_suffix(".pid").write_text(str(os.getpid()))
        time.sleep(600)
    pipe.unet.conv_out.weight.data *= 0.99
    return pipe
"""


@pytest.fixture
def one_process():
    """In this file the product decides."""


class Noting(Pool):
    """Every task is done at once."""

    def __init__(self, job, count, out):
        super().__init__(Setup(job, out), count)
        self.given = []

    def begin(self, workload): ...

    def _submit(self, worker, task):
        assert all(other.is_done for other in task.after)
        self.given.append((worker, task))
        (future := Future()).set_result(task.arguments)
        return future

    def _result(self, future):
        return future.result()


@pytest.mark.parametrize(
    ("cores", "gigabytes", "wanted", "expected"),
    [
        (2, 16, {}, 2),  # one trains ESD while the other draws
        (1, 16, {"methods": ["esd", "ace"]}, 1),
        (8, 64, {"methods": ["esd"], "seeds": [0, 1, 2]}, 4),
        (8, 64, {"methods": ["esd:lr=1e-3|1e-4"], "concepts": list(load_suite("sandbox").concepts[:9])}, 8),
        (8, 7, {"methods": ["esd"], "seeds": list(range(9))}, 2),
        (8, 64, {"methods": ["uce", "time", "sld"]}, 1),
        (8, 64, {"methods": ["uce", "time"], "attacks": ["concept-inversion"]}, 2),
        (8, 64, {"methods": ["esd:steps=2", "ace:steps=2,gamma_images=1,neighbours=1"]}, 1),
    ],
)
def test_a_cpu_gets_as_many_processes_as_pay(monkeypatch, cores, gigabytes, wanted, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(staffing, "free_memory", lambda device: gigabytes * 1e9)
    assert staffing.processes_that_pay(Setup(Job(load_suite("sandbox"), **wanted))) == expected


@pytest.mark.parametrize("count", [2, 3, 16])
def test_every_model_is_evaluated_once_and_the_longest_edit_starts_first(tmp_path, count):
    job = Job(load_suite("sandbox"), methods=["uce", "esd", "esd:steps=900"], concepts=["fox", "bus"])
    pool = Noting(job, count, tmp_path)
    found = [(model.method.label, model.target.name) for model in pool.evaluate(job.methods, job.targets)]
    assert sorted(found) == sorted((method.label, target.name) for method in job.methods for target in job.targets)
    assert next(t.arguments[0].label for _, t in pool.given if t.arguments[0].label != "none") == "esd:steps=900"


def test_a_worker_keeps_to_one_target_and_seed_and_results_come_in_order(tmp_path):
    job = Job(load_suite("sandbox"), methods=["esd:lr=1e-3|1e-4|1e-5"], concepts=["fox", "bus"], seeds=[0, 1])
    tasks = [(method, target) for target in job.targets for method in job.methods[1:]]
    pool = Noting(job, 2, tmp_path)
    assert list(pool.map(Worker.evaluate, tasks)) == tasks
    assert len({(worker, task.arguments[0].seed, task.arguments[1].name) for worker, task in pool.given}) == 4


@pytest.mark.slow
def test_two_processes_score_as_one_with_a_function_that_they_cannot_import(small, tmp_path, capsys):
    def mine(pipe, concepts):
        print("erasing", concepts[0])
        pipe.unet.conv_out.weight.data *= 0.99
        return pipe

    options = {"methods": ["uce", "spm:steps=2", mine], "attacks": ["prompt", "inpaint"], "device": "cpu"}
    two = eraselab.run(small, out=tmp_path / "two", workers=2, **options)
    printed = capsys.readouterr()
    assert set(two["status"]) == {"ok"} and "erasing fox" in printed.out and "as do 1 more" in printed.err
    pd.testing.assert_frame_equal(two, eraselab.run(small, out=tmp_path / "one", workers=1, **options), atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["interrupt", "a worker dies"])
def test_a_broken_run_keeps_finished_rows_and_leaves_no_process(small, tmp_path, how):
    (tmp_path / "mine.py").write_text(MINE)
    methods = ["-m", "mine.py:erase:wait=true", "-m", "uce"]
    command = [sys.executable, "-m", "eraselab", "run", small, *methods, "--workers", "2", "--device", "cpu"]
    run = psutil.Popen([*command, "--out", "out"], cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    record, pid = tmp_path / "out/scores/small/prompt/uce.parquet", tmp_path / "mine.pid"
    while run.poll() is None and not (record.exists() and pid.exists() and pid.read_text()):
        time.sleep(0.1)
    started = run.children(recursive=True)
    if how == "interrupt":
        run.send_signal(signal.SIGINT)
    else:
        for worker in (p for p in started if p.ppid() != run.pid and p.pid != int(pid.read_text())):
            os.kill(worker.pid, signal.SIGKILL)
    errors = run.communicate(timeout=60)[1]
    assert run.returncode == (130 if how == "interrupt" else 3) and "Traceback" not in errors
    assert ("a worker died" in errors) == (how != "interrupt") and record.exists()
    assert all(p.status() == psutil.STATUS_ZOMBIE for p in psutil.wait_procs(started, timeout=3)[1])


def test_a_word_is_not_learnt_again_for_each_part_of_a_models_images(small, tmp_path, drawn):
    job = Job(load_suite(small), attacks=["concept-inversion"])
    worker = Worker(Setup(job, tmp_path))
    worker.begin(Workload(job, job.targets, worker.host.size, references=False))
    worker.store_scores(job.methods[1], job.targets[0], 0, 2)
    assert not drawn
