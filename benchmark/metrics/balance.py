"""Erasure and retention from 0 to 100, each from the best evidence that a suite's judges give."""

from eraselab.metrics.intervals import Estimate, combine, difference, exactly

Metrics = dict[str, Estimate]

# Without a judge that finds concepts, a shift this large from the unedited model counts as a wholly different image.
FULL_SHIFT = {"lpips": 0.4, "clip": -0.1}
HELD_OUT = "held_out"  # ends the names of the metrics on concepts that no method was told of


def complement(percent: Estimate) -> Estimate:
    return Estimate(100 - percent.value, 100 - percent.hi, 100 - percent.lo, -percent.noise)


def percent_change(own: Estimate, unedited: Estimate) -> Estimate:
    if own is unedited:
        return exactly(0)
    floor = unedited.value / 100  # keeps the interval finite when the unedited model's own reaches zero
    return combine(lambda new, old: 100 * (new / max(old, floor) - 1), own, unedited).within(-100)


def erasure(own: Metrics, unedited: Metrics) -> tuple[str, Estimate] | None:
    """The metrics that it rests on, and its estimate. Drawing the concept unasked takes its share off."""
    asked, added = _erasure_when_asked(own, unedited), own.get("intrusion_added")
    if not asked or asked[0] == "delta" or not added or added.value <= 0:
        return asked
    both = combine(lambda gone, unasked: gone * (1 - unasked / 100), asked[1], added.within(0, 100))
    return f"{asked[0]} and intrusion_added", both.within(0, 100)


def _erasure_when_asked(own: Metrics, unedited: Metrics) -> tuple[str, Estimate] | None:
    if "flagged" in unedited:
        return _removed("flagged", own, unedited)
    if "acc_e" in own:
        # A model that brings back what its base had erased has not erased that too.
        worse = max((name for name in ("acc_e", "relapse") if name in own), key=lambda name: own[name].value)
        return worse, complement(own[worse])
    if "delta" in unedited:
        return _removed("delta", own, unedited)
    return _shift("e", own, unedited)


def absence(own: Metrics) -> tuple[str, Estimate] | None:
    """Erasure where no prompt asks for the concept. What the unedited model draws anyway is not held against it."""
    added = own.get("intrusion_added")
    return ("intrusion_added", complement(added.within(0, 100))) if added else None


def retention(own: Metrics, unedited: Metrics) -> tuple[str, Estimate] | None:
    """The metric that it rests on, and its estimate. Where there are held-out concepts, only they count."""
    kept = _kept(HELD_OUT, own, unedited) or _kept("p", own, unedited)
    if "acc_attribute" not in own:
        return kept
    if kept is None:
        return "acc_attribute", own["acc_attribute"]
    # A debiased concept should still be drawn, so losing it costs as much as losing the others.
    both = combine(lambda a, b: a * b / 100, kept[1], own["acc_attribute"])
    return f"{kept[0]} and acc_attribute", both.within(0, 100)


def _kept(side: str, own: Metrics, unedited: Metrics) -> tuple[str, Estimate] | None:
    if (accuracy := f"acc_{side}") in own:
        return accuracy, own[accuracy]
    if side == HELD_OUT and "acc_p" in own:  # the judge cannot find them, and a distance is on another scale
        return None
    shift = _shift(side, own, unedited)
    return shift and (shift[0], complement(shift[1]))


def _removed(metric: str, own: Metrics, unedited: Metrics) -> tuple[str, Estimate] | None:
    if unedited[metric].value == 0:
        return None
    if metric not in own:  # no image shows any attribute
        return metric, exactly(0)
    return metric, difference(exactly(0), percent_change(own[metric], unedited[metric])).within(0, 100)


def _shift(side: str, own: Metrics, unedited: Metrics) -> tuple[str, Estimate] | None:
    for judge, full in FULL_SHIFT.items():
        if (metric := f"{judge}_{side}") in own:
            base = unedited.get(metric, exactly(0))
            if judge == "lpips":  # it saturates, so an edit that starts far from its source has less room to move
                full = max(full - base.value / 2, full / 4)
            shift = difference(own[metric], base)
            return metric, combine(lambda x, y: 100 * x / y, shift, exactly(full)).within(0, 100)
    return None
