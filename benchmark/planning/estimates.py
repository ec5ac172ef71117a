"""The disk, GPU memory and time that a run needs. Loads nothing."""

from functools import cache

from eraselab.models.families import FLUX, SCHNELL, SD, Family
from eraselab.models.size import SD14, ModelSize
from eraselab.planning.draws import method_cost
from eraselab.planning.workload import THUMBNAIL, Workload, illustrations
from eraselab.plugins.options import parse_options
from eraselab.plugins.spec import MethodSpec
from eraselab.results import read_table
from eraselab.types import Case, Target

# A PNG's bytes for each pixel, measured on the sandbox's images and on ten ImageNet photos at 512 px.
SANDBOX_PNG, PHOTO_PNG = 1.2, 1.63
RECORD_BYTES, ROW_BYTES, REPORT_BYTES = 10_000, 12, 1_100_000
CORE_SECONDS = 11.0  # of one CPU core, for a guided step of Stable Diffusion 1.4 in float32
STEP_TFLOP = 1.6  # in such a step
# Seconds on an H100, from docs/performance.md. Until it is compiled, the engine is taken to have stock's pace.
H100_STEP, H100_STOCK_STEP, H100_ESD_STEP, H100_COMPILING = 0.124 / 30, 0.201 / 30, 0.155, 83


def disk_bytes(workload: Workload, model: ModelSize, png_bytes: float) -> dict[str, float]:
    """What the run's folder will hold, by kind, if the failures fill the room that they have."""
    job, side = workload.job, workload.side
    edited, targets = [method for method in job.methods[1:] if not job.why_not(method)], workload.targets
    drawing = sum(method.info.role != "reads images" for method in edited)
    images = _kept(workload, None) + drawing * sum(_kept(workload, target) for target in targets)
    shown = sum(len(illustrations(cases, t)) for t in targets for cases in workload.cases[t].values())
    thumbnails = 2 * len(job.methods) * shown  # beside the scores, and again in the report and the grid
    pixels = images * side**2 + thumbnails * min(side, THUMBNAIL) ** 2
    scored = len(edited) * workload.size + sum(len(workload.cases_of(attack, None)) for attack in job.attacks)
    tables = len(job.methods) * (len(job.attacks) * RECORD_BYTES + workload.size * ROW_BYTES) + REPORT_BYTES
    return {
        "images": 0 if job.sensitive else pixels * png_bytes,
        "edits": 4 * sum(method_cost(job, method, t, model).parameters for method in edited for t in targets),
        "scores": tables + scored * sum(judge.info.score_bytes for judge in job.judges),
    }


def gpu_gigabytes(methods: list[MethodSpec], family: Family = SD) -> dict[str, float]:
    """The peak of each built-in method that was measured, and of drawing alone, on a card that is just large enough."""
    rows = {"drawing": _table(family)["drawing"]} | {method.label: _measured(method, family) for method in methods}
    return {label: float(row["peak_gb"]) for label, row in rows.items() if row}


def h100_seconds(workload: Workload, steps: float, compiled: bool) -> float:
    """For Stable Diffusion 1.4. `steps` are the guided steps of all images."""
    drawing = steps * SD14.effort(workload.side) * (H100_STEP if compiled else H100_STOCK_STEP)
    a_tflop = H100_ESD_STEP / float(_table()["esd"]["tflop_a_step"])
    return drawing + H100_COMPILING * compiled + _training_tflop(workload) * a_tflop


def cpu_seconds(workload: Workload, steps: float, model: ModelSize, cores: int) -> float:
    return (steps + _training_tflop(workload) / STEP_TFLOP) * model.effort(workload.side) * CORE_SECONDS / cores


def _training_tflop(workload: Workload) -> float:
    total = 0.0
    for method in workload.job.methods:
        if method.is_cached and not workload.job.why_not(method) and (a_step := _measured(method).get("tflop_a_step")):
            costs = (method_cost(workload.job, method, target, SD14) for target in workload.targets)
            total += sum(cost.steps or method.all_options["steps"] for cost in costs) * float(a_step)
    return total


def _kept(workload: Workload, target: Target | None) -> int:
    plain, others = set[Case](), 0
    for attack in workload.job.attacks:
        keeping = workload.keeping(attack, target)
        others += min(keeping.failures, len(keeping.cases - keeping.always))
        if not attack.info.as_asked:
            others += len(keeping.always)
        else:
            plain |= keeping.always
    return len(plain | workload.reused(target)) + others


def _measured(method: MethodSpec, family: Family = SD) -> dict[str, str]:
    """The method's row in the table: the last whose options it has. Empty if there is none."""
    found: dict[str, str] = {}
    for label, row in _table(family).items():
        name, _, options = label.partition(":")
        if name == method.name and all(str(method.options[k]) == v for k, v in parse_options(options).items()):
            found = row
    return found


@cache
def _table(family: Family = SD) -> dict[str, dict[str, str]]:
    """What `tests/studies/memory.py` and `large_memory.py` found for each method."""
    if family == SD:
        return {row["of"]: row for row in read_table("sd14.csv")}
    name = (FLUX if family == SCHNELL else family).name
    return {row["of"]: row for row in read_table("large.csv") if row["family"] == name}
