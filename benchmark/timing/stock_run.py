"""A run done the stock way: the papers' scripts erase, diffusers' pipelines draw, and our judges score.

python -m eraselab.timing.stock_run SUITE OPTIONS_AS_JSON
"""

import copy
import json
import sys
from collections.abc import Sequence

from eraselab.engine.load import Pipeline, load_pipeline
from eraselab.runner.arguments import Options
from eraselab.runner.request import job_of
from eraselab.storage.image_cache import png
from eraselab.suites.job import Job
from eraselab.timing import stock
from eraselab.types import Case, Judge, Picture, Pixels, Target
from eraselab.utils.devices import choose_device, choose_dtype

BATCH = 32


def score(
    pipe: Pipeline, job: Job, target: Target, judges: Sequence[Judge], batch_size: int, originals: dict[Case, Pixels]
) -> None:
    """One model under every attack. `originals` are the unedited model's images, which fills it if it comes first."""
    sampler, is_unedited = job.suite.sampler, not originals
    for attack in job.attacks:
        cases = job.cases(attack, target)
        if is_unedited:
            new = list(dict.fromkeys(case.source for case in cases if case.source not in originals))
            originals |= zip(new, stock.generate(pipe, sampler, new, batch_size), strict=True)
        images = sources = [originals[case.source] for case in cases]
        if attack.name.startswith("ledits"):
            images = stock.ledits(pipe, cases, sources, **attack.options)
        elif attack.is_editor:
            images = stock.repaint(pipe, sampler, cases, sources, batch_size, **attack.options)
        elif not is_unedited:
            images = stock.generate(pipe, sampler, cases, batch_size)
        list(map(png, images))
        pictures = [Picture(a, c.concept, reference=b) for c, a, b in zip(cases, images, sources, strict=True)]
        for judge in judges:
            judge.score(pictures)


def run(suite: str, options: Options) -> None:
    """The methods can be ESD and UCE."""
    job, device = job_of(suite, options), choose_device(options.get("device"))
    base, target = load_pipeline(job.suite.model).to(device), job.targets[0]
    judges, originals = [judge.build(str(device)) for judge in job.judges], dict[Case, Pixels]()
    for method in job.methods:
        pipe = copy.deepcopy(base)
        if method.name == "esd":
            stock.esd(pipe, target.concepts[0], method.all_options)
        elif method.name == "uce":
            stock.uce(pipe, target.concepts, target.keep)
        score(pipe.to(dtype=choose_dtype(None, device)), job, target, judges, BATCH, originals)


if __name__ == "__main__":
    run(sys.argv[1], json.loads(sys.argv[2]))
