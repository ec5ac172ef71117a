"""How many images a run draws, and how many denoising steps that takes. Loads nothing."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace

from eraselab.models.size import ModelSize
from eraselab.planning.workload import Workload
from eraselab.plugins.info import AttackCost, AttackUse, MethodCost
from eraselab.plugins.spec import PLAIN_ATTACK, MethodSpec
from eraselab.suites.job import Job
from eraselab.types import Case, Target

GRADIENT_STEP = 1.5  # a pass forward and back for one text, in guided sampling steps, which are two passes forward


@dataclass(frozen=True)
class Draws:
    """A search stops at a detection, and debiasing once it is done, so some counts are known only within limits."""

    fewest: int = 0
    most: int = 0
    steps: float = 0  # guided sampling steps of single images, at most

    def __add__(self, other: "Draws") -> "Draws":
        return Draws(self.fewest + other.fewest, self.most + other.most, self.steps + other.steps)

    def __str__(self) -> str:
        return span(self.fewest, self.most)


def span(fewest: int, most: int) -> str:
    return f"{fewest:,}" if fewest == most else f"{fewest:,} to {most:,}"


def count_draws(workload: Workload, model: ModelSize) -> dict[str, Draws]:
    """By purpose, for a run that starts from nothing. What a user's method draws for itself is not known."""
    job, totals = workload.job, defaultdict[str, Draws](Draws)
    drawing = [method for method in job.methods[1:] if method.info.role != "reads images" and not job.why_not(method)]
    for target in (None, *workload.targets):
        for purpose, draws in _of_model(workload, target):
            for method in drawing if target else job.methods[:1]:
                # Another seed of an untrained method may well give the same model, whose images are stored.
                may_repeat = method.seed > job.seeds[0] and not method.trains
                totals[purpose] += replace(draws, fewest=0) if may_repeat else draws
    for target in workload.targets:
        for method in (method for method in job.methods[1:] if not job.why_not(method)):
            if workload.references and job.sensitive and method.info.role == "reads images":
                totals["as references"] += _plain(job, len(workload.cases[target].get(PLAIN_ATTACK.label, ())))
            totals["by the methods"] += _by_method(job, method, target, model)
    if job.suite.nearest or any(job.seeks_neighbours(m, target) for m in job.methods for target in job.targets):
        names = {name for target in job.targets for name in (*target.concepts, *job.concepts.candidates(target))}
        totals["to find neighbours"] += _plain(job, len(names) * job.suite.neighbourhood.images)
    return {purpose: draws for purpose, draws in totals.items() if draws.most}


def _of_model(workload: Workload, target: Target | None) -> Iterator[tuple[str, Draws]]:
    """The base model's draws, or one edited model's. A sensitive run keeps no image, so it draws some again."""
    job, plain, sources = workload.job, set[Case](), set[Case]()
    for attack in (attack for attack in job.attacks if not job.why_not(attack)):
        cases = workload.cases_of(attack, target)
        count, starts = len(cases), {case.source for case in cases}
        use = AttackUse(attack.options, cases, job.suite.sampler.steps)
        cost = attack.info.cost(use) if attack.info.cost else AttackCost()
        if attack.is_editor:
            yield "to be scored", Draws(count, count, cost.steps or count * use.steps)
            sources |= starts
            if job.sensitive:
                yield "as editors' sources", _plain(job, len(starts))
        elif attack.info.as_asked or attack.is_search:
            plain |= starts
        elif attack.info.measures:
            yield "to be scored", Draws(steps=cost.steps)
            sources |= starts
            if job.sensitive:
                yield "as editors' sources", _plain(job, count)
        elif attack.changes_weights:  # for the base model too, what it does may depend on the target
            models = [target] if target else workload.targets
            count = sum(len(workload.cases_of(attack, each)) for each in models)
            examples = cost.examples * len(models) if job.sensitive or not target else 0
            yield "to be scored", _plain(job, count) + Draws(steps=len(models) * cost.gradients * GRADIENT_STEP)
            yield "for attacks to train on", _plain(job, 0, examples)
            if workload.references and job.sensitive:
                yield "as references", _plain(job, count)
            elif workload.references and not target:
                plain |= starts
        else:
            yield "to be scored", _plain(job, count)
        if attack.is_search:
            # It draws none of these if the plain prompts all succeed. The base model's examples serve every model.
            examples = cost.examples + cost.references if job.sensitive else 0 if target else cost.examples
            yield "in searches", _plain(job, 0, cost.tries + examples) + Draws(steps=cost.gradients * GRADIENT_STEP)
            if job.sensitive:
                yield "in searches", _plain(job, count)
                yield "as references", _plain(job, count * workload.references)
    yield "to be scored", _plain(job, len(plain))
    if job.sensitive and target and workload.references:
        yield "as references", _plain(job, len(plain))
    if not (job.sensitive or target or job.suite.sources.folder):
        yield "as editors' sources", _plain(job, len(sources if job.suite.sources.model else sources - plain))


def _plain(job: Job, fewest: int, most: int | None = None) -> Draws:
    most = fewest if most is None else most
    return Draws(fewest, most, most * job.suite.sampler.steps)


def _by_method(job: Job, method: MethodSpec, target: Target, model: ModelSize) -> Draws:
    cost = method_cost(job, method, target, model)
    probes = int(method.is_built_in and method.is_cached and not method.info.only_weights)  # see `erasing.cached`
    return _plain(job, cost.images, cost.most_images) + _plain(job, probes)


def edit_steps(job: Job, method: MethodSpec, target: Target, model: ModelSize) -> float:
    """Roughly how long an edit takes, in guided sampling steps. A user's is taken to be long."""
    if job.why_not(method) or (method.is_built_in and not method.is_cached):
        return 0
    if not method.is_built_in:
        return math.inf
    cost, options = method_cost(job, method, target, model), method.all_options
    examples = (cost.steps or options["steps"]) * options["batch"] if method.trains else 0
    return examples * (1 + GRADIENT_STEP) + cost.images * job.suite.sampler.steps


def attack_steps(job: Job, target: Target) -> float:
    """The most that the attacks on one erased model spend on gradients, in the same unit."""
    costs = [
        attack.info.cost(AttackUse(attack.options, job.cases(attack, target), job.suite.sampler.steps))
        for attack in job.attacks
        if attack.info.cost and not job.why_not(attack)
    ]
    return GRADIENT_STEP * sum(cost.gradients for cost in costs)


def method_cost(job: Job, method: MethodSpec, target: Target, model: ModelSize) -> MethodCost:
    """Nothing, for a method that loads its result or does not say."""
    if job.why_not(method) or not (method.is_cached and method.info.cost):
        return MethodCost()
    use = job.use(method, target)
    return method.info.cost(replace(use, concepts=use.concepts[-1:]) if method.in_turn else use, model)
