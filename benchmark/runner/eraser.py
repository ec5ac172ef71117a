"""Applies a job's methods to its targets: here or in a process of their own, at once or in turn, or from the cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from eraselab.engine.weights import Weights
from eraselab.erasure.context import Brief, Context
from eraselab.erasure.erased_model import UNEDITED, ErasedModel
from eraselab.erasure.erasing import HELPERS, apply_here, cached
from eraselab.erasure.method_guest import Assignment
from eraselab.erasure.method_process import MethodProcess
from eraselab.erasure.model_host import ModelHost
from eraselab.errors import NotApplicable
from eraselab.plugins.spec import PLAIN_ATTACK, MethodSpec
from eraselab.suites.job import Job
from eraselab.suites.schema import Sources
from eraselab.types import Target
from eraselab.utils.files import digest, file_digest

PROBES = 4  # prompts on which a user's pipeline is compared with the engine


class Eraser:
    """Makes erased models from one host's base model. `judge` gives a judge by name, for methods that ask for one."""

    def __init__(self, job: Job, host: ModelHost, judge: Callable[[str], Any]) -> None:
        self.job, self.host, self.judge = job, host, judge
        self._last_turn: tuple[object, tuple[str, ...], ErasedModel] | None = None  # a method, its concepts, its model

    def erase(self, method: MethodSpec, target: Target) -> ErasedModel:
        ctx = Context(Brief.of(self.job, target, method.seed), self.judge, self.host)
        in_turn = method.in_turn and len(target.concepts) > 1 and method.info.role != "control"
        # The first turn may be told of concepts that the later ones erase.
        first_turn = Brief.of(self.job, self.job.concepts.target(target.concepts[:1])) if in_turn else None
        apply = partial(self._apply_in_turn if in_turn else self._apply, method, target, ctx)
        if method.is_cached:
            code = method.name if method.is_built_in else [method.code.digest, method.training]
            recipe = digest(self.host.key, code, method.options, ctx.brief, self.job.suite.judge, first_turn)
            helpers = [module for judge in self.job.helper_judges([method]) for module in judge.modules]
            erased = cached(self.host, ctx, recipe, [__name__, *(method.modules or HELPERS), *helpers], apply)
        else:
            erased, _ = apply()
            if method.info.reads and not erased.is_only_weights:  # a later run knows it again by its files
                files = method.info.reads(self.job.use(method, target))
                erased.identity = digest(method.name, ctx.concepts, *map(file_digest, files))
        self._last_turn = ((method.label, method.seed), target.concepts, erased) if method.in_turn else None
        return erased

    def _apply(self, method: MethodSpec, target: Target, ctx: Context) -> tuple[ErasedModel, Weights]:
        """The erased model, and its weights packed for the cache."""
        try:
            if method.is_built_in:
                return apply_here(self.host, method, ctx)
            erased = MethodProcess(self.host, ctx, self.job.judge).apply(self._assignment(method, target, ctx))
            return erased, erased.weights
        finally:
            ctx.low_rank.clear()

    def _apply_in_turn(self, method: MethodSpec, target: Target, ctx: Context) -> tuple[ErasedModel, Weights]:
        """Tell the method of one concept at a time, and give it the weights that it left the time before."""
        whose, done, erased = self._last_turn or ("", (), UNEDITED)
        if whose != (method.label, method.seed) or done != target.concepts[: min(len(done), len(target.concepts) - 1)]:
            done, erased = (), UNEDITED
        for turn in range(len(done), len(target.concepts)):
            if not erased.is_only_weights:
                with erased:
                    raise NotApplicable("the method does more than change weights, so no turn can build on another")
            so_far = self.job.concepts.target(target.concepts[: turn + 1])
            own = Context(
                replace(Brief.of(self.job, so_far, method.seed), concepts=[so_far.concepts[-1]]), self.judge, self.host
            )
            own.earlier, before = erased.weights, erased
            erased, _ = self._apply(method, target, own)
            erased.kept = sorted({*before.kept, *erased.kept})
            erased.cost["seconds"] = round(erased.cost["seconds"] + before.cost.get("seconds", 0), 2)
            ctx.judges_used |= own.judges_used
        return replace(erased, remarks=[*erased.remarks, "erased in turn"]), erased.weights

    def _assignment(self, method: MethodSpec, target: Target, ctx: Context) -> Assignment:
        suite, host = self.job.suite, self.host
        # Whatever the run's attacks are, since the model's identity rests on the probes.
        cases = self.job.cases(PLAIN_ATTACK, target)
        erased, others = ([c.prompt for c in cases if (c.concept in target.concepts) == side] for side in (True, False))
        probes = [*erased[:1], *erased[-1:], *others[:1], *others[-1:], *[target.concepts[0]] * PROBES][:PROBES]
        return Assignment(
            code=method.code,
            brief=ctx.brief,
            earlier=list(ctx.earlier),
            probes=probes,
            model=Sources(model=suite.model, revision=suite.revision, sampler=suite.sampler),
            device=host.device,
            dtype=host.dtype,
            batch_size=host.engine.batch_size,
            threads=torch.get_num_threads(),
            sensitive=self.job.sensitive,
        )
