"""The parts of `make gpu-check` that run on the architecture of SDXL, SD3 or FLUX, in bfloat16."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch

from eraselab.engine.engine import Engine, finite
from eraselab.engine.load import Pipeline
from eraselab.engine.noise import private_cases
from eraselab.engine.own_loop import call_pipeline
from eraselab.erasure.erased_model import UNEDITED
from eraselab.erasure.erasing import apply_here
from eraselab.plugins.spec import MethodSpec
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.timing.check_rows import Row, attempt, near, peak, timed
from eraselab.timing.large_architectures import in_bfloat16, write_index
from eraselab.utils.devices import release_memory

METHODS = ("uce", "esd", "esd:variant=x-strict", "esd:variant=u", "gem")
STEPS = 2  # the second has the optimiser's state beside it
SIDE = 1024
FLOWERS, ANIMALS = ["rose", "tulip", "daisy", "sunflower"], ["fox", "wolf", "cat", "panda"]


def memory(folder: Path, family: str) -> Iterator[Row]:
    """The peaks of a batch, and of the first steps of some methods."""
    pipe = in_bfloat16(family, "cuda").to("cpu", silence_dtype_warnings=True)
    release_memory(torch.device("cuda"))
    for name, task in tasks(large_worker(family, pipe, folder, "cuda")):
        yield from attempt(name, peak(name, task))


def drawing(folder: Path, family: str) -> Iterator[Row]:
    """A batch of new prompts at the family's own sampler, beside the pipeline's call with all its parts on the card."""
    sampler = load_suite("characters", write_index(folder / f"{family} drawing", family)).sampler
    pipe, brief = in_bfloat16(family, "cuda"), sampler.model_copy(update={"steps": 2})
    warm_up, cases = (private_cases([f"a {name}" for name in names]) for names in (FLOWERS, ANIMALS))
    call_pipeline(pipe, brief, SIDE, warm_up)
    stock_seconds, expected = timed(partial(call_pipeline, pipe, sampler, SIDE, cases))
    yield Row("stock diffusers", "seconds an image", round(stock_seconds / len(cases), 3))

    engine = Engine(pipe, brief, torch.device("cuda"), torch.bfloat16)
    engine.batch_size = len(cases)
    engine.compile()
    yield Row("drawing, compiled", "seconds to start", round(timed(partial(engine.generate, warm_up))[0], 1))
    engine.sampler = sampler
    seconds, images = timed(partial(engine.generate, cases))
    yield Row("drawing, compiled", "seconds an image", round(seconds / len(cases), 3), seconds < stock_seconds)
    yield near("drawing, compiled", finite(images), finite(expected), engine.dtype)


def large_worker(family: str, pipe: Pipeline, folder: Path, device: str, methods: Sequence[str] = METHODS) -> Worker:
    """With the family's own settings. The pipeline stands in for a model's files, which would take 34 GB of disk."""
    suite = load_suite("characters", write_index(folder / family, family))
    suite.sampler.steps = 2
    job = Job(suite, methods=methods, attacks=["prompt"], concepts=["Snoopy"])
    with patch("eraselab.erasure.model_host.load_pipeline", return_value=pipe):
        return Worker(Setup(job, device=device, dtype="bfloat16", compile=False))


def tasks(worker: Worker) -> Iterator[tuple[str, Callable[[], bool]]]:
    """Each by its name. It tells whether it gave finite images, or changed some weights."""
    host, job = worker.host, worker.job
    batch_size = host.engine.batch_size

    def draw() -> bool:
        return all(image is not None for image in host.draw(UNEDITED, private_cases(["a fox"] * batch_size)))

    def erase(method: MethodSpec) -> bool:
        brief = replace(method, given=method.given | ({"steps": STEPS} if method.trains else {}))
        return bool(apply_here(host, brief, worker.context(job.targets[0]))[0].weights)

    yield "drawing", draw
    for method in (method for method in job.methods[1:] if not job.why_not(method)):
        release_memory(worker.device)
        host.engine_with([]).batch_size = batch_size
        yield method.label, partial(erase, method)
