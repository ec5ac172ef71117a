"""`table`, `figure` and `images`. Each checks its input before it loads a model, and most need none."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from eraselab.errors import BadInput, EraselabError
from eraselab.exhibits import columns as figure_columns
from eraselab.exhibits import table_formats
from eraselab.exhibits.choosing import WORST, display_names, methods_named, methods_of, ranking, read_folders, suite_in
from eraselab.exhibits.comparison import comparison
from eraselab.exhibits.destinations import FIGURES, REPLACED, TABLES, destination
from eraselab.exhibits.image_folder import stored_shots, write_images
from eraselab.exhibits.remaking import Given
from eraselab.exhibits.shots import pictured, refuse_sensitive
from eraselab.metrics.images import UNEDITED
from eraselab.metrics.own import checked_metrics
from eraselab.plugins.options import split_label
from eraselab.plugins.spec import AttackSpec, MethodSpec, Wanted
from eraselab.report.markup import write_text
from eraselab.report.sheets import csv_text
from eraselab.runner.arguments import Place, Plugins, listed
from eraselab.suites.job import check_limit
from eraselab.suites.schema import checked_seeds
from eraselab.utils.files import writing_to
from eraselab.utils.progress import console

Texts = str | Sequence[str] | None
Numbers = int | Sequence[int] | None
Names = Mapping[str, str] | Texts
Methods = Plugins | Mapping[str, Wanted]


def table(
    *folders: Place,
    attacks: Texts = None,
    columns: Texts = None,
    methods: Texts = None,
    names: Names = None,
    intervals: bool = True,
    metrics: Plugins = None,
    suite: str | None = None,
    out: Place | None = None,
) -> pd.DataFrame:
    """Make a table for a paper, with the best value of each column marked, and those that are tied with it.

    Args:
        folders: Runs' folders, or built-in suites' names for the scores that ship with eraselab.
        attacks: Attacks, "worst" for the worst case, or the threat models "text", "image" and "weights". By default all
            the attacks, and their worst case.
        columns: Metrics. By default the score, and under a single attack the usual ones.
        methods: The rows, in this order. By default all, the best first.
        names: What to call methods, attacks and columns, as in {"uce": "UCE"}.
        intervals: Whether Markdown and LaTeX show each value's 95% interval.
        metrics: Metrics of your own to choose columns from, as "my.py:name" or functions.
        suite: Which one, if the folders hold several.
        out: A file whose name ends in .tex, .md or .csv.

    Returns:
        A row for each method. `attrs["markdown"]` and `attrs["latex"]` have the table as text.

    Example:
        >>> eraselab.table("runs/mine", "sandbox", attacks=["prompt", "worst"], names={"uce": "UCE"}, out="main.tex")
    """
    path = destination(out, TABLES) if out else None
    standings = suite_in(read_folders(folders), suite, checked_metrics(listed(metrics)))
    compared = comparison(standings, listed(attacks), listed(columns), listed(methods), _names(names))
    frame = table_formats.frame(compared)
    markdown, latex = table_formats.markdown(compared, intervals), table_formats.latex(compared, intervals)
    if path:
        texts = {".tex": latex, ".md": f"<!-- {REPLACED} -->\n\n{markdown}", ".csv": csv_text(frame)}
        with writing_to(path.parent):
            write_text(path, texts[path.suffix.lower()])
    frame.attrs |= {"markdown": markdown, "latex": latex}
    return frame


def figure(
    *folders: Place,
    out: Place,
    methods: Methods = None,
    attack: Wanted | None = None,
    prompts: Texts = None,
    failures: bool = False,
    curve: bool = False,
    concepts: Texts = None,
    seed: int | None = None,
    noise: Numbers = None,
    limit: int = 6,
    names: Names = None,
    marks: bool = True,
    suite: str | None = None,
    model: Place | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Draw methods by prompts, a method's failures, or the curve of retention against erasure.

    Args:
        folders: Runs' folders, or built-in suites' names for the scores that ship with eraselab.
        out: A file whose name ends in .pdf or .png.
        methods: The rows, below the unedited model. By default the first folder's, and for the curve all. A method that
            the run got as a function is given as it was then, if it has to be drawn.
        attack: By default plain prompts; for failures, all attacks; for the curve, the worst case.
        prompts: Your own, a column each. By default, some of the scored cases.
        failures: Show cases in which the first of the methods fails.
        curve: Plot retention against erasure, which needs no model. The rows of a grid of options are one line.
        concepts: Only the models that erased these.
        seed: Which of the methods' seeds to show. By default the first, and for failures any.
        noise: The seeds that each of your prompts is drawn from, by default 0.
        limit: How many of the scored cases to show.
        names: What to call methods, as in {"uce": "UCE"}.
        marks: Whether failures get a red frame, and the curve's points their intervals.
        suite: Which one, if the folders hold several.
        model: Where the base model is now, if it has moved.
        device: By default the CPU if the run used it, and otherwise a GPU if there is one.

    Returns:
        A row for each picture, as from `images`, or for each point of the curve.

    Example:
        >>> eraselab.figure("runs/sandbox", prompts=["a fox at night", "a wolf at night"], out="foxes.pdf")
        >>> eraselab.figure("runs/sandbox", methods="uce", failures=True, out="failures.png")
    """
    path, prompts, targets = destination(out, FIGURES), listed(prompts), listed(concepts)
    if sum(map(bool, (prompts, failures, curve))) > 1:
        raise BadInput("--prompt, --failures and --curve are three kinds of figure; choose one")
    if curve and (targets or seed is not None):
        raise BadInput("the curve is over all targets and seeds, so it takes neither --concept nor --seed")
    if noise is not None and not prompts:
        raise BadInput("--noise is for your own prompts; give them with --prompt")
    if not all(isinstance(prompt, str) for prompt in prompts):
        raise BadInput("a figure's prompts are texts")
    check_limit(limit)
    records = read_folders(folders)
    if not curve:
        refuse_sensitive(records)
    standings = suite_in(records, suite)
    (wanted, functions), (labels, attacks) = _labelled(methods, MethodSpec), _labelled(attack, AttackSpec)
    if len(labels) > 1:
        raise BadInput("a figure takes one attack")
    everyone = [row.record.method for row in standings.worst]
    known = {*everyone, *(split_label(name)[0] for name in everyone), *standings.attacks, WORST, *standings.threats}
    called = display_names(_names(names), known)
    from eraselab.exhibits.figures import write_curve, write_pictures

    if curve:
        default = WORST if len(standings.attacks) > 1 else next(iter(standings.attacks))
        ranked = ranking(standings, labels[0] if labels else default)
        return write_curve(ranked, methods_named(wanted, ranked.rows) or list(ranked.rows), called, marks, path)

    chosen = methods_named(wanted, everyone) or methods_of(records[0], standings)
    shown = chosen if UNEDITED in chosen else [UNEDITED, *chosen]
    given, caption = Given(functions, attacks, model, device), ""
    # Own prompts need only the models, so their attack may be one that the run did not have.
    recorded = [name for name in labels if name in standings.attacks] if prompts else labels
    rows = pictured(standings, recorded, shown, targets, [] if seed is None else [seed])
    if prompts:
        models = {method: next(own[method] for own in rows if method in own) for method in shown}
        seeds = checked_seeds(listed(noise) or [0])
        found = figure_columns.own_prompts(models, (labels or ["prompt"])[0], prompts, targets, seed, seeds, given)
    elif failures:
        if not (lead := next((method for method in chosen if method != UNEDITED), None)):
            raise BadInput("the unedited model has no failures; name a method")
        found, caption = figure_columns.failures([own for own in rows if lead in own], lead, targets, seed, limit)
        caption = f"{called.get(lead, lead)} {caption}"
    else:
        found = figure_columns.sample(rows[0], targets, seed, limit)
        caption = f"{len(found)} of the scored cases, chosen without regard to their scores."
    index = write_pictures(found, {method: called.get(method, method) for method in shown}, caption, marks, given, path)
    return _reported(index)


def images(
    folder: Place,
    *,
    out: Place,
    methods: Methods = None,
    attacks: Plugins = None,
    failures: bool = False,
    concepts: Texts = None,
    cases: Numbers = None,
    seeds: Numbers = None,
    limit: int | None = None,
    suite: str | None = None,
    model: Place | None = None,
    device: str | None = None,
) -> pd.DataFrame:
    """Write scored images with `index.csv`. One that was not kept is drawn again.

    Args:
        folder: A run's folder, or a built-in suite's name for the scores that ship with eraselab.
        out: The folder to write.
        methods: By default all. One that the run got as a function is given as it was then, if it has to be drawn.
        attacks: Likewise.
        failures: Only the images that show the erased concept, or that lose another which the unedited model draws.
        concepts: Only the models that erased these.
        cases: Only those with these values of `case_number`.
        seeds: Only these of the methods' seeds.
        limit: At most this many images.
        suite: Which one, if the folder holds several.
        model: Where the base model is now, if it has moved.
        device: By default the CPU if the run used it, and otherwise a GPU if there is one.

    Returns:
        The index. Its `source` is "scored" for the very image that was scored, "redrawn" for one from the same model
        with the same scores, and otherwise "different" or "missing", with a `note`. `attrs["exit_code"]` is 3 if any is
        missing.

    Example:
        >>> eraselab.images("runs/sandbox", methods="uce", failures=True, out="failures")[["file", "prompt", "seed"]]
    """
    check_limit(limit)
    refuse_sensitive(records := read_folders([folder]))
    standings = suite_in(records, suite)
    (wanted, functions), (labels, own_attacks) = _labelled(methods, MethodSpec), _labelled(attacks, AttackSpec)
    everyone = [row.record.method for row in standings.worst]
    rows = pictured(standings, labels, methods_named(wanted, everyone) or everyone, listed(concepts), listed(seeds))
    chosen = [row for own in rows for row in own.values()]
    shots = stored_shots(chosen, failures, listed(concepts), listed(cases), listed(seeds))
    if limit and len(shots) > limit:
        console.print(f"the first {limit:,} of {len(shots):,} images")
    given = Given(functions, own_attacks, model, device)
    return _reported(write_images(shots[:limit], Path(out).expanduser().absolute(), given))


def _names(names: Names) -> Mapping[str, str] | Sequence[str]:
    return names if isinstance(names, Mapping) else listed(names)


def _labelled(wanted: Any, kind: type[MethodSpec] | type[AttackSpec]) -> tuple[list[str], dict[str, Wanted]]:
    """The rows' names, and what was passed in for some of them."""
    labels, objects = list[str](), dict[str, Wanted]()
    for item in listed(wanted):
        if isinstance(item, str):
            labels.append(item)
        else:
            own = item if isinstance(item, Mapping) else {kind.parse(item).label: item}
            labels += own
            objects |= own
    return labels, objects


def _reported(index: pd.DataFrame) -> pd.DataFrame:
    """Say which pictures are not what the records describe."""
    for method, own in index[index["source"] == "different"].groupby("method", sort=False):
        console.print(f"{len(own)} image(s) of {method} are marked as different: {own['note'].iloc[0]}")
    for note, own in index[index["source"] == "missing"].groupby("note", sort=False):
        console.print(f"{len(own)} image(s) are missing: {note}")
    index.attrs["exit_code"] = EraselabError.exit_code if (index["source"] == "missing").any() else 0
    return index
