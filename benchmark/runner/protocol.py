"""Works out a run's protocols, and whether stored rows still hold under them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from eraselab.errors import BadInput, NotComparable
from eraselab.models.files import erased_before
from eraselab.planning.workload import Workload
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.storage.merging import mismatches
from eraselab.storage.records import Record, RowProtocol
from eraselab.suites.job import Job
from eraselab.suites.lists import lists_used
from eraselab.utils.files import digest, file_digest

BASE_SOURCES = "base model"  # editors start from its images, unless the suite names others


@dataclass(frozen=True)
class Facts:
    """What is known of a run only once its model and judges are loaded."""

    weights: str
    configs: str
    sampler: dict[str, Any]
    judges: dict[str, str]  # name: identity
    references: bool  # whether a judge compares two images
    scoring: dict[str, Any]  # the judges' settings that tables must show or apply
    sources: object
    real_images: str | None
    provenance: dict[str, Any]
    running: str  # the device, precision and batch size, in words


def planned_protocol(workload: Workload, attack: AttackSpec) -> RowProtocol:
    """The part that is known before anything loads. The attack need not be one of the run's."""
    job, suite = workload.job, workload.job.suite
    settings = {"name": attack.identity, **attack.options}
    if attack.info.prompts == "file":
        del settings["path"]  # the file is in the cases, wherever it lies
    if attack.is_editor:
        settings["edits"] = [prompts.edits for prompts in suite.editing]
    if attack.changes_weights:  # it may train on these
        settings["candidates"] = digest([job.concepts.candidates(target) for target in workload.targets])
    cases = {
        t: work[attack.label] if attack.label in work else job.cases(attack, t) for t, work in workload.cases.items()
    }
    return {
        "sampler": suite.sampler.model_dump(exclude={"size"}),
        "targets": [target.name for target in workload.targets],
        "limit": job.limit,
        "cases": digest([(astuple(target), list(map(astuple, own))) for target, own in cases.items()]),
        "attack": settings,
    }


def protocol_of(workload: Workload, attack: AttackSpec, facts: Facts) -> RowProtocol:
    job, planned = workload.job, planned_protocol(workload, attack)
    scoring = dict(facts.scoring)
    if job.suite.shares:
        scoring["shares"] = {c: job.shares(c) for target in workload.targets for c in target.concepts if job.shares(c)}
    if facts.real_images:
        scoring["real_images"] = facts.real_images
    if erased := erased_before(job.suite.model, job.suite.revision):
        scoring["erased_before"] = sorted(map(job.concepts.spell, erased))
    if attack.is_editor:
        planned["attack"]["sources"] = facts.sources
    loaded = RowProtocol(sampler=facts.sampler, judges=facts.judges, scoring=scoring)
    return RowProtocol(weights=facts.weights, configs=facts.configs) | planned | loaded


def still_holds(theirs: RowProtocol, label: str, workload: Workload, facts: Facts) -> bool:
    """Whether a stored protocol is what this run's suite, model and judges would give under that attack."""
    job = workload.job
    attack = next((attack for attack in job.attacks if attack.label == label), None) or _by_label(label, job)
    ours = protocol_of(workload, attack or job.attacks[0], facts)
    if not attack:
        ours |= {"cases": theirs["cases"], "attack": theirs["attack"]}
    elif ours["attack"].get("sources") == BASE_SOURCES and (job.suite.sources.model or job.suite.sources.folder):
        ours["attack"]["sources"] = None if theirs["attack"]["sources"] == BASE_SOURCES else theirs["attack"]["sources"]
    return not mismatches(ours, theirs)


def _by_label(label: str, job: Job) -> AttackSpec | None:
    """None for an attack whose settings and cases cannot be told from its label: a user's, or a file's replay."""
    with suppress(BadInput):
        attack, *_ = AttackSpec.rows(label, job.suite.attack)
        if attack.is_built_in and attack.info.prompts != "file":
            return attack
    return None


def method_inputs(job: Job, method: MethodSpec) -> str:
    """A digest of all that the suite tells a method, apart from its seed."""
    suite = job.suite
    candidates = [job.concepts.candidates(target) for target in job.targets]
    training, lists = suite.training if method.trains else {}, lists_used(suite, [method])
    files = [file_digest(Path(each.file)) for each in lists if each.file and Path(each.file).is_file()]
    return digest(method.given, training, suite.neighbourhood, candidates, *lists, *files)


def is_outdated(record: Record, job: Job) -> bool:
    """Whether the method behind a stored row has changed since, as far as that shows without running it."""
    files = {Path(name): known for name, known in record.provenance.get("files", {}).items()}
    if any(file.is_file() and file_digest(file) != known for file, known in files.items()):
        return True
    try:
        inputs = method_inputs(job, MethodSpec.parse(record.spec, job.suite.method))
    except BadInput:  # a function that was passed in, or a file that is gone
        return False
    return bool(record.provenance.get("inputs", inputs) != inputs)


def require_comparable(
    suite: str, protocols: Mapping[str, RowProtocol], baselines: Sequence[Record], planned: bool = False
) -> None:
    """Refuse a folder's baselines if this run could not be ranked with them. A `planned` protocol is a part of one."""
    faults: dict[str, str] = {}  # by their suite
    for theirs in (record for record in baselines if record.attack in protocols):
        ours = protocols[theirs.attack]
        found = mismatches(ours, _part(theirs.protocol, ours) if planned else theirs.protocol)
        fault = found and f"this run and {theirs.path} have different protocols: {found}"
        faults[theirs.suite] = faults.get(theirs.suite) or fault
    if not faults:
        attacks = ", ".join(sorted({record.attack for record in baselines}))
        raise NotComparable(f"{baselines[0].path} and its like have none of this run's attacks, only {attacks}")
    if faults.get(suite) or all(faults.values()):
        raise NotComparable(faults.get(suite) or min(faults.values(), key=len))


def _part(whole: Any, like: Any) -> Any:
    both = isinstance(whole, dict) and isinstance(like, dict)
    return {key: _part(whole.get(key), value) for key, value in like.items()} if both else whole
