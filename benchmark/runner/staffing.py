"""How many workers a run gets, and of which kind."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from eraselab.models.size import SD14, ModelSize, model_size
from eraselab.planning.downloads import downloads_for
from eraselab.planning.draws import attack_steps, edit_steps
from eraselab.planning.estimates import CORE_SECONDS
from eraselab.plugins.spec import MethodSpec
from eraselab.runner.arguments import RunOptions
from eraselab.runner.cluster import ray_workers
from eraselab.runner.loop import OneWorker, Workers
from eraselab.runner.preflight import require_ray
from eraselab.runner.processes import local_workers
from eraselab.runner.protocol import method_inputs
from eraselab.runner.worker import Setup
from eraselab.storage.history import History
from eraselab.suites.job import Job
from eraselab.types import Target
from eraselab.utils.devices import choose_device, free_memory

WORTH_A_PROCESS = 10  # estimated seconds of one core, for an edit
# A worker's memory: libraries and caches, and for each parameter its copy, gradient, Adam's moments and activations.
WORKER_BYTES, PARAMETER_BYTES = 2e9, 28


@contextmanager
def workers_for(setup: Setup, options: RunOptions, most: int = sys.maxsize) -> Iterator[Workers]:
    """As `workers` and `ray_address` say, up to `most`. Without them, a CPU gets as many processes as pay."""
    asked, address = min(options.get("workers") or 0, most) or None, options.get("ray_address")
    on_cpu = not address and choose_device(setup.device).type == "cpu"
    if on_cpu and (count := asked or min(processes_that_pay(setup), most)) > 1:
        with local_workers(setup, count) as local:
            yield local
    elif address or (asked or 1) > 1:
        require_ray()
        with ray_workers(setup, asked, address) as on_ray:
            yield on_ray
    else:
        yield OneWorker(setup)


def processes_that_pay(setup: Setup) -> int:
    """Gradients make poor use of several threads, so edits and searches gain by running side by side."""
    job, cores = setup.job, torch.get_num_threads()
    # A judge or an attack that the caller handed over as an object would act on a copy of itself.
    if cores == 1 or not all(isinstance(spec.origin, str) for specs in (job.attacks, job.judges) for spec in specs):
        return 1
    size = model_size(job.suite.model, job.suite.revision)
    a_step = size.effort(job.suite.sampler.size or size.side) * CORE_SECONDS
    attacking = attack_steps(job, job.targets[0])
    edits = [(method, edit_steps(job, method, target, size) + attacking) for method, target in _edits_to_make(setup)]
    if not (long := [(method, steps) for method, steps in edits if steps * a_step >= WORTH_A_PROCESS]):
        return 1
    if size.width >= SD14.width:  # threads serve it better, so a worker that runs out of edits would lose the gain
        busy = len(long) // 2
    else:  # one more draws the other models meanwhile, if they take long and the last model can be drawn in parts
        images = sum(len(job.cases(attack, job.targets[0])) for attack in job.attacks) * (len(job.methods) - 1)
        busy = len(long) + all(m.is_built_in and images * job.suite.sampler.steps >= steps for m, steps in long)
    return max(1, min(cores, busy, int(free_memory(torch.device("cpu")) / _worker_bytes(job, size))))


def _edits_to_make(setup: Setup) -> list[tuple[MethodSpec, Target]]:
    """Only a loaded model could ask the store, so this goes by the folder's records."""
    job = setup.job
    records = History(setup.out, job.suite.name).records() if setup.out and (setup.out / "store").is_dir() else []
    made = {(r.method, r.seed, r.provenance.get("inputs"), t) for r in records for t, key in r.models.items() if key}
    return [
        (method, target)
        for method in job.methods[1:]
        for inputs in [method_inputs(job, method) if made and method.is_cached else ""]
        for target in job.targets
        if (method.label, method.seed, inputs, target.name) not in made
    ]


def _worker_bytes(job: Job, size: ModelSize) -> float:
    weights = sum(download.size or 0 for download in downloads_for(job))
    return WORKER_BYTES + weights + PARAMETER_BYTES * size.parameters["network"]
