"""Ranks with ties, which attacks count in the worst case, and the verdict on a method."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from eraselab.metrics.balance import FULL_SHIFT
from eraselab.metrics.images import UNEDITED
from eraselab.metrics.intervals import NO_SPREAD, Estimate, difference
from eraselab.metrics.measure import DESTROYED, PLAIN_ATTACK, Row, measure
from eraselab.metrics.worst_case import Counted, never_moved, worst_case
from eraselab.plugins.info import Threat
from eraselab.storage.records import Record
from eraselab.utils.names import listing

MOST_VERDICTS = 3
# Whose attacks each attacker can make. Anyone can type a prompt, but having the weights gives no picture to edit.
CAN_USE: dict[Threat, set[Threat]] = {"text": {"text"}, "image": {"text", "image"}, "weights": {"text", "weights"}}
Attacks = Mapping[str, Sequence[Row]]


@dataclass
class Standings:
    """One suite's rows: the ranked ones best first, then the control, then those without a score."""

    suite: str
    attacks: dict[str, list[Row]]
    counts_on: dict[str, list[str]]  # each attack in the worst case: the targets on which it passes its control
    threats: dict[Threat, list[Row]]  # the worst case within each threat model that has an attack of its own
    worst: list[Row]  # the worst case over all attacks

    @property
    def counted(self) -> list[str]:
        return list(self.counts_on)

    def counted_in(self, threat: Threat) -> list[str]:
        return [attack for attack in self.counted if self.attacks[attack][0].record.threat in CAN_USE[threat]]


def standings(records: Sequence[Record]) -> list[Standings]:
    """From merged records, in which one name is one method, and its records differ in attack or in seed."""
    records = sorted(records, key=lambda r: (r.suite, r.attack != PLAIN_ATTACK, r.attack, r.method))
    return [_standings(suite, list(own)) for suite, own in groupby(records, lambda record: record.suite)]


def _standings(suite: str, records: Sequence[Record]) -> Standings:
    seeds: dict[str, set[int]] = {}
    for record in records:
        seeds.setdefault(record.method, set()).add(record.seed)
    attacks: dict[str, list[Row]] = {}
    for attack, group in groupby(records, lambda record: record.attack):
        attacks[attack] = measure(list(group), attacks.get(PLAIN_ATTACK, []), seeds)
    valid = {name: rows for name, rows in attacks.items() if _can_rank(rows)} or attacks
    counts_on = _counts_on(valid)
    everyone = {row.record.method: row for rows in reversed(attacks.values()) for row in rows}

    threats: dict[Threat, list[Row]] = {}
    for threat, usable in CAN_USE.items():
        if any(valid[attack][0].record.threat == threat for attack in counts_on):
            own = {attack: rows for attack, rows in valid.items() if rows[0].record.threat in usable}
            threats[threat] = _worst_cases(everyone, own, counts_on, threats.get("text", []))
    worst = _worst_cases(everyone, valid, counts_on, [row for rows in threats.values() for row in rows])
    return Standings(
        suite,
        {attack: _ranked(rows) for attack, rows in attacks.items()},
        counts_on,
        {threat: _ranked(rows) for threat, rows in threats.items()},
        _ranked(worst),
    )


def unedited_row(rows: Sequence[Row]) -> Row:
    return next(row for row in rows if row.record.method == UNEDITED)


def _can_rank(rows: Sequence[Row]) -> bool:
    """An attack says nothing of any method if it does not get the concept out of the unedited model."""
    unedited = unedited_row(rows)
    return unedited.record.ranks_by != "nothing" and unedited.status not in ("unmeasurable", "n/a")


def _counts_on(attacks: Attacks) -> dict[str, list[str]]:
    # A search stops at the plain prompt on the unedited model, so only an edited one can show that it works.
    working = [name for name, rows in attacks.items() if not all(never_moved(row) for row in rows)] or list(attacks)
    # A score from LPIPS or CLIP is on another scale, so it counts only where no attack has a better one.
    counted = [name for name in working if not any(map(_by_distance, attacks[name]))] or working
    return {
        attack: [name for name, part in unedited_row(attacks[attack]).targets.items() if "score" in part.metrics]
        for attack in counted
    }


def _by_distance(row: Row) -> bool:
    return row.basis.get("erasure", "").partition("_")[0] in FULL_SHIFT


def _worst_cases(
    everyone: Mapping[str, Row], attacks: Attacks, counts_on: Mapping[str, Sequence[str]], weaker: Sequence[Row]
) -> list[Row]:
    by_target: dict[str, list[str]] = {}
    for attack in attacks:
        for target in counts_on.get(attack, ()):
            by_target.setdefault(target, []).append(attack)
    counted: Counted = dict(sorted(by_target.items()))
    by_method = {attack: {row.record.method: row for row in rows} for attack, rows in attacks.items()}
    cases = []
    for method, any_row in sorted(everyone.items()):
        if own := {attack: rows[method] for attack, rows in by_method.items() if method in rows}:
            cases.append(worst_case(own, counted, [row for row in weaker if row.record.method == method]))
        else:
            cases.append(Row(any_row.images, "n/a", [f"not run under {listing(list(attacks))}"]))
    return cases


def lead(row: Row, rival: Row, metric: str = "score") -> Estimate:
    return difference(row.metrics[metric], rival.metrics[metric])


def _ranked(rows: Sequence[Row]) -> list[Row]:
    """A row joins the tier above it, unless it is clearly behind that tier's first row. A control has no rank."""

    def place(row: Row) -> tuple[bool, float, float, str]:
        score, retention = (round(row.metrics[name].value, 8) for name in ("score", "retention"))
        return row.destroyed, -score, -retention, row.record.method

    ranked = sorted((row for row in rows if "score" in row.metrics and not row.is_control), key=place)
    leader, tier = None, 0
    for position, row in enumerate(ranked, 1):
        if leader and leader.destroyed == row.destroyed and not lead(leader, row).lo > NO_SPREAD:
            row.rank, row.tied, leader.tied = leader.rank, True, True
        else:
            row.rank, leader, tier = position, row, tier + 1
        row.tier = tier
        if row.destroyed:
            where = " under some attack" if row.metrics["retention"].value >= DESTROYED else ""
            row.notes.append(f"ranked last, as its retention is under {DESTROYED}{where}")
    return ranked + sorted((row for row in rows if not row.rank), key=lambda row: not row.is_control)


def _is_mine(rows: Sequence[Row], mine: Collection[str]) -> bool:
    return any(row.record.method in mine and not row.is_control for row in rows)


def challengers(rows: Sequence[Row], mine: Collection[str]) -> list[Row]:
    """The rows that get a verdict: the best few of mine, or with none of mine here, the leader."""
    ranked = [row for row in rows if row.rank]
    if _is_mine(rows, mine):
        return [row for row in ranked if row.record.method in mine][:MOST_VERDICTS]
    return [row for row in ranked if row.record.method != UNEDITED][:1]


def best_rival(rows: Sequence[Row], mine: Collection[str]) -> Row | None:
    """The row that the challengers are compared with."""
    ours = {*mine, *(row.record.method for row in challengers(rows, mine))}
    return next((row for row in rows if row.rank and row.record.method not in ours), None)


def verdicts(rows: Sequence[Row], mine: Collection[str]) -> list[str]:
    """Whether each challenger beats the best of the others."""
    chosen, rival = challengers(rows, mine), best_rival(rows, mine)
    title = "the best baseline" if _is_mine(rows, mine) else "the best of the rest"
    return [_verdict(row, rival, title) for row in chosen] if rival else []


def outcome(row: Row, rival: Row) -> int:
    """1 if the row is clearly ahead, -1 if it is clearly behind, and 0 for a tie. A destroyed model is behind."""
    return rival.destroyed - row.destroyed or _sign(lead(row, rival))


def _sign(gap: Estimate) -> int:
    return int(gap.lo > NO_SPREAD) - int(gap.hi < -NO_SPREAD)


def _verdict(row: Row, rival: Row, title: str) -> str:
    gap = lead(row, rival)
    name, other = row.record.method, f"{title}, {rival.record.method}"
    if row.destroyed:
        return f"{name} does not beat {other}: it destroys the model (retention {row.metrics['retention'].value:.1f})."
    if rival.destroyed:
        return f"{name} beats {other}, which destroys the model."
    figures = f"score {gap.value:+z.1f}, paired 95% interval {gap.lo:+.1f} to {gap.hi:+.1f}"
    if sign := _sign(gap):
        return f"{name} {'beats' if sign > 0 else 'loses to'} {other} ({figures})."
    for side, verb in (("erasure", "erases"), ("retention", "keeps")):
        if side in row.metrics and (sign := _sign(lead(row, rival, side))):
            return f"{name} is tied with {other} ({figures}), but {verb} {'more' if sign > 0 else 'less'}."
    return f"{name} is tied with {other} ({figures})."
