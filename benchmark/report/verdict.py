"""A suite's result in plain words, with which the report opens and the terminal ends."""

from collections.abc import Collection
from dataclasses import dataclass

from eraselab.metrics.images import UNEDITED
from eraselab.metrics.measure import PLAIN_ATTACK, Row
from eraselab.metrics.ranking import Standings, best_rival, challengers, outcome, verdicts
from eraselab.report.failures import survivals
from eraselab.report.overview import by_method, ranking
from eraselab.utils.names import listing


@dataclass(frozen=True)
class Verdict:
    """On one method."""

    method: str
    headline: str
    standing: str  # its score, and how it fares against those that the headline does not name
    evidence: str  # how often the concept came back
    weakest: str  # the attack under which it scores lowest


def verdicts_on(suite: Standings, mine: Collection[str]) -> list[Verdict]:
    """On the best of my methods, or else on the leader."""
    rows = ranking(suite)
    chosen, compared = challengers(rows, mine), verdicts(rows, mine)
    headlines = compared or [f"{row.record.method} has no ranked baseline to be compared with." for row in chosen]
    named = best_rival(rows, mine)
    return [
        Verdict(row.record.method, headline, _standing(suite, row, named), _evidence(suite, row), _weakest(suite, row))
        for row, headline in zip(chosen, headlines, strict=True)
    ]


def unranked(suite: Standings, mine: Collection[str]) -> list[str]:
    """Why those of my methods have no verdict that have none; if no method is ranked at all, why the others."""
    rows = [row for row in ranking(suite) if row.record.method != UNEDITED and not row.is_control]
    if not rows:
        return ["No method was run, so there is nothing to rank."]
    wanted = [row for row in rows if row.record.method in mine] if any(row.rank for row in rows) else rows
    reasons: dict[str, list[str]] = {}
    for row in wanted:
        if not row.rank:
            reasons.setdefault("; ".join(row.notes) or "it has no score", []).append(row.record.method)
    return [f"No verdict on {listing(methods)}: {reason}." for reason, methods in reasons.items()]


def _standing(suite: Standings, row: Row, named: Row | None) -> str:
    left_out = {UNEDITED, row.record.method, (named or row).record.method}
    rivals = [each for each in ranking(suite) if each.rank and each.record.method not in left_out]
    groups: dict[int, list[str]] = {}
    for rival in rivals:
        groups.setdefault(outcome(row, rival), []).append(rival.record.method)
    verbs = {-1: "is behind", 0: "cannot be told apart from", 1: "is ahead of"}
    parts = [f"{verb} {listing(groups[sign], 5)}" for sign, verb in verbs.items() if sign in groups]
    where = " in the worst case" if len(suite.attacks) > 1 else ""
    score = f"It scores {row.metrics['score'].value:.0f} of 100{where}."
    return f"{score} It {'; it '.join(parts)}." if parts else score


def _weakest(suite: Standings, row: Row) -> str:
    own = [by_method(suite.attacks[attack])[row.record.method] for attack in row.under or [row.record.attack]]
    return min(own, key=lambda each: round(each.metrics["score"].value, 8)).record.attack


def _evidence(suite: Standings, row: Row) -> str:
    counts = [
        f"{found.share} images under {attack}"
        for attack in dict.fromkeys([PLAIN_ATTACK, _weakest(suite, row)])
        if (own := by_method(suite.attacks.get(attack, [])).get(row.record.method)) and (found := survivals(own))
    ]
    return f"The erased concept shows in {', and in '.join(counts)}." if counts else ""
