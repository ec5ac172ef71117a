"""The oldest libraries that pyproject.toml admits must install together and give the right answers."""

import json
import shutil
import subprocess
import sys
import tempfile
import tomllib
from itertools import chain
from pathlib import Path

import pandas as pd
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv"]


def lower_bounds():
    """Each dependency's lowest version, extras included, or None if it has none."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needs = map(Requirement, chain(project["dependencies"], *project["optional-dependencies"].values()))
    return {
        canonicalize_name(need.name): max(
            (Version(limit.version) for limit in need.specifier if limit.operator in (">=", "==", "~=")), default=None
        )
        for need in needs
        if need.name != project["name"]
    }


@pytest.fixture
def lowest(tmp_path, monkeypatch):
    """A new environment with the project and the lowest versions that its bounds allow."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    # Building in the checkout would leave files there, and put those of earlier builds into the wheel.
    source, leftovers = tmp_path / "source", shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    shutil.copytree(ROOT, source, symlinks=True, ignore=leftovers)
    with tempfile.TemporaryDirectory() as folder:  # several GB, and pytest would keep tmp_path
        subprocess.run([*UV, "venv", "--python", sys.executable, folder], check=True)
        install = [*UV, "pip", "install", "--python", folder, "--resolution", "lowest-direct"]
        subprocess.run([*install, "--all-extras", "-r", "pyproject.toml", "."], cwd=source, check=True)
        yield Path(folder)


def test_every_dependency_has_a_lower_bound():
    assert [name for name, bound in lower_bounds().items() if bound is None] == []


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the oldest libraries lack wheels for later Pythons")
def test_the_default_suite_runs_on_the_lowest_versions(lowest, tmp_path):
    listed = json.loads(subprocess.check_output([*UV, "pip", "list", "--python", lowest, "--format", "json"]))
    installed, bounds = {package["name"]: Version(package["version"]) for package in listed}, lower_bounds()
    # A bound that another library overrules, or that names no release, would go untested.
    assert {name: installed[name] for name in bounds} == bounds

    subprocess.run([lowest / "bin/eraselab", "run"], cwd=tmp_path, check=True)
    board = pd.read_csv(tmp_path / "runs/sandbox/leaderboard.csv").set_index(["attack", "method"]).sort_index()
    assert set(board["status"]) == {"ok"}
    assert board.loc[("prompt", "none"), ["acc_e", "acc_p"]].min() >= 95
    for method in ("uce", "esd"):
        row = board.loc[("prompt", method)]
        assert row["acc_e"] <= 15 and row["acc_p"] >= 85
        assert row["clip_d"] > 0.3 and row["lpips_d"] > 0.15  # the other two judges see the erasure too
