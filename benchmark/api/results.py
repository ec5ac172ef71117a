"""The verbs that work on a folder of stored scores. None loads a model."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from eraselab.errors import BadInput, EraselabError
from eraselab.metrics.own import checked_metrics
from eraselab.report.published.figures import names_published
from eraselab.runner.arguments import Place, Plugins, listed
from eraselab.storage import cache
from eraselab.storage.baselines import names_shipped, scores_folder
from eraselab.storage.history import replaced_models
from eraselab.storage.merging import read_folder
from eraselab.utils.files import only_writer

if TYPE_CHECKING:
    from eraselab.report.build import Leaderboard


def leaderboard(
    *folders: Place,
    out: Place | None = None,
    mine: Collection[str] | None = None,
    metrics: Plugins = None,
    show: bool = False,
) -> pd.DataFrame:
    """Rank the methods of several runs together, and write the tables and the report from their stored scores.

    Args:
        folders: Runs' folders, folders of those, or the names of built-in suites whose scores ship.
        out: Where to write, by default the first folder.
        mine: The methods to compare with the best of the others, by default those that are not built in.
        metrics: Metrics of your own for the tables, as "my.py:name" or functions.
        show: Print the tables, as the command line does.

    Example:
        >>> eraselab.leaderboard("runs/mine", "results/sandbox").to_parquet("board.parquet")
    """
    if not folders:
        raise BadInput("name at least one folder of scores")
    if not out and names_shipped(folders[0]):
        raise BadInput(f"{folders[0]} stands for scores in the package, so name a folder to write to with --out")
    from eraselab.report.build import rebuild

    own = checked_metrics(listed(metrics))
    runs = [folders[0], *(folder for folder in folders[1:] if not names_published(folder))]  # those are shown anyway
    records = [record for folder in runs for record in read_folder(scores_folder(folder))]
    mine = None if mine is None else listed(mine)
    board = shown(rebuild(records, Path(out or folders[0]).expanduser(), metrics=own, mine=mine), show)
    board.attrs["exit_code"] = exit_code(board)
    return board


def scores(folder: Place) -> pd.DataFrame:
    """The per-image scores of all the records in a folder, each row with its suite, attack, method and `method_seed`.

    Args:
        folder: A run's folder, a folder of those, or a built-in suite's name for the scores that ship with eraselab.

    Example:
        >>> images = eraselab.scores("runs/sandbox")
        >>> images.query("erased and found == 1 and method != 'none'")[["method", "prompt", "seed"]]
    """
    records = read_folder(scores_folder(folder))
    labels = [(record.suite, record.attack, record.method, record.seed) for record in records]
    names = ["suite", "attack", "method", "method_seed", None]
    table = pd.concat([record.scores for record in records], keys=labels, names=names)
    return table.reset_index(level=[0, 1, 2, 3], allow_duplicates=True).reset_index(drop=True)


def check(
    folder: Place,
    against: Place,
    *,
    out: Place | None = None,
    tolerance: Mapping[str, float] | None = None,
    alpha: float = 0.05,
    metrics: Plugins = None,
) -> pd.DataFrame:
    """Find what has become worse than in a baseline, and write `check.md` and `check.xml`.

    Args:
        folder: The new run.
        against: The baseline's folder, a built-in suite's name, or "published" for the papers' figures.
        out: Where to write, by default `folder`.
        tolerance: The change that passes, by metric, where that is not the metric's own.
        alpha: The chance of any false alarm, over all comparisons together.
        metrics: Metrics of your own to compare too, as "my.py:name" or functions.

    Returns:
        A finding for each comparison, worst first. `attrs["exit_code"]` is 0, or 1 for a regression or a disagreement,
        or 3 when rows are missing.

    Example:
        >>> findings = eraselab.check("runs/tonight", "runs/baseline", tolerance={"acc_p": 2})
        >>> findings.query("finding == 'regression'")
    """
    from eraselab.report import gate

    new, place = (Path(each).expanduser() for each in (folder, out or folder))
    return gate.check(new, scores_folder(against), place, tolerance or {}, alpha, checked_metrics(listed(metrics)))


def clean(folder: Place, *, everything: bool = False) -> pd.DataFrame:
    """Delete what is stale in a run's cache, and return the bytes freed. The scores stay.

    Args:
        folder: A run's folder.
        everything: Empty the whole cache.

    Example:
        >>> eraselab.clean("runs/sandbox")["bytes"].sum()
    """
    folder = Path(folder).expanduser()
    if not (folder / "store").is_dir():
        raise BadInput(f"{folder} holds no store; give the --out folder of an `eraselab run`")
    with only_writer(folder):
        freed = list(cache.clean(folder, () if everything else replaced_models(folder), everything))
    return pd.DataFrame([(k, sum(n for kind, n in freed if kind == k)) for k in cache.KINDS], columns=["kind", "bytes"])


def shown(board: "Leaderboard", show: bool) -> pd.DataFrame:
    if show:
        from eraselab.report import terminal

        terminal.show(board)
    return board.rows


def exit_code(rows: pd.DataFrame) -> int:
    return EraselabError.exit_code if rows["status"].isin(["incomplete", "failed"]).any() else 0
