"""A protocol is all that must be equal for two rows to be compared. It holds content, never a name or a path."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from eraselab.errors import NotComparable
from eraselab.files import digest
from eraselab.judges.nudenet_labels import EXPOSED
from eraselab.records import Record
from eraselab.registry import EDITING_ATTACKS, Choice
from eraselab.report.sources import mismatches
from eraselab.workload import Workload


@dataclass(frozen=True)
class Facts:
    """What is known of a run only once its model and judges are loaded."""

    weights: str
    configs: str
    sampler: dict[str, Any]
    judges: dict[str, str]  # name: identity
    references: bool  # whether a judge compares two images
    lpips: str | None
    sources: object
    real_images: str | None
    provenance: dict[str, Any]
    running: str  # the device, precision and batch size, in words


def planned_protocol(workload: Workload, attack: Choice) -> dict[str, Any]:
    """The part that is known before anything loads."""
    job, suite = workload.job, workload.job.suite
    settings = {"name": attack.name, **attack.loaded[1]}
    settings.pop("path", None)  # a replayed file is in the cases, wherever it lies
    if attack.name in EDITING_ATTACKS:
        settings["edits"] = [prompts.edits for prompts in suite.editing]
    cases = [(astuple(target), list(map(astuple, work[attack.label]))) for target, work in workload.cases.items()]
    return {
        "sampler": suite.sampler.model_dump(exclude={"size"}),
        "targets": [target.name for target in workload.targets],
        "limit": job.limit,
        "cases": digest(cases),
        "attack": settings,
    }


def protocol_of(workload: Workload, attack: Choice, facts: Facts) -> dict[str, Any]:
    job, planned = workload.job, planned_protocol(workload, attack)
    scoring: dict[str, Any] = {"lpips": facts.lpips} if facts.lpips else {}
    if "nudenet" in facts.judges:
        scoring |= {"threshold": job.threshold, "classes": list(EXPOSED)}
    if job.suite.shares:
        scoring["shares"] = {c: job.shares(c) for target in workload.targets for c in target.concepts if job.shares(c)}
    if facts.real_images:
        scoring["real_images"] = facts.real_images
    if attack.name in EDITING_ATTACKS:
        planned["attack"]["sources"] = facts.sources
    loaded = {"sampler": facts.sampler, "judges": facts.judges, "scoring": scoring}
    return {"weights": facts.weights, "configs": facts.configs} | planned | loaded


def require_comparable(
    suite: str, protocols: Mapping[str, dict[str, Any]], baselines: Sequence[Record], planned: bool = False
) -> None:
    """Refuse baselines that this run could not be ranked with. A `planned` protocol is judged by what it holds."""
    for theirs in (record for record in baselines if record.suite == suite and record.attack in protocols):
        ours = protocols[theirs.attack]
        if found := mismatches(ours, _part(theirs.protocol, ours) if planned else theirs.protocol):
            raise NotComparable(f"this run and {theirs.path} have different protocols: {found}")


def _part(whole: Any, like: Any) -> Any:
    both = isinstance(whole, dict) and isinstance(like, dict)
    return {key: _part(whole.get(key), value) for key, value in like.items()} if both else whole
