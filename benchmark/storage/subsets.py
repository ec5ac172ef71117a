"""A run on some of a baseline's cases, targets or attacks is compared with the baseline on just those."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np
import pandas as pd

from eraselab.storage.merging import mismatches
from eraselab.storage.records import BASE_SOURCES, STANDS_FOR, UNEDITED, Record
from eraselab.utils.files import digest
from eraselab.utils.names import listing

Run = list[Record]  # one folder's records of one suite
WHICH_CASES = ("cases", "targets", "limit", "sample")  # the fields of a protocol that a subset has of its own


def on_subsets(records: Sequence[Record]) -> list[Record]:
    """Each run cut to the smallest run of its suite that lies within it. The first may be of a suite of its own."""
    runs, found = runs_in(records), list[Record]()
    is_alone = sum(run[0].suite == runs[0][0].suite for run in runs) == 1
    for number, run in enumerate(runs):
        kin = {
            n: other
            for n, other in enumerate(runs)
            if n != number and (other[0].suite == run[0].suite or (is_alone and n == 0)) and lies_within(other, run)
        }
        # Of two runs with the same images under different protocols, the earlier one leads.
        smaller = [
            other
            for n, other in kin.items()
            if not _on_same_cases(other, run) and (n < number or not lies_within(run, other))
        ]
        if smaller:
            found += cut_to(min(smaller, key=lambda other: fmean(len(r.scores) for r in other)), run)
        elif 0 in kin and by_attack(runs[0]).keys() < by_attack(run).keys():
            # An attack also stays if some third run has a method to rank under it.
            methods = {record.method for record in run}
            guests = {r.attack for other in kin.values() for r in other if r.method not in methods}
            found += _only(run, {*by_attack(runs[0]), *guests})
        else:
            found += run
    return found


def runs_in(records: Iterable[Record]) -> list[Run]:
    runs: dict[object, dict[object, Record]] = {}
    for record in records:
        place = record.path and record.path.resolve()  # a folder may be named twice
        runs.setdefault((place and place.parents[3], record.suite), {}).setdefault(place or id(record), record)
    return [list(run.values()) for run in runs.values()]


def by_attack(run: Run) -> dict[str, Record]:
    """A record of each attack: the unedited model's, whose kept concepts are the suite's and no method's choice."""
    return {r.attack: r for r in sorted(run, key=lambda record: record.method == UNEDITED)}


def lies_within(run: Run, baseline: Run) -> bool:
    pairs = _pairs(run, baseline)
    return bool(pairs) and not any(why_not_within(*pair) for pair in pairs)


def cut_to(run: Run, baseline: Run) -> Run:
    """The baseline under the attacks and on the cases of a run that lies within it."""
    ours = by_attack(run)
    return [_cut(record, ours[record.attack]) for record in _only(baseline, ours)]


def why_not_within(ours: Record, theirs: Record) -> str:
    """What keeps `theirs` from being cut to the cases of `ours`, in words, or ""."""
    if not (found := mismatches(ours.protocol, theirs.protocol)):
        return ""
    if others := mismatches(_settings(ours, ours), _settings(theirs, ours)):
        return others
    if strangers := sorted(set(ours.protocol["targets"]) - set(theirs.protocol["targets"])):
        return f"the baseline's targets do not include {listing(strangers)}"
    rows = _rows(ours, theirs)
    if lacking := int((rows < 0).sum()):
        return f"the baseline lacks {lacking:,} of the {len(rows):,} cases; {found}"
    roles = ["erased", "neighbour"] + ["kept"] * (ours.method == theirs.method == UNEDITED)
    moved = (ours.scores[roles].to_numpy() != theirs.scores[roles].to_numpy()[rows]).any(axis=1)
    told = {target for target, known in ours.told.items() if theirs.told.get(target, known) != known}
    if told := told | set(ours.scores["target"][moved]):
        return f"the methods for {listing(sorted(told))} were told of other concepts to keep or to choose from"
    return ""


def _pairs(run: Run, baseline: Run) -> list[tuple[Record, Record]]:
    theirs = by_attack(baseline)
    return [(record, theirs[attack]) for attack, record in by_attack(run).items() if attack in theirs]


def _on_same_cases(run: Run, baseline: Run) -> bool:
    return not any(mismatches(ours.protocol, theirs.protocol) for ours, theirs in _pairs(run, baseline))


def _only(run: Run, attacks: Iterable[str]) -> Run:
    if not (left_out := sorted(by_attack(run).keys() - set(attacks))):
        return run
    remark = f"left out here: its scores under {listing(left_out)}"
    return [replace(record, remarks=[*record.remarks, remark]) for record in run if record.attack not in left_out]


def _settings(record: Record, subset: Record) -> dict[str, Any]:
    """A protocol apart from its cases. What it has for each target or edit counts only for those of the subset."""
    settings: dict[str, Any] = {key: value for key, value in record.protocol.items() if key not in WHICH_CASES}
    attack, scoring = (dict(settings.get(key) or {}) for key in ("attack", "scoring"))
    attack.pop("candidates", None)  # one digest for all targets, where `told` has one for each
    if "edits" in attack:
        used = {phrase for edits in subset.protocol["attack"].get("edits", ()) for phrase in edits}
        attack["edits"] = {key: noun for edits in attack["edits"] for key, noun in edits.items() if key in used}
    shares, wanted = scoring.get("shares", {}), set(subset.scores["concept"][subset.scores["erased"].astype(bool)])
    scoring["shares"] = {concept: each for concept, each in shares.items() if concept in wanted}
    return settings | {"attack": attack, "scoring": scoring}


def _rows(ours: Record, theirs: Record) -> np.ndarray:
    """For each of our rows, the position of theirs that has the same content, or -1."""
    columns = ["target", "concept", "prompt", "seed", "sample"]
    if theirs.protocol["attack"].get("sources", BASE_SOURCES) != BASE_SOURCES:  # a folder's go by their number
        columns.append("case_number")

    def keys(record: Record) -> pd.MultiIndex:
        frame = record.scores[columns]
        if not record.sensitive and (ours.sensitive or theirs.sensitive):
            frame = frame.assign(prompt=frame["prompt"].map(digest))
        return pd.MultiIndex.from_frame(frame.assign(repeat=frame.groupby(columns).cumcount()))

    return np.asarray(keys(theirs).get_indexer(keys(ours)))


def _cut(theirs: Record, ours: Record) -> Record:
    """The rows keep their index, by which their pictures go."""
    if not mismatches(ours.protocol, theirs.protocol):
        return theirs
    if ((rows := _rows(ours, theirs)) < 0).any():  # it is at odds with its own folder, which merging will say
        return theirs
    own = {name: ours.scores[name].to_numpy() for name in ("case", "case_number", STANDS_FOR) if name in ours.scores}
    scores = theirs.scores.drop(columns=STANDS_FOR, errors="ignore").iloc[rows].assign(**own)
    targets = ours.protocol["targets"]
    has_whole_targets = len(scores) == theirs.scores["target"].isin(targets).sum()

    def of_targets(by_target: dict[str, Any]) -> dict[str, Any]:
        return {target: value for target, value in by_target.items() if target in targets}

    remark = f"compared on a subset: {len(scores):,} of its {len(theirs.scores):,} stored images"
    return replace(
        theirs,
        protocol=ours.protocol,
        scores=scores,
        models=of_targets(theirs.models),
        problems=of_targets(theirs.problems),
        costs=of_targets(theirs.costs),
        set_scores=of_targets(theirs.set_scores) if has_whole_targets else {},
        remarks=[*theirs.remarks, remark] if len(scores) < len(theirs.scores) else theirs.remarks,
        promise="",  # its own was of another sample, and ours may have grown without regard to this row
    )
