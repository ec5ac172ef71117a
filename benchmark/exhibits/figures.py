"""Makes the two kinds of figure, and writes them as PDF or PNG."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from eraselab.errors import BadInput
from eraselab.exhibits.choosing import Ranking
from eraselab.exhibits.columns import Column
from eraselab.exhibits.destinations import FIGURE
from eraselab.exhibits.image_folder import index_line
from eraselab.exhibits.picture_grid import picture_grid
from eraselab.exhibits.printing import Printer
from eraselab.exhibits.remaking import Given
from eraselab.exhibits.shots import Print, Shot
from eraselab.metrics.images import UNEDITED
from eraselab.utils.files import writing_to, written_aside
from eraselab.utils.names import listing
from eraselab.utils.progress import console

# Users' text stays text, and publishers refuse the Type 3 fonts that are the default.
STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False, "pdf.fonttype": 42, "font.size": 8}


def write_pictures(
    columns: Sequence[Column], names: Mapping[str, str], caption: str, marks: bool, given: Given, path: Path
) -> pd.DataFrame:
    shots = [shot for column in columns for shot in column.values()]
    printer = Printer(shots, given)
    if printer.obstacles:
        raise BadInput(next(iter(printer.obstacles.values())))
    prints = dict(printer.prints())
    framed = {shot for shot, made in prints.items() if marks and _fails(shot, made)}
    with rc_context(STYLE):
        _save(*picture_grid(columns, prints, framed, names, caption), path)
    return pd.DataFrame([index_line(shot, prints[shot], "") for shot in shots]).drop(columns="file")


def _fails(shot: Shot, made: Print) -> bool:
    """A picture that is not the recorded one goes by its own scores."""
    if shot.position is not None and made.source != "different":
        return bool(shot.failure)
    debiased = (shot.record.protocol.get("scoring") or {}).get("shares", ())
    if shot.record.method == UNEDITED or shot.case.concept in debiased:
        return False
    if shot.erased:
        return made.scores.get("found") == 1
    return made.scores.get("intruded") == 1 or bool(shot.case.concept and made.scores.get("found") == 0)


def write_curve(
    ranked: Ranking, methods: Sequence[str], names: Mapping[str, str], intervals: bool, path: Path
) -> pd.DataFrame:
    from eraselab.exhibits.curve import curve, lines_of

    rows = {method: ranked.rows[method] for method in methods}
    plotted = [row for row in rows.values() if {"erasure", "retention"} <= row.metrics.keys()]
    if not plotted:
        raise BadInput(f"no method has both erasure and retention under {ranked.title}")
    if left_out := sorted(rows.keys() - {row.record.method for row in plotted}):
        console.print(f"left out, for want of erasure or retention under {ranked.title}: {listing(left_out)}")
    title = f"{plotted[0].record.suite}: {names.get(ranked.name, ranked.title)}"
    with rc_context(STYLE):
        _save(curve(plotted, title, names, intervals), 300, path)
    points = [
        (row.record.method, line, row.metrics["erasure"].value, row.metrics["retention"].value)
        for line, own in lines_of(plotted).items()
        for row in own
    ]
    return pd.DataFrame(points, columns=["method", "line", "erasure", "retention"])


def _save(figure: Figure, dpi: float, path: Path) -> None:
    kind = path.suffix.lower().removeprefix(".")
    metadata = {"Creator": FIGURE, "CreationDate": None} if kind == "pdf" else {"Software": FIGURE}
    with writing_to(path.parent), written_aside(path) as aside:
        figure.savefig(aside, format=kind, dpi=dpi, metadata=metadata, bbox_inches="tight", pad_inches=0.04)
