"""A checked request, from its downloads to its records."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from eraselab.planning.downloads import fetch_downloads
from eraselab.planning.plan import Plan
from eraselab.runner.arguments import RunOptions
from eraselab.runner.receipt import Receipt
from eraselab.runner.request import check_device, print_remarks, require_gpu_for_days, setup_of
from eraselab.storage.cache import RECEIPT
from eraselab.storage.history import History
from eraselab.storage.records import Record
from eraselab.utils.files import only_writer
from eraselab.utils.progress import console


@contextmanager
def finished_run(
    planned: Plan, options: RunOptions, folder: Path, baselines: Sequence[list[Record]]
) -> Iterator[tuple[set[Path], dict[str, str]]]:
    """The paths of the run's records, and each method's first traceback. The folder stays locked inside the block."""
    job = planned.job
    if (folder / RECEIPT).is_file():
        with only_writer(folder):
            if paths := Receipt(planned.workload, options, folder, baselines).records():
                print_remarks(job)
                console.print("nothing has changed since this run finished")
                yield paths, {}
                return

    if not options.get("ray_address"):  # a cluster's own nodes have the cards and the downloads
        check_device(options)
        require_gpu_for_days(planned, options)
        fetch_downloads(job)
    setup = setup_of(job, options, folder, bool(options.get("keep_images")))
    receipt = Receipt(planned.workload, options, folder, baselines)
    from eraselab.runner.loop import run_job
    from eraselab.runner.staffing import workers_for
    from eraselab.utils.devices import own_random_state, unusable_card

    with only_writer(folder), own_random_state():
        history = History(folder, job.suite.name)
        history.begin((attack.label, method.label) for method in job.methods for attack in job.attacks)
        with workers_for(setup, options) as workers:
            finished = run_job(setup, workers, history, baselines)
        if options.get("device") or not unusable_card():  # the card may work the next time
            receipt.write(finished.records)
        yield {record.path for record in finished.records if record.path}, finished.tracebacks
