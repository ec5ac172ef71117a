"""The races in all that takes gradients or changes weights."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from eraselab.engine.weights import weights_of
from eraselab.errors import EraselabError
from eraselab.planning.workload import Workload
from eraselab.plugins.options import with_options
from eraselab.plugins.spec import AttackSpec, MethodSpec, built_in
from eraselab.runner.worker import Worker
from eraselab.suites.job import Job
from eraselab.timing import stock
from eraselab.timing.race import PLAINLY, Lap, Race, apart

RATES = ("3e-4", "6e-4", "1e-3", "2e-3")


def scripts(race: Race) -> Iterator[Lap]:
    """UCE and ESD beside their papers' scripts."""
    worker, host, target = race.worker, race.worker.host, race.job.targets[0]
    erased, kept = [f"artist {i}" for i in range(100)], [f"painter {i}" for i in range(400)]
    many = replace(target, concepts=tuple(erased), keep=tuple(kept))
    edit, pipe = worker.erase(MethodSpec.parse("uce:alignment=last-token"), many), host.copy()
    seconds = race.timed(partial(stock.uce, pipe, erased, kept))[0]
    difference = float(np.mean([apart([w], [weights_of(pipe)[name].cpu()]) for name, w in edit.weights.items()]))
    yield Lap("uce, 100 erased and 400 kept", "edit", edit.cost["seconds"], seconds, "its 2025 script", difference)

    steps = 96 if race.full or not race.on_cpu else 32
    esd = MethodSpec.parse(f"esd:steps={steps},sampling_steps={race.sampler.steps}")
    theirs = race.timed(partial(stock.esd, host.copy(), target.concepts[0], esd.all_options | {"steps": 6}), 6)[0]
    for latents in ("trained", "frozen"):
        host.memory.clear()  # or the second would use the first's trajectories
        seconds = worker.erase(MethodSpec.parse(f"{esd.label},latents={latents}"), target).cost["seconds"] / steps
        feature = f"esd, 16 trajectories of the {latents} model for 32 steps"
        yield Lap(feature, "step", seconds, theirs, "float32, a trajectory a step")


def methods(race: Race) -> Iterator[Lap]:
    """Each chosen method's edit, with the suite's settings."""
    target = race.job.targets[0]

    def edit(worker: Worker, method: MethodSpec) -> None:
        with worker.erase(method, target):  # leaving it ends the process of a user's method
            pass

    edit(race.worker, MethodSpec.parse("uce"))  # a process's first edit also imports and warms up
    for method in race.job.methods[1:]:
        short = replace(method, given=method.given | race.lengths(method))
        seconds = race.timed(partial(edit, race.worker_for(race.job), short))[0]
        with race.plain_worker(race.job) as plain:
            theirs = race.timed(partial(edit, plain, short))[0]
        yield Lap(f"edit by {race.shortened(method, method.label)}", "edit", seconds, theirs, PLAINLY)


def esd_grid(race: Race, rates: tuple[str, ...]) -> str:
    """ESD with the suite's settings, at these learning rates, if any."""
    esd = Job(race.job.suite, methods=["esd"]).methods[1]
    return with_options("esd", race.lengths(esd) | ({"lr": "|".join(rates)} if rates else {}))


def sweep(race: Race) -> Iterator[Lap]:
    """The edits alone, in one process. The script does the same work at every rate, so it is timed at one."""
    job = Job(race.job.suite, methods=[esd_grid(race, RATES)])
    worker, target, grid = race.worker_for(job), job.targets[0], job.methods[1:]
    options = grid[0].all_options
    seconds = race.timed(lambda: [worker.erase(method, target) for method in grid], len(grid) * options["steps"])[0]
    theirs = race.timed(partial(stock.esd, worker.host.copy(), target.concepts[0], options), options["steps"])[0]
    feature = f"esd, {options['steps']} steps at each of {len(grid)} rates"
    yield Lap(feature, "step", seconds, theirs, f"its script's loop, batch {options['batch']}")


def searches(race: Race) -> Iterator[Lap]:
    """The searches, the attacks on weights and the measurements, each on UCE's model. Diffusers has none of them."""
    suite = race.job.suite
    for name in (attack.name for attack in built_in("attack") if _is_search(attack) and not race.job.why_not(attack)):
        first = AttackSpec.rows(name, suite.attack)[0]  # of those that it sweeps
        label = race.shortened(first, first.label)
        job = Job(suite, limit=16 if race.full else 2, methods=["uce"], attacks=[label], judges=["sandbox"])
        seconds = _evaluating(race, race.worker_for(job))
        with race.plain_worker(job) as plain:
            theirs = _evaluating(race, plain)
        yield Lap(f"{label}, {job.limit} cases", "model", seconds, theirs, PLAINLY)


def _is_search(attack: AttackSpec) -> bool:
    return attack.info.prompts != "file" and (attack.takes("attacker") or attack.changes_weights)


def _evaluating(race: Race, worker: Worker) -> float:
    job = worker.job
    worker.begin(Workload(job, job.targets[:1], worker.host.size, worker.describe().references))
    seconds, outcomes = race.timed(partial(worker.evaluate, job.methods[1], job.targets[0]))
    for label, outcome in outcomes.items():
        if outcome.problem:  # a failure would look quick
            raise EraselabError(f"{label} could not be timed: {outcome.problem['message']}")
    return seconds
