"""A call to `tune`, from its checks to its two files."""

from pathlib import Path

import pandas as pd

from eraselab.errors import BadInput, EraselabError
from eraselab.planning.downloads import fetch_downloads
from eraselab.planning.plan import Plan
from eraselab.plugins.space import Space
from eraselab.plugins.spec import MethodSpec
from eraselab.runner.arguments import TuneOptions
from eraselab.runner.preflight import check_cases, check_classes, check_folder, check_workers
from eraselab.runner.request import check_device, check_job, require_gpu_for_days, setup_of, suite_of
from eraselab.suites.job import Job
from eraselab.suites.loading import SuiteLike
from eraselab.tuning.best import base_table, write_best
from eraselab.tuning.development import development_job
from eraselab.tuning.search import check_space, space_of
from eraselab.tuning.trials import as_table, best, read_trials
from eraselab.utils.files import only_writer

MAX_TRIALS = 1000


def tune(suite: SuiteLike, trials: int, folder: Path, options: TuneOptions) -> pd.DataFrame:
    if not isinstance(trials, int) or not 1 <= trials <= MAX_TRIALS:
        raise BadInput(f"the number of trials must be from 1 to {MAX_TRIALS:,}, not {trials}")
    job = development_job(suite_of(suite, options), options)
    spaces = _spaces(job, named=bool(options.get("methods")))
    check_workers(options.get("workers"), None)
    check_cases(job)
    check_job(job, options)
    check_classes(job)
    check_folder(folder)
    table = base_table(suite, job.suite.name, options, folder)
    read_trials(folder)
    check_device(options)
    require_gpu_for_days(Plan(job), options)
    fetch_downloads(job)
    from eraselab.runner.staffing import workers_for
    from eraselab.tuning.loop import Tuner
    from eraselab.utils.devices import own_random_state

    setup = setup_of(job, options, folder)
    # A method's trials follow one another, so more workers than methods would only wait.
    with (
        only_writer(folder),
        own_random_state(),
        workers_for(setup, {"workers": options.get("workers")}, most=len(spaces)) as workers,
    ):
        tuner = Tuner(job, workers, folder, read_trials(folder))
        found = tuner.tune(spaces, trials)
        write_best(table, tuner.trials, found, folder)
    winners = {label: best(own) for label, own in found.items()}
    result = as_table([trial for own in found.values() for trial in own])
    result.attrs["best"] = {label: trial.options for label, trial in winners.items() if trial}
    result.attrs["exit_code"] = 0 if all(winners.values()) else EraselabError.exit_code
    return result


def _spaces(job: Job, named: bool) -> list[tuple[MethodSpec, Space]]:
    """Under the first seed. Of the suite's own methods, those with nothing to search, as a control, are passed over."""
    spaces = [(method, space_of(method, job)) for method in job.methods[1:] if method.seed == job.seeds[0]]
    spaces = [(method, space) for method, space in spaces if named or (space and not job.why_not(method))]
    if not spaces:
        raise BadInput("name a method to tune, as in --method esd")
    for method, space in spaces:
        if reason := job.why_not(method):
            raise BadInput(f"{method.label} cannot be tuned here: {reason}")
        check_space(method, space)
    if unranked := [
        attack.label for attack in job.attacks if attack.info.measures or attack.info.ranks_by == "nothing"
    ]:
        raise BadInput(f"the attack {unranked[0]} gives no score to tune by")
    return spaces
