"""The disk, GPU memory and time that a run needs. Loads nothing."""

import csv
from functools import cache
from importlib.resources import files

from eraselab.core import Case, Target
from eraselab.model_size import SD14, ModelSize
from eraselab.registry import EDITING_ATTACKS, SEARCH_ATTACKS, Choice
from eraselab.workload import THUMBNAIL, Workload, illustrations

# A PNG's bytes for each pixel, measured on the sandbox's images and on ten ImageNet photos at 512 px.
SANDBOX_PNG, PHOTO_PNG = 1.2, 1.63
SCORE_BYTES = {"fid": 5_650}  # for each image and judge, where it is not the usual
USUAL_SCORE_BYTES, RECORD_BYTES, ROW_BYTES, REPORT_BYTES = 210, 10_000, 12, 100_000
CORE_SECONDS = 20.0  # of one CPU core, for a guided step of Stable Diffusion 1.4 in float32
CHANGES = {
    "time": "keys and values", "uce": "keys and values", "rece": "keys and values", "mace": "keys and values",
    "ca": "keys and values", "sdd": "cross-attention", "advunlearn": "text_encoder", "retrained": "unet",
}  # fmt: skip


def disk_bytes(workload: Workload, model: ModelSize, png_bytes: float) -> dict[str, float]:
    """What the run's folder will hold, by kind, if the failures fill the room that they have."""
    job, side = workload.job, workload.side
    edited, targets = job.methods[1:], workload.targets
    drawing = sum(method.name != "images" for method in edited)
    images = _kept(workload, None) + drawing * sum(_kept(workload, target) for target in targets)
    shown = sum(len(illustrations(cases, t)) for t in targets for cases in workload.cases[t].values())
    pixels = images * side**2 + len(job.methods) * shown * min(side, THUMBNAIL) ** 2
    scored = len(edited) * workload.size + sum(len(workload.cases_of(attack, None)) for attack in job.attacks)
    tables = len(job.methods) * (len(job.attacks) * RECORD_BYTES + workload.size * ROW_BYTES) + REPORT_BYTES
    return {
        "images": 0 if job.sensitive else pixels * png_bytes,
        "edits": 4 * len(targets) * sum(_stored_parameters(method, model) for method in edited),
        "scores": tables + scored * sum(SCORE_BYTES.get(judge.name, USUAL_SCORE_BYTES) for judge in job.judges),
    }


def gpu_gigabytes(methods: list[Choice]) -> dict[str, float]:
    """The peak of each method that `make gpu-check` has measured, and of drawing alone."""
    peaks = _measured("peak GB")
    return {"drawing": peaks["drawing"]} | {m.label: peaks[_row(m)] for m in methods if _row(m) in peaks}


def gpu_seconds(workload: Workload, steps: float, compiled: bool) -> tuple[float, str]:
    """For Stable Diffusion 1.4, with the card's name. `steps` are the guided steps of all images."""
    a_step = _measured("seconds a step")
    seconds = steps * a_step["drawing, compiled" if compiled else "drawing"] * SD14.effort(workload.side)
    seconds += _measured("seconds")["compiling"] * compiled
    for method, count in training_steps(workload).items():
        seconds += count * a_step[method]
    return seconds, next(row["value"] for row in _table() if row["measure"] == "card")


def cpu_seconds(workload: Workload, steps: float, model: ModelSize, cores: int) -> float:
    """Training is counted in sampling steps, as many as it is worth on a GPU."""
    a_step = _measured("seconds a step")
    steps += sum(count * a_step[method] / a_step["drawing"] for method, count in training_steps(workload).items())
    return steps * model.effort(workload.side) * CORE_SECONDS / cores


def training_steps(workload: Workload) -> dict[str, int]:
    """By the name of the method's row in `gpu-check.csv`."""
    steps: dict[str, int] = {}
    for method in workload.job.methods:
        if method.is_repeatable and _row(method) in _measured("seconds a step"):
            trainings = sum(len(target.concepts) if method.name == "mace" else 1 for target in workload.targets)
            steps[_row(method)] = steps.get(_row(method), 0) + trainings * method.training_options["steps"]
    return steps


def _kept(workload: Workload, target: Target | None) -> int:
    plain, others = set[Case](), 0
    for attack in workload.job.attacks:
        keeping = workload.keeping(attack, target)
        others += min(keeping.failures, len(keeping.cases - keeping.always))
        if attack.name in EDITING_ATTACKS | SEARCH_ATTACKS:
            others += len(keeping.always)
        else:
            plain |= keeping.always
    return len(plain | workload.reused(target)) + others


def _stored_parameters(method: Choice, model: ModelSize) -> float:
    if not method.is_repeatable:
        return 0
    options, parts = method.options, model.parameters
    match method.name:
        case "ace" | "fade" | "spm":
            return float(options["rank"] * parts["lora"])
        case "esd":
            return parts["cross-attention"] if options["variant"] == "x" else parts["unet"] - parts["cross-attention"]
        case "fmn":
            return parts["cross-attention" if options["only_cross_attention"] else "unet"]
        case "receler":  # two matrices for each layer, which are `width` wide where its keys and values are the text's
            return float(parts["keys and values"] * options["width"] / model.text_width)
    return parts.get(CHANGES.get(method.name, ""), 0)


def _row(method: Choice) -> str:
    return "esd:variant=u" if method.name == "esd" and method.options["variant"] == "u" else method.name


def _measured(measure: str) -> dict[str, float]:
    return {row["of"]: float(row["value"]) for row in _table() if row["measure"] == measure}


@cache
def _table() -> list[dict[str, str]]:
    return list(csv.DictReader((files("eraselab.results") / "gpu-check.csv").read_text(encoding="utf-8").splitlines()))
