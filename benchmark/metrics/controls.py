"""What stands beside an attack, target by target: the unedited model, and a model that never knew the concept."""

from dataclasses import dataclass

from eraselab.metrics.intervals import Estimate
from eraselab.metrics.ranking import Standings, unedited_row


@dataclass(frozen=True)
class Control:
    """How often one attack gets one target out of those two models, in %."""

    target: str
    counts: bool  # in the worst case
    metric: str
    unedited: Estimate | None  # None also where the concept is found too seldom to be measurable
    never_knew: Estimate | None


def controls_of(suite: Standings, attack: str) -> list[Control]:
    rows = suite.attacks[attack]
    metric = "intrusion" if rows[0].record.ranks_by == "intrusion" else "acc_e"
    control = next((row for row in rows if row.is_control), None)
    counted = set(suite.counts_on.get(attack, ()))
    return [
        Control(
            name,
            name in counted,
            metric,
            part.metrics.get(metric),
            control.targets[name].metrics.get(metric) if control else None,
        )
        for name, part in unedited_row(rows).targets.items()
    ]
