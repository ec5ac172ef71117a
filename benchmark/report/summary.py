"""A suite's standings as one compact Markdown table, such as the README shows."""

from pathlib import Path

from eraselab.metrics.measure import PLAIN_ATTACK, Row
from eraselab.metrics.ranking import Standings, standings
from eraselab.report.markup import markdown_table, markdown_text
from eraselab.report.tables import cell, rank_text
from eraselab.storage.merging import merge, read_folder


def standings_in(folder: Path) -> list[Standings]:
    return standings(list(merge(read_folder(folder)).values()))


def compact_tables(folder: Path) -> str:
    return "\n\n".join(map(compact_table, standings_in(folder)))


def compact_table(suite: Standings) -> str:
    """The worst case with its tier and interval; each threat model's, with its tier in brackets; and retention."""
    threats = [{row.record.method: row for row in rows} for rows in suite.threats.values()]
    plain = {row.record.method: row for row in suite.attacks.get(PLAIN_ATTACK, suite.worst)}
    lines = [
        [
            str(row.tier or rank_text(row)),
            markdown_text(method := row.record.method),
            cell(row.metrics.get("score"), 0).text,
            *(_with_tier(rows[method]) for rows in threats),
            cell(plain[method].metrics.get("retention"), 0).value if method in plain else "",
        ]
        for row in suite.worst
    ]
    headings = ["Tier", "Method", "Worst case", *(f"{threat.title()} (tier)" for threat in suite.threats), "Retention"]
    return markdown_table(headings, lines, len(headings) - 2)


def _with_tier(row: Row) -> str:
    score = cell(row.metrics.get("score"), 0).value
    return f"{score} ({row.tier})" if row.tier else score or row.status
