"""The gate on a run that has only some of its baseline's cases, targets or attacks.

A part that the run's own options left out is skipped. A part that went missing in any other way is incomplete.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from eraselab.storage.records import Record
from eraselab.storage.subsets import Run, by_attack, cut_to, lies_within, runs_in
from eraselab.utils.names import listing

Finding = dict[str, Any]


def on_runs_subset(records: Sequence[Record], baseline: Sequence[Record]) -> tuple[list[Record], list[Finding]]:
    """The baseline as far as the run covers it, and a finding for each part that it does not."""
    ours, their_suites = runs_in(records), {record.suite for record in baseline}
    covered, findings = list[Record](), list[Finding]()
    for theirs in runs_in(baseline):
        kin = [run for run in ours if run[0].suite == theirs[0].suite]
        kin = kin or [run for run in ours if run[0].suite not in their_suites]
        run = [record for run in kin if lies_within(run, theirs) for record in run]
        covered += cut_to(run, theirs) if run else theirs
        findings += _left_out(run, theirs) if run else []
    return covered, findings


def _left_out(run: Run, baseline: Run) -> Iterator[Finding]:
    ours = by_attack(run)
    for attack, theirs in by_attack(baseline).items():
        if attack not in ours:
            was_asked = all("attacks" in r.chosen and attack not in r.chosen["attacks"] for r in run)
            rows = [record for record in baseline if record.attack == attack]
            if was_asked:
                yield _finding(theirs, "", "this attack", was_asked)
            else:
                yield from (_finding(r, r.method, "", was_asked) for r in rows)
            continue
        own, targets = ours[attack], ours[attack].protocol["targets"]
        if lost := [target for target in theirs.protocol["targets"] if target not in targets]:
            yield _finding(theirs, "", f"the target(s) {listing(lost)}", "concepts" in own.chosen)
        if (whole := int(theirs.scores["target"].isin(targets).sum())) > len(own.scores):
            was_asked = bool(own.protocol.get("limit") or own.protocol.get("sample") or "prompts" in own.chosen)
            yield _finding(theirs, "", f"{whole - len(own.scores):,} of the baseline's {whole:,} images", was_asked)


def _finding(record: Record, method: str, what: str, was_asked: bool) -> Finding:
    labels = {"suite": record.suite, "attack": record.attack, "method": method or "every method"}
    labels |= {"concept": "", "metric": ""}
    if was_asked:
        return labels | {"finding": "skipped", "note": f"the run's options leave out {what}"}
    why = f"this run lacks {what}, and none of its options asked for that" if what else "missing from this run"
    return labels | {"finding": "incomplete", "note": why}
