"""Asks Optuna which options to try next."""

from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial

from eraselab.plugins.space import Range, Space
from eraselab.tuning.trials import Trial

RANDOM_TRIALS = 5  # before the sampler has enough to learn from
DIGITS = 3


def propose(space: Space, earlier: list[Trial], seed: int) -> dict[str, Any]:
    """It follows from the earlier trials alone, so an interrupted search goes on as it would have."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {option: _distribution(values) for option, values in space.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=(1000 * seed + len(earlier)) % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(_as_optunas(trial, distributions) for trial in earlier)
    return {option: _rounded(value, space[option]) for option, value in study.ask(distributions).params.items()}


def _as_optunas(trial: Trial, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """A failure counts as a trial that scored nothing from the start, so that the sampler moves away from it."""
    return create_trial(
        state=TrialState.COMPLETE if trial.status == "complete" else TrialState.PRUNED,
        params=trial.options,
        distributions=distributions,
        value=trial.objective,
        intermediate_values=dict(enumerate([0.0] if trial.status == "failed" else trial.progress)),
    )


def _distribution(values: Range | list[Any]) -> BaseDistribution:
    if not isinstance(values, Range):
        return CategoricalDistribution(values)
    if isinstance(values.low, int) and isinstance(values.high, int):
        return IntDistribution(values.low, values.high, values.log)
    return FloatDistribution(values.low, values.high, values.log)


def _rounded(value: Any, values: Range | list[Any]) -> Any:
    """To what a paper would print, unless the range is too narrow for that."""
    if not isinstance(values, Range) or isinstance(value, int):
        return value
    short = float(f"{value:.{DIGITS}g}")
    return short if values.low <= short <= values.high else value
