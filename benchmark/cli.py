"""The command line: it parses, calls the Python API and prints."""

import atexit
import gc
import inspect
import io
import logging
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import eraselab
from eraselab.allocator import reuse_freed_memory
from eraselab.binder.cli import app as binder
from eraselab.errors import BadInput, one_line
from eraselab.exhibits.cli import app as exhibits
from eraselab.plugins.isolation import server
from eraselab.sandbox.cli import app as sandbox
from eraselab.timing.parts import PARTS
from eraselab.utils.downloads import Unavailable

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(exhibits)
app.add_typer(sandbox, name="sandbox", help="Train and test the bundled model.")
app.add_typer(binder, name="binder", help="Neural Systematic Binder: objects and factors without labels.")

SHOWN_CASES = 5
Suite = Annotated[str, Argument(help="A built-in suite or a TOML file.")]
Out = Annotated[Path, Option(help="The folder to write.")]
Debug = Annotated[bool, Option("--debug", help="Show the traceback when a method fails.")]
# The options that several commands have, by their names in the Python API.
SHARED: dict[str, tuple[Any, Any]] = {
    "methods": (
        list[str],
        Option("--method", "-m", help="uce, esd:lr=1e-4|1e-3 or my.py:f:name=Ours. Repeatable."),
    ),
    "seeds": (list[int], Option("--seed", help="A seed for the methods. Repeatable: they are pooled into one row.")),
    "concepts": (list[str], Option("--concept", "-c", help="A model each; 'a+b' erases both in one.")),
    "in_turn": (bool, Option("--in-turn", help="Erase a+b+c one after another, and score a, a+b and a+b+c.")),
    "attacks": (list[str], Option("--attack", "-a", help="One of `eraselab list attacks`, or my.py:name. Repeatable.")),
    "judges": (list[str], Option("--judge", help="Use these judges instead of the suite's. Repeatable.")),
    "metrics": (list[str], Option("--metric", help="A metric of your own, as my.py:name. Repeatable.")),
    "model": (str, Option(help="A hub id, a diffusers folder, or a single .safetensors or .ckpt file.")),
    "revision": (str, Option(help="A branch, tag or commit of the model on the hub.")),
    "prompts": (list[Path], Option(help="A CSV, JSON or JSON Lines file, or a text file of prompts.")),
    "columns": (list[str], Option("--column", help="Which column holds what, as in prompt=text. Repeatable.")),
    "about": (str, Option(help="The concept that every prompt in the file is about.")),
    "limit": (int, Option(help="Score a balanced, fixed subsample of this many images a model and attack.")),
    "within": (
        float,
        Option(metavar="POINTS", help="Grow a sample until each accuracy is this close to the whole suite's."),
    ),
    "out": (Path, Option(help="Default: runs/SUITE. Running again resumes.")),
    "against": (list[Path], Option(help="Rank beside the stored scores in this folder, or a built-in suite's.")),
    "device": (str, Option(help="cpu, cuda, cuda:1, mps. Default: a GPU if there is one.")),
    "dtype": (str, Option(help="float32, float16 or bfloat16. Default: float16 on a GPU, else float32.")),
    "batch_size": (int, Option(help="Default: chosen from free memory.")),
    "compile": (bool, Option(help="Default: compile the UNet when the job is large enough to repay it.")),
    "workers": (int, Option(help="Processes to share the work. Default: on a CPU, as many as pay.")),
    "ray_address": (str, Option(help="Join this Ray cluster instead of starting one.")),
    "keep_images": (bool, Option("--keep-images", help="Store every image, however many there are.")),
}
MODEL, SPEED = ("model", "revision", "device", "dtype"), ("batch_size", "compile")


def command(*shared: str) -> Callable[[Callable[..., None]], None]:
    """Register a command, whose `**options` are these `SHARED` ones."""

    def register(function: Callable[..., None]) -> None:
        signature = inspect.signature(function)
        *parameters, options = signature.parameters.values()
        for name in shared:
            kind, option = SHARED[name]
            function.__annotations__[name] = hint = Annotated[kind | None, option]
            parameters.append(inspect.Parameter(name, options.KEYWORD_ONLY, default=None, annotation=hint))
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        app.command()(function)

    return register


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"eraselab {eraselab.__version__}")
        raise typer.Exit


@app.callback()
def common(
    debug: Debug = False,
    version: Annotated[bool, Option("--version", help="Print the version.", callback=_print_version)] = False,
) -> None:
    """A benchmark for concept erasure in text-to-image diffusion models."""
    logger = logging.getLogger("eraselab")
    logger.handlers, logger.propagate = [logging.StreamHandler()], False
    logger.setLevel(logging.DEBUG if debug else logging.WARNING)


@command(*SHARED)
def run(suite: Suite = "sandbox", debug: Debug = False, **options: Any) -> None:
    """Score methods against baselines."""
    if debug:
        logging.getLogger("eraselab").setLevel(logging.DEBUG)
    raise typer.Exit(eraselab.run(suite, show=True, **_with_columns(options)).attrs["exit_code"])


@command(*SHARED)
def plan(suite: Suite = "sandbox", **options: Any) -> None:
    """Check a run, and print its images, disk, memory, time and downloads on stderr, then its first cases as CSV."""
    cases = eraselab.plan(suite, **_with_columns(options))
    typer.echo("\n".join(cases.attrs["totals"]), err=True)
    if sys.stdout.isatty() and len(cases) > SHOWN_CASES:  # more would scroll the totals away
        typer.echo(f"\nthe first {SHOWN_CASES} of {len(cases):,} cases; redirect the output for all of them:", err=True)
        cases = cases.head(SHOWN_CASES)
    _print_csv(cases)


@command(*SHARED)
def fetch(suite: Suite = "sandbox", **options: Any) -> None:
    """Download all that a run needs, for a machine without a network. Offline, list what is missing."""
    _print_csv(eraselab.fetch(suite, **_with_columns(options)))


@command("methods", "concepts", "attacks", "judges", "limit", "workers", *MODEL, *SPEED)
def tune(
    out: Out,
    suite: Suite = "sandbox",
    trials: Annotated[int, Option(help="How many each method gets.")] = 10,
    **options: Any,
) -> None:
    """Search each method's options on the suite's development concepts, and write trials.csv and best.toml."""
    from eraselab.plugins.options import with_options

    found = eraselab.tune(suite, out=out, trials=trials, **options)
    for method in found["method"].unique():
        best = found.attrs["best"].get(method)
        typer.echo(f"best: {with_options(method, best)}" if best else f"every trial of {method} failed")
    typer.echo(f"to score with these settings: eraselab run {out / 'best.toml'}")
    raise typer.Exit(found.attrs["exit_code"])


@app.command()
def clean(
    folder: Annotated[Path, Argument(help="A run's folder.")],
    everything: Annotated[bool, Option("--all", help="Empty the whole cache.")] = False,
) -> None:
    """Delete what is stale in a run's cache, and print the bytes freed. The results stay."""
    _print_csv(eraselab.clean(folder, everything=everything))


@command("methods", "seeds", "concepts", *MODEL)
def erase(out: Out, suite: Suite = "sandbox", **options: Any) -> None:
    """Save an erased pipeline as a diffusers folder, or as one file if --out ends in .safetensors."""
    _print_csv(eraselab.erase(suite, out=out, **options))


@command("prompts", "columns", "about", "methods", "seeds", "concepts", "limit", *MODEL, *SPEED)
def generate(out: Out, suite: Suite = "sandbox", **options: Any) -> None:
    """Write images named {case_number}_{sample}.png."""
    images = eraselab.generate(suite, out=out, **_with_columns(options))
    typer.echo(f"wrote {len(images)} images to {out}", err=True)


@command("device")
def judge(
    name: Annotated[str, Argument(help="See `eraselab list judges`.")],
    images: Annotated[list[Path], Argument(help="Image files or folders.")],
    text: Annotated[str | None, Option(help="The concept that the images should show.")] = None,
    reference: Annotated[Path | None, Option(help="For LPIPS: a folder of namesakes, or one image.")] = None,
    suite: Annotated[str | None, Option(help="Set the judge up as this suite does.")] = None,
    **options: Any,
) -> None:
    """Score image files, as CSV."""
    _print_csv(eraselab.judge(name, images, text=text, reference=reference, suite=suite, **options))


@command("concepts", *MODEL)
def neighbours(suite: Suite = "sandbox", **options: Any) -> None:
    """Rank a concept's neighbours by the model's own images, as CSV."""
    _print_csv(eraselab.neighbours(suite, **options))


@command("metrics")
def leaderboard(
    folders: Annotated[list[Path], Argument(help="Run folders, or built-in suites' names, to merge.")],
    out: Annotated[Path | None, Option(help="Default: the first folder.")] = None,
    **options: Any,
) -> None:
    """Rebuild the CSVs and the report from stored scores."""
    raise typer.Exit(eraselab.leaderboard(*folders, out=out, show=True, **options).attrs["exit_code"])


@command("metrics")
def check(
    folder: Annotated[Path, Argument(help="The new run.")],
    against: Annotated[Path, Option(help="The baseline run, a built-in suite, or `published` for the papers.")],
    out: Annotated[Path | None, Option(help="Where check.md and check.xml go. Default: the new run's folder.")] = None,
    tolerance: Annotated[list[str] | None, Option(help="How far a metric may move, as in acc_p=2.")] = None,
    alpha: Annotated[float, Option(help="The chance of a false alarm, over all comparisons together.")] = 0.05,
    **options: Any,
) -> None:
    """Fail if a result has become worse than the baseline's."""
    from eraselab.plugins.options import parse_options
    from eraselab.report.terminal import show_check

    try:
        tolerances = {name: float(value) for name, value in parse_options(",".join(tolerance or [])).items()}
    except ValueError as error:
        raise BadInput(f"write a tolerance as in acc_p=2 ({error})") from error
    findings = eraselab.check(folder, against, out=out, tolerance=tolerances, alpha=alpha, **options)
    show_check(findings)
    raise typer.Exit(findings.attrs["exit_code"])


@command("methods", "judges", "device", "dtype", *SPEED)
def speed(
    parts: Annotated[list[str] | None, Argument(help=f"Some of {', '.join(PARTS)}. Default: all.")] = None,
    sd14: Annotated[bool, Option("--sd14", help="Use Stable Diffusion 1.4's networks, with random weights.")] = False,
    images: Annotated[int, Option(help="The size of the generation job, which decides whether to compile.")] = 128,
    full: Annotated[bool, Option("--full", help="Run whole suites, trainings and searches.")] = False,
    **options: Any,
) -> None:
    """Time each feature beside stock diffusers, as CSV."""
    _print_csv(eraselab.speed(parts, sd14=sd14, images=images, full=full, **options))


@app.command("list")
def list_(kind: Annotated[str | None, Argument(help="methods, attacks, judges, metrics or suites.")] = None) -> None:
    """Show what can be named."""
    from textwrap import fill

    for heading, rows in eraselab.list(kind).groupby("kind", sort=False):
        typer.secho(f"{heading}s", bold=True)
        for row in rows.itertuples():
            typer.echo(fill(row.description, 110, initial_indent=f"  {row.name:<22}", subsequent_indent=" " * 24))
            if row.options:
                typer.secho(fill(row.options, 110, initial_indent=" " * 24, subsequent_indent=" " * 24), dim=True)


def _with_columns(options: dict[str, Any]) -> dict[str, Any]:
    from eraselab.plugins.options import parse_options

    if bare := [text for text in options["columns"] or () if "=" not in text]:
        raise BadInput(f"say what the column holds, as in --column prompt={bare[0]}")
    return options | {"columns": parse_options(",".join(options["columns"] or ()))}


def _print_csv(table: Any) -> None:
    from eraselab.report.sheets import csv_text

    with suppress(BrokenPipeError):
        typer.echo(csv_text(table).encode(), nl=False)


def main() -> None:
    """Exit code 1 means a regression, so no other error may end with it, as an uncaught one would."""
    reuse_freed_memory()
    atexit.register(gc.freeze)  # else Python's last searches for garbage take a second
    server.caller_is_ours = "torch" not in sys.modules
    if sys.__stdout__ and sys.stdout is sys.__stdout__:  # "replace" is for a terminal that lacks arrows
        sys.stdout = _Output(sys.__stdout__.buffer, sys.__stdout__.encoding, errors="replace")
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="eraselab", standalone_mode=False))
    except typer.TyperException as error:  # a misspelt command or option
        message, code = " ".join(error.format_message().split()), 2
    except Exception as error:
        logging.getLogger("eraselab").debug("the traceback:", exc_info=error)
        message, code = (
            str(error) if isinstance(error, Unavailable) else one_line(error),
            getattr(error, "exit_code", 3),
        )
    typer.echo(f"eraselab: {message}", err=True)
    sys.exit(code)


class _Output(io.TextIOWrapper):
    """Goes on in silence when its reader has gone, as `head` does, so that the exit code still tells the result."""

    def write(self, text: str) -> int:
        try:
            super().write(text)
            super().flush()
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), self.fileno())
        return len(text)
