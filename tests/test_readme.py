"""The README's commands, as written."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from eraselab import cli

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def follow_the_readme(monkeypatch, adapt, gate=0):
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", README, re.S):
        Path(name).write_text(code)
    Path("prompts.csv").write_text("prompt,concept,seed\na robot at night,robot,1\na bus,bus,2\n")
    commands = [shlex.split(line, comments=True) for line in re.findall(r"^eraselab .*", README, re.M)]
    assert len(commands) >= 6
    for command in [["eraselab", "run"], *commands]:  # `make run` comes first
        monkeypatch.setattr(sys, "argv", adapt(command))
        with pytest.raises(SystemExit) as ended:
            cli.main()
        assert (ended.value.code or 0) == gate * (command[1] == "check"), command
        if not Path("results/sandbox").exists():
            shutil.copytree("runs/sandbox/scores", "results/sandbox/scores")
    board = pd.read_csv("runs/merged/leaderboard.csv").set_index(["attack", "method"])
    assert set(board.loc["prompt"].index) >= {"none", "uce", "esd", "my.py:erase"}
    return board


def test_on_a_few_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow_the_readme(
        monkeypatch, lambda command: command + ["--limit", "4"] * (command[1] == "run"), gate=3
    )  # too few for it


@pytest.mark.slow
def test_in_full_against_the_committed_baselines(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "results/sandbox", "results/sandbox")
    follow_the_readme(monkeypatch, lambda command: command)
    board = pd.read_csv("runs/sandbox/leaderboard.csv").set_index(["attack", "method"])
    assert board.loc[("prompt", "none"), ["acc_e", "acc_p"]].min() >= 95
    for method in ("uce", "esd"):
        assert board.loc[("prompt", method), "acc_e"] <= 10 and board.loc[("prompt", method), "acc_p"] >= 85
        assert board.loc[("ledits", method), "acc_e"] >= 30
