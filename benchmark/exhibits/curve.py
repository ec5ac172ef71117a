"""The figure of retention against erasure, in which the rows of a grid of options are one line."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import textalloc
from matplotlib import colormaps
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.intervals import Estimate
from eraselab.metrics.measure import Row
from eraselab.plugins.options import parse_options, split_label
from eraselab.report.markup import printable

MARKERS = "os^Dv"
CROWDED = 12  # points, from which the figure is as wide as a page


def lines_of(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """The rows that differ only in their options, by the name that they share, from the least erasure to the most."""
    lines: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: (row.metrics["erasure"].value, -row.metrics["retention"].value)):
        lines.setdefault(split_label(row.record.method)[0], []).append(row)
    return dict(sorted(lines.items()))


def curve(rows: Sequence[Row], title: str, names: Mapping[str, str], intervals: bool) -> Figure:
    figure = Figure(figsize=(7, 5.2) if len(rows) > CROWDED else (4.8, 3.8))
    FigureCanvasAgg(figure)  # labels are measured before they are placed
    axes = figure.add_subplot()
    labels: dict[tuple[float, float, Any], list[str]] = {}  # points in one place and colour share a label
    paths: list[tuple[list[float], list[float]]] = []
    handles, colour_of = {}, dict[object, Any]()
    for name, own in lines_of(rows).items():
        erasure, retention = ([row.metrics[side] for row in own] for side in ("erasure", "retention"))
        x, y = ([each.value for each in side] for side in (erasure, retention))
        is_grid, is_reference = len(own) > 1, name == UNEDITED or own[0].is_control
        # In a crowd, only its colour tells which point a label belongs to. Points in one place share theirs.
        whose = name if is_grid else (round(x[0], 1), round(y[0], 1))
        colour = colour_of.setdefault(whose, colormaps["tab10"](len(colour_of) % 10))
        marker = MARKERS[len(paths) % len(MARKERS)] if is_grid else "o"
        if intervals:
            axes.errorbar(x, y, _reach(retention), _reach(erasure), "none", ecolor=colour, elinewidth=1.5, alpha=0.18)
        (line,) = axes.plot(x, y, marker=marker, ms=4, lw=1.2, color=colour, mfc="white" if is_reference else colour)
        varying, texts = _what_varies(own) if is_grid else ("", [own[0].record.method])
        if is_grid:
            paths.append((x, y))
            handles[line] = printable(f"{names.get(name, name)} ({varying})")
        for row, text, *place in zip(own, texts, x, y, strict=True):
            suffix = " (control)" if row.is_control else " (unedited)" if name == UNEDITED else ""
            key = round(place[0], 1), round(place[1], 1), colour
            labels.setdefault(key, []).append(printable(names.get(row.record.method, text + suffix)))

    bottom = min(axes.get_ylim()[0], 90)
    # Good methods crowd into the upper right corner, so their labels get room beyond it.
    axes.set(xlim=(-4, 122), ylim=(bottom, 100 + (100 - bottom) * 0.14), xticks=range(0, 101, 20))
    axes.spines["bottom"].set_bounds(-4, 100)
    axes.spines["left"].set_bounds(bottom, 100)
    axes.set_yticks([tick for tick in axes.get_yticks() if max(bottom, 0) <= tick <= 100])
    axes.set(xlabel="erasure (%) →", ylabel="retention (%) →")
    axes.set_title(printable(title) + ("; bars are 95% intervals" if intervals else ""), size=8)
    axes.spines[["top", "right"]].set_visible(False)
    if handles:
        axes.legend(handles, handles.values(), loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    xs, ys, colours = map(list, zip(*labels, strict=True))
    texts = ["\n".join(own) for own in labels.values()]
    textalloc.allocate(
        axes, xs, ys, texts, x_scatter=xs, y_scatter=ys,
        x_lines=[x for x, _ in paths] or None, y_lines=[y for _, y in paths] or None,
        textsize=7, textcolor=colours, linecolor=colours, linewidth=0.5, max_distance=0.35, nbr_candidates=800,
        avoid_label_lines_overlap=True,
    )  # fmt: skip
    return figure


def _reach(values: Sequence[Estimate]) -> np.ndarray:
    return np.nan_to_num([[each.value - each.lo for each in values], [each.hi - each.value for each in values]]).clip(0)


def _what_varies(rows: Sequence[Row]) -> tuple[str, list[str]]:
    """The names of the options that differ among the rows, and each row's values of them."""
    options = [parse_options(split_label(row.record.method)[1]) for row in rows]
    given = dict.fromkeys(name for own in options for name in own)
    varying = [name for name in given if len({own.get(name) for own in options}) > 1]
    return ", ".join(varying), [", ".join(own.get(name, "default") for name in varying) for own in options]
