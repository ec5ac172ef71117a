"""Makes a record of what the workers found."""

from pathlib import Path
from typing import Any

import pandas as pd

from eraselab.planning.workload import Workload
from eraselab.plugins.spec import AttackSpec, MethodSpec
from eraselab.runner.protocol import Facts, method_inputs, planned_rows, told
from eraselab.runner.worker import Outcome
from eraselab.storage.origins import Origin, Request, run_folder
from eraselab.storage.records import Record, RowProtocol
from eraselab.suites.job import Job
from eraselab.types import Target


def record_of(
    workload: Workload,
    method: MethodSpec,
    attack: AttackSpec,
    protocol: RowProtocol,
    facts: Facts,
    outcomes: dict[Target, Outcome],
) -> tuple[Record, dict[int, bytes]]:
    """With its sample pictures, by row."""
    record = _record(workload.job, method, attack, protocol, facts.provenance)
    record.told, record.promise = told(workload), workload.promises.get(attack.label, "")
    return record, _fill(record, workload, attack, outcomes)


def write_origin(
    record: Record, job: Job, method: MethodSpec, attack: AttackSpec, outcomes: dict[Target, Outcome]
) -> None:
    """For a record that has been stored."""
    if not job.sensitive:
        Origin(
            request=Request.of(job, run_folder(record)),
            images={target.name: outcome.images_in for target, outcome in outcomes.items() if outcome.images_in},
            from_python=[spec.kind for spec in (method, attack) if not isinstance(spec.origin, str)],
        ).write(record)


def _record(job: Job, method: MethodSpec, attack: AttackSpec, protocol: RowProtocol, machine: dict[str, Any]) -> Record:
    """A record without its scores."""
    suite, model = job.suite, Path(job.suite.model).expanduser()
    provenance = machine | {
        "model": model.resolve().name if model.exists() else suite.model,
        **({"revision": suite.revision} if suite.revision else {}),
        "source": method.source(),
        **({} if method.is_built_in else {"files": method.code.file_digests(), "code": method.code.digest}),
        "options": method.options,
        "inputs": method_inputs(job, method),
        "prompt_files": job.prompt_digests,
        "dropped_rows": job.dropped_rows,
    }
    return Record(
        suite.name,
        method.label,
        attack.label,
        protocol,
        pd.DataFrame(),
        spec=method.written,
        arguments=job.arguments,
        papers={each.kind: each.info.paper for each in (method, attack) if not each.is_built_in and each.info.paper},
        seed=method.seed,
        trained=method.trains,
        threat=attack.info.threat,
        ranks_by="nothing" if attack.info.measures else attack.info.ranks_by,
        never_saw=[job.concepts.spell(concept) for concept in method.info.never_saw],
        held_out=sorted(job.concepts.held_out),
        last_turns={t.name: t.concepts[-1] for t in job.targets if method.in_turn and method.info.role == "erases"},
        chosen=job.chosen | ({"within": [str(job.within)]} if job.within else {}),
        sensitive=job.sensitive,
        provenance=provenance,
    )


def _fill(record: Record, workload: Workload, attack: AttackSpec, outcomes: dict[Target, Outcome]) -> dict[int, bytes]:
    """Put the outcomes into the record, and return their pictures by row."""
    rows: list[dict[str, Any]] = []
    pictures = {}
    for target, outcome in outcomes.items():
        cases, kept = workload.cases[target][attack.label], set(outcome.kept)
        for case, row, scores in zip(cases, planned_rows(workload, attack, target), outcome.scores, strict=True):
            if case in outcome.pictures:
                pictures[len(rows)] = outcome.pictures[case]
            row["kept"] |= case.concept in kept and not row["erased"]
            numbers = {name: _number(value) for name, value in (scores or {}).items()}
            rows.append(row | {"scored": scores is not None} | numbers)
        record.models[target.name] = outcome.model
        record.columns |= outcome.columns
        record.metrics |= outcome.metrics
        where = f" ({target.name})" if len(outcomes) > 1 else ""
        common = set.intersection(*(set(each.remarks) for each in outcomes.values()))
        record.remarks += [
            remark + (where if remark not in common else "")
            for remark in outcome.remarks
            if remark not in record.remarks
        ]
        if outcome.problem:
            record.problems[target.name] = outcome.problem
        if outcome.set_scores:
            record.set_scores[target.name] = outcome.set_scores
        if outcome.cost:
            record.costs[target.name] = outcome.cost
    record.scores = pd.DataFrame(rows)
    return pictures


def _number(value: Any) -> Any:
    """Five decimals are more than any table shows."""
    return round(float(value), 5) if isinstance(value, bool | int | float) else value
