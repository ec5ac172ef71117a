"""A real local Ray with two CPU workers."""

import ipaddress

import pandas as pd
import psutil

import eraselab
from eraselab.cluster import RayWorkers

DIES_ONCE = """
import os, pathlib, signal

def erase(pipe, concepts):
    if not (mark := pathlib.Path(__file__).with_suffix(".died")).exists():
        mark.touch()
        os.kill(os.getpid(), signal.SIGKILL)
    pipe.unet.conv_out.weight.data *= 0.99
    return pipe
"""


def test_two_workers_score_as_one_and_a_killed_workers_task_is_redone(small, tmp_path, monkeypatch):
    (tmp_path / "dies.py").write_text(DIES_ONCE)
    commands, addresses, result = [], [], RayWorkers._result

    def look_around(self, reference):
        for process in psutil.Process().children(recursive=True) if not commands else ():
            commands.append(" ".join(process.cmdline()))
            addresses.extend(end.ip for link in process.net_connections() for end in (link.laddr, link.raddr) if end)
        return result(self, reference)

    monkeypatch.setattr(RayWorkers, "_result", look_around)
    options = {"methods": ["uce", f"{tmp_path}/dies.py:erase"], "attacks": ["prompt", "inpaint"], "device": "cpu"}
    two = eraselab.run(small, out=tmp_path / "two", workers=2, **options)
    assert (tmp_path / "dies.died").exists() and set(two["status"]) == {"ok"}
    pd.testing.assert_frame_equal(two, eraselab.run(small, out=tmp_path / "one", **options), atol=1e-3)
    assert addresses and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in addresses)
    assert not any("dashboard/dashboard.py" in command for command in commands)
