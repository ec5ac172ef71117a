"""Asks Optuna which options to try next."""

import math
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial, TrialState, create_trial
from scipy.stats.qmc import LatinHypercube

from eraselab.plugins.space import Range, Space
from eraselab.tuning.trials import Trial

SPREAD_TRIALS = 5  # before the sampler has enough to learn from
DIGITS = 3


def propose(space: Space, earlier: list[Trial], seed: int) -> dict[str, Any]:
    """It follows from the earlier trials alone, so an interrupted search goes on as it would have."""
    if len(earlier) < SPREAD_TRIALS:  # so few random ones could all miss the same part of a range
        shares = LatinHypercube(len(space), seed=seed).random(SPREAD_TRIALS)[len(earlier)]
        return {option: _at(float(share), space[option]) for option, share in zip(space, shares, strict=True)}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    distributions = {option: _distribution(values) for option, values in space.items()}
    sampler = optuna.samplers.TPESampler(n_startup_trials=0, seed=(1000 * seed + len(earlier)) % 2**32)
    study = optuna.create_study(direction="maximize", sampler=sampler)
    study.add_trials(_as_optunas(trial, distributions) for trial in earlier)
    return {option: _rounded(value, space[option]) for option, value in study.ask(distributions).params.items()}


def _at(share: float, values: Range | list[Any]) -> Any:
    """The value that lies this far, from 0 to 1, through the range or list."""
    if not isinstance(values, Range):
        return values[int(share * len(values))]
    low, high = values.low, values.high + values.is_whole
    value = low * (high / low) ** share if values.log else low + (high - low) * share
    return math.floor(value) if values.is_whole else _rounded(value, values)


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
    if values.is_whole:
        return IntDistribution(int(values.low), int(values.high), values.log)
    return FloatDistribution(values.low, values.high, values.log)


def _rounded(value: Any, values: Range | list[Any]) -> Any:
    """To what a paper would print, unless the range is too narrow for that."""
    if not isinstance(values, Range) or isinstance(value, int):
        return value
    short = float(f"{value:.{DIGITS}g}")
    return short if values.low <= short <= values.high else value
