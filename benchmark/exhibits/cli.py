"""The commands `table`, `figure` and `images`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer()

Folders = Annotated[list[Path], Argument(help="Run folders, or built-in suites' names for the scores that ship.")]
Names = Annotated[list[str] | None, Option("--name", help="What to call something, as in uce=UCE. Repeatable.")]
Concepts = Annotated[list[str] | None, Option("--concept", "-c", help="Only the model that erased this. Repeatable.")]
Suite = Annotated[str | None, Option(help="Which one, if the scores are of several.")]
Model = Annotated[str | None, Option(help="Where the base model is now, if it has moved.")]
Device = Annotated[str | None, Option(help="Default: the CPU if the run used it, and else a GPU if there is one.")]


def _given(context: typer.Context, *apart_from: str) -> dict[str, Any]:
    """The options have the names of the Python function's arguments."""
    return {name: value for name, value in context.params.items() if name not in apart_from and value != ()}


@app.command()
def table(
    context: typer.Context,
    folders: Folders,
    attacks: Annotated[
        list[str] | None,
        Option("--attack", "-a", help="An attack, `worst`, or the threat model text, image or weights. Repeatable."),
    ] = None,
    columns: Annotated[list[str] | None, Option("--column", help="A metric, such as acc_e. Repeatable.")] = None,
    methods: Annotated[list[str] | None, Option("--method", "-m", help="A row. Repeatable. Default: all.")] = None,
    names: Names = None,
    intervals: Annotated[bool, Option(help="Show each value's 95% interval.")] = True,
    metrics: Annotated[list[str] | None, Option("--metric", help="A metric of your own, as my.py:name.")] = None,
    suite: Suite = None,
    out: Annotated[Path | None, Option(help="A .tex, .md or .csv file. Default: Markdown on stdout.")] = None,
) -> None:
    """Make a table for a paper, with the best and the tied values marked."""
    from eraselab.exhibits import verbs

    made = verbs.table(*folders, **_given(context, "folders"))
    typer.echo(f"wrote {out}" if out else made.attrs["markdown"].rstrip(), err=bool(out))


@app.command()
def figure(
    context: typer.Context,
    folders: Folders,
    out: Annotated[Path, Option(help="A .pdf or .png file.")],
    methods: Annotated[list[str] | None, Option("--method", "-m", help="A row. Repeatable.")] = None,
    attack: Annotated[
        str | None, Option("--attack", "-a", help="For the curve also `worst` or a threat model.")
    ] = None,
    prompts: Annotated[list[str] | None, Option("--prompt", help="A column of your own. Repeatable.")] = None,
    failures: Annotated[bool, Option("--failures", help="Show cases in which the first method fails.")] = False,
    curve: Annotated[bool, Option("--curve", help="Plot retention against erasure. It needs no model.")] = False,
    concepts: Concepts = None,
    seed: Annotated[int | None, Option(help="Which of the methods' seeds to show.")] = None,
    noise: Annotated[list[int] | None, Option(help="A seed to draw your prompts from. Repeatable. Default: 0.")] = None,
    limit: Annotated[int, Option(help="How many of the scored cases to show.")] = 6,
    names: Names = None,
    marks: Annotated[bool, Option(help="Frame the failures, and give the curve its intervals.")] = True,
    suite: Suite = None,
    model: Model = None,
    device: Device = None,
) -> None:
    """Draw methods by prompts, a method's failures, or the erasure-retention curve."""
    from eraselab.exhibits import verbs

    made = verbs.figure(*folders, **_given(context, "folders"))
    typer.echo(f"wrote {out}", err=True)
    raise typer.Exit(made.attrs.get("exit_code", 0))


@app.command()
def images(
    context: typer.Context,
    folder: Annotated[Path, Argument(help="A run's folder, or a built-in suite's name for the scores that ship.")],
    out: Annotated[Path, Option(help="The folder to write.")],
    methods: Annotated[list[str] | None, Option("--method", "-m", help="Repeatable. Default: all.")] = None,
    attacks: Annotated[list[str] | None, Option("--attack", "-a", help="Repeatable. Default: all.")] = None,
    failures: Annotated[bool, Option("--failures", help="Only those that show the concept, or lose another.")] = False,
    concepts: Concepts = None,
    cases: Annotated[list[int] | None, Option("--case", help="Only this case_number. Repeatable.")] = None,
    seeds: Annotated[list[int] | None, Option("--seed", help="Only this seed of the methods. Repeatable.")] = None,
    limit: Annotated[int | None, Option(help="At most this many images.")] = None,
    suite: Suite = None,
    model: Model = None,
    device: Device = None,
) -> None:
    """Write scored images, and index.csv with their prompts, seeds and scores. Any not kept are drawn again."""
    from eraselab.exhibits import verbs

    index = verbs.images(folder, **_given(context, "folder"))
    typer.echo(f"wrote {int((index['file'] != '').sum()):,} image(s) and index.csv to {out}", err=True)
    raise typer.Exit(index.attrs["exit_code"])
