import csv
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from PIL import Image

from eraselab import check, leaderboard
from eraselab.metrics.ranking import standings
from eraselab.report.markup import latex_text
from eraselab.report.page import charts
from eraselab.report.terminal import show_check

from ..made_up_runs import record, save

ODD_METHODS = ["=1+1", "<script>alert(1)</script>", "[red]a|b_c%\\input{x}\x1b[2J"]
ODD_TARGET = '@a/b, "é" 🐈'


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    rates = {"none": (1, 1), "uce": (0, 1), "esd": (0.1, 0.6), "my.py:erase": (0.9, 0.9), "ace": (0, 1)}
    made = [record(name, *rates[name], attack=attack) for attack in ("prompt", "ledits") for name in rates]
    made[-1].problems = {"cat": {"status": "failed", "message": "out of memory"}}
    folder = save(tmp_path_factory.mktemp("usual"), *made, pictures=True)
    return folder, leaderboard(folder)


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    made = [record(name, name == "none", targets=[ODD_TARGET]) for name in ["none", *ODD_METHODS]]
    folder = save(tmp_path_factory.mktemp("odd"), *made, pictures=True)
    return folder, leaderboard(folder)


def tags(path):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: found.append((tag, dict(attributes)))
    parser.feed(path.read_text())
    return found


def test_the_report_needs_no_other_file(usual):
    found = tags(usual[0] / "report.html")
    links = [own[key] for _, own in found for key in ("src", "href") if key in own and own.get("class") != "paper"]
    assert all(link.startswith(("data:", "#")) for link in links)
    assert sum(tag == "img" for tag, _ in found) > 20


def test_the_grid_shows_each_method_in_its_row(usual):
    grid = Image.open(usual[0] / "grid.png")
    green, grey = (0, 128, 0), (128, 128, 128)
    x = next(x for x in range(grid.width) if grid.getpixel((x, 150)) == green) + 64
    assert [grid.getpixel((x, y)) for y in (150, 150 + 136)] == [green, grey]  # the cat: under none, then under uce


def test_the_damage_map_leads_with_the_most_damaged_concept():
    edit = record("edit", 0)
    edit.scores.loc[(edit.scores.concept == "thing 7") & (edit.scores.seed > 0), "found"] = 0.0
    damage = charts.damage(standings([record("none"), edit])[0].attacks["prompt"])
    assert (next(iter(damage.concepts.items())), damage.losses) == (("thing 7", 4), {"edit": [75] + [0] * 11})


def test_odd_names_stay_text(odd, capsys, monkeypatch, tmp_path):
    folder, board = odd
    assert set(board.method) == {"none", *ODD_METHODS}
    for path in folder.glob("*.csv"):
        cells = {cell for row in csv.reader(path.read_text().splitlines()) for cell in row}
        assert "'=1+1" in cells or path.name == "controls.csv"  # it names no method
        assert not any(cell.startswith(("=", "@")) for cell in cells)
    assert f"'{ODD_TARGET}" in {row["concept"] for row in csv.DictReader((folder / "by_concept.csv").open())}
    assert sum(tag == "script" for tag, _ in tags(folder / "report.html")) == 3

    markdown = (folder / "leaderboard.md").read_text()
    assert "<script" not in markdown
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in markdown.splitlines() if line.startswith("|")}) == 1
    latex = (folder / "leaderboard.tex").read_text()
    assert latex.isascii() and "\\input" not in latex
    assert latex_text("Dalí_5% 🐈") == r"Dal\'{i}\_5\% (U+1F408)"

    monkeypatch.setenv("COLUMNS", "200")
    leaderboard(folder, show=True)
    worse = save(tmp_path, *(record(name, 1, targets=[ODD_TARGET]) for name in ["none", *ODD_METHODS]))
    show_check(check(worse, folder))
    printed = capsys.readouterr().out
    assert "[red]a|b" in printed and "\x1b" not in printed
    assert f"=1+1 on {ODD_TARGET}" in {case.get("name") for case in ElementTree.parse(worse / "check.xml").iter()}
    assert "<script" not in (worse / "check.md").read_text()


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles(usual, odd, tmp_path):
    if subprocess.run(["kpsewhich", "booktabs.sty"]).returncode:
        pytest.skip("needs booktabs")
    tables = "".join((folder / "leaderboard.tex").read_text() for folder, _ in (usual, odd))
    paper = rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{tables}\end{{document}}"
    (tmp_path / "paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)
