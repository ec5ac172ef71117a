"""Merges runs, and rebuilds every table and the report from their stored scores."""

import re
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pandas as pd

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.own import with_metrics
from eraselab.metrics.ranking import Standings, standings
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.spec import MethodSpec, MetricSpec
from eraselab.report import grid, markup, outputs, sheets
from eraselab.report.page.pictures import shared_strips
from eraselab.report.page.render import Section, page
from eraselab.report.published.comparison import compare
from eraselab.report.published.table import published_table
from eraselab.report.tables import tables
from eraselab.report.verdict import unranked, verdicts_on
from eraselab.storage.history import current_records
from eraselab.storage.merging import merge
from eraselab.storage.records import Record
from eraselab.storage.subsets import on_subsets
from eraselab.utils.files import writing_to

OUR_MARKS = re.compile(r" \((earlier|(seed \d+, )?model \w{6})\)")  # on a name that two models have had
GRID_ATTACKS = 4  # grid.png has no room for more


@dataclass(frozen=True)
class Leaderboard:
    """What `rebuild` wrote."""

    rows: pd.DataFrame  # as in leaderboard.csv
    sections: list[Section]
    report: Path


def rebuild(
    records: list[Record],
    out: Path,
    *,
    metrics: Sequence[MetricSpec] = (),
    mine: Collection[str] | None = None,
    own: Container[Path | None] = (),
) -> Leaderboard:
    """The scores that `out` holds itself come first, so that its tables never contradict them."""
    outputs.require_ours(out, outputs.LEADERBOARD)
    records = with_metrics([*current_records(out), *records], metrics)
    with writing_to(out):
        return _write(records, out, mine, own)


def _write(found: list[Record], out: Path, mine: Collection[str] | None, own: Container[Path | None]) -> Leaderboard:
    records = list(merge(on_subsets(found), own).values())
    if mine is None:
        mine = {record.method for record in records if not _is_baseline(record)}
    suites = standings(records)

    board = sheets.board(suites)
    sheets.write_csv(board, out / "leaderboard.csv")
    sheets.write_csv(sheets.by_concept(suites), out / "by_concept.csv")
    sheets.write_csv(sheets.worst_case(suites), out / "worst_case.csv")
    sheets.write_csv(sheets.by_threat(suites), out / "by_threat.csv")
    sheets.write_csv(sheets.by_seed(suites), out / "by_seed.csv")
    sheets.write_csv(sheets.controls(suites), out / "controls.csv")
    sheets.write_csv(sheets.costs(suites), out / "costs.csv")

    figures = compare(sheets.all_rows(suites))
    mine = set(mine) - {UNEDITED}
    sections = [
        Section(s, mine, tables(s, mine), verdicts_on(s, mine), unranked(s, mine), published_table(s.suite, figures))
        for s in suites
    ]
    published = [section.published for section in sections if section.published]
    every_table = [table for section in sections for table in section.tables]
    markup.write_text(out / "leaderboard.md", markup.markdown(every_table, published))
    markup.write_text(out / "leaderboard.tex", markup.latex(every_table))
    sensitive = any(record.sensitive for record in found)  # then no row's pictures or prompts are shown
    markup.write_text(out / "report.html", page(sections, sensitive))
    _write_grid([] if sensitive else suites, out / "grid.png")
    board.attrs["report"] = str(out / "report.html")
    return Leaderboard(board, sections, out / "report.html")


def _is_baseline(record: Record) -> bool:
    """Whether the row is of one of our methods, and not of weights or images that the user brought."""
    name = OUR_MARKS.sub("", record.method).partition(":")[0]  # a row with a name of its own is the user's
    return name in BUILT_IN["method"] and MethodSpec.parse(name).info.role not in ("loads weights", "reads images")


def _write_grid(suites: Sequence[Standings], path: Path) -> None:
    """Of the first suite that has pictures."""
    for suite in suites:
        if attacks := list(islice(filter(None, map(shared_strips, suite.attacks.values())), GRID_ATTACKS)):
            columns = grid.overview(attacks)
            grid.write_grid(columns, grid.pictured_methods(suite.worst, columns), path)
            return
    path.unlink(missing_ok=True)  # it would show other rows than the tables do
