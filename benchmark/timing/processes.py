"""The races of whole processes, from the start of Python to the last file, by the command line and by Python."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
import torch

from eraselab.errors import EraselabError
from eraselab.models.files import where
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.timing import stock_run
from eraselab.timing.race import Lap, Race, apart
from eraselab.timing.training import RATES, esd_grid
from eraselab.utils.devices import choose_dtype
from eraselab.utils.files import read_image

FEW_IMAGES = 8
FEW_METHODS = ["esd", "fmn", "receler", "sdd"]
CALL = "import eraselab, json, sys; getattr(eraselab, sys.argv[1])(sys.argv[2], **json.loads(sys.argv[3]))"
FLAGS = {"methods": "method", "attacks": "attack", "judges": "judge", "concepts": "concept"}
STOCK_RUN = f"the papers' scripts, diffusers at batch {stock_run.BATCH} and the same judges, in one process"


@dataclass
class Launcher:
    """Times processes on the race's model and device. Each method gives the seconds that one took."""

    race: Race
    folder: Path
    suite: str

    def command(self, verb: str, options: Mapping[str, Any], env: Mapping[str, str] | None = None) -> float:
        flags = []
        for name, value in (self._settings | dict(options)).items():
            flag = FLAGS.get(name, name).replace("_", "-")
            if isinstance(value, bool):
                flags.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                flags += [f"--{flag}={each}" for each in (value if isinstance(value, list) else [value])]
        return self.python("-m", "eraselab", verb, self.suite, *flags, env=env)

    def call(self, verb: str, options: Mapping[str, Any]) -> float:
        return self.python("-c", CALL, verb, self.suite, json.dumps(self._settings | dict(options), default=str))

    def stock_run(self, options: Mapping[str, Any]) -> float:
        return self.python("-m", stock_run.__name__, self.suite, json.dumps(self._settings | dict(options)))

    def python(self, *arguments: object, env: Mapping[str, str] | None = None) -> float:
        line = [sys.executable, *map(str, arguments)]
        start = partial(subprocess.run, line, env=os.environ | dict(env or {}), capture_output=True, text=True)
        seconds, ended = self.race.timed(start)
        if ended.returncode:  # a failure would look quick
            last_line = ended.stderr.strip().rpartition("\n")[2]
            raise EraselabError(f"a timed process ended with code {ended.returncode}: {last_line}")
        return seconds

    @property
    def _settings(self) -> dict[str, Any]:
        given = {name: getattr(self.race.setup, name) for name in ("device", "dtype", "batch_size", "compile")}
        return {name: value for name, value in given.items() if value is not None}


@contextmanager
def _launcher(race: Race, extends: str = "sandbox") -> Iterator[Launcher]:
    with tempfile.TemporaryDirectory() as folder:
        sampler, file = race.sampler.model_dump(exclude_none=True), Path(folder, "timed.toml")
        file.write_text(tomli_w.dumps({"extends": extends, "model": race.job.suite.model, "sampler": sampler}), "utf-8")
        yield Launcher(race, Path(folder), str(file))


def generate(race: Race) -> Iterator[Lap]:
    """Against a script that knows nothing of ours, on a few prompts and on many."""
    dtype = str(choose_dtype(None, race.device)).removeprefix("torch.")
    for count in sorted({min(FEW_IMAGES, race.images), race.images}):
        with _launcher(race) as launch:
            file, theirs = launch.folder / "prompts.txt", launch.folder / "stock"
            # Each is another text, as in a real prompt file.
            file.write_text("".join(f"{case.prompt}, number {case.number}\n" for case in race.cases[:count]), "utf-8")
            script, model = Path(__file__).with_name("stock_generate.py"), where(race.job.suite.model)
            sampling = race.sampler.steps, race.sampler.guidance, stock_run.BATCH
            baseline = launch.python("-P", script, model, file, theirs, race.device, dtype, *sampling)
            for way, start in {"command": launch.command, "Python": launch.call}.items():
                seconds = start("generate", {"prompts": file, "out": launch.folder / way})
                names = [image.name for image in theirs.iterdir()][:64]
                images = ([np.asarray(read_image(f / name)) for name in names] for f in (launch.folder / way, theirs))
                how = f"a diffusers script, {dtype}, batch {stock_run.BATCH}"
                yield Lap(f"generate, {count} prompts, by {way}", "process", seconds, baseline, how, apart(*images))


def run(race: Race) -> Iterator[Lap]:
    """The default suite from nothing, and once more when it is finished."""
    options = {"methods": ["uce", esd_grid(race, ())]} | ({"limit": race.limit} if race.limit else {})
    with _launcher(race) as launch:
        baseline = launch.stock_run(options)
        for way, start in {"command": launch.command, "Python": launch.call}.items():
            first, again = (start("run", options | {"out": launch.folder / way}) for _ in range(2))
            yield Lap(f"run from nothing, by {way}", "process", first, baseline, STOCK_RUN)
            yield Lap(f"a finished run again, by {way}", "process", again, first, "the run from nothing")


def sweep(race: Race) -> Iterator[Lap]:
    """ESD at several rates, as a grid and by `tune`, with only a glance at each model."""
    glance = {"concepts": ["wolf"], "attacks": ["prompt"], "judges": ["sandbox"], "limit": 4}
    grid = glance | {"methods": [esd_grid(race, RATES)]}
    tuning = glance | {"methods": [esd_grid(race, ())], "trials": len(RATES)}
    with _launcher(race) as launch:
        baseline = launch.stock_run(grid)
        for verb, options in {"run": grid, "tune": tuning}.items():
            seconds = launch.command(verb, options | {"out": launch.folder / verb})
            yield Lap(f"{verb}, {len(RATES)} settings of {esd_grid(race, ())}", "process", seconds, baseline, STOCK_RUN)


def cores(race: Race) -> Iterator[Lap]:
    """The edits of one target of `sandbox-robustness`, or the chosen methods', with only a glance at each model."""
    chosen = [method.written for method in race.job.methods[1:]]
    if chosen == race.job.suite.methods:  # none were named
        chosen = [] if race.full else FEW_METHODS
    job = Job(load_suite("sandbox-robustness"), methods=chosen, seeds=[0])
    methods = [race.shortened(method, method.written) for method in job.methods[1:]]
    options = {"methods": methods, "seed": 0, "concepts": "fox", "attacks": "prompt", "judges": "sandbox", "limit": 2}
    with _launcher(race, "sandbox-robustness") as launch:
        one_thread = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
        baseline = launch.command("run", options | {"workers": 1, "out": launch.folder / "one"}, one_thread)
        seconds = launch.command("run", options | {"out": launch.folder / "all"})
    yield Lap(f"{len(methods)} edits on {torch.get_num_threads()} cores", "process", seconds, baseline, "one core")
