"""A comparison as LaTeX, Markdown and a DataFrame."""

from itertools import groupby
from typing import Any

import pandas as pd

from eraselab.exhibits.comparison import Comparison, Entry
from eraselab.exhibits.destinations import REPLACED
from eraselab.report.markup import (
    latex_heading,
    latex_row,
    latex_table,
    latex_text,
    markdown_list,
    markdown_table,
    markdown_text,
)
from eraselab.utils.files import slug


def markdown(table: Comparison, intervals: bool) -> str:
    def text(entry: Entry) -> str:
        value = {"best": "**{}**", "tied": "*{}*", "": "{}"}[entry.mark].format(entry.cell.value)
        return f"{value} {entry.cell.interval if intervals else ''}".strip() or entry.missing or "-"

    headings = [each.column.title for each in table.series]
    if _is_one_metric(table):
        headings = [each.group for each in table.series]
    elif not _is_one_attack(table):
        headings = [f"{each.group}: {each.column.title}" for each in table.series]
    rows = [
        [markdown_text(name), *(text(each.entries[method]) for each in table.series)]
        for method, name in table.methods.items()
    ]
    body = markdown_table(["method", *map(markdown_text, headings)], rows, len(headings))
    parts = [body, markdown_text(_caption(table, "italic", intervals)), markdown_list(_notes(table))]
    return "\n\n".join(filter(None, parts)) + "\n"


def latex(table: Comparison, intervals: bool) -> str:
    def text(entry: Entry) -> str:
        if not entry.cell.value:
            return latex_text(entry.missing) or "--"
        value = {"best": r"$\mathbf{%s}$", "tied": r"\underline{$%s$}", "": "$%s$"}[entry.mark] % entry.cell.value
        return value + (rf" {{\scriptsize ${entry.cell.interval}$}}" if intervals and entry.cell.interval else "")

    head = [latex_row(["method", *(latex_heading(each.column) for each in table.series)])]
    if _is_one_metric(table):
        head = [latex_row(["method", *(latex_text(each.group) for each in table.series)])]
    elif not _is_one_attack(table):
        spans, rules, first = [""], [], 2
        for _, group in groupby(table.series, lambda each: each.attack):
            own = list(group)
            spans.append(rf"\multicolumn{{{len(own)}}}{{c}}{{{latex_text(own[0].group)}}}")
            rules.append(rf"\cmidrule(lr){{{first}-{first + len(own) - 1}}}")
            first += len(own)
        head = [latex_row(spans), " ".join(rules), *head]
    rows = [
        latex_row([latex_text(name), *(text(each.entries[method]) for each in table.series)])
        for method, name in table.methods.items()
    ]
    caption = " ".join([_caption(table, "underlined", intervals), *(f"{note}." for note in _notes(table))])
    attacks = slug("-".join(dict.fromkeys(each.attack for each in table.series)))
    body = latex_table(caption, f"{slug(table.suite)}:{attacks}", "l" + "r" * len(table.series), head, rows)
    return f"% {REPLACED}\n% It needs \\usepackage{{booktabs,graphicx}}\n{body}\n"


def frame(table: Comparison) -> pd.DataFrame:
    """Numbers are rounded as the other formats show them."""
    lines = []
    for method, name in table.methods.items():
        line: dict[str, Any] = {"suite": table.suite, "method": method, "name": name}
        for each in table.series:
            entry, key = each.entries[method], each.column.name
            key = key if _is_one_attack(table) else f"{each.attack}/{key}"
            figures = {key: entry.cell.value, f"{key}_lo": entry.cell.lo, f"{key}_hi": entry.cell.hi}
            line |= {column: float(text or "nan") for column, text in figures.items()} | {f"{key}_mark": entry.mark}
        lines.append(line | {"note": "; ".join(note for note, methods in table.notes.items() if method in methods)})
    return pd.DataFrame(lines)


def _is_one_attack(table: Comparison) -> bool:
    return len({each.attack for each in table.series}) == 1


def _is_one_metric(table: Comparison) -> bool:
    """Then the attacks alone head the columns, and the caption names the metric."""
    return len(table.series) > 1 and len({each.column.name for each in table.series}) == 1


def _caption(table: Comparison, tied: str, intervals: bool) -> str:
    first, parts = table.series[0], [table.caption]
    if _is_one_attack(table):
        parts.insert(0, f"Results under {first.group}.")
    elif _is_one_metric(table):
        better = {1: "; higher is better", -1: "; lower is better", 0: ""}[first.column.good]
        parts.insert(0, f"Each column is the {first.column.heading} under an attack{better}.")
    if intervals:
        parts.append("Brackets hold 95% intervals.")
    if any(entry.mark for each in table.series for entry in each.entries.values()):
        parts.append(
            f"The best value of a column is bold, and one that is tied with it by a paired 95% interval is {tied}. "
            "The unedited model, controls and destroyed models do not compete."
        )
    return " ".join(parts)


def _notes(table: Comparison) -> list[str]:
    return [f"{', '.join(table.methods[m] for m in methods)}: {note}" for note, methods in table.notes.items()]
