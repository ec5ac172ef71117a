"""A real local Ray with two CPU workers."""

import ipaddress
import os
from functools import partial
from unittest.mock import patch

import pandas as pd
import psutil
import pytest
import ray

import eraselab
from eraselab.planning.workload import Workload
from eraselab.runner.cluster import RayWorkers, ray_workers
from eraselab.runner.worker import Setup
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite

DIES_ONCE = """
import os, pathlib, signal

class Judge:
    identity, needs_reference = "dies once", False

    def __init__(self, device):
        pass

    def score(self, pictures):
        if not (mark := pathlib.Path(__file__).with_suffix(".died")).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return [{} for _ in pictures]

def erase(pipe, concepts):
    pipe.unet.conv_out.weight.data *= 0.99
    return pipe
"""


@pytest.mark.slow
def test_two_workers_score_as_one_and_a_killed_workers_task_is_redone(small, tmp_path, monkeypatch):
    (tmp_path / "dies.py").write_text(DIES_ONCE)
    commands, addresses, result = [], [], RayWorkers._result

    def look_around(self, future):
        for process in psutil.Process().children(recursive=True) if not commands else ():
            commands.append(" ".join(process.cmdline()))
            addresses.extend(end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end)
        return result(self, future)

    monkeypatch.setattr(RayWorkers, "_result", look_around)
    monkeypatch.setattr("eraselab.runner.staffing.local_workers", partial(ray_workers, address=None))
    options = {"methods": ["uce", f"{tmp_path}/dies.py:erase"], "attacks": ["prompt", "inpaint"], "device": "cpu"}
    options["judges"] = ["sandbox", f"{tmp_path}/dies.py:Judge"]
    two = eraselab.run(small, out=tmp_path / "two", workers=2, **options)
    assert (tmp_path / "dies.died").exists() and set(two["status"]) == {"ok"}
    pd.testing.assert_frame_equal(two, eraselab.run(small, out=tmp_path / "one", **options), atol=1e-3)
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any("dashboard/dashboard.py" in command for command in commands)


@pytest.mark.slow
def test_each_gpu_has_one_actor_and_every_actor_hears_of_the_whole_run(small):
    job = Job(load_suite(small))

    def look(worker):
        return os.getpid(), os.environ["CUDA_VISIBLE_DEVICES"], worker.workload.size

    # Two cards that Ray only believes in, and more workers than that asked for.
    with patch.object(ray, "init", partial(ray.init, num_gpus=2)), ray_workers(Setup(job), 3, None) as workers:
        workers.begin(Workload(job, job.targets, 64, references=False))
        seen = set(workers.map(look, [()] * 6))
    assert workers.count == len(seen) == 2 and {facts[1:] for facts in seen} == {("0", 8), ("1", 8)}
