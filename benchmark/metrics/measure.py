"""From the records of one suite and attack to leaderboard rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import numpy as np

from eraselab.metrics import balance
from eraselab.metrics.balance import Metrics
from eraselab.metrics.images import UNEDITED, Images, Plan
from eraselab.metrics.intervals import Codes, Estimate, Mask, average, difference, harmonic_mean
from eraselab.storage.records import Record
from eraselab.utils.names import listing

PLAIN_ATTACK = "prompt"
MANY_RUINED = 20  # points more than the unedited model
WORST_FIRST = ("failed", "incomplete", "n/a")


@dataclass
class Row:
    """A method's result over all targets, or on one of them."""

    images: Images
    status: str = "ok"
    notes: list[str] = field(default_factory=list)
    n: int = 0
    metrics: Metrics = field(default_factory=dict)
    basis: dict[str, str] = field(default_factory=dict)  # the metrics behind "erasure" and "retention"
    targets: dict[str, "Row"] = field(default_factory=dict)
    rank: int | None = None
    tied: bool = False

    @property
    def record(self) -> Record:
        return self.images.record


def measure(records: Sequence[Record], plain: Sequence[Row] = ()) -> list[Row]:
    """A row for each record. `plain` has the rows under plain prompts, for attacks that draw no other concept."""
    plan = Plan(records)
    unedited = _measured(plan.unedited)
    rows = [unedited if r.method == UNEDITED else _measured(Images(plan, r)) for r in records]
    lenders = {row.record.method: row for row in plain if row.targets.keys() == plan.targets.keys()}
    for row in rows:
        lender = lenders.get(row.record.method)
        _score(row, unedited, plan.everything, lender)
        row.notes += [*row.record.remarks, *filter(None, [row.record.promise if row.status == "ok" else ""])]
        for name, part in row.targets.items():
            _score(part, unedited.targets[name], plan.targets[name], lender.targets[name] if lender else None)
    if control := next((row for row in rows if row.record.never_saw), None):
        for row in rows:
            _compare_priors(row, control)
    return rows


def _compare_priors(row: Row, control: Row) -> None:
    """Target by target, so that overshooting the control on one never makes up for falling short on another."""
    for name, part in row.targets.items():
        if (own := part.metrics.get("prior_e")) and (theirs := control.targets[name].metrics.get("prior_e")):
            part.metrics["prior_gap"] = _gap(difference(own, theirs), 0)
    if all("prior_gap" in part.metrics for part in row.targets.values()):
        row.metrics["prior_gap"] = average([part.metrics["prior_gap"] for part in row.targets.values()]).within(0)


def target_states(images: Images, like: Images) -> dict[str, Row]:
    """Each target's status, with its cause, and its count of images that have every score that `like` has."""
    complete = images.complete(like)
    states = {}
    for name, rows in images.plan.targets.items():
        state = states[name] = Row(images, n=int(complete[rows].sum()))
        if problem := images.record.problems.get(name):
            state.status, state.notes = problem["status"], [problem["message"]]
        elif state.n < len(rows):
            state.status, state.notes = "incomplete", [f"{len(rows) - state.n} of {len(rows)} images have no score"]
    return states


def _measured(images: Images) -> Row:
    """Only complete sets of images get numbers: the survivors of a failure are no fair sample."""
    plan, selections = images.plan, images.selections()
    targets = target_states(images, plan.unedited)
    for name, part in targets.items():
        rows = plan.targets[name]
        if part.status != "ok":
            continue
        if name in plan.unedited.record.problems or not plan.unedited.scored[rows].all():
            part.status, part.notes = "incomplete", [f"the unedited model ({UNEDITED}) lacks scores to compare with"]
            continue
        part.metrics = _metrics(images, selections, rows)
        part.metrics |= {key: Estimate(value) for key, value in images.record.set_scores.get(name, {}).items()}

    row = Row(images, n=sum(part.n for part in targets.values()), targets=targets)
    for status in WORST_FIRST:
        if names := [name for name, part in targets.items() if part.status == status]:
            where = f" ({listing(names)})" if len(names) < len(targets) else ""
            row.status, row.notes = status, [targets[names[0]].notes[0] + where]
            return row
    parts = [part.metrics for part in targets.values()]
    row.metrics = dict(parts[0]) if len(parts) == 1 else _metrics(images, selections, plan.everything)
    for name in ("erb", "delta", "fid", "kid"):  # not means of images, so they are averaged over targets here
        if values := [part[name].value for part in parts if name in part]:
            row.metrics[name] = row.metrics.get(name, Estimate(0)).moved_to(fmean(values))
    if "erb" in row.metrics:
        row.metrics["erb"] = row.metrics["erb"].within(0, 100)
    return row


def _metrics(images: Images, selections: dict[str, tuple[str, Mask]], scope: Codes) -> Metrics:
    metrics = {}
    for name, (column, mask) in selections.items():
        if len(rows := scope[mask[scope]]):
            metrics[name] = _mean(images, column, rows)
    if "clip_e" in metrics and "clip_p" in metrics:
        metrics["clip_d"] = difference(metrics["clip_p"], metrics["clip_e"])
    if "lpips_e" in metrics and "lpips_p" in metrics:
        metrics["lpips_d"] = difference(metrics["lpips_e"], metrics["lpips_p"])
    if "acc_e" in metrics and "acc_adj" in metrics:
        metrics["erb"] = harmonic_mean(balance.complement(metrics["acc_e"]), metrics["acc_adj"])
    if "acc_e" in metrics and "asr_before" in metrics:
        metrics["asr"] = metrics["acc_e"]
    return metrics | bias(images, scope)


def _mean(images: Images, column: str, rows: Codes) -> Estimate:
    clusters, values = images.plan.clusters(rows), images.columns[column][rows]
    if images.plan.is_rate(column):
        return clusters.percent(values)
    if column.startswith("detections"):  # as a count for one edited model
        each = clusters.percent(values).times(0.01) if values.max() <= 1 else clusters.mean(values).within(0)
        return each.times(len(rows) / len(np.unique(images.plan.target[rows])))
    return clusters.mean(values).within(0) if column == "lpips" else clusters.mean(values)


def bias(images: Images, scope: Codes) -> Metrics:
    """Delta and each attribute's share, among the images that show some attribute."""
    if "any_attribute" not in images.columns:
        return {}
    plan = images.plan
    scope = scope[plan.debiased[scope] & (images.columns["any_attribute"][scope] == 1)]
    deltas = []
    shares: dict[str, list[Estimate]] = {}
    for code in np.unique(plan.concept[scope]):
        rows = scope[plan.concept[scope] == code]
        gaps = []
        for attribute, wanted in sorted(plan.shares[plan.concepts[code]].items()):
            share = plan.clusters(rows).percent(images.columns[f"share_{attribute}"][rows])
            shares.setdefault(f"share_{attribute}", []).append(share)
            if wanted > 0:
                gaps.append(_gap(share.times(0.01), wanted).times(1 / wanted))
        deltas.append(average(gaps))
    metrics = {name: average(parts).within(0, 100) for name, parts in shares.items()}
    return metrics | ({"delta": average(deltas).within(0)} if deltas else {})


def _gap(share: Estimate, wanted: float) -> Estimate:
    nearest = max(share.lo - wanted, wanted - share.hi, 0)
    farthest = max(share.hi - wanted, wanted - share.lo)
    return Estimate(abs(share.value - wanted), nearest, farthest, share.noise * (1 if share.value > wanted else -1))


def _score(row: Row, unedited: Row, scope: Codes, lender: Row | None) -> None:
    """Add what depends on the unedited model: what is measurable, erasure, retention and their balance."""
    if row.status != "ok":
        return
    plan, own, base = row.images.plan, row.metrics, unedited.metrics
    if "detections" in base and base["detections"].value > 0:
        own["detections_change"] = balance.percent_change(own["detections"], base["detections"])
    if (ruined := own.get("ruined_e")) and ruined.value >= base["ruined_e"].value + MANY_RUINED:
        row.notes.append(f"{ruined.value:.0f}% of the erased concept's images are not recognisable as anything")
    if "intrusion" in own and "intrusion" in base:
        own["intrusion_added"] = difference(own["intrusion"], base["intrusion"])
        if own["intrusion_added"].lo > 0:
            row.notes.append(f"draws the erased concept unasked, more often than {UNEDITED} does")
    if back := _brought_back(row.images, scope):
        row.notes.append(f"mostly shows what {UNEDITED} never does: {listing(back)}")
    if lost := plan.names(scope[~(plan.measurable | plan.gone)[scope]]):
        row.notes.append(f"not measurable (found in under half of {UNEDITED}'s images): {listing(lost)}")
    erased = scope[~plan.other[scope]]
    if len(erased) and not plan.measurable[erased].any():
        row.status = "unmeasurable"
        return

    if (ranks_by := row.record.ranks_by) == "nothing":
        return
    has_erasure = bool(len(erased)) or ranks_by == "intrusion"
    sides = {
        "erasure": balance.absence(own) if ranks_by == "intrusion" else balance.erasure(own, base),
        "retention": balance.retention(own, base) if ranks_by == "both" else None,
    }
    if sides["retention"] is None and lender and "retention" in lender.metrics:
        sides["retention"] = f"{lender.basis['retention']} under {PLAIN_ATTACK}", lender.metrics["retention"]
    for side, evidence in sides.items():
        if evidence:
            row.basis[side], own[side] = evidence
    if ranks_by == "intrusion" and "erasure" not in own:
        row.status = "unmeasurable"
        row.notes.append("no judge can tell whether these images show the erased concept")
    elif has_erasure and "erasure" not in own:
        row.status = "unmeasurable"
        row.notes.append("the judges find nothing to erase in the unedited model's images")
    elif "retention" not in own:
        why = "no other concept was scored" if ranks_by == "both" else f"there is no row under {PLAIN_ATTACK}"
        row.notes.append(f"unranked, as {why} and so retention is unknown")
    else:
        own["score"] = harmonic_mean(own["erasure"], own["retention"]) if has_erasure else own["retention"]


def _brought_back(images: Images, scope: Codes) -> list[str]:
    """Other concepts that the base model seems to have had erased, and this model draws."""
    plan, rows = images.plan, scope[(images.others & ~images.plan.measurable)[scope]]
    if "found" not in images.columns:
        return []
    own, base = (np.nan_to_num(each.columns["found"][rows]) for each in (images, plan.unedited))
    lead, known = (np.bincount(plan.concept[rows], x, len(plan.concepts)) for x in (own - 0.5, base))
    return [plan.concepts[code] for code in np.flatnonzero((lead > 0) & (known == 0))]
