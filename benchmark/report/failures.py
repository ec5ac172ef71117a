"""Which of a row's images went wrong. They are counted over the very images that its accuracies average."""

from dataclasses import dataclass

from eraselab.metrics.images import Images
from eraselab.metrics.intervals import Codes, Mask
from eraselab.metrics.measure import Row
from eraselab.storage.records import Record

# The metric, the value of its column that is a failure, and what that means.
KINDS = {
    "acc_e": (1, "still show the erased concept"),
    "intrusion": (1, "of other things show the erased concept unasked"),
    "acc_p": (0, "of other concepts miss what the unedited model draws"),
}


@dataclass(frozen=True)
class Failures:
    """One kind of failure in one row, over all its seeds."""

    metric: str
    places: list[tuple[Record, Codes]]  # each seed's record, with the failures' places in the plan
    images: int

    @property
    def count(self) -> int:
        return sum(len(places) for _, places in self.places)

    @property
    def share(self) -> str:
        return f"{self.count:,} of {self.images:,}"

    @property
    def words(self) -> str:
        return f"{self.share} images {KINDS[self.metric][1]}"


def failed(images: Images, metric: str, column: str) -> Mask:
    """Which of one seed's images have the bad value. A miss counts only where the unedited model has none."""
    wrong = images.columns[column] == KINDS[metric][0]
    return wrong & (images.plan.unedited.columns[column] == 1) if metric == "acc_p" else wrong


def failures(row: Row, target: str | None = None) -> list[Failures]:
    """The erased concept's come first. Intrusion is left out where there is none, unless the attack looks for it."""
    plan, found = row.images.plan, []
    scope = plan.everything if target is None else plan.targets[target]
    metrics = [metric for metric in KINDS if metric in row.metrics]
    selections = row.images.selections() if metrics else {}
    for metric in metrics:
        column, mask = selections[metric]
        chosen = scope[mask[scope]]
        places = [(seed.record, chosen[failed(seed, metric, column)[chosen]]) for seed in row.images.seeds]
        kind = Failures(metric, places, len(chosen) * len(places))
        if kind.count or metric != "intrusion" or row.record.ranks_by == "intrusion":
            found.append(kind)
    return found


def survivals(row: Row, target: str | None = None) -> Failures | None:
    """The images that show the erased concept, if a judge looks for it."""
    wanted = "intrusion" if row.record.ranks_by == "intrusion" else "acc_e"
    return next((kind for kind in failures(row, target) if kind.metric == wanted), None)
