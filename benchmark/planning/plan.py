"""What a job would draw, store, download and cost, in words."""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd

from eraselab.models.size import SD14, model_size
from eraselab.planning import estimates
from eraselab.planning.downloads import downloads_for
from eraselab.planning.draws import Draws, count_draws, span
from eraselab.planning.workload import Workload, worth_compiling
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.suites.job import Job
from eraselab.suites.sides import remarks_on_prompts
from eraselab.utils.progress import duration

ASSUMED = ", if this were Stable Diffusion 1.4 at 512 px"


class Plan:
    """All that is known of a run before anything loads."""

    def __init__(self, job: Job, keep_images: bool = False) -> None:
        suite, self.job = job.suite, job
        self.model = model_size(suite.model, suite.revision)
        targets = job.targets
        if suite.nearest:  # which neighbours are scored is known only once the model has run, but their number is now
            targets = [replace(t, neighbours=tuple(job.concepts.candidates(t)[: suite.nearest])) for t in targets]
        references = any(judge.needs_reference for judge in job.judges)
        self.workload = Workload(job, targets, suite.sampler.size or self.model.side, references, keep_images)
        self.workload = self.workload.expected()
        self.draws = count_draws(self.workload, self.model)
        if job.within:
            first = count_draws(self.workload.sampled(self.workload.sizes_for(0)), self.model)
            self.draws = {why: replace(n, fewest=first.get(why, Draws()).fewest) for why, n in self.draws.items()}
        self.total = sum(self.draws.values(), Draws())

    def cpu_seconds(self, cores: int, draws_cases: bool) -> float:
        """Without `draws_cases`, of the edits alone."""
        editing = [self.draws.get(purpose, Draws()) for purpose in ("by the methods", "to find neighbours")]
        steps = self.total.steps if draws_cases else sum(draws.steps for draws in editing)
        return estimates.cpu_seconds(self.workload, steps, self.model, cores)

    def table(self, compile: bool | None = None) -> pd.DataFrame:
        """The cases of the first attack, with the totals as lines in `attrs["totals"]`, and as numbers beside them."""
        job, on_sandbox = self.job, self.job.suite.sandbox
        cases_under = self.workload.cases_under if job.within else job.cases
        targets_of = self.workload.targets if job.within else job.targets
        cases = dict.fromkeys(case for target in targets_of for case in cases_under(job.attacks[0], target))
        rows = [(c.number, c.prompt, c.seed, c.sample, c.concept, c.edit) for c in cases]
        table = pd.DataFrame(rows, columns=["case_number", "prompt", "seed", "sample", "concept", "edit"])

        disk = estimates.disk_bytes(
            self.workload, self.model, estimates.SANDBOX_PNG if on_sandbox else estimates.PHOTO_PNG
        )
        targets, models = len(job.targets), (len(job.methods) - 1) * len(job.targets)
        lines = [
            f"{job.suite.name} on {job.suite.model}: {targets} target(s), so {models} edited model(s)",
            f"in all: {self.total} images, the unedited model's included",
            *self._sample(),
            f"disk: about {size(sum(disk.values()))} ({', '.join(f'{k} {size(v)}' for k, v in disk.items() if v)})"
            + (ASSUMED if not self.model.is_known else ""),
            *self._hardware(compile),
            *self._downloads(),
            *self._details(),
        ]
        table.attrs = {
            "totals": lines,
            "images": (self.total.fewest, self.total.most),
            "bytes": round(sum(disk.values())),
        }
        return table

    def _sample(self) -> Iterator[str]:
        if self.job.within:
            whole = sum(count_draws(self.workload.sampled({}), self.model).values(), Draws())
            yield (
                f"within {self.job.within:g} points: the fewest if every accuracy is near 0 or 100%, and the most if "
                "near 50%, which the figures below assume. Accuracies of a few concepts, and widely spread means, "
                f"can take more, up to the whole suite's {whole}"
            )

    def _hardware(self, compile: bool | None) -> Iterator[str]:
        workload = self.workload
        if self.model.width < SD14.width:
            yield "GPU memory: none is needed for a model this small"
            return
        methods = [method for method in self.job.methods if not self.job.why_not(method)]
        if (family := self.job.suite.family) and family.is_large:
            peaks = estimates.gpu_gigabytes(methods, family)
            listed = ", ".join(f"{peak:.1f} GB for {label}" for label, peak in peaks.items())
            yield f"GPU memory: {listed}, on {family.title}'s released architecture in bfloat16"
            yield f"time: not measured for {family.title}"
            return
        peaks = estimates.gpu_gigabytes(methods)
        most = max(peaks, key=peaks.__getitem__)
        same = self.model.is_known and self.model.parameters == SD14.parameters and workload.side == SD14.side
        caveat = "" if same else ASSUMED
        yield f"GPU memory: {peaks[most]:.1f} GB, for {most}{caveat}"
        if compile is None:
            compile = worth_compiling(
                len(self.job.methods) * workload.size * self.job.suite.sampler.steps, workload.side
            )
        seconds = estimates.h100_seconds(workload, self.total.steps, compile)
        bound = "about" if self.total.fewest == self.total.most else "at most about"
        yield f"time: {bound} {duration(seconds)} on one NVIDIA H100{caveat}"

    def _downloads(self) -> Iterator[str]:
        missing = [download for download in downloads_for(self.job) if not download.cached]
        known = [download.size for download in missing if download.size]
        yield (
            f"to download: {('at least ' if len(known) < len(missing) else '')}{size(sum(known))}"
            if missing
            else "to download: nothing"
        )
        for download in missing:
            yield f"  {download.name}: {size(download.size) if download.size else 'size unknown'}"

    def _details(self) -> Iterator[str]:
        job = self.job
        specs: list[MethodSpec | AttackSpec] = [*job.methods, *job.attacks]
        for spec in specs:
            if reason := job.why_not(spec):
                yield f"{spec.label}: n/a, as {reason}"
        for attack in (attack for attack in job.attacks if not job.why_not(attack)):
            counts = [len(work[attack.label]) for work in self.workload.cases.values()]
            yield f"{attack.label}: {span(min(counts), max(counts))} images a model"
        yield "drawn: " + "; ".join(f"{draws} {purpose}" for purpose, draws in self.draws.items())
        if theirs := [method.label for method in job.methods if not method.is_built_in]:
            yield f"not counted: the time, memory and images that {', '.join(theirs)} takes for itself"
        yield from remarks_on_prompts(job)
        if job.suite.remark:
            yield job.suite.remark


def size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.{int(count < 1e7)}f} MB"
