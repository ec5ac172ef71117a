"""The verbs that take a suite through its methods and attacks, or prepare for that."""

from collections.abc import Sequence
from pathlib import Path
from typing import Unpack

import pandas as pd

from eraselab.api.results import exit_code, shown
from eraselab.planning.downloads import fetch_downloads, job_to_fetch
from eraselab.runner.arguments import Options, Place, RunOptions, TuneOptions, listed, verb
from eraselab.runner.request import check_device, metrics_of, plan_of
from eraselab.runner.whole_run import finished_run
from eraselab.suites.loading import SuiteLike


@verb
def run(suite: SuiteLike = "sandbox", *, show: bool = False, **options: Unpack[RunOptions]) -> pd.DataFrame:
    """Score methods, write the tables and the report, and return the leaderboard.

    Args:
        suite: A built-in suite's name, a TOML file, or a dictionary like one.
        show: Print the tables, as the command line does.
        **options

    Returns:
        A row for each method and attack. `attrs["exit_code"]` is 3 if one of this run's is incomplete or failed, and
        `attrs["tracebacks"]` has the traceback of each method's first failure.

    Example:
        >>> board = eraselab.run("sandbox", methods=["uce", my_method], concepts="fox", attacks="prompt")
        >>> board[["method", "acc_e", "acc_p"]]
    """
    planned, folder, baselines = plan_of(suite, options, job_to_fetch)
    job, theirs = planned.job, [record for records in baselines for record in records]
    from eraselab.report.build import rebuild

    with finished_run(planned, options, folder, baselines) as (own, tracebacks):
        board = shown(rebuild(theirs, folder, metrics=metrics_of(job, options), own=own), show)
    ours = board[(board["suite"] == job.suite.name) & board["method"].isin([m.label for m in job.methods])]
    ours = ours[ours["attack"].isin([attack.label for attack in job.attacks])]
    board.attrs |= {"exit_code": exit_code(ours), "tracebacks": tracebacks}
    return board


@verb
def plan(suite: SuiteLike = "sandbox", **options: Unpack[RunOptions]) -> pd.DataFrame:
    """The cases that a run would draw, and what it would cost. It refuses what `run` would, and loads no model.

    Args:
        suite: As for `run`.
        **options

    Returns:
        The cases of the first attack. `attrs["totals"]` has the run's cost in words, `attrs["images"]` the fewest and
        most images, and `attrs["bytes"]` the disk.

    Example:
        >>> print(*eraselab.plan("characters", methods="uce").attrs["totals"], sep="\\n")
    """
    planned = plan_of(suite, options)[0]
    if not options.get("ray_address"):
        check_device(options)
    return planned.table(options.get("compile"))


@verb
def fetch(suite: SuiteLike = "sandbox", **options: Unpack[RunOptions]) -> pd.DataFrame:
    """Download all that a run needs, so that it can go on without a network, and list it.

    Args:
        suite: As for `run`.
        **options

    Example:
        >>> eraselab.fetch("imagenette")["bytes"].sum()
    """
    job = plan_of(suite, options, job_to_fetch)[0].job
    rows = [(download.name, download.size) for download in fetch_downloads(job)]
    return pd.DataFrame(rows, columns=["name", "bytes"]).astype({"bytes": "Int64"})


@verb
def tune(suite: SuiteLike = "sandbox", *, out: Place, trials: int = 10, **options: Unpack[TuneOptions]) -> pd.DataFrame:
    """Search each method's options on the suite's development concepts, and write `trials.csv` and `best.toml`.

    Args:
        suite: As for `run`. `concepts`, `attacks` and `limit` take the place of those in its `[tuning]` table.
        out: The folder to write. Tuning again resumes.
        trials: How many each method gets.
        **options

    Returns:
        A row for each trial. `attrs["best"]` has each method's best options, and `attrs["exit_code"]` is 3 if all the
        trials of one failed.

    Example:
        >>> eraselab.tune("sandbox-robustness", methods="my.py:erase", out="tuned").attrs["best"]
    """
    from eraselab.tuning import request

    return request.tune(suite, trials, Path(out).expanduser().resolve(), options)


@verb
def speed(
    parts: str | Sequence[str] | None = None,
    *,
    sd14: bool = False,
    images: int = 128,
    full: bool = False,
    **options: Unpack[Options],
) -> pd.DataFrame:
    """Time features beside the stock way, and return the ratios.

    Args:
        parts: Some of those that `eraselab speed --help` lists. By default all.
        sd14: Use Stable Diffusion 1.4's networks with random weights, instead of the sandbox.
        images: The size of the generation job, which decides whether to compile.
        full: Run whole suites, trainings and searches. By default they are cut short.
        **options

    Example:
        >>> eraselab.speed("generation")[["feature", "stock", "ratio"]]
    """
    from eraselab.timing import request

    return request.speed(listed(parts), sd14, images, full, options)
