"""Knows a finished run again without torch, so that repeating it only rebuilds the tables from its records.

A receipt holds a digest of all that the run was made from, and one of all that it left. When in doubt they differ: the
run then goes its usual way, and finds its work in the store.
"""

import json
import os
import platform
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from eraselab.metrics.images import UNEDITED
from eraselab.planning.downloads import weight_places
from eraselab.planning.workload import Workload
from eraselab.plugins.spec import PluginSpec
from eraselab.runner.arguments import RunOptions, listed
from eraselab.runner.folder_jobs import files_for
from eraselab.runner.protocol import is_outdated, planned_protocol
from eraselab.storage.cache import RECEIPT
from eraselab.storage.history import History
from eraselab.storage.origins import ORIGINS
from eraselab.storage.records import Record
from eraselab.suites.job import Job
from eraselab.suites.lists import local_file
from eraselab.utils.files import digest, file_digest, written_aside
from eraselab.utils.versions import ROOTS, versions

# Options that change no record, or only through the cases and the baselines.
BESIDE_THE_POINT = {"out", "metrics", "workers", "prompts", "columns", "against"}


class Receipt:
    """Of the latest run in a folder. Make it before the run reads anything, so that a change during the run shows."""

    def __init__(
        self, workload: Workload, options: RunOptions, folder: Path, baselines: Sequence[list[Record]]
    ) -> None:
        self._job, self._folder, self._path = workload.job, folder, folder / RECEIPT
        # A user's code may read anything, and another machine's code and files cannot be seen from here.
        is_known = all(spec.is_built_in for spec in _specs(self._job)) and not options.get("ray_address")
        self._inputs = is_known and _inputs(workload, options, baselines)

    def records(self) -> set[Path] | None:
        """Where this run's records are, if it has finished before and nothing has changed since."""
        with suppress(OSError, ValueError, TypeError):
            inputs, outputs, paths = json.loads(self._path.read_bytes())
            if self._inputs and inputs == self._inputs and outputs == self._outputs(paths):
                return {self._folder / path for path in paths}
        return None

    def write(self, records: Sequence[Record]) -> None:
        """Unless a row failed or is incomplete, which the next run must try again."""
        if self._inputs and all(problem["status"] == "n/a" for r in records for problem in r.problems.values()):
            paths = [str(record.path.relative_to(self._folder)) for record in records if record.path]
            with written_aside(self._path) as aside:
                aside.write_text(json.dumps([self._inputs, self._outputs(paths), paths]))

    def _outputs(self, paths: list[str]) -> str:
        """The results by their content. Another run's row may have been outdated by a file of its own."""
        scores = [(file, file_digest(file)) for kind in ("scores", ORIGINS) for file in _files(self._folder / kind)]
        stored = History(self._folder, self._job.suite.name).records()
        outdated = [is_outdated(record, self._job) for record in stored if record.method != UNEDITED]
        store = _stamps(file for place in self._folder.glob("store/v[0-9]*") for file in _files(place))
        return digest(paths, scores, outdated, store)


def _specs(job: Job) -> list[PluginSpec[Any]]:
    return [*map(job.with_lists, job.methods), *job.attacks, *job.judges, *job.helper_judges()]


def _inputs(workload: Workload, options: RunOptions, baselines: Sequence[list[Record]]) -> str:
    job = workload.job
    ours = (file for root in ROOTS.values() for file in sorted(root.rglob("*.*")) if "__pycache__" not in file.parts)
    return digest(
        [sys.version, versions(), _stamps(filter(Path.is_file, ours))],
        _machine(),
        {name: listed(value) for name, value in options.items() if name not in BESIDE_THE_POINT and value is not None},
        [job.suite.model_dump(mode="json"), job.users_prompts and job.users_prompts.model_dump(exclude={"file"})],
        [(repr(spec), spec.options) for spec in _specs(job)],
        [planned_protocol(workload, attack) for attack in job.attacks],
        [file_digest(local_file(each)) for texts in (job.prompt_sets, job.lists) for each in texts if each.file],
        _stamps(file for place in dict.fromkeys(_places(job)) for file in _files(place)),
        [[(record.suite, record.attack, record.protocol) for record in theirs] for theirs in baselines],
    )


def _machine() -> list[object]:
    """What decides the default device, as far as that shows without torch."""
    visible = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    return [platform.node(), sorted(Path("/dev").glob("nvidia[0-9]*")), Path("/dev/kfd").exists(), visible]


def _places(job: Job) -> Iterator[Path]:
    """The files and folders that the run may read, besides its prompts."""
    yield from weight_places(job)
    named = [job.suite.sources.folder, job.suite.real_images, job.suite.edit_texts]
    for value in (value for spec in _specs(job) for value in spec.options.values()):
        named += value if isinstance(value, list) else [value]  # any option might name a file
    yield from (Path(os.path.expanduser(name)) for name in named if name and isinstance(name, str | Path))  # noqa: PTH111
    for method, target in ((method, target) for method in job.methods for target in job.targets):
        if method.info.role == "reads images":
            yield from files_for(job, method, target).files.values()
        if method.info.reads and method.options["path"] is not None:
            yield from method.info.reads(job.use(method, target))


def _files(place: Path) -> list[Path]:
    """os.path takes a text that is too long for a file name, where pathlib would raise."""
    if not os.path.isdir(place):  # noqa: PTH112
        return [place] if os.path.isfile(place) else []  # noqa: PTH113
    found = (Path(folder, name) for folder, _, names in os.walk(place, followlinks=True) for name in names)
    return sorted(filter(os.path.isfile, found))


def _stamps(files: Iterable[Path]) -> list[object]:
    """Gigabytes take too long to read. Unlike the time of writing, the time of change cannot be copied or set back."""
    return [(file, (s := file.stat()).st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns) for file in files]
