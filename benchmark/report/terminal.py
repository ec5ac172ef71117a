"""Leaderboards and the gate's findings in the terminal."""

from collections.abc import Sequence

import pandas as pd
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import PLAIN_ATTACK, Row
from eraselab.report import findings as wording
from eraselab.report import overview
from eraselab.report.build import Leaderboard
from eraselab.report.markup import printable
from eraselab.report.page.render import Section
from eraselab.report.published.table import PublishedTable
from eraselab.report.sheets import all_rows
from eraselab.report.tables import cell, rank_text
from eraselab.utils.names import listing

LONGEST_NAME, SHORTEST_HEADING, GAP = 28, 5, 2
FEWEST_METHODS, OTHER_LINES = 12, 14  # a taller terminal shows more methods
MOST_PROBLEMS, MOST_REMARKS, MOST_FINDINGS = 8, 2, 40
COLOURS = {
    "regression": "red", "disagrees": "red", "incomplete": "red", "failed": "red", "improvement": "green",
    "agrees": "green", "uncertain": "yellow",
}  # fmt: skip
Columns = dict[str, list[str]]  # heading: a text for each method


def show(board: Leaderboard) -> None:
    """One screen for each suite. The published figures come first, so that the verdict stays in view."""
    console = Console()
    for section in board.sections:
        if section.published:
            _show_published(console, section.published)
    for section in board.sections:
        _show_suite(console, section)
    console.print(_text(f"Failures, charts, every metric and all notes: {board.report}"), soft_wrap=True)


def _show_suite(console: Console, section: Section) -> None:
    suite, everyone = section.suite, overview.ranking(section.suite)
    rows = _most_telling(section, max(FEWEST_METHODS, console.height - OTHER_LINES))
    labels = {"rank": list(map(rank_text, rows)), "method": [row.record.method for row in rows]}
    widths = [min(_width(*column), LONGEST_NAME) for column in labels.items()]
    room = console.width - sum(widths) - GAP
    columns, legend = (_attacks if len(suite.attacks) > 1 else _metrics)(section, rows, room)

    block = _block(GAP if _fitting(columns, room) == columns else 1)
    for heading, width in zip(labels, widths, strict=True):
        block.add_column(heading, width=width, overflow="fold")
    for heading in columns:
        block.add_column(_text(heading), justify="right", no_wrap=True)
    for row, *texts in zip(rows, *labels.values(), *columns.values(), strict=True):
        block.add_row(*(_text(text, COLOURS.get(text, "bold" if row.rank == 1 else "")) for text in texts))
    console.print()
    about = f"{rows[0].record.model}, erasing {listing(overview.targets_of(suite), 6)}"
    console.print(_text(suite.suite, "bold"), _text(f"({about})", "dim"))
    console.print(block)
    if len(rows) < len(everyone):
        legend.append(f"Lower rows left out: {len(everyone) - len(rows)}.")
    if any(row.tied for row in rows):
        legend.append("= marks a tie.")
    console.print(_text(" ".join([*legend, f"{UNEDITED} is the unedited model."]), "dim"))
    for note in _notes(section):
        console.print(_text(note, "yellow"))
    for verdict in section.verdicts:
        details = f"{verdict.standing} {verdict.evidence}" if verdict is section.verdicts[0] else ""
        console.print(_text(verdict.headline, "bold"), _text(details))
    for reason in section.unranked:
        console.print(_text(reason, "bold"))


def _most_telling(section: Section, count: int) -> list[Row]:
    """The best rows, but first those with a verdict and the references."""
    rows, always = overview.ranking(section.suite), {UNEDITED, *(verdict.method for verdict in section.verdicts)}
    by_need = sorted(rows, key=lambda row: row.record.method not in always and not row.is_control)
    shown = {row.record.method for row in by_need[:count]}
    return [row for row in rows if row.record.method in shown]


def _attacks(section: Section, rows: Sequence[Row], room: int) -> tuple[Columns, list[str]]:
    """Each method's score under each attack. Names that do not fit are cut short, or else become numbers."""
    methods, matrix = [row.record.method for row in rows], overview.by_attack(section.suite)
    plain = matrix.columns.get(PLAIN_ATTACK, overview.by_method(rows))
    front = {
        "worst case": [cell(row.metrics.get("score"), 0).text for row in rows],
        "kept": [cell(plain[m].metrics.get("retention"), 0).value if m in plain else "" for m in methods],
    }
    scores = {attack: [_score(column.get(m)) for m in methods] for attack, column in matrix.columns.items()}
    legend = ["Scores: 100 is all erased and all else kept. kept: retention. [95% interval]."]
    if any("-" in texts for texts in scores.values()):
        legend.append("- marks a row without a score.")
    if len(_fitting(front | scores, room)) == len(front | scores):
        return front | scores, legend
    for width in range(min(max(map(len, scores)), room), SHORTEST_HEADING - 1, -1):
        short = {attack if len(attack) <= width else f"{attack[: width - 1]}.": attack for attack in scores}
        columns = front | {heading: scores[attack] for heading, attack in short.items()}
        if len(_fitting(columns, room, gap=1)) == len(front) + len(scores):  # all fit, and no two are alike
            cut = [attack for heading, attack in short.items() if heading != attack]
            return columns, [*legend, f"In full: {', '.join(cut)}."] if cut else legend
    columns = _fitting(front | {f"#{i}": texts for i, texts in enumerate(scores.values(), 1)}, room, gap=1)
    numbers = [heading for heading in columns if heading not in front]
    legend.append(", ".join(f"{number} {attack}" for number, attack in zip(numbers, scores, strict=False)) + ".")
    if len(numbers) < len(scores):
        legend.append(f"Attacks that do not fit: {len(scores) - len(numbers)}.")
    return columns, legend


def _score(row: Row | None) -> str:
    if row is None:
        return ""
    return cell(row.metrics.get("score"), 0).value or (row.status if row.status in ("failed", "n/a") else "-")


def _metrics(section: Section, rows: Sequence[Row], room: int) -> tuple[Columns, list[str]]:
    """With one attack, there is room for its main metrics."""
    (table,) = section.tables
    cells = {line.method: line.cells for line in table.lines}
    texts = {
        column.title: [
            own.text if column is table.headline[0] else own.value
            for own in (cells[row.record.method][column.name] for row in rows)
        ]
        for column in table.headline
    }
    columns = _fitting(texts, room)
    meanings = [
        f"{c.heading}: {c.meaning}{f' ({c.detail})' if c.detail else ''}." for c in table.headline if c.title in columns
    ]
    return columns, [f"The attack is {table.attack}.", *meanings, "Brackets hold 95% intervals."]


def _notes(section: Section) -> list[str]:
    """Whatever failed, and what is to be known of the methods with a verdict. leaderboard.md has every note."""
    featured = {verdict.method for verdict in section.verdicts}
    problems: dict[str, list[Row]] = {}
    remarks: dict[str, list[Row]] = {}
    for row in all_rows([section.suite]):
        if row.status in ("failed", "incomplete"):
            problems.setdefault(row.notes[0], []).append(row)
        elif row.record.method in featured or row.status == "n/a":
            for note in row.notes:
                remarks.setdefault(note, []).append(row)
    shown = [*list(problems.items())[:MOST_PROBLEMS], *list(remarks.items())[:MOST_REMARKS]]
    return [f"{_whose(rows, len(section.suite.attacks))}: {note}" for note, rows in shown]


def _whose(rows: Sequence[Row], attack_count: int) -> str:
    """The rows' methods, and their attacks unless those are all that the suite has."""
    methods = list(dict.fromkeys(row.record.method for row in rows))
    attacks = list(dict.fromkeys(row.record.attack for row in rows))
    return listing(methods, 4) + (f" under {listing(attacks, 3)}" if len(attacks) < attack_count else "")


def _width(heading: str, texts: Sequence[str]) -> int:
    return max(cell_len(printable(text)) for text in (heading, *texts))


def _fitting(columns: Columns, room: int, gap: int = GAP) -> Columns:
    """The first ones, and at least one."""
    fitting: Columns = {}
    for heading, texts in columns.items():
        room -= _width(heading, texts) + gap
        if room < 0 and fitting:
            break
        fitting[heading] = texts
    return fitting


def show_check(findings: pd.DataFrame) -> None:
    """Print what `check` returned."""
    console = Console()
    notable = wording.notable(findings)
    for found in notable[:MOST_FINDINGS]:
        where = f"{found.method}{f' on {found.concept}' if found.concept else ''} under {found.attack} ({found.suite})"
        kind = _text(f"{found.finding:11}", COLOURS.get(found.finding, "dim"))
        console.print(kind, _text(f"{where}: {wording.what_moved(found)}"), soft_wrap=True)
    if len(notable) > MOST_FINDINGS:
        console.print(_text(f"and {len(notable) - MOST_FINDINGS} more in check.md", "dim"))
    for remark in wording.remarks(findings):
        console.print(_text(remark, "dim"))
    for line in wording.provenance(findings):
        console.print(_text(f"{'differs':11} {line}", "dim"), soft_wrap=True)
    console.print(_text(wording.summary(findings), "bold red" if findings.attrs["exit_code"] else "bold green"))


def _show_published(console: Console, table: PublishedTable) -> None:
    block = _block()
    for heading in table.headings:
        block.add_column(heading, overflow="fold")
    for *labels, measured, finding, source in table.rows:
        figures = Text(measured.replace(" [", "\n["))
        block.add_row(*map(_text, labels), figures, _text(finding, COLOURS.get(finding, "")), _text(source))
    console.print()
    console.print(_text(table.title, "bold"))
    console.print(_text(table.caption, "dim"), block)
    for note in table.notes:
        console.print(_text(note, "yellow"))
    console.print()


def _block(gap: int = GAP) -> RichTable:
    return RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 0, 0, gap - 1))


def _text(text: str, style: str = "") -> Text:
    """Names and messages are users' text, so neither rich nor the terminal may interpret them."""
    return Text(printable(text), style)
