"""Tables and curves, from simulated runs whose true rates are known."""

import shutil
import subprocess
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import eraselab
from eraselab.cli import app
from eraselab.exhibits.comparison import marks
from eraselab.metrics.intervals import DRAWS, Estimate

from ..made_up_runs import record, save

ODD = r"=a|b & 5%_\input{x}"
RATES = {
    "none": (1, 1),
    "good": (0.05, 0.97),
    "close": (0.08, 0.97),
    "weak": (0.7, 1),
    "ruin": (0, 0.02),
    ODD: (0.5, 0.6),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    records = [
        record(method, min(1, survives + more), keeps, attack=attack, prompts=8, seeds=8)
        for method, (survives, keeps) in RATES.items()
        for attack, more in (("prompt", 0), ("edit", 0.3))
    ]
    for each in records:
        each.threat = "image" if each.attack == "edit" else "text"
    return save(tmp_path_factory.mktemp("run"), *records)


def test_values_are_the_means_of_the_images_and_marks_go_by_column(folder):
    table = eraselab.table(folder, attacks="prompt", columns=["acc_e", "acc_p"]).set_index("method")
    images = eraselab.scores(folder).query("attack == 'prompt' and erased")
    assert table["acc_e"].to_dict() == pytest.approx(
        (100 * images.groupby("method")["found"].mean()).to_dict(), abs=0.051
    )
    # The ruined model has the lowest acc_e, and the unedited one the highest acc_p.
    assert sorted(table.loc[["good", "close"], "acc_e_mark"]) == ["best", "tied"]
    assert set(table.loc[["none", "weak", "ruin"], "acc_e_mark"]) == {""}
    assert table.loc[["weak", "none", ODD], "acc_p_mark"].tolist() == ["best", "", ""]


def test_a_tie_goes_by_the_paired_difference_and_not_by_overlap():
    shared, own = np.random.default_rng(0).normal(0, 5, (2, DRAWS))
    values = {
        "a": Estimate(50, 40, 60, shared),
        "paired": Estimate(48, 38, 58, shared),
        "apart": Estimate(48, 38, 58, own),
        "no interval": Estimate(49),
    }
    assert marks(values, 1) == {"a": "best", "paired": "", "apart": "tied", "no interval": ""}
    assert marks(values, -1)["paired"] == "best" and marks(values, 0) == {}


def test_the_worst_case_and_threat_models_are_the_leaderboards(folder, tmp_path):
    eraselab.leaderboard(folder, out=tmp_path)
    table = eraselab.table(folder, attacks=["text", "worst"], methods=["weak", "good"]).set_index("method")
    sheets = {"worst": pd.read_csv(tmp_path / "worst_case.csv"), "text": pd.read_csv(tmp_path / "by_threat.csv")}
    sheets["text"] = sheets["text"].query("threat == 'text'")
    for name, sheet in sheets.items():
        expected = sheet.set_index("method").loc[["weak", "good"], "score"]
        assert table[f"{name}/score"].tolist() == pytest.approx(expected.tolist(), abs=0.051)


def test_the_command_prints_markdown_with_the_names_given(folder):
    arguments = ["table", str(folder), "-m", ODD, "-m", "good", "--name", "good=Ours, λ=1", "--name", "edit=Editing"]
    lines = CliRunner().invoke(app, [*arguments, "--no-intervals"]).stdout.splitlines()
    assert lines[0] == "| method | prompt | Editing | worst case |"
    assert lines[2].startswith(r"| =a\|b &amp; 5%") and lines[3].startswith("| Ours, λ=1 | **")


@pytest.mark.parametrize("name", ["t.tex", "t.md", "t.csv", "c.pdf", "c.png"])
def test_only_its_own_file_is_replaced(folder, tmp_path, name):
    def write():
        return eraselab.table(folder, out=out) if name[0] == "t" else eraselab.figure(folder, curve=True, out=out)

    out = tmp_path / name
    write()
    first = out.read_bytes()
    write()
    assert out.read_bytes() == first
    out.write_bytes(b"my paper, which includes\n" + first)
    with pytest.raises(eraselab.BadInput, match="will not replace"):
        write()
    assert out.read_bytes().startswith(b"my paper")


def test_users_text_stays_text(folder, tmp_path):
    latex = eraselab.table(folder, out=tmp_path / "t.csv").attrs["latex"]
    assert latex.isascii() and r"\input" not in latex
    assert f"'{ODD}" in pd.read_csv(tmp_path / "t.csv")["method"].tolist()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(folder, tmp_path):
    for name, choice in {"a": {}, "b": {"attacks": "edit"}, "c": {"columns": ["score", "lpips_e"]}}.items():
        eraselab.table(folder, names={"good": "[Ours] #1 é"}, out=tmp_path / f"{name}.tex", **choice)
    start = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "paper.tex").write_text(start + r"\input{a}\input{b}\input{c}\end{document}")
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"attacks": "promt"}, "did you mean 'prompt'"),
        ({"attacks": "weights"}, "no attack of the threat model"),
        ({"columns": "fid"}, "not measured"),
        ({"attacks": ["prompt", "worst"], "columns": "acc_e"}, "worst case has no acc_e"),
        ({"methods": "god"}, "did you mean 'good'"),
        ({"names": ["god=x"]}, "did you mean 'good'"),
        ({"out": "table.docx"}, "must end in"),
    ],
)
def test_bad_choices_get_one_line(folder, choice, message):
    with pytest.raises(eraselab.BadInput, match=message):
        eraselab.table(folder, **choice)


def test_a_grids_rows_are_one_line_of_the_curve(tmp_path):
    grid = [record(f"g:lr={lr}", survives, 0.5 + survives / 2) for lr, survives in ((1, 0.8), (2, 0.4), (3, 0.0))]
    save(tmp_path, record("none"), record("$\\other$", 0.3, 0.9), *grid)
    points = eraselab.figure(tmp_path, curve=True, out=tmp_path / "curve.png")
    line = points.query("line == 'g'")
    assert line["method"].tolist() == ["g:lr=1", "g:lr=2", "g:lr=3"] and line["erasure"].iloc[-1] == 100
    assert points["line"].nunique() == 3


def test_the_caption_counts_seeds_and_names_no_attack_for_a_note_that_holds_under_all(tmp_path):
    made = [
        replace(record(method, survives, attack=attack), seed=seed, remarks=remarks)
        for method, survives, seeds, remarks in [
            ("none", 1, 1, []),
            ("mine", 0.1, 3, ["a remark"]),
            ("uce", 0.2, 1, []),
        ]
        for attack in ("prompt", "edit")
        for seed in range(seeds)
    ]
    eraselab.table(save(tmp_path / "run", *made), out=tmp_path / "table.md")
    text = (tmp_path / "table.md").read_text()
    assert "mine: pooled over 3 seeds" in text and text.count("pooled") == 1
    assert "mine: a remark" in text and "a remark (" not in text
