"""Tables as Markdown and LaTeX, with users' text kept as text."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from eraselab.report.published.table import PublishedTable
from eraselab.report.tables import TIES, Cell, Column, Line, Table
from eraselab.utils.files import slug, written_aside

LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "]": "{]}", "*": "{*}",
}  # fmt: skip
ACCENTS = {"\u0300": "`", "\u0301": "'", "\u0302": "^", "\u0303": "~", "\u0308": '"', "\u030c": "v", "\u0327": "c"}


def write_text(path: Path, text: str) -> None:
    with written_aside(path) as aside:
        aside.write_text(text, encoding="utf-8", newline="\n")


def printable(text: str) -> str:
    """On one line, and without the control characters that terminals obey and XML forbids."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ufffe\uffff]", " ", text)


def markdown_text(text: str) -> str:
    escaped = re.sub(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def markdown_list(items: Sequence[str]) -> str:
    return "\n".join(f"- {markdown_text(item)}" for item in items)


def markdown_table(headings: Sequence[str], rows: Sequence[Sequence[str]], numbers: int = 0) -> str:
    """The last `numbers` columns are set to the right."""
    rules = ["---"] * (len(headings) - numbers) + ["---:"] * numbers
    return "\n".join(f"| {' | '.join(row)} |" for row in [headings, rules, *rows])


def markdown(tables: Sequence[Table], published: Sequence[PublishedTable] = ()) -> str:
    parts = ["# Leaderboard", f"Brackets hold 95% intervals. {TIES}"]
    for table in tables:
        columns = table.headline
        headings = [f"{column.title} ({column.detail})" if column.detail else column.title for column in columns]
        rows = [
            [*map(markdown_text, table.labels(line)), *(line.cells[column.name].text for column in columns)]
            for line in table.lines
        ]
        parts += [f"## {markdown_text(table.title)}", markdown_text(table.caption)]
        parts.append(markdown_table([*table.label_headings, *map(markdown_text, headings)], rows, len(columns)))
        parts += [f"**{markdown_text(verdict)}**" for verdict in table.verdicts]
        parts.append(markdown_list(table.notes))
    for beside in published:
        parts += [f"## {markdown_text(beside.title)}", beside.caption]
        parts.append(markdown_table(beside.headings, [list(map(markdown_text, row)) for row in beside.rows]))
        parts.append(markdown_list(beside.notes))
    return "\n\n".join(filter(None, parts)) + "\n"


def latex_text(text: str) -> str:
    """ASCII that any engine sets. A character that pdfLaTeX has no glyph for becomes its code point."""

    def written(char: str) -> str:
        if char.isascii():
            return LATEX.get(char, char)
        letter, marks = (parts := unicodedata.normalize("NFD", char))[0], parts[1:]
        if letter.isascii() and letter.isalpha() and (accent := ACCENTS.get(marks)):
            return f"\\{accent}{{{letter}}}"
        return f"(U+{ord(char):04X})"

    return "".join(map(written, unicodedata.normalize("NFC", printable(text))))


def latex(tables: Sequence[Table]) -> str:
    return "\n\n".join([r"% Needs \usepackage{booktabs,graphicx}", *map(_latex_table, tables)]) + "\n"


def _latex_table(table: Table) -> str:
    columns = table.headline
    details = dict.fromkeys(f"{c.heading.partition('_')[0]}: {c.detail}" for c in columns if c.detail)
    remarks = [
        f"{table.title} ({table.caption})",
        *details,
        "Brackets hold 95% intervals, and = marks a tie",
        *table.notes,
    ]
    heading = [*map(latex_text, table.label_headings), *map(latex_heading, columns)]
    rows = [
        [*map(latex_text, table.labels(line)), *(_latex_cell(line.cells[c.name], line, c) for c in columns)]
        for line in table.lines
    ]
    return latex_table(
        ". ".join(remark.rstrip(".") for remark in remarks) + ".",
        f"{slug(table.suite)}:{slug(table.attack.replace(' ', '-'))}",
        "l" * len(table.label_headings) + "r" * len(columns),
        [latex_row(heading)],
        list(map(latex_row, rows)),
    )


def latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cells) + r" \\"


def latex_table(caption: str, label: str, alignment: str, head: Sequence[str], rows: Sequence[str]) -> str:
    """A float that shrinks to the page's width. The caption is plain text, and the rest is LaTeX."""
    return "\n".join(
        [
            r"\begin{table*}",
            r"\centering",
            rf"\caption{{{latex_text(caption)}}}",
            rf"\label{{tab:{label}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            *head,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}}",
            r"\end{table*}",
        ]
    )


def latex_heading(column: Column) -> str:
    name, _, side = column.heading.partition("_")
    subscript = rf"\textsubscript{{{latex_text(side)}}}" if side else ""
    return latex_text(name) + subscript + {1: r"\,$\uparrow$", -1: r"\,$\downarrow$", 0: ""}[column.good]


def _latex_cell(cell: Cell, line: Line, column: Column) -> str:
    if not cell.value:
        return "--"
    value = rf"\mathbf{{{cell.value}}}" if line.leads and column.name == "score" else cell.value
    return f"${value}$" + (rf" {{\scriptsize ${cell.interval}$}}" if cell.interval else "")
