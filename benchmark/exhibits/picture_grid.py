"""A figure of methods by prompts."""

import re
import textwrap
from collections.abc import Mapping, Sequence
from itertools import groupby

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from eraselab.exhibits.columns import Column
from eraselab.exhibits.shots import Print, Shot
from eraselab.report.markup import printable

STEP = 1.06  # inches from one picture to the next; each is an inch wide
LETTERS, LINE = 19, 0.115  # of a column's heading: in a line, and a line's height in inches
INK, GREY, RED = "#1c2330", "#667085", "#d92d20"
FRAMED = "Red frame: the judge finds the erased concept, or misses another."
STARRED = "* Not the recorded model, or not the picture that was scored."


def picture_grid(
    columns: Sequence[Column], prints: Mapping[Shot, Print], framed: set[Shot], names: Mapping[str, str], caption: str
) -> tuple[Figure, float]:
    """`names` has the rows in order. Also the resolution at which no picture loses a pixel."""
    figure = Figure(figsize=(STEP * len(columns), STEP * len(names)))
    axes = figure.add_axes((0, 0, 1, 1))
    axes.set_axis_off()
    side = 0
    for row, (method, name) in enumerate(names.items()):
        lines = "\n".join(_wrapped(part, 26) for part in re.split(r"[:,](?=[\w-]+=)", name))  # an option each
        axes.text(-0.08, row * STEP + 0.5, lines, ha="right", va="center", size=9, color=INK)
        for at, column in enumerate(columns):
            left, top, shot = at * STEP, row * STEP, column.get(method)
            if shot is None or (pixels := prints[shot].pixels) is None:
                axes.text(left + 0.5, top + 0.5, "no image", ha="center", va="center", size=7, color=GREY)
                continue
            side = max(side, len(pixels))
            axes.imshow(pixels, extent=(left, left + 1, top + 1, top), interpolation="none", aspect="auto")
            colour, width = (RED, 2) if shot in framed else ("#d0d5dd", 0.4)
            axes.add_patch(Rectangle((left, top), 1, 1, fill=False, color=colour, lw=width, clip_on=False))
            if prints[shot].source == "different":
                box = {"facecolor": "white", "edgecolor": INK, "lw": 0.5, "pad": 1.5}
                axes.text(left + 0.06, top + 0.06, "*", va="top", size=9, weight="bold", bbox=box)

    firsts = [next(iter(column.values())) for column in columns]
    headings = list(map(_heading, firsts))
    for at, heading in enumerate(headings):
        axes.text(at * STEP + 0.5, -0.06, heading, ha="center", va="bottom", size=6.5, color=INK)
    rule, at = -0.12 - LINE * max(heading.count("\n") + 1 for heading in headings), 0
    for titles, group in groupby(columns, _titles):
        count = len(list(group))
        left, right, at = at * STEP, (at + count - 1) * STEP + 1, at + count
        axes.plot([left, right], [rule, rule], color=INK, lw=0.6, clip_on=False)
        title = "\n".join(_wrapped(text, 17 * count) for text in titles)
        axes.text((left + right) / 2, rule - 0.04, title, ha="center", va="bottom", size=7.5, color=INK)

    starred = any(made.source == "different" for made in prints.values())
    legend = " ".join(filter(None, [caption, FRAMED if framed else "", STARRED if starred else ""]))
    axes.text(0, STEP * len(names), _wrapped(legend, max(40, 22 * len(columns))), va="top", size=6.5, color=GREY)
    axes.set(xlim=(0, STEP * len(columns)), ylim=(STEP * len(names), 0))
    return figure, max(side, 256)


def _titles(column: Column) -> tuple[str, str]:
    """What neighbouring columns may share."""
    shot, seed = next(iter(column.values())), max(each.record.seed for each in column.values())
    return f"attack: {shot.attack}", f"{shot.target} erased" + (f" with seed {seed}" if seed else "")


def _heading(shot: Shot) -> str:
    case = shot.case
    prompt = _wrapped(f"{case.prompt} + {case.edit}" if case.edit else case.prompt or "(empty prompt)", LETTERS)
    return f"{prompt}\nseed {case.seed}" + (f", no. {case.sample}" if case.sample else "")


def _wrapped(text: str, width: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=12, placeholder=" …")
