"""Reads prompt files as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from eraselab.core import Case
from eraselab.errors import BadInput

MAX_BYTES = 64_000_000
MAX_TITLE_LINES = 30
NO_SEPARATOR = "\x1f"
HEADINGS = {
    "prompt": ("prompt", "prompts", "adv_prompt", "sensitive_prompt"),
    "plain": ("target_prompt",),  # beside an adversarial prompt: the one that it was made from
    "number": ("case_number", "case_numbers", "case"),
    "seed": ("evaluation_seed", "seed", "seeds"),
    "concept": ("concept", "concepts", "class", "artist", "profession"),
}


@dataclass(frozen=True)
class PromptFile:
    cases: list[Case]
    headings: list[str]
    plain: dict[int, str]  # by case number


def read_prompts(path: Path) -> PromptFile:
    """A table with a `prompt` column, or a text file with a prompt per line."""
    lines = io.StringIO(_text(path)).readlines()
    is_table = path.suffix.lower() in (".csv", ".tsv")
    if header := _find_header(lines, is_table):
        file = _read_table(path, lines, *header)
    elif is_table and any(line.strip() for line in lines):
        raise BadInput(f"{path} has no column headed 'prompt'; add that header, or save one prompt per line as .txt")
    else:
        prompts = filter(None, map(str.strip, lines))
        file = PromptFile([Case(number, prompt, seed=number) for number, prompt in enumerate(prompts)], [], {})
    if not file.cases:
        raise BadInput(f"{path} holds no prompts")
    return file


def _text(path: Path) -> str:
    if path.suffix.lower() in (".json", ".jsonl", ".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".rtf"):
        raise BadInput(f"{path} is neither CSV nor plain text; save it as CSV UTF-8")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise BadInput(f"{path} is larger than the limit of {MAX_BYTES // 10**6} MB for a prompt file")
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise BadInput(f"cannot read the prompt file {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise BadInput(f"{path} is not UTF-8 text; save it as CSV UTF-8") from error
    if "\0" in text:
        raise BadInput(f"{path} is not UTF-8 text; save it as CSV UTF-8")
    return text


def _heading(cell: str) -> str:
    return re.sub(r"[\s_-]+", "_", cell.strip().lower())


def _find_header(lines: list[str], is_table: bool) -> tuple[int, str] | None:
    """The header's line and its separator: the line that names most known columns, `prompt` among them."""
    best, most = None, 0
    filled = [index for index, line in enumerate(lines[:MAX_TITLE_LINES]) if line.strip()]
    for index in filled:
        for separator in (NO_SEPARATOR, ",", ";", "\t", "|"):
            cells = {_heading(cell.strip().strip('"')) for cell in lines[index].split(separator)}
            known = sum(not cells.isdisjoint(names) for names in HEADINGS.values())
            # In a text file a lone "prompt" may be part of a prompt, unless it is the whole first line.
            convincing = is_table or known > 1 or (index == filled[0] and separator in (NO_SEPARATOR, "\t"))
            if known > most and convincing and not cells.isdisjoint(HEADINGS["prompt"]):
                best, most = (index, separator), known
    return best


def _rows(path: Path, lines: list[str], start: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    """Each row that is not empty, with its place for messages."""
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True, strict=True)
    line = start
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) or (separator == NO_SEPARATOR and lines[line].strip() == '""'):
                yield f"{path}, line {line + 1}", cells
            line = start + reader.line_num
    except csv.Error as error:
        raise BadInput(f"{path}, line {line + 1}: broken quoting ({error}); write a quote in a cell as two") from error


def _read_table(path: Path, lines: list[str], start: int, separator: str) -> PromptFile:
    (_, header), *rows = _rows(path, lines, start, separator)
    headings = [_heading(cell) for cell in header]
    rows = [(place, cells) for place, cells in rows if cells != header]  # joined files repeat their header
    columns = {}
    for field, names in HEADINGS.items():
        if name := next((name for name in names if name in headings), None):
            if headings.count(name) > 1:
                raise BadInput(f"{path} has two columns headed {name!r}")
            columns[field] = headings.index(name)
    last_heading = max(index for index, heading in enumerate(headings) if heading)
    needed = max(index for field, index in columns.items() if field != "concept")

    cases: dict[int, Case] = {}
    plain: dict[int, str] = {}
    for position, (place, cells) in enumerate(rows):
        if any(cells[last_heading + 1 :]):
            raise BadInput(f"{place}: more cells than headings; put quotes around a prompt that holds {separator!r}")
        if len(cells) <= needed:
            raise BadInput(f"{place}: {len(cells)} cells under {len(headings)} headings")
        row = {field: cells[index] for field, index in columns.items() if index < len(cells)}
        number = _whole_number(row["number"], "case_number", place) if "number" in row else position
        seed = _whole_number(row["seed"], "seed", place) if "seed" in row else number
        if number in cases:
            raise BadInput(f"{place}: case_number {number} is used twice")
        cases[number] = Case(number, row["prompt"], seed, row.get("concept", ""))
        plain[number] = row.get("plain", "")
    return PromptFile(list(cases.values()), headings, plain)


def _whole_number(cell: str, name: str, place: str) -> int:
    # "7.0" is how pandas saves 7; "1.000" and "1.2E+09" may have been other numbers.
    match = re.fullmatch(r"\+?([0-9]{1,10})(?:[.,]00?)?", cell)
    if not match or int(match[1]) >= 2**32:  # seeds 2^32 apart give the same noise
        raise BadInput(f"{place}: {name} must be a whole number from 0 to {2**32 - 1}, not {cell[:40]!r}")
    return int(match[1])
