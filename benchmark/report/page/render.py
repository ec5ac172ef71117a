"""Gathers what the page shows, and fills in its templates."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, FileSystemBytecodeCache, PackageLoader, StrictUndefined

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings
from eraselab.report import grid, overview, sheets
from eraselab.report.failures import survivals
from eraselab.report.page import about, charts, pictures
from eraselab.report.page.library import vega
from eraselab.report.page.pairs import pairs
from eraselab.report.published.table import PublishedTable
from eraselab.report.tables import TIES, Table, cell, rank_text
from eraselab.report.verdict import Verdict
from eraselab.utils.files import slug
from eraselab.utils.names import listing


@dataclass(frozen=True)
class Section:
    """All that is shown of one suite."""

    suite: Standings
    mine: Collection[str]
    tables: list[Table]
    verdicts: list[Verdict]
    unranked: list[str]  # why some methods have no verdict
    published: PublishedTable | None


def page(sections: Sequence[Section], sensitive: bool) -> str:
    """If any row is `sensitive`, the page has no picture and no prompt."""
    templates = Environment(
        loader=PackageLoader("eraselab.report.page"),
        bytecode_cache=FileSystemBytecodeCache(),  # compiling the templates takes longer than filling them in
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"data_url": pictures.data_url, "slug": slug, "listing": listing, "as_text": about.as_text}
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    shared: dict[str, Any] = {
        "about": about, "cell": cell, "charts": charts, "overview": overview, "rank_text": rank_text,
        "survivals": survivals, "ties": TIES, "legend": grid.LEGEND, "unedited": UNEDITED, "sensitive": sensitive,
    }  # fmt: skip
    templates.globals |= shared
    columns = {c.heading: c for s in sections for table in s.tables for c in table.headline + table.more}
    return templates.get_template("report.html.j2").render(
        suites=[_suite(section, sensitive) for section in sections], columns=columns.values(), vega=vega()
    )


def _suite(section: Section, sensitive: bool) -> dict[str, Any]:
    suite, featured = section.suite, [verdict.method for verdict in section.verdicts]
    rows, targets = sheets.all_rows([suite]), overview.targets_of(suite)
    methods: dict[str, list[Row]] = {row.record.method: [] for row in overview.ranking(suite)}
    for row in rows:
        methods[row.record.method].append(row)
    return vars(section) | {
        "name": suite.suite,
        "id": slug(suite.suite),
        "model": rows[0].record.model,
        "targets": targets,
        "images": sum(row.n for row in rows),
        "methods": methods,
        "featured": featured,
        "failures": pictures.samples(suite, featured, sensitive),
        "grids": {} if sensitive else {a: pictures.same_noise(own, featured) for a, own in suite.attacks.items()},
        "uncounted": {t: [a for a in suite.attacks if t not in suite.counts_on.get(a, ())] for t in targets},
        "pairs": pairs(suite, section.tables),
    }
