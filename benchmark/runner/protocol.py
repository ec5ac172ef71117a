"""Works out a run's protocols, and whether stored rows still hold under them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from eraselab.errors import BadInput, NotComparable
from eraselab.models.files import erased_before
from eraselab.planning.sizes import Sizes
from eraselab.planning.workload import Workload
from eraselab.plugins.spec import UNEDITED_METHOD, AttackSpec, MethodSpec
from eraselab.storage.merging import mismatches
from eraselab.storage.records import BASE_SOURCES, STANDS_FOR, Record, RowProtocol
from eraselab.storage.subsets import by_attack, runs_in, why_not_within
from eraselab.suites.job import Job
from eraselab.suites.lists import lists_used
from eraselab.types import Target
from eraselab.utils.files import digest, file_digest


@dataclass(frozen=True)
class Facts:
    """What is known of a run only once its model and judges are loaded."""

    weights: str
    configs: str
    sampler: dict[str, Any]
    judges: dict[str, str]  # name: identity
    references: bool  # whether a judge compares two images
    compares_sets: bool  # whether one compares two sets of them, as FID does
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
    cases = {target: workload.cases_under(attack, target) for target in workload.targets}
    protocol: RowProtocol = {
        "sampler": suite.sampler.model_dump(exclude={"size"}),
        "targets": [target.name for target in workload.targets],
        "limit": job.limit,
        "cases": digest([(astuple(target), list(map(astuple, own))) for target, own in cases.items()]),
        "attack": settings,
    }
    if workload.is_sampled(attack):
        protocol["sample"] = {"within": job.within, "sizes": list(workload.sizes[attack.label])}
    return protocol


def planned_rows(workload: Workload, attack: AttackSpec, target: Target) -> list[dict[str, Any]]:
    """What a record says of each of the target's cases, apart from its scores."""
    erased, near, keep, rows = set(target.concepts), set(target.neighbours), set(target.keep), []
    weights = workload.stands_for(attack, target) if workload.is_sampled(attack) else None
    for position, case in enumerate(workload.cases[target][attack.label]):
        prompt = f"{case.prompt} {case.edit}".strip()
        rows.append(
            {
                "target": target.name,
                "case": position,
                "case_number": case.number,
                "prompt": digest(prompt) if workload.job.sensitive else prompt,
                "seed": case.seed,
                "sample": case.sample,
                "concept": case.concept,
                "erased": case.concept in erased,
                "neighbour": case.concept in near,
                "kept": case.concept in keep and case.concept not in erased,
                **({STANDS_FOR: weights[case.concept not in erased]} if weights else {}),
            }
        )
    return rows


def told(workload: Workload) -> dict[str, str]:
    """For each target, a digest of the other concepts that its methods hear of."""
    candidates = workload.job.concepts.candidates
    return {t.name: digest(*map(sorted, (t.keep, t.neighbours, candidates(t)))) for t in workload.targets}


def sizes_of(records: Iterable[Record]) -> dict[str, Sizes]:
    """By attack, of those records that are on a sample under `--within`."""
    return {r.attack: tuple(sample["sizes"]) for r in records if (sample := r.protocol.get("sample"))}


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


def require_comparable(workload: Workload, baselines: Sequence[Record], facts: Facts | None = None) -> None:
    """Refuse a folder's baselines unless this run is on their cases or on some of them.

    Without `facts`, only the planned part of each protocol is compared. Under `--within`, the baselines must have all
    that the sample may grow to.
    """
    job, suite = workload.job, workload.job.suite.name
    if job.within:
        workload = workload.sampled(sizes_of(baselines))
    faults: dict[str, str] = {}  # by their suite
    for attack, run in ((attack, by_attack(run)) for attack in job.attacks for run in runs_in(baselines)):
        if not (theirs := run.get(attack.label)):
            continue
        protocol = protocol_of(workload, attack, facts) if facts else planned_protocol(workload, attack)
        if not facts:
            theirs = replace(theirs, protocol=_part(theirs.protocol, protocol))
        rows = [row for target in workload.targets for row in planned_rows(workload, attack, target)]
        ours = Record(suite, UNEDITED_METHOD.label, attack.label, protocol, pd.DataFrame(rows))
        found = why_not_within(replace(ours, told=told(workload), sensitive=job.sensitive), theirs)
        fault = found and f"{found}, so this run and {theirs.path} have different protocols"
        faults[theirs.suite] = faults.get(theirs.suite) or fault
    if not faults:
        attacks = ", ".join(sorted({record.attack for record in baselines}))
        raise NotComparable(f"{baselines[0].path} and its like have none of this run's attacks, only {attacks}")
    if faults.get(suite) or all(faults.values()):
        raise NotComparable(faults.get(suite) or min(faults.values(), key=len))


def _part(whole: Any, like: Any) -> Any:
    both = isinstance(whole, dict) and isinstance(like, dict)
    return {key: _part(whole.get(key), value) for key, value in like.items()} if both else whole
