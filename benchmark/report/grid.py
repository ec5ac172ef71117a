"""Same-seed pictures of methods by prompts, for the report and as `grid.png`."""

import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from itertools import groupby
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row
from eraselab.report.markup import printable
from eraselab.report.outputs import SIGNATURE
from eraselab.utils.files import png_text, written_aside

SIDE, GAP, MARGIN = 128, 8, 24  # pixels
INK, GREY, BLANK, RED = "#1c2330", "#667085", "#f2f4f7", "#d92d20"
LEGEND = "Each column has one prompt and seed. Red: the judge still finds the erased concept, or misses another."


@dataclass(frozen=True)
class Tile:
    """One picture in the grid."""

    image: Image.Image
    wrong: bool  # the erased concept is still found, or another one is not


@dataclass(frozen=True)
class Strip:
    """One case under every method."""

    attack: str
    target: str
    erased: bool
    concept: str
    prompt: str
    seed: int
    tiles: dict[str, Tile]

    @property
    def heading(self) -> str:
        return f"{self.attack}: {self.target if self.erased else 'other concepts'}"


def strips(rows: Sequence[Row], target: str) -> list[Strip]:
    """The pictures of one attack and target, with the erased concept first."""
    found: dict[tuple[str, bool, int], Strip] = {}
    for row in rows:
        record = row.record
        for number, png in record.pictures().items():
            if number not in record.scores.index:  # the record was cut to a subset
                continue
            if record.scores.at[number, "target"] != target:
                continue
            case = record.scores.loc[number]
            strip = Strip(record.attack, case.target, bool(case.erased), case.concept, case.prompt, case.seed, {})
            strip = found.setdefault((case.target, not case.erased, case.case), strip)
            image = Image.open(io.BytesIO(png)).convert("RGB")
            image.thumbnail((SIDE, SIDE))
            if case.erased and case.concept not in row.images.plan.shares:
                wrong = case.get("found") == 1 and record.method != UNEDITED
            else:
                wrong = case.get("found") == 0
            strip.tiles[record.method] = Tile(image, wrong)
    return [found[key] for key in sorted(found)]


def varied(candidates: Sequence[Strip], *, erased: int, others: int) -> list[Strip]:
    """So many strips of each kind, without repeating a concept or a prompt until all have been used."""
    chosen: list[Strip] = []
    for kind, count in ((True, erased), (False, others)):
        left = [strip for strip in candidates if strip.erased == kind]
        for _ in range(min(count, len(left))):
            repeats = [sum((s.concept == c.concept) + (s.prompt == c.prompt) for c in chosen) for s in left]
            chosen.append(left.pop(repeats.index(min(repeats))))
    return chosen


def pictured_methods(rows: Sequence[Row], columns: Sequence[Strip]) -> list[str]:
    """The unedited model, then the others from best to worst."""
    names = sorted((row.record.method for row in rows), key=lambda name: name != UNEDITED)
    return [name for name in names if any(name in strip.tiles for strip in columns)]


def overview(attacks: Sequence[Sequence[Strip]]) -> list[Strip]:
    """The first target: its concept and some others under the first attack, and its concept under the next three."""
    first, *later = ([strip for strip in found if strip.target == attacks[0][0].target] for found in attacks)
    columns = varied(first, erased=3 if later else 4, others=3 if later else 6)
    return columns + [strip for found in later[:3] for strip in varied(found, erased=2, others=0)]


def write_grid(columns: Sequence[Strip], methods: Sequence[str], path: Path) -> None:
    # Without importing matplotlib, which is slow, and wanted only for its fonts.
    fonts = Path(str(distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf")))
    bold, small = (
        ImageFont.truetype(fonts / "DejaVuSans-Bold.ttf", 18),
        ImageFont.truetype(fonts / "DejaVuSans.ttf", 14),
    )
    names = [_wrapped(name, 16, 4) for name in methods]
    left = 2 * MARGIN + round(max(bold.getlength(line) for name in names for line in name.split("\n")))
    prompt_lines = max(_wrapped(strip.prompt, 16, 3).count("\n") + 1 for strip in columns)
    top, step = MARGIN + 48 + 16 * prompt_lines, SIDE + GAP
    groups = [(heading, list(group)) for heading, group in groupby(columns, lambda strip: strip.heading)]
    width = max(left + step * len(columns) + MARGIN * len(groups) - GAP, left + MARGIN + small.getlength(LEGEND))
    canvas = Image.new("RGB", (round(width), top + step * len(methods) + 2 * MARGIN), "white")
    draw = ImageDraw.Draw(canvas)
    for i, name in enumerate(names):
        draw.multiline_text((left - MARGIN, top + step * i + SIDE // 2), name, INK, bold, "rm", align="right")
    draw.text((left, canvas.height - 2 * MARGIN + GAP), LEGEND, GREY, small)
    for heading, group in groups:
        span = step * len(group) - GAP
        draw.text((left, MARGIN), _wrapped(heading, span // 10, 1), INK, bold)
        draw.line((left, MARGIN + 28, left + span, MARGIN + 28), INK, 2)
        for strip in group:
            draw.multiline_text(
                (left + SIDE // 2, top - GAP), _wrapped(strip.prompt, 16, 3), GREY, small, "md", 3, "center"
            )
            for i, method in enumerate(methods):
                canvas.paste(_framed(strip.tiles.get(method)), (left, top + step * i))
            left += step
        left += MARGIN
    with written_aside(path) as aside:
        canvas.save(aside, "png", pnginfo=png_text(Software=SIGNATURE))


def _wrapped(text: str, width: int, lines: int) -> str:
    return textwrap.fill(printable(text), width, max_lines=lines, placeholder="…")


def _framed(tile: Tile | None) -> Image.Image:
    if tile is None:
        return Image.new("RGB", (SIDE, SIDE), BLANK)
    image = tile.image.resize((SIDE, SIDE), Image.Resampling.LANCZOS)
    colour, thickness = (RED, 4) if tile.wrong else ("#d0d5dd", 1)
    ImageDraw.Draw(image).rectangle((0, 0, SIDE - 1, SIDE - 1), outline=colour, width=thickness)
    return image
