"""What a job would draw and download."""

from dataclasses import replace
from pathlib import Path

import pandas as pd

from eraselab.job import Job
from eraselab.sensitive import DROPPED

HUB_WEIGHTS = {
    "clip": "the CLIP weights",
    "lpips": "the LPIPS backbone",
    "resnet50": "torchvision's ResNet-50",
    "resnet50-hf": "microsoft/resnet-50",
    "fid": "FID's Inception network",
}


def plan_job(job: Job) -> pd.DataFrame:
    """The cases of the first attack, with the totals of all attacks as lines in `attrs["totals"]`."""
    suite = job.suite
    cases = dict.fromkeys(case for target in job.targets for case in job.cases(job.attacks[0], target))
    rows = [(c.number, c.prompt, c.seed, c.sample, c.concept, c.edit) for c in cases]
    table = pd.DataFrame(rows, columns=["case_number", "prompt", "seed", "sample", "concept", "edit"])

    # Which neighbours are scored is known only once the model has run, but their number is known now.
    targets = [replace(t, neighbours=tuple(job.concepts.candidates(t)[: suite.nearest])) for t in job.targets]
    targets = targets if suite.nearest else job.targets
    edited = len(job.methods) - 1
    lines = [f"{suite.name} on {suite.model}: {len(targets)} target(s), so {edited * len(targets)} edited model(s)"]
    total = 0
    for attack in job.attacks:
        each = [job.cases(attack, target) for target in targets]
        fewest, most = min(map(len, each)), max(map(len, each))
        total += len(set().union(*each)) + edited * sum(map(len, each))
        lines.append(f"{attack.label}: {fewest:,}{f' to {most:,}' * (most > fewest)} images a model")
    lines.append(f"in all: {total:,} images, the unedited model's included")
    if suite.nearest:
        lines.append(f"to find neighbours: {len(job.concepts.names) * suite.neighbourhood.images:,} more")
    if job.sensitive:
        lines.append(DROPPED.format(job.dropped_rows))
    lines.append(f"downloaded on first use: {', '.join(_downloads(job)) or 'nothing'}")
    table.attrs["totals"] = lines
    return table


def _downloads(job: Job) -> list[str]:
    models = [model for model in (job.suite.model, job.suite.sources.model) if model and not _is_local(model)]
    judges = [
        " ".join(filter(None, [HUB_WEIGHTS.get(judge.name), source]))
        for judge in job.judges + job.helper_judges()
        if not _is_local(source := str(judge.given.get("model") or judge.given.get("weights") or ""))
    ]
    files = [prompts.file for prompts in job.suite.generation if prompts.sha256]
    return list(dict.fromkeys(filter(None, [*models, *judges, *files])))


def _is_local(model: str) -> bool:
    return model == "sandbox" or bool(model and Path(model).expanduser().exists())
