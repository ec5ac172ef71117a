"""A call's options, made into a checked job. Nothing here loads a model."""

from collections.abc import Callable, Mapping
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

from eraselab.errors import BadInput, unknown
from eraselab.metrics.own import checked_metrics
from eraselab.planning.plan import Plan
from eraselab.plugins.spec import MetricSpec
from eraselab.report.published.figures import names_published
from eraselab.runner.arguments import Options, RunOptions, listed
from eraselab.runner.folder_jobs import take_samples
from eraselab.runner.preflight import (
    check_cases,
    check_choices,
    check_classes,
    check_folder,
    check_settings,
    check_workers,
)
from eraselab.runner.protocol import require_comparable
from eraselab.runner.typed import typed
from eraselab.storage.baselines import scores_folder
from eraselab.storage.merging import read_folder
from eraselab.storage.records import Record
from eraselab.suites.job import Job
from eraselab.suites.loading import SuiteLike, load_suite
from eraselab.suites.schema import Suite
from eraselab.suites.sides import remarks_on_prompts
from eraselab.types import DTYPES
from eraselab.utils.files import slug
from eraselab.utils.imports import import_quickly
from eraselab.utils.progress import console, duration

if TYPE_CHECKING:
    from eraselab.runner.worker import Setup

DAY = 86_400  # seconds


def job_of(
    name: SuiteLike,
    options: Options,
    default_methods: list[str] | None = None,
    build: Callable[..., Job] = Job,
) -> Job:
    suite = suite_of(name, options)
    suite.methods = suite.methods if default_methods is None else default_methods
    job = job_on(suite, options, build)
    job.arguments = typed(name, options)
    return job


def suite_of(name: SuiteLike, options: Options) -> Suite:
    suite = load_suite(name, str(options.get("model") or ""), options.get("revision"))
    check_settings(suite)
    return suite


def job_on(suite: Suite, options: Options, build: Callable[..., Job] = Job) -> Job:
    wanted = {kind: listed(options.get(kind)) for kind in ("methods", "attacks", "judges", "concepts", "seeds")}
    prompts = [Path(place).expanduser() for place in listed(options.get("prompts"))]
    return build(suite, prompts, options.get("limit"), _reading(options), bool(options.get("in_turn")), **wanted)


def _reading(options: Options) -> dict[str, Any]:
    """What the user says of their prompt file, as a suite's prompt set would."""
    columns, about = options.get("columns") or {}, options.get("about")
    if not isinstance(columns, Mapping) or not all(isinstance(text, str) for pair in columns.items() for text in pair):
        raise BadInput("give columns as in {'prompt': 'text'}")
    if about is not None and (not isinstance(about, str) or "+" in about):
        raise BadInput("a whole file can be about only one concept; for several, give it a concept column")
    return ({"columns": dict(columns)} if columns else {}) | ({} if about is None else {"about": about.strip()})


def plan_of(
    suite: SuiteLike, options: RunOptions, build: Callable[..., Job] = Job
) -> tuple[Plan, Path, list[list[Record]]]:
    """Every check that needs no model, for `plan`, `fetch` and `run` alike. Also the run's folder and its baselines."""
    job = job_of(suite, options, build=build)
    job.within = _checked_within(options)
    folder = Path(options.get("out") or Path("runs", slug(job.suite.name))).expanduser().resolve()
    check_workers(options.get("workers"), options.get("ray_address"))
    places = [place for place in listed(options.get("against")) if not names_published(place)]
    baselines = [read_folder(scores_folder(place)) for place in places]
    metrics_of(job, options)
    check_cases(job)
    check_job(job, options)
    check_classes(job)
    check_folder(folder)
    take_samples(job, folder, baselines)
    planned = Plan(job, bool(options.get("keep_images")))
    if baselines and not job.suite.nearest:
        for theirs in baselines:
            require_comparable(planned.workload, theirs)
    return planned, folder, baselines


def _checked_within(options: RunOptions) -> float | None:
    if (within := options.get("within")) is None:
        return None
    if isinstance(within, bool) or not isinstance(within, Real) or not 0 < float(within) < 100:
        raise BadInput(f"--within takes a number of points above 0 and below 100, not {within!r}")
    if options.get("limit") is not None:
        raise BadInput("give --within or --limit, not both: each of them sets the size of the sample")
    return float(within)


def metrics_of(job: Job, options: RunOptions) -> list[MetricSpec]:
    return checked_metrics(listed(options.get("metrics")) or job.suite.metrics)


def check_job(job: Job, options: Options) -> None:
    dtype, batch_size = options.get("dtype"), options.get("batch_size")
    if dtype and dtype not in DTYPES:
        raise unknown("dtype", dtype, DTYPES)
    if dtype and (family := job.suite.family) and dtype not in family.dtypes:
        raise BadInput(f"{family.title} can overflow in {dtype}: give --dtype {' or '.join(family.dtypes)}")
    if batch_size is not None and batch_size < 1:
        raise BadInput(f"the batch size must be at least 1, not {batch_size}")
    check_choices(job)


def check_device(options: Options) -> None:
    """Apart from the other checks, since it takes torch."""
    if options.get("device") not in (None, "cpu"):
        import_quickly("torch")
        from eraselab.utils.devices import choose_device

        choose_device(options["device"])


def require_gpu_for_days(planned: Plan, options: Options, draws_cases: bool = True) -> None:
    """Nobody means to wait days for a CPU that was chosen only for want of a GPU."""
    import_quickly("torch")
    import torch

    from eraselab.utils.devices import choose_device, unusable_card

    seconds = planned.cpu_seconds(torch.get_num_threads(), draws_cases)
    if seconds > DAY and not options.get("device") and choose_device(None).type == "cpu":
        raise BadInput(
            f"this would take about {duration(seconds)} on the CPU: add --device cpu to run it all the same, "
            f"or --limit to draw less; {unusable_card() or 'no GPU was found'}"
        )


def print_remarks(job: Job) -> None:
    for remark in filter(None, [job.suite.remark, *remarks_on_prompts(job)]):
        console.print(remark)


def setup_of(job: Job, options: Options, out: Path | None = None, keep_images: bool = False) -> "Setup":
    """For a checked job: say what is special about it."""
    import_quickly("eraselab.runner.worker")
    from eraselab.runner.worker import Setup
    from eraselab.utils.devices import unusable_card

    for method in job.methods:
        _ = job.with_lists(method).options  # a list that cannot be read stops the run before a model loads
    print_remarks(job)
    if not options.get("device") and (fault := unusable_card()):
        console.print(fault)
    return Setup(
        job,
        out,
        device=options.get("device"),
        dtype=options.get("dtype"),
        batch_size=options.get("batch_size"),
        compile=options.get("compile"),
        keep_images=keep_images,
    )
