"""A call to `speed`: its checks and its table."""

import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from pkgutil import resolve_name

import pandas as pd

from eraselab.errors import BadInput, unknown
from eraselab.runner.arguments import Options
from eraselab.runner.request import check_device, check_job, job_of, setup_of
from eraselab.suites.schema import Sampler
from eraselab.timing.parts import ON_SD14, PARTS
from eraselab.utils.progress import console


def speed(parts: Sequence[str], sd14: bool, images: int, full: bool, options: Options) -> pd.DataFrame:
    if strangers := set(parts) - set(PARTS):
        raise unknown("part", min(strangers), PARTS)
    if images < 1:
        raise BadInput(f"there must be at least 1 image, not {images}")
    job = job_of("sandbox", options)
    check_job(job, options)
    check_device(options)
    setup = setup_of(job, options)
    from eraselab.timing.architecture import save_random_stable_diffusion
    from eraselab.timing.race import Race
    from eraselab.utils.devices import choose_device, own_random_state

    with tempfile.TemporaryDirectory() as folder, own_random_state():
        if sd14:
            save_random_stable_diffusion(Path(folder), str(choose_device(setup.device)))
            job.suite.model, job.suite.sampler, job.suite.attack = folder, Sampler(name="ddim"), {}
        race, laps = Race(setup, images, full), []
        for part in parts or (ON_SD14 if sd14 else PARTS):
            for lap in resolve_name(f"eraselab.timing.{PARTS[part]}")(race):
                console.print(f"{lap.feature}: {lap.seconds:.4g} s, against {lap.stock_seconds:.4g} s")
                laps.append(asdict(lap))
    table = pd.DataFrame(laps).astype({"difference": float})
    table.insert(4, "ratio", (table["stock_seconds"] / table["seconds"]).round(2))
    return table.round(5)
