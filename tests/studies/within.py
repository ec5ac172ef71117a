"""Does `--within` keep its promise? `python tests/studies/within.py [committed|characters] [TRIALS]`

A whole run is sampled as `--within` would sample it, and each promised metric of each row (a cell) is compared with
the whole run's. `committed` resamples the records in results/. `characters` has that suite's cases, with
made-up scores.
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

from eraselab.metrics.images import Images, Plan
from eraselab.metrics.precision import allowed, grown, mean_of, promised, shortfalls
from eraselab.planning.draws import Draws, count_draws
from eraselab.planning.plan import Plan as RunPlan
from eraselab.planning.sizes import enough
from eraselab.runner.protocol import planned_rows
from eraselab.storage.merging import read_folder
from eraselab.storage.records import STANDS_FOR, Record
from eraselab.storage.subsets import runs_in
from eraselab.suites.cases import sides_in_order
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.types import Case

RESULTS = Path(__file__).parents[2] / "results"


def orders_of(scores, trial):
    """The rows of each target's two sides in a sample's order. Other case numbers give each trial another order."""
    orders = []
    for _, own in scores.groupby("target"):
        rows = {
            Case(row.Index + trial * 10**7, row.prompt, row.seed, row.concept): row.Index for row in own.itertuples()
        }
        sides = sides_in_order(rows, set(own.concept[own.erased]))
        orders.append([[rows[case] for case in side] for side in sides])
    return orders


def settled(records, orders, within, sizes=None):
    """The records on the sample at which growth stops, and its sizes."""
    wholes = [[len(sides[side]) for sides in orders] for side in (0, 1)]
    concepts = [max(records[0].scores.concept[sides[side]].nunique() for sides in orders) for side in (0, 1)]
    sizes = sizes or tuple(max(enough(wholes[side], within, 0), concepts[side]) for side in (0, 1))
    while True:
        weights = {
            row: max(1, len(side) / size)
            for sides in orders
            for side, size in zip(sides, sizes, strict=True)
            for row in side[:size]
        }
        sample = [
            replace(r, scores=r.scores.loc[list(weights)].assign(**{STANDS_FOR: list(weights.values())}))
            for r in records
        ]
        larger = grown(sizes, tuple(map(max, wholes)), shortfalls(sample, within))
        if larger == sizes:
            return sample, sizes
        sizes = larger


def values(records, within):
    """For each cell, its value, the error that is allowed, and whether it is an accuracy."""
    plan, cells = Plan([r for r in records if r.method == "none"][:1]), {}
    for record in records:
        images = Images(plan, record)
        for metric, (column, mask) in promised(images).items():
            room = allowed(plan, metric, column, within)
            cells[record.method, record.seed, metric] = mean_of(images, column, mask), room, plan.is_rate(column)
    return cells


def kept(whole, sample, within, **labels):
    """A line for each cell. A metric that the sample lacks counts as a broken promise."""
    found = values(sample, within)
    return [
        labels
        | {"within": within, "metric": cell[2], "kind": "accuracy" if is_rate else "mean"}
        | {"held": cell in found and abs(found[cell][0] - value) <= room + 1e-12}
        | {"share": len(sample[0].scores) / labels["images"]}
        for cell, (value, room, is_rate) in whole.items()
    ]


def committed(trials):
    lines = []
    for run in runs_in(read_folder(RESULTS)):
        for attack in sorted({record.attack for record in run}):
            records = [record for record in run if record.attack == attack and not record.problems]
            if not any(record.method == "none" for record in records) or len(records[0].scores) < 60:
                continue  # fewer images are all drawn
            for within in (5, 10):
                whole, labels = values(records, within), {"images": len(records[0].scores)}
                for trial in range(trials):
                    sample, _ = settled(records, orders_of(records[0].scores, trial), within)
                    lines += kept(whole, sample, within, **labels)
    return pd.DataFrame(lines)


def made_up(rows, method, random):
    """Scores as unlike as ours: by method, target, concept, prompt and noise, from total erasure to none at all."""

    def effect(columns, spread):
        codes = rows.groupby(columns).ngroup().to_numpy()
        return random.normal(0, spread, codes.max() + 1)[codes]

    unedited = method == "none"
    survives, keeps = (3.5, 3.5) if unedited else (random.uniform(-5, 1.5), random.uniform(0.5, 4.5))
    odds = np.where(rows.erased, survives, keeps) + effect(["concept"], 0.8) + effect(["prompt"], 0.7)
    odds += effect(["sample"], 0.7) + (0 if unedited else effect(["target", "erased"], 1.5))
    found = random.random(len(rows)) < 1 / (1 + np.exp(-odds))
    edit_odds = np.where(rows.erased & ~unedited, -0.5, 0.8) + effect(["prompt"], 1)
    return rows.assign(
        scored=True,
        kept=~rows.erased & rows.concept.isin(sorted(set(rows.concept))[:5] if method == "ace" else []),
        found=found * 1.0,
        edit_found=(random.random(len(rows)) < 1 / (1 + np.exp(-edit_odds))) * 1.0,
        clip=np.where(found, 0.31, 0.2) + random.normal(0, 0.025, len(rows)),
        lpips=(not unedited) * (np.where(found, 0.05, 0.4) + random.exponential(0.05, len(rows))),
    )


def characters(trials, within=3.0):
    job = Job(load_suite("characters"))
    job.within = within
    plan = RunPlan(job)
    workload, layouts, lines = plan.workload.sampled({}), {}, []
    for attack in job.attacks:
        rows = pd.DataFrame([row for target in job.targets for row in planned_rows(workload, attack, target)])
        numbers = {key: n for n, key in enumerate((t, c) for t in job.targets for c in workload.cases[t][attack.label])}
        sides = {t: sides_in_order(workload.cases[t][attack.label], t.concepts) for t in job.targets}
        layouts[attack.label] = rows, [[[numbers[t, case] for case in side] for side in sides[t]] for t in job.targets]
    everything, shares = sum(count_draws(workload, plan.model).values(), Draws()).most, []
    for trial in range(trials):
        random, sizes = np.random.default_rng(trial), workload.sizes_for(0)
        for attack in job.attacks:
            rows, orders = layouts[attack.label]
            unused = [] if attack.is_editor else ["edit_found"]
            records = [
                Record("characters", m.label, attack.label, {}, made_up(rows, m.label, random).drop(columns=unused))
                for m in job.methods
            ]
            sample, sizes[attack.label] = settled(records, orders, within, sizes[attack.label])
            lines += kept(values(records, within), sample, within, images=len(rows))
        shares.append(sum(count_draws(workload.sampled(sizes), plan.model).values(), Draws()).most / everything)
    print(f"of {everything:,} images, drawn: mean {np.mean(shares):.1%}, most {max(shares):.1%}")
    return pd.DataFrame(lines)


if __name__ == "__main__":
    study = {"committed": committed, "characters": characters}[sys.argv[1]]
    cells = study(int(sys.argv[2]) if len(sys.argv) > 2 else 10)
    summary = {"cells": ("held", "size"), "held": ("held", "mean"), "share": ("share", "mean")}
    print(cells.groupby(["within", "kind"]).agg(**summary).round(4))
    print(cells[cells.share < 1].groupby("metric").agg(**summary).sort_values("held").head(6).round(4))
