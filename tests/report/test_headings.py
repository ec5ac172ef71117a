"""A judge's settings stand wherever its numbers do."""

import pandas as pd
import pytest

import eraselab


@pytest.mark.parametrize(
    ("judge", "words", "column", "value"),
    [
        ("nudenet:threshold=0.45", ["NudeNet", "threshold 0.45"], "nudenet_threshold", 0.45),
        ("clip", ["sandbox", "bare cosine"], "clip_model", "sandbox"),
    ],
)
def test_every_table_names_them(small, tmp_path, capsys, monkeypatch, judge, words, column, value):
    monkeypatch.setenv("COLUMNS", "400")
    eraselab.run(small, methods="none", judges=judge, limit=3, out=tmp_path, show=True)
    legend = capsys.readouterr().out.partition("The attack is")[2]
    assert all(word in legend for word in words)
    for name in ("leaderboard.md", "leaderboard.tex", "report.html"):
        assert ", ".join(words) in (tmp_path / name).read_text()
    for name in ("leaderboard.csv", "by_concept.csv"):
        assert pd.read_csv(tmp_path / name)[column].tolist() == [value]
