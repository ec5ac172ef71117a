"""The findings of `check` as sentences, Markdown and JUnit XML."""

from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from eraselab.report.markup import markdown_list, markdown_table, markdown_text, printable, write_text
from eraselab.report.published.figures import SECOND_HAND
from eraselab.utils.files import written_aside

KINDS = ["regression", "disagrees", "incomplete", "improvement", "uncertain", "agrees", "skipped", "unchanged"]
EXIT_CODES = {"regression": 1, "disagrees": 1, "incomplete": 3}
JUNIT_TAGS = {"regression": "failure", "disagrees": "failure", "incomplete": "error", "skipped": "skipped"}
UNCERTAIN = "Uncertain changes are past the tolerance, but not shown to be beyond noise; they do not fail the check."
BRACKETS = "Brackets hold the published values that this run would agree with."


def summary(table: pd.DataFrame) -> str:
    outcome = {0: "Passed", 1: "Failed" if "published" in table else "Regressed", 3: "Incomplete"}[
        table.attrs["exit_code"]
    ]
    outcome += " on a subset" if table.attrs["subset"] else ""
    counts = table.finding.value_counts()
    words = {"regression": "worse", "improvement": "better", "agrees": "in agreement", "disagrees": "in disagreement"}
    return f"{outcome}: " + ", ".join(f"{counts[kind]} {words.get(kind, kind)}" for kind in KINDS if kind in counts)


def notable(table: pd.DataFrame) -> list[Any]:
    return list(table[table.finding != "unchanged"].itertuples())


def what_moved(finding: Any) -> str:
    if finding.note:
        return f"{finding.metric} {finding.note}".strip()
    digits = int(finding.digits)
    noise = "noise unknown" if pd.isna(finding.p) else f"p = {finding.p:.2g}" if finding.p > 1e-6 else "p < 1e-6"
    return (
        f"{finding.metric} {finding.before:.{digits}f} to {finding.after:.{digits}f} "
        f"(tolerance {finding.tolerance:g}, {noise})"
    )


def remarks(table: pd.DataFrame) -> list[str]:
    if "published" in table:
        return [BRACKETS] + ([SECOND_HAND] if table.second_hand.any() else [])
    return [UNCERTAIN] if (table.finding == "uncertain").any() else []


def provenance(table: pd.DataFrame) -> list[str]:
    return [
        f"{path}: {before} to {after}" + (f" ({methods})" if methods else "")
        for path, before, after, methods in table.attrs["provenance"]
    ]


def remove(out: Path) -> None:
    for name in ("check.md", "check.xml") if out.is_dir() else ():
        (out / name).unlink(missing_ok=True)


def write(table: pd.DataFrame, out: Path) -> None:
    write_text(out / "check.md", _markdown(table))
    with written_aside(out / "check.xml") as aside:
        _junit(table).write(aside, encoding="utf-8", xml_declaration=True)


def _markdown(table: pd.DataFrame) -> str:
    folder, against = map(markdown_text, table.attrs["folders"])
    parts = [f"# {summary(table)}", f"{folder} against {against}."]
    if rows := [[f.finding, f.suite, f.attack, f.method, f.concept, what_moved(f)] for f in notable(table)]:
        headings = [
            "finding",
            "suite",
            "attack",
            "method",
            "concept",
            "figures" if "published" in table else "what moved",
        ]
        parts.append(markdown_table(headings, [list(map(markdown_text, row)) for row in rows]))
    parts += remarks(table)
    if "published" not in table:
        parts += ["## Versions and settings that differ", markdown_list(provenance(table)) or "None."]
    return "\n\n".join(parts) + "\n"


def _junit(table: pd.DataFrame) -> ElementTree.ElementTree:
    """A test case for each method, attack and concept."""
    root = ElementTree.Element("testsuites", name="eraselab check")
    for name, in_suite in table.groupby("suite"):
        suite = ElementTree.SubElement(root, "testsuite", name=printable(name))
        for (attack, method, concept), found in in_suite.groupby(["attack", "method", "concept"]):
            label = printable(f"{method} on {concept}" if concept else method)
            case = ElementTree.SubElement(suite, "testcase", classname=printable(f"{name}.{attack}"), name=label)
            if (worst := found.finding.iloc[0]) in JUNIT_TAGS:
                lines = [printable(what_moved(f)) for f in found[found.finding == worst].itertuples()]
                problem = ElementTree.SubElement(case, JUNIT_TAGS[worst], message="; ".join(lines))
                problem.text = "\n".join(lines + [printable(line) for line in provenance(table)])
        counts = {"tests": "testcase", "failures": "*/failure", "errors": "*/error", "skipped": "*/skipped"}
        suite.attrib |= {key: str(len(suite.findall(path))) for key, path in counts.items()}
    ElementTree.indent(root)
    return ElementTree.ElementTree(root)
