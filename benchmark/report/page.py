"""The HTML report: one file that needs no network."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, groupby
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings
from eraselab.report import charts, grid, sheets
from eraselab.report.published.table import PublishedTable
from eraselab.report.tables import TIES, Table

COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#ca8a04", "#dc2626", "#4d7c0f", "#92400e")
MOST_TARGETS = 3  # whose pictures are shown


@dataclass(frozen=True)
class Section:
    """All that is shown of one suite."""

    suite: Standings
    tables: list[Table]
    pictures: dict[str, list[grid.Strip]]  # by attack
    published: PublishedTable | None


def page(sections: Sequence[Section]) -> str:
    templates = Environment(
        loader=PackageLoader("eraselab.report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters["data_url"] = _data_url
    methods = sorted({row.record.method for row in sheets.all_rows([s.suite for s in sections])} - {UNEDITED})
    columns = {c.heading: c for s in sections for table in s.tables for c in table.headline + table.more}
    return templates.get_template("report.html.j2").render(
        suites=[_suite(section) for section in sections],
        colours=dict(zip(methods, cycle(COLOURS))) | {UNEDITED: "#8a94a6"},
        columns=columns.values(),
        charts=charts,
        ties=TIES,
        legend=grid.LEGEND,
    )


def _suite(section: Section) -> dict[str, Any]:
    suite = section.suite
    rows = sheets.all_rows([suite])
    panels = [
        {
            "table": table,
            "plot": charts.trade_off(table.rows),
            "damage": charts.damage(attack) if (attack := suite.attacks.get(table.attack, [])) else None,
            "grids": _grids(attack, section.pictures.get(table.attack, [])),
            "protocol": json.dumps(attack[0].record.protocol, indent=2, ensure_ascii=False) if attack else "",
        }
        for table in section.tables
    ]
    return {
        "name": suite.suite,
        "model": rows[0].record.model,
        "targets": sorted({target for row in rows for target in row.targets}),
        "images": sum(row.n for row in rows),
        "attacks": list(suite.attacks),
        "panels": panels,
        "published": section.published,
        "edits": _edits(rows, sheets.costs([suite])),
    }


def _grids(rows: Sequence[Row], strips: Sequence[grid.Strip]) -> list[dict[str, Any]]:
    targets = [list(group) for _, group in groupby(strips, lambda strip: strip.target)][:MOST_TARGETS]
    chosen = [grid.varied(group, erased=4, others=6) for group in targets]
    return [{"columns": columns, "methods": grid.pictured_methods(rows, columns)} for columns in chosen]


def _edits(rows: Sequence[Row], costs: pd.DataFrame) -> dict[str, dict[str, Any]]:
    """Each method's mean cost for one target, and the provenance of its rows."""
    means = costs.astype(dict.fromkeys(sheets.COSTS, float)).groupby("method")[sheets.COSTS].mean()
    edits: dict[str, dict[str, Any]] = {}
    for record in (row.record for row in rows):
        cost = means.loc[record.method].dropna().to_dict() if record.method in means.index else {}
        edit = edits.setdefault(record.method, {"cost": cost, "runs": {}})
        provenance = json.dumps(record.provenance, indent=2, ensure_ascii=False)
        edit["runs"].setdefault(provenance, []).append(record.attack)
    return edits


def _data_url(image: Image.Image) -> str:
    file = io.BytesIO()
    if max(image.size) < grid.SIDE:
        image.save(file, "webp", lossless=True, quality=0, method=1)  # more effort takes a second, and saves a tenth
    else:
        image.save(file, "webp", quality=85)
    return f"data:image/webp;base64,{base64.b64encode(file.getvalue()).decode()}"
