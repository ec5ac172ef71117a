"""Works out from a record how its model is made again, or why it cannot be. Nothing here loads a model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from eraselab.errors import BadInput
from eraselab.exhibits.shots import Shot
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.options import split_label
from eraselab.plugins.spec import UNEDITED_METHOD, AttackSpec, MethodSpec, Wanted
from eraselab.storage.origins import Origin, Request, run_folder
from eraselab.storage.records import Record
from eraselab.suites.job import Job
from eraselab.suites.loading import load_suite, restored_suite, suite_names
from eraselab.suites.schema import Sampler


@dataclass(frozen=True)
class Given:
    """What the caller brings to the remaking."""

    methods: Mapping[str, Wanted] = field(default_factory=dict)  # functions, by their rows' names
    attacks: Mapping[str, Wanted] = field(default_factory=dict)
    model: str | Path | None = None  # where the base model is now
    device: str | None = None


def request_of(record: Record, given: Given) -> Request:
    """With absolute paths. A record without an origin must be of a built-in suite, as the shipped ones are."""
    folder = run_folder(record)
    if origin := Origin.read(record):
        request = origin.request
        request.prompts = [str(folder / copy) for copy in request.prompts]
    else:
        request = _from_record(record, given)
    if given.model:
        model = Path(given.model).expanduser()
        request.suite |= {"model": str(model.resolve()) if model.exists() else str(given.model), "revision": None}
    # A run's folder may have moved since.
    directory = (folder / request.directory).resolve()
    request.directory = str(directory if origin and directory.is_dir() else Path.cwd())
    return request


def _from_record(record: Record, given: Given) -> Request:
    if record.suite not in suite_names() or record.chosen.get("prompts"):
        raise BadInput(
            f"{run_folder(record)} does not say what {record.suite} was: it has no origins/, as after a run of "
            "version 0.1. Run it again, and its images can be drawn"
        )
    suite = load_suite(record.suite, str(given.model or record.model), record.provenance.get("revision"))
    suite.sampler = Sampler(**{key: record.protocol["sampler"][key] for key in Sampler.model_fields})
    targets, in_turn = record.protocol["targets"], bool(record.last_turns)
    own = {target.name for target in Job(suite, methods=[UNEDITED_METHOD.label]).targets}
    concepts = [] if own.issuperset(targets) else targets
    judges = [judge for judge in suite.judges if judge.partition(":")[0] in record.protocol["judges"]]
    return Request(suite=suite.model_dump(mode="json"), concepts=concepts, in_turn=in_turn, judges=judges)


def job_for(request: Request, attacks: Sequence[Wanted]) -> Job:
    """In the request's directory. Its methods are yet to be added."""
    suite, prompts = restored_suite(request.suite), list(map(Path, request.prompts))
    wanted: dict[str, Any] = {"attacks": attacks, "judges": request.judges, "concepts": request.concepts}
    job = Job(suite, prompts, None, request.reading, request.in_turn, methods=[UNEDITED_METHOD.label], **wanted)
    if job.sensitive:
        raise BadInput(f"this is sensitive because {job.sensitive_because}, so no picture of it is drawn")
    return job


def wanted_attack(shot: Shot, given: Given) -> Wanted:
    origin = shot.attack == shot.record.attack and Origin.read(shot.record)
    if shot.attack not in given.attacks and origin and "attack" in origin.from_python:
        raise BadInput(f"the attack {shot.attack} was a function passed in from Python: pass it in again, as `attack`")
    return given.attacks.get(shot.attack, shot.attack)


def attack_of(shot: Shot, job: Job, given: Given) -> AttackSpec:
    """A recorded one has the options of its protocol, whatever its defaults are today."""
    attack, *more = AttackSpec.rows(wanted_attack(shot, given), job.suite.attack)
    if more:
        raise BadInput(f"{shot.attack} stands for several attacks; name one, as in {attack.label}")
    if attack.info.measures:
        raise BadInput(f"{shot.attack} measures the model, and draws no pictures")
    if shot.attack != shot.record.attack or not attack.is_built_in:
        return attack
    recorded = shot.record.protocol["attack"]
    return replace(attack, given=attack.given | {name: recorded[name] for name in attack.options if name in recorded})


def method_of(record: Record, job: Job, given: Given) -> MethodSpec:
    origin, name = Origin.read(record), split_label(record.spec)[0]
    if record.method not in given.methods:
        if origin and "method" in origin.from_python:
            raise BadInput(
                f"{record.method} was a function passed in from Python: pass it in again, "
                f"as methods={{{record.method!r}: function}}"
            )
        if not origin and name not in BUILT_IN["method"]:
            raise BadInput(f"{run_folder(record)} has no origins/ to say where {record.method} is; run it again")
    method = MethodSpec.parse(given.methods.get(record.method, record.spec), job.suite.method)
    if not origin and method.is_built_in:  # the suite's settings may have changed since
        method = replace(method, given=method.given | record.provenance.get("options", {}))
    in_turn = method.in_turn or bool(record.last_turns)
    return replace(method, label=record.method, training=job.suite.training, in_turn=in_turn, seed=record.seed)
