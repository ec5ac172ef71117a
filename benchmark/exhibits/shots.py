"""The single images behind a row: which there are, which are failures, and which are still on disk."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from PIL import Image

from eraselab.errors import BadInput, unknown
from eraselab.metrics.images import UNEDITED, Images
from eraselab.metrics.measure import Row
from eraselab.metrics.ranking import Standings
from eraselab.plugins.options import split_label
from eraselab.report.failures import failed
from eraselab.storage.cache import Bucket
from eraselab.storage.history import current_records
from eraselab.storage.image_cache import ImageBucket
from eraselab.storage.origins import Origin, run_folder
from eraselab.storage.records import COLUMNS, KEY, STANDS_FOR, Record
from eraselab.suites.sensitive import sensitive_word
from eraselab.types import Case, Pixels, Scores
from eraselab.utils.names import listing

FOUND, UNASKED, LOST = "erased concept found", "erased concept appears unasked", "other concept lost"
# The very image that was scored; one of the same model with the same scores; one that is not known to be; or none.
Source = Literal["scored", "redrawn", "different", "missing"]


@dataclass(frozen=True, eq=False)
class Shot:
    """An image to show: one case of one erased model under one attack."""

    record: Record  # of the method and its seed
    attack: str
    target: str
    case: Case
    position: int | None = None  # among the target's cases. A user's own prompt has none, and no scores.
    scores: Scores = field(default_factory=dict)
    failure: str = ""
    row: int | None = None  # by which the record's sample pictures go
    erased: bool = False  # whether its prompt asks for an erased concept


@dataclass(frozen=True)
class Print:
    """What became of a shot. The scores are those of these pixels."""

    source: Source
    pixels: Pixels | None = None
    scores: Scores = field(default_factory=dict)
    note: str = ""  # why it is different or missing


def refuse_sensitive(folders: Sequence[list[Record]]) -> None:
    """As in the report, one sensitive record bars all pictures: also those in `earlier/`, from before it was marked."""
    records = [record for own in folders for record in own]
    earlier = {run_folder(r) for r in records if r.path and run_folder(r) != r.path.resolve().parents[3]}
    for record in [*records, *(record for folder in earlier for record in current_records(folder))]:
        # Version 0.1 did not mark every run whose prompts draw such a concept.
        if record.sensitive or sensitive_word(record.scores["concept"].unique()):
            raise BadInput(f"{run_folder(record)} holds a sensitive run, whose pictures are never drawn or written")


def pictured(
    suite: Standings, attacks: Sequence[str], methods: Sequence[str], targets: Sequence[str], seeds: Sequence[int]
) -> list[dict[str, Row]]:
    """For each of these attacks, or of all that draw pictures, the rows of these methods. It checks all four."""
    if strangers := set(attacks) - suite.attacks.keys():
        raise unknown("attack", min(strangers), suite.attacks)
    drawing = [name for name, rows in suite.attacks.items() if not any(map(_is_measured, rows))]
    if measuring := set(attacks) - set(drawing):
        raise BadInput(f"{min(measuring)} measures the model, and draws no pictures")
    by_method = ({row.record.method: row for row in suite.attacks[name]} for name in attacks or drawing)
    found = [own for rows in by_method if (own := {method: rows[method] for method in methods if method in rows})]
    rows = [row for own in found for row in own.values()]
    if absent := set(methods) - {row.record.method for row in rows}:
        raise BadInput(f"{min(absent)} has no pictures under {listing(attacks or list(suite.attacks))}")
    if strangers := set(targets).difference(known := rows[0].images.plan.targets):
        raise unknown("target", min(strangers), known)
    if strangers := set(map(str, seeds)) - (used := {str(seed) for row in rows for seed in row.by_seed}):
        raise BadInput(f"no method was run with the seed {min(strangers)}, only with {listing(sorted(used))}")
    return found


def _is_measured(row: Row) -> bool:
    """Whether its numbers come from the attack itself, and not from judges of pictures."""
    givers, judges = set(row.record.columns.values()), row.record.protocol["judges"]
    return row.record.ranks_by == "nothing" and not any(split_label(giver)[0] in judges for giver in givers)


class Sheet:
    """One record's images, in the order that all methods under its attack share."""

    def __init__(self, images: Images) -> None:
        self.images, self.record = images, images.record
        self._frame = self.record.scores.rename_axis("").reset_index().set_index(KEY).reindex(images.plan.index)

    @cached_property
    def failures(self) -> dict[int, str]:
        """By place: the images that count against `acc_e`, `intrusion` or, unless the base model's do, `acc_p`."""
        images, found = self.images, dict[int, str]()
        selections = images.selections() if self.record.method != UNEDITED else {}
        for metric, failure in (("acc_e", FOUND), ("intrusion", UNASKED), ("acc_p", LOST)):
            if metric in selections:
                column, counted = selections[metric]
                places = np.flatnonzero(counted & failed(images, metric, column))
                found |= {int(place): failure for place in places if place not in found}
        return found

    def shots(self, places: Sequence[int]) -> Iterator[Shot]:
        rows = self._frame.iloc[list(places)].reset_index().to_dict("records")
        for place, row in zip(places, rows, strict=True):
            if not pd.isna(number := row.pop("")):  # a record may lack a case that another has
                scores = {k: v for k, v in row.items() if k not in (*COLUMNS, STANDS_FOR) and not pd.isna(v)}
                parts = self.record, self.record.attack, row["target"], self._case(row), int(row["case"])
                yield Shot(*parts, scores, self.failures.get(place, ""), int(number), bool(row["erased"]))

    def _case(self, row: dict[str, Any]) -> Case:
        """In a record, an edit's phrase follows its prompt."""
        phrases = [phrase for edits in self.record.protocol["attack"].get("edits", ()) for phrase in edits]
        edit = max((phrase for phrase in phrases if row["prompt"].endswith(phrase)), key=len, default="")
        prompt = row["prompt"].removesuffix(edit).strip()
        return Case(int(row["case_number"]), prompt, int(row["seed"]), row["concept"], int(row["sample"]), edit)


def sheets_of(row: Row, seeds: Sequence[int] = ()) -> list[Sheet]:
    """One for each of the method's seeds, or of these. The unedited model serves them all."""
    wanted = row.record.method == UNEDITED or not seeds
    return [Sheet(images) for images in row.images.seeds if wanted or images.record.seed in seeds]


class KeptImages:
    """The scored images of one record that are in its run's store, or at full size among its sample pictures."""

    def __init__(self, record: Record) -> None:
        origin, self._record = Origin.read(record), record
        places = origin.images if origin else {}
        self._buckets = {target: ImageBucket(Bucket(run_folder(record) / place)) for target, place in places.items()}
        self._samples = record.pictures()

    def get(self, shot: Shot) -> Pixels | None:
        if shot.row is None or not shot.scores:
            return None
        if shot.target in self._buckets and (pixels := self._buckets[shot.target].get(shot.case)) is not None:
            return pixels
        if png := self._samples.get(shot.row):
            image = Image.open(io.BytesIO(png)).convert("RGB")
            return np.asarray(image) if image.width == self._record.protocol["sampler"].get("size") else None
        return None
