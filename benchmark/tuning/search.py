"""One method's search: its space, its trials so far, and the trial that is under way."""

from dataclasses import dataclass, field, replace
from statistics import fmean, median
from typing import Any, Self

from eraselab.errors import BadInput
from eraselab.metrics.measure import Row
from eraselab.plugins.options import parse_options, split_label, with_options
from eraselab.plugins.space import Range, Space, checked_space
from eraselab.plugins.spec import MethodSpec
from eraselab.runner.protocol import method_inputs
from eraselab.suites.job import Job
from eraselab.tuning.trials import Trial
from eraselab.utils.files import digest

FULL_TRIALS = 2  # must be complete before any is stopped early


def space_of(method: MethodSpec, job: Job) -> Space:
    """What it declares and the suite adds, without the options that the user has fixed, also by a partial."""
    fixed = {*parse_options(split_label(method.written)[1]), *getattr(method.origin, "keywords", ())}
    merged = {**method.info.space, **checked_space(job.suite.space.get(method.name, {}))}
    return {option: values for option, values in merged.items() if option not in fixed}


def check_space(method: MethodSpec, space: Space) -> None:
    """Refuse one that is empty, or that has an option or a value which the method does not take."""
    if not space:
        raise BadInput(
            f"{method.label} has no option to search: declare some, as in "
            "@eraselab.MethodInfo(space={'strength': eraselab.Range(0.5, 2.0)}), or in a suite's [space] table"
        )
    ends = {name: [values.low, values.high] if isinstance(values, Range) else values for name, values in space.items()}
    for at in range(max(map(len, ends.values()))):
        _ = _with(method, {option: values[at % len(values)] for option, values in ends.items()}).options


def identity(method: MethodSpec, space: Space, job: Job, protocols: object) -> str:
    """The suite's own values of the searched options are left out, since tuning is what changes them."""
    rest = replace(method, given={name: value for name, value in method.given.items() if name not in space})
    code = method.name if method.is_built_in else rest.code.digest
    return digest(code, method_inputs(job, rest), method.seed, repr(sorted(space.items())), protocols)[:12]


def _with(method: MethodSpec, options: dict[str, Any]) -> MethodSpec:
    return replace(method, given=method.given | options)


def _in_a_suite(method: MethodSpec) -> str:
    """What gives the same row in a suite's `methods`, also if a grid or a dictionary has named it."""
    if not isinstance(method.origin, str):
        return ""
    name, text = split_label(method.written)
    options = parse_options(text)
    if method.label in (method.written, options.get("name")):
        return method.written
    return with_options(name, options | {"name": method.label.replace(",", ";")})  # a comma could begin an option


@dataclass
class OpenTrial:
    """A trial under way, which takes the development concepts one after another."""

    method: MethodSpec  # with the trial's options
    trial: Trial
    rivals: list[Trial]  # the complete ones so far
    rows: list[list[Row]] = field(default_factory=list)  # for each concept so far, one for each attack

    @classmethod
    def of(cls, method: MethodSpec, search: str, options: dict[str, Any], earlier: list[Trial]) -> Self:
        number = len(earlier) + 1
        trial = Trial(method.label, number, "stopped", 0, 0, 0, [], options, _in_a_suite(method), search)
        rivals = [each for each in earlier if each.status == "complete"]
        tried = replace(_with(method, options), label=f"{method.label}, trial {number}")
        if tried.source() != method.source():  # each trial reads a user's files afresh
            raise BadInput(f"{method.name} has changed since tuning began; the same command starts a new search")
        return cls(tried, trial, rivals)

    def add(self, rows: list[Row], left: int) -> bool:
        """Take in a concept's rows, with `left` concepts to come. Returns whether the trial goes on."""
        self.rows.append(rows)
        if unscored := [row for row in rows if "score" not in row.metrics]:
            note = "; ".join(unscored[0].notes) or unscored[0].status
            self.trial = replace(self.trial, status="failed", objective=0, erasure=0, retention=0, note=note)
            return False
        score, erasure, retention = map(self._mean, ("score", "erasure", "retention"))
        self.trial.objective, self.trial.erasure, self.trial.retention = score, erasure, retention
        self.trial.status = "stopped" if left else "complete"
        self.trial.progress.append(score)
        return bool(left) and not self._lags()

    def _lags(self) -> bool:
        """The median stopping rule (Golovin et al., 2017), on the concepts so far."""
        theirs = [rival.progress[len(self.rows) - 1] for rival in self.rivals]
        return len(theirs) >= FULL_TRIALS and self.trial.objective < median(theirs)

    def _mean(self, metric: str) -> float:
        return round(fmean(row.metrics[metric].value for rows in self.rows for row in rows), 2)
