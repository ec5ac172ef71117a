"""A results folder's compact table, and how stable its ranking is: `python tests/studies/ranking.py DIR`."""

import sys
from pathlib import Path
from statistics import fmean

from eraselab.metrics.stability import stability
from eraselab.report.summary import compact_table, standings_in


def summary(taus, what):
    return f"{fmean(taus):.2f} ({min(taus):.2f} to {max(taus):.2f} over {len(taus)} {what})" if taus else "not measured"


if __name__ == "__main__":
    for suite in standings_in(Path(sys.argv[1])):
        print(f"## {suite.suite}\n\n{compact_table(suite)}\n")
        for name, rows in {"all attacks": suite.worst, **suite.threats}.items():
            found = stability(rows)
            print(f"{name}, {found.methods} methods")
            print(f"  Kendall's tau between halves of {found.half} target(s): {summary(found.halves, 'split(s)')}")
            print(f"  between seeds: {summary(found.seeds, 'pair(s)')}")
            print(f"  targets in each set for a tau of 0.7: {found.targets_needed() or 'unknown'}")
