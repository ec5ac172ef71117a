"""The parts of `make gpu-check` that run on Stable Diffusion 1.4's architecture."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import open_clip
import torch
from safetensors.torch import save_file

from eraselab.engine.engine import finite
from eraselab.erasure.applying import apply_method
from eraselab.erasure.erased_model import UNEDITED
from eraselab.methods.common.training import Trainer
from eraselab.models.families import SD
from eraselab.planning.workload import Workload
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.spec import AttackSpec, MethodSpec, built_in
from eraselab.runner.worker import Setup, Worker
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite
from eraselab.suites.schema import Neighbourhood, Sampler
from eraselab.suites.support import unmet
from eraselab.timing import stock
from eraselab.timing.architecture import save_random_stable_diffusion
from eraselab.timing.check_rows import Row, attempt, near, peak, timed
from eraselab.timing.race import Race
from eraselab.types import Case, Pixels
from eraselab.utils.progress import console

ERASING = [method for method in built_in("method") if method.info.role == "erases" and not unmet(method, SD)]
METHODS = [*sorted(method.name for method in ERASING), "esd:variant=u"]
ATTACKS = [attack.name for attack in built_in("attack") if attack.info.prompts == "suite" and not unmet(attack, SD)]
JUDGE, NEIGHBOURS = "ViT-B-32-quickgelu", "ViT-L-14-quickgelu"
# Fewer of whatever only repeats, and the largest of the sizes. Batches, ranks and trained layers are the papers'.
FEWER: dict[str, dict[str, Any]] = {
    "ace": {"gamma_images": 1},
    "advunlearn": {"warmup": 0},
    "ca": {"images": 16},
    "fade": {"sizes": [448]},
    "fade-first-step": {"sizes": [448]},
    "salun": {"images": 16},
    "forget": {"images": 8, "kept_images": 8},
    "spm": {"sizes": [448]},
    "stereo": {"images": 4, "inversion_steps": 2},
    "unlearndiff": {"timesteps": 1, "steps": 2},
    "p4d": {"steps": 2},
    "ring-a-bell": {"generations": 2},
    "concept-inversion": {"steps": 1, "images": 4},
    "ledits": {"steps": 4},
    "ledits-blind": {"steps": 4},
    "masactrl": {"steps": 6},
    "noise-probe": {"noise": "raised", "tries": 1},
    "quantize": {"bits": 8},
    "fine-tune": {"on": "unrelated", "images": 8, "steps": 2},
    "relearn": {"steps": 2},
}
# As many steps as one sample of trajectories serves. The attacks within a step make two methods' steps long.
TIMED_STEPS = {"fade": 8, "advunlearn": 4, "receler": 8, "race": 4, "salun": 4, "stereo": 4}


def prepare(folder: Path) -> Iterator[Row]:
    """Write the models that the other parts load."""
    yield Row("card", "name", torch.cuda.get_device_name())
    yield Row("torch", "version", torch.__version__)
    save_random_stable_diffusion(folder / "model", "cuda")
    for name in (JUDGE, NEIGHBOURS):
        (folder / name).mkdir()
        config = open_clip.get_model_config(name)
        (folder / name / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
        with torch.device("cuda"):
            save_file(open_clip.CLIP(**config).state_dict(), folder / name / "open_clip_model.safetensors")


def methods(folder: Path, names: Sequence[str]) -> Iterator[Row]:
    """Each method's peak, and that of drawing a batch after it, with the engine and the judge on the card too."""
    worker = Worker(_setup(folder, methods=names))
    job, target = worker.job, worker.job.targets[0]
    worker.judge(job.judges[0])
    cases = job.cases(job.attacks[0], target)[: worker.host.engine.batch_size]

    def erases(method: MethodSpec) -> bool:
        with worker.erase(replace(method, training={"steps": 3, "sampling_steps": 3, "refresh": 2}), target) as erased:
            return bool(finite(worker.host.generate(erased, cases)))

    for method in job.methods[1:]:
        worker.forget_judges([method])
        yield from attempt(method.label, peak(method.label, partial(erases, method)))


def attacks(folder: Path, names: Sequence[str]) -> Iterator[Row]:
    """Each attack's peak."""
    worker = Worker(_setup(folder))
    engine, references = worker.host.engine, worker.describe().references
    batch_size = engine.batch_size

    def scores(name: str) -> bool:
        worker.job = job = _setup(folder, attack=name).job
        worker.begin(Workload(job, job.targets, engine.size, references))
        (outcome,) = worker.evaluate(job.methods[0], job.targets[0]).values()
        if outcome.problem:
            console.print(outcome.traceback or outcome.problem["message"], markup=False)
        return not outcome.problem

    for name in names:
        worker.forget_judges([])
        engine.batch_size, label = batch_size, "drawing" if name == "prompt" else name
        yield from attempt(label, peak(label, partial(scores, name)))


def drawing(folder: Path) -> Iterator[Row]:
    """Images beside stock diffusers' in the same precision, before and after compiling."""
    race = Race(_setup(folder, steps=30), images=16)
    engine, cases = race.engine, race.cases[: race.engine.batch_size]
    theirs = partial(stock.generate, race.stock_pipe, race.sampler, cases, len(cases))

    def ours() -> list[Pixels]:
        return finite(race.worker.host.generate(UNEDITED, cases))

    theirs()
    seconds, expected = timed(theirs)
    yield Row("stock diffusers", "seconds an image", round(seconds / len(cases), 4))
    for name in ("drawing", "drawing, compiled"):
        (first, _), (seconds, images) = timed(ours), timed(ours)
        yield Row(name, "seconds an image", round(seconds / len(cases), 4))
        yield Row(name, "seconds to start", round(first - seconds, 1))
        yield near(name, images, expected, engine.dtype)
        engine.compile()
    for name in ("inpaint", "img2img", "ledits"):
        yield from attempt(name, _editor(race, name, [replace(case, edit="hat") for case in cases[:2]], expected[:2]))


def compiling_again(folder: Path) -> Iterator[Row]:
    """In a new process, which finds what `drawing` compiled in torch's cache."""
    worker = Worker(_setup(folder))
    worker.host.engine.compile()
    cases = [Case(seed, "a fox", seed) for seed in range(worker.host.engine.batch_size)]
    first, second = (timed(partial(worker.host.draw, UNEDITED, cases))[0] for _ in range(2))
    yield Row("drawing, compiled before", "seconds to start", round(first - second, 1))


def training(folder: Path) -> Iterator[Row]:
    """The pace of each trained method with the whole card, sampling its trajectories included."""
    worker = Worker(_setup(folder, methods=METHODS))
    worker.host.engine.compile()
    worker.host.draw(UNEDITED, [Case(seed, "a fox", seed) for seed in range(worker.host.engine.batch_size)])
    for method in (method for method in worker.job.methods if method.trains):
        yield from attempt(method.label, _pace(worker, method))


def _setup(folder: Path, steps: int = 4, methods: Sequence[str] = ("none",), attack: str = "prompt") -> Setup:
    suite = load_suite("characters", str(folder / "model"))
    suite.sampler = Sampler(name="ddim", steps=steps)
    suite.attack = {name: given for name, given in FEWER.items() if name in BUILT_IN["attack"]}
    suite.method = {name: given for name, given in FEWER.items() if name in BUILT_IN["method"]}
    suite.judge["clip"]["model"] = str(folder / JUDGE)
    suite.neighbourhood = Neighbourhood(images=1, clip=f"clip:model={folder / NEIGHBOURS}")
    job = Job(suite, limit=16, methods=methods, attacks=[attack], judges=["clip"], concepts=["Snoopy"])
    return Setup(job, device="cuda", compile=False)


def _editor(race: Race, name: str, cases: list[Case], sources: list[Pixels]) -> Iterator[Row]:
    options = (attack := AttackSpec.parse(name)).options
    if name == "ledits":
        expected = stock.ledits(race.stock_pipe, cases, sources, **options)
    else:
        expected = stock.repaint(race.stock_pipe, race.sampler, cases, sources, len(cases), **options)
    yield near(name, attack.plugin(race.engine, cases, sources, **options), expected, race.engine.dtype)


def _pace(worker: Worker, method: MethodSpec) -> Iterator[Row]:
    """Of the training loop alone."""
    fits, fit = list[tuple[float, list[float]]](), Trainer.fit

    def timed_fit(*arguments: Any) -> list[float]:
        fits.append(timed(partial(fit, *arguments)))
        return fits[-1][1]

    worker.forget_judges([method])
    brief = replace(worker.job.with_lists(method), training={"steps": TIMED_STEPS.get(method.name, 32)})
    with patch.object(Trainer, "fit", timed_fit):
        apply_method(brief, worker.host.copy(), worker.context(worker.job.targets[0]))
    seconds, steps = sum(seconds for seconds, _ in fits), sum(len(losses) for _, losses in fits)
    yield Row(method.label, "seconds a step", round(seconds / steps, 3))
