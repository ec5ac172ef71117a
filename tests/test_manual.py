"""Every command in the README and the tutorial: shortened by default, and in full in the slow tests.

Stable Diffusion's weights are too large for a test. A command that needs them is planned instead of run, and one that
reads its folder gets a run of the bundled model.
"""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest

from eraselab import cli
from eraselab.report.summary import compact_tables
from eraselab.storage.merging import read_folder
from eraselab.tuning.trials import best, read_trials

ROOT = Path(__file__).parents[1]
REAL_SUITES = ("imagenette", "characters", "tuned-characters/best.toml")
REGRESSION_GATE, PUBLISHED = "check sandbox", "check published"


@pytest.fixture
def follow(tmp_path, monkeypatch):
    """Follows a page in an empty folder, adding some options to each verb. Returns the exit codes of its checks."""
    monkeypatch.chdir(tmp_path)

    def eraselab(*words):
        monkeypatch.setattr(sys, "argv", ["eraselab", *words])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code or 0

    def follow(page, shorter, first=(), stand_in=None):
        text = (ROOT / page).read_text()
        for name, code in re.findall(r"```\w+\n# (\w+\.(?:py|toml))\n(.*?)```", text, re.S):
            Path(name).write_text(code)
        Path("prompts.csv").write_text("prompt,concept,seed\na robot at night,robot,1\na bus,bus,2\n")
        written = re.findall(r"^eraselab (.*)", "".join(re.findall(r"```sh\n(.*?)```", text, re.S)), re.M)
        assert written
        checks = {}
        for line in [*first, *written]:
            verb, *words = shlex.split(line, comments=True)
            if verb in ("run", "tune") and words and words[0] in REAL_SUITES:
                assert eraselab("plan", *planned(verb, words, stand_in)) == 0, line
            elif verb == "check":
                checks[f"check {words[words.index('--against') + 1]}"] = eraselab(verb, *words)
            else:
                assert eraselab(verb, *words, *shorter.get(verb, "").split()) == 0, line
        return checks

    return follow


def planned(verb, words, stand_in):
    """The arguments with which to plan a command on Stable Diffusion. It leaves a stand-in for that command's files."""
    out = Path(words[words.index("--out") + 1] if "--out" in words else f"runs/{words[0]}")
    if verb == "tune":
        out.mkdir()
        (out / "best.toml").write_text(f"extends = '{words[0]}'\nmethods = ['my.py:erase:name=Ours', 'uce', 'esd']")
    else:
        shutil.copytree(stand_in, out)
    if words[0] != "imagenette":
        return words
    Path("imagenette.csv").write_text("prompt,class\nImage of tench,tench\nImage of church,church\n")  # else a download
    return [*words, "--prompts", "imagenette.csv"]


def readme(follow, shorter, make_run="run"):
    checks = follow("README.md", shorter, first=[make_run], stand_in="runs/sandbox")
    board = pd.read_csv("runs/merged/leaderboard.csv").set_index(["attack", "method"])
    assert set(board.loc["prompt"].index) >= {"none", "uce", "esd", "my.py:erase"}
    return checks, board


def tutorial(follow, shorter, first=()):
    follow("docs/tutorial.md", shorter, first, stand_in="runs/ours")
    board = pd.read_csv("runs/ours/leaderboard.csv").set_index(["attack", "method"])
    assert board.loc[("prompt", "Ours"), "seeds"] == 3 and board.loc[("prompt", "uce"), "status"] == "ok"
    assert {"Ours", "UCE"} <= set(re.findall(r"\w+", Path("table.tex").read_text()))
    assert Path("failures.pdf").read_bytes().startswith(b"%PDF")
    failures = pd.read_csv("failures/index.csv")
    assert len(failures) and all(Path("failures", file).exists() for file in failures["file"])
    return pd.read_csv("tuned/trials.csv")


def test_the_readme_on_a_few_images(follow):
    shorter = {"run": "--limit 3", "tune": "--trials 1 -c wolf -a prompt --limit 2"}
    checks, _ = readme(follow, shorter, make_run="run -m uce")  # ESD would train for half a minute
    assert checks == {REGRESSION_GATE: 3, PUBLISHED: 4}  # too few images to tell, and not Stable Diffusion


def test_the_tutorial_on_a_few_images(follow):
    shorter = {"run": "-c fox -a prompt -a ledits --limit 3", "tune": "--trials 2 -c wolf -a prompt --limit 2"}
    # A folder of the baseline's name takes the place of the scores that ship.
    trials = tutorial(follow, shorter, first=["run sandbox-robustness -m uce --out sandbox-robustness"])
    assert len(trials) == 2


@pytest.mark.slow
def test_the_readme_in_full(follow):
    checks, board = readme(follow, {})
    assert checks == {REGRESSION_GATE: 0, PUBLISHED: 4}
    assert board.loc[("prompt", "none"), ["acc_e", "acc_p"]].min() >= 95
    for method in ("uce", "esd"):
        assert board.loc[("prompt", method), "acc_e"] <= 10 and board.loc[("prompt", method), "acc_p"] >= 85
        assert board.loc[("ledits", method), "acc_e"] >= 30


@pytest.mark.slow
def test_the_tutorial_in_full_against_the_shipped_baselines(follow):
    assert len(tutorial(follow, {})) == 10


@pytest.mark.slow
@pytest.mark.parametrize("page", ["quickstart.md", "add-suite.md", "gate.md"])
def test_a_guide(follow, page):
    assert not any(follow(f"docs/{page}", {}).values())


def test_links_to_files_lead_somewhere():
    """`make docs` checks the links to pages, anchors and pictures, but not those to other files."""
    links = [
        page.parent / target
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
        for target in re.findall(r"\]\(([^):#]+)\)", page.read_text())
    ]
    assert links and [link for link in links if not link.exists()] == []


def test_the_readmes_ranking_follows_from_the_committed_scores_and_trials():
    assert compact_tables(ROOT / "results/sandbox-robustness").strip() in (ROOT / "README.md").read_text()
    trials = read_trials(ROOT / "results/tuning")
    for record in read_folder(ROOT / "results/sandbox-robustness"):
        if record.attack == "prompt" and record.method not in ("none", "retrained"):
            own = [trial for trial in trials if trial.method == record.method]
            assert len(own) == 10 and best(own).options.items() <= record.provenance["options"].items()
