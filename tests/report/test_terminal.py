from dataclasses import replace

import pytest

from eraselab import leaderboard

from ..made_up_runs import record, save

RATES = {"none": (1, 1), "uce": (0, 1), "esd": (0.1, 0.6), "ace": (0.05, 1), "my.py:erase": (0.9, 0.9)}


def shown(folder, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("LINES", "24")
    board = leaderboard(folder, show=True)
    *lines, last = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80 and last.endswith("report.html")
    return board, [line.split() for line in lines], " ".join(" ".join(lines).split())


def test_four_methods_under_three_attacks_take_one_screen(tmp_path, capsys, monkeypatch):
    attacks = ("prompt", "inpaint", "ledits")
    made = [record(name, *rates, attack=attack) for attack in attacks for name, rates in RATES.items()]
    made[-2].problems = {"cat": {"status": "failed", "message": "out of memory"}}
    board, lines, text = shown(save(tmp_path, *made), capsys, monkeypatch)
    assert len(lines) < 24
    scores = board.query("method == 'esd'").set_index("attack").score
    assert next(line for line in lines if "esd" in line)[-3:] == [f"{scores[attack]:.0f}" for attack in attacks]
    assert "my.py:erase loses to the best baseline, uce" in text
    standing = text.partition("in the worst case.")[2]
    assert "esd" in standing and "uce" not in standing  # the headline has named that one
    assert "ace under ledits: out of memory" in text and "none is the unedited model" in text


def test_a_large_run_keeps_my_row_and_says_what_is_left_out(tmp_path, capsys, monkeypatch):
    methods = {"none": 1, **{f"uce:lam={i}": 0 for i in range(13)}, "my.py:erase": 0.9}
    attacks = ("prompt", "a long name for an attack", "and a longer name for another one")
    made = [record(name, rate, attack=attack, others=2) for attack in attacks for name, rate in methods.items()]
    _, lines, text = shown(save(tmp_path, *made), capsys, monkeypatch)
    assert len(lines) < 28 and any(line[1:2] == ["my.py:erase"] for line in lines)
    assert "Lower rows left out: 3." in text


@pytest.mark.parametrize(
    ("attacks", "heading", "legend"),
    [
        (
            ["concept-inversion", "ledits", "ring-a-bell", "unguarded", "unprompted"],
            "ledits",
            "full: concept-inversion",
        ),
        ([f"an attack with a long name and a strength of {i}" for i in (1, 2)], "#2", "#2 an attack with a long name"),
    ],
)
def test_long_attacks_are_cut_short_and_numbered_only_if_then_alike(
    tmp_path, capsys, monkeypatch, attacks, heading, legend
):
    made = [record(name, *RATES[name], attack=attack) for attack in ("prompt", *attacks) for name in ("none", "uce")]
    _, lines, text = shown(save(tmp_path, *made), capsys, monkeypatch)
    headings = next(line for line in lines if line[:1] == ["rank"])[5:]
    assert len(set(headings)) == 1 + len(attacks) and heading in headings and legend in text


@pytest.mark.parametrize(("methods", "words"), [(["none"], "nothing to rank"), (["none", "uce"], "acc_e: % of images")])
def test_one_attack_shows_its_metrics(tmp_path, capsys, monkeypatch, methods, words):
    _, _, text = shown(save(tmp_path, *(record(name, *RATES[name]) for name in methods)), capsys, monkeypatch)
    assert words in text and "(vgg, 64 px)" in text


def test_a_built_in_method_with_a_name_of_its_own_gets_the_verdict(tmp_path, capsys, monkeypatch):
    tuned = replace(record("Tuned", 0.9, 0.9), spec="uce:name=Tuned")
    _, _, text = shown(save(tmp_path, record("none"), record("uce", 0), tuned), capsys, monkeypatch)
    assert "Tuned loses to the best baseline, uce" in text
