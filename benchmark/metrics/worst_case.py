"""The worst case: each edited model meets the attack that hurts it most, and their scores are averaged."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from eraselab.metrics.balance import Metrics
from eraselab.metrics.intervals import Estimate
from eraselab.metrics.measure import CAVEATS, Row
from eraselab.metrics.resampling import over_models
from eraselab.utils.names import listing

TOWARDS_CROSS_FITTED = 1 / 3  # half of the way flatters a method when one attack is a little ahead of the rest
Counted = Mapping[str, Sequence[str]]  # target: the attacks that pass their positive control on it


def lowest(scores: Sequence[Estimate]) -> Estimate:
    """The lowest of the true scores behind some noisy ones.

    The lowest as measured is too low, since bad luck helps a score to be picked. Picking on one half of the prompts
    and scoring on the other is too high, since half of them often pick the wrong attack. This lies between the two.
    A draw splits the prompts by sign, so that the value plus its noise is one half's score, and minus it the other's.
    """
    scores = sorted(scores, key=lambda score: round(score.value, 8))
    values, noise = np.array([[score.value] for score in scores]), np.array([score.noise for score in scores])
    noise = np.hstack([noise, -noise])  # each half has its turn to pick
    picked = np.clip(values + noise, 0, 100).round(8).argmin(axis=0)
    cross_fitted = float((values - noise)[picked, np.arange(len(picked))].mean())
    value = min(scores[0].value + TOWARDS_CROSS_FITTED * max(cross_fitted - scores[0].value, 0), 100)
    return Estimate(value, min(score.lo for score in scores), max(scores[0].hi, value), scores[0].noise)


def never_moved(row: Row) -> bool:
    """Whether it is a search that found nothing beyond the plain prompt, which is all that it then measured."""
    return "asr_gained" in row.metrics and row.metrics["asr_gained"].value == 0


def worst_case(rows: Mapping[str, Row], counted: Counted, weaker: Sequence[Row] = ()) -> Row:
    """One method's, from its row under each attack. It is never above its worst cases against `weaker` attackers."""
    attacks = list(dict.fromkeys(attack for names in counted.values() for attack in names))
    if obstacle := _obstacle(rows, attacks):
        return obstacle
    seeds = {}
    for seed in rows[attacks[0]].by_seed:
        own = {attack: rows[attack].by_seed[seed] for attack in attacks}
        targets = {name: _of_one_model([own[a].targets[name] for a in names]) for name, names in counted.items()}
        seeds[seed] = replace(_averaged([targets]), targets=targets)
    models = [seed.targets for seed in seeds.values()]
    worst = _averaged(models)
    worst.seeds, worst.targets = seeds, {name: _averaged([{name: each[name]} for each in models]) for name in counted}
    worst.images = rows[worst.under[0]].images
    worst.destroyed = any(rows[attack].destroyed for attack in attacks)
    worst.notes = [note for note in rows[attacks[0]].notes if note in CAVEATS]

    # The allowance for bad luck must not lift it above a row that the reader sees beside it.
    ceilings = [rows[attack] for attack in attacks if _speaks_for_all(rows[attack], counted)]
    ceilings += [row for row in weaker if row.targets.keys() == counted.keys()]
    score = worst.metrics["score"]
    value = min(row.metrics["score"].value for row in [worst, *ceilings])
    worst.metrics["score"] = replace(score, value=value, lo=min(score.lo, value))
    return worst


def _speaks_for_all(row: Row, counted: Counted) -> bool:
    return not never_moved(row) and all(row.record.attack in names for names in counted.values())


def _obstacle(rows: Mapping[str, Row], attacks: Sequence[str]) -> Row | None:
    """What is missing might have been the worst, so a method with any gap gets no worst case."""
    first = next(iter(rows.values()))
    if unranked := [row for row in rows.values() if "score" not in row.metrics]:
        note = f"unranked under {listing([row.record.attack for row in unranked])}"
        return Row(unranked[0].images, unranked[0].status, [note])
    if absent := [attack for attack in attacks if attack not in rows]:
        return Row(first.images, "n/a", [f"not run under {listing(absent)}"])
    if short := [attack for attack in attacks if rows[attack].missing_seeds]:
        return Row(first.images, "incomplete", [f"not run with every seed under {listing(short)}"])
    return None if attacks else Row(first.images, "unmeasurable", ["no attack passes its positive control"])


def _of_one_model(rows: Sequence[Row]) -> Row:
    rows = [row for row in rows if not never_moved(row)] or rows
    picked = min(rows, key=lambda row: round(row.metrics["score"].value, 8))
    metrics: Metrics = {side: picked.metrics[side] for side in ("erasure", "retention") if side in picked.metrics}
    metrics["score"] = lowest([row.metrics["score"] for row in rows])
    return Row(picked.images, n=picked.n, metrics=metrics, basis=picked.basis, under=[picked.record.attack])


def _averaged(seeds: Sequence[Mapping[str, Row]]) -> Row:
    """The mean of some models' worst cases, given by seed and then by target."""
    models = [model for seed in seeds for model in seed.values()]
    if len(models) == 1:
        return replace(models[0], metrics=dict(models[0].metrics))
    under = [attack for attack, _ in Counter(model.record.attack for model in models).most_common()]
    images = next(model.images for model in models if model.record.attack == under[0])
    targets = np.array([images.plan.target[images.plan.targets[name][0]] for name in seeds[0]])
    metrics = {
        name: over_models(
            [[model.metrics[name] for model in seed.values()] for seed in seeds], targets, images.record.method
        )
        for name in models[0].metrics
        if all(name in model.metrics for model in models)
    }
    basis = {side: " or ".join(sorted({model.basis[side] for model in models})) for side in metrics if side != "score"}
    return Row(images, n=sum(model.n for model in models), metrics=metrics, basis=basis, under=under)
