"""The files that a leaderboard and a check write, and how to tell them from a user's own of the same name."""

import re
from collections.abc import Iterable
from pathlib import Path

from eraselab.errors import BadInput

SIGNATURE = "eraselab"  # in a PNG file's text
BOARD = rb"suite,model,protocol,method,attack,"
LEADERBOARD = {
    "leaderboard.csv": BOARD,
    "by_concept.csv": BOARD,
    "worst_case.csv": BOARD,
    "by_threat.csv": BOARD,
    "by_seed.csv": BOARD,
    "controls.csv": rb"suite,attack,threat,concept,counts,",
    "costs.csv": rb"suite,method,concept,seconds,peak_mb,",
    "leaderboard.md": rb"# Leaderboard\s+Brackets hold 95% intervals",
    "leaderboard.tex": rb"% Needs \\usepackage\{booktabs,graphicx\}",
    "report.html": rb"\s*<!doctype html>.*<title>eraselab: ",
    "grid.png": rb".*tEXtSoftware\0" + SIGNATURE.encode(),
}
CHECK = {
    "check.md": rb"# (Passed|Failed|Regressed|Incomplete)( on a subset)?: ",
    "check.xml": rb'.*<testsuites name="eraselab check"',
}


def require_ours(folder: Path, names: Iterable[str]) -> None:
    """Refuse a folder in which writing these files would replace one that eraselab did not write."""
    if folder.exists() and not folder.is_dir():
        raise BadInput(f"cannot use {folder} as the output folder: it is a file")
    if foreign := [name for name in names if (folder / name).exists() and not is_ours(folder / name)]:
        raise BadInput(
            f"{folder} holds {' and '.join(foreign)}, which eraselab did not write and will not replace; "
            "choose another --out"
        )


def is_ours(path: Path) -> bool:
    if re.match((LEADERBOARD | CHECK)[path.name], _start(path), re.DOTALL):
        return True
    # Version 0.1 did not sign its grid, nor say that it had made the report beside it.
    report = path.with_name("report.html")
    return path.name == "grid.png" and is_ours(report) and b'name="generator"' not in _start(report)


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(400)
