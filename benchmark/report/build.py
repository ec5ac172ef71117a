"""`eraselab leaderboard`: merge runs, and rebuild every table and the report from their stored scores."""

from collections.abc import Collection
from pathlib import Path

import pandas as pd

from eraselab.errors import BadInput
from eraselab.metrics.ranking import standings
from eraselab.report import markup, sheets
from eraselab.report.sources import merge, read_folder
from eraselab.report.tables import tables


def leaderboard(*folders: str | Path, out: str | Path | None = None, mine: Collection[str] = ()) -> pd.DataFrame:
    """Rank the methods of all `folders` together, and write the results to `out`, by default the first folder."""
    if not folders:
        raise BadInput("name at least one folder of scores")
    out = Path(folders[0] if out is None else out)
    runs = [read_folder(Path(folder)) for folder in folders]
    suites = standings(list(merge([record for run in runs for record in run]).values()))
    board = sheets.board(suites)
    sheets.write_csv(board, out / "leaderboard.csv")
    sheets.write_csv(sheets.by_concept(suites), out / "by_concept.csv")
    sheets.write_csv(sheets.worst_case(suites), out / "worst_case.csv")
    sheets.write_csv(sheets.costs(suites), out / "costs.csv")
    shown = [t for s in suites for t in tables(s, mine)]
    markup.write_text(out / "leaderboard.md", markup.markdown(shown))
    markup.write_text(out / "leaderboard.tex", markup.latex(shown))
    board.attrs = {"tables": shown, "report": str(out / "report.html")}
    return board
