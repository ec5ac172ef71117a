"""The report's pictures: failures first, then methods side by side on the same noise. Their number is bounded."""

import base64
import io
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest

from PIL import Image

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings
from eraselab.report import grid
from eraselab.report.failures import Failures, failures
from eraselab.storage.records import KEY, Record

MOST_FAILURES = 500  # pictures for all baselines of a suite together, and as many for the methods with a verdict
MOST_IN_A_ROW = 6  # of one kind of failure
MOST_LISTED = 3  # prompts, of failures without a picture
MOST_GRID_METHODS = 6


@dataclass(frozen=True)
class Example:
    """One image that went wrong."""

    target: str
    prompt: str
    seed: int
    sample: int
    method_seed: int | None  # only where the row pools several
    picture: str  # a data URL, or "" if the record keeps none


@dataclass(frozen=True)
class Sample:
    """One kind of failure in one row, with the few that are shown."""

    failures: Failures
    examples: list[Example]


def samples(suite: Standings, featured: Collection[str], sensitive: bool) -> dict[str, dict[str, list[Sample]]]:
    """By method and attack. A sensitive run has only the counts."""
    rows = [row for rows in suite.attacks.values() for row in rows if row.record.method != UNEDITED]
    kinds = [(row, failures(row)) for row in rows]
    found: dict[str, dict[str, list[Sample]]] = {}
    for is_featured in (True, False):
        group = [(row, own) for row, own in kinds if own and (row.record.method in featured) == is_featured]
        failing = sum(kind.count > 0 for _, own in group for kind in own)
        most = 0 if sensitive else max(1, min(MOST_IN_A_ROW, MOST_FAILURES // max(failing, 1)))
        for row, own in group:
            shown = [Sample(kind, _examples(row, kind, most)) for kind in own]
            found.setdefault(row.record.method, {})[row.record.attack] = shown
    return found


def _examples(row: Row, kind: Failures, most: int) -> list[Example]:
    """Those with a picture, or else a few without. Targets take turns, so that one cannot hide the rest."""
    if not (most and kind.count):
        return []
    index = row.images.plan.index
    pictured: dict[str, list[tuple[Record, int, bytes]]] = {}
    bare: dict[str, list[tuple[Record, int, bytes]]] = {}
    for record, places in kind.places:
        pictures, scores = record.pictures(), record.scores
        numbers = dict(zip(zip(*(scores[key].tolist() for key in KEY), strict=True), scores.index, strict=True))
        for target, case in index[places]:
            png = pictures.get(number := numbers[target, case], b"")
            (pictured if png else bare).setdefault(target, []).append((record, number, png))
    in_turn = filter(None, chain.from_iterable(zip_longest(*(pictured or bare).values())))
    chosen = list(in_turn)[: most if pictured else min(most, MOST_LISTED)]
    return [_example(record, number, png, len(kind.places) > 1) for record, number, png in chosen]


def _example(record: Record, number: int, png: bytes, pooled: bool) -> Example:
    target, prompt, seed, sample = (record.scores.at[number, name] for name in ("target", "prompt", "seed", "sample"))
    picture = data_url(Image.open(io.BytesIO(png))) if png else ""
    return Example(target, prompt, seed, sample, record.seed if pooled else None, picture)


def with_pictures(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.record.path and row.record.path.with_suffix(".zip").exists()]


def shared_strips(rows: Sequence[Row]) -> list[grid.Strip]:
    """Of the first target that has any: the unedited model's pictures, which the other records keep too."""
    rows = with_pictures(rows)
    for target in rows[0].images.plan.targets if rows else ():
        if strips := [strip for strip in grid.strips(rows, target) if UNEDITED in strip.tiles]:
            return strips
    return []


@dataclass(frozen=True)
class SameNoise:
    """A few methods on a few cases of the first target."""

    columns: list[grid.Strip]
    methods: list[str]


def same_noise(rows: Sequence[Row], featured: Collection[str]) -> SameNoise | None:
    pictured = sorted(with_pictures(rows), key=lambda row: row.record.method not in (UNEDITED, *featured))
    if not (columns := grid.varied(shared_strips(pictured[:MOST_GRID_METHODS]), erased=3, others=3)):
        return None
    return SameNoise(columns, grid.pictured_methods(rows, columns))


def data_url(image: Image.Image) -> str:
    image, file = image.convert("RGB"), io.BytesIO()
    image.thumbnail((grid.SIDE, grid.SIDE))
    image.save(file, "jpeg", quality=85, subsampling=0)  # WebP is a little smaller, and far slower
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
