"""The job that trials are scored on. It shares neither an erased nor a held-out concept with the suite's own."""

from eraselab.errors import BadInput
from eraselab.runner.arguments import Options, listed
from eraselab.runner.request import job_on
from eraselab.suites.cases import shuffled
from eraselab.suites.job import Job
from eraselab.suites.schema import Suite


def development_job(suite: Suite, options: Options) -> Job:
    """The options' concepts, attacks and limit take the place of those in the suite's `[tuning]`."""
    chosen = listed(options.get("concepts")) or suite.tuning.concepts
    if not chosen:
        raise BadInput(
            f"{suite.name} has no development concepts: name some that it does not erase with --concept, "
            "or under `concepts` in a [tuning] table"
        )
    options = options | {
        "concepts": chosen,
        "attacks": options.get("attacks") or suite.tuning.attacks,
        "limit": suite.tuning.limit if options.get("limit") is None else options.get("limit"),
    }
    concepts = job_on(suite, options).concepts
    erased = {concept for target in concepts.targets for concept in target.concepts}
    # A suite that erases nothing by itself has no targets to protect.
    targets = job_on(suite, options | {"concepts": None}).targets if suite.erase or suite.draws else []
    reserved = concepts.held_out | {concepts.match(concept) for target in targets for concept in target.concepts}
    if shared := reserved & {*erased, *(_meant(concepts.synonyms, concept) for concept in erased)}:
        raise BadInput(f"{suite.name} scores methods on {min(shared)!r}, so none may be tuned on it")

    # As many other concepts are held out in their place, so that a trial cannot keep only what it is told to.
    rest = [name for name in shuffled(concepts.names) if name not in reserved | erased]
    held_out = rest[: min(len(concepts.held_out), len(rest) // 2)]
    scored = held_out or [*rest, *sorted(erased)]
    changes = {"held_out": sorted({*reserved, *held_out}), "score_only": scored, "nearest": None}
    # A target that the suite does not list must be known in order to be held out, and may make the job sensitive.
    listing = {"concepts": [*suite.concepts, *sorted(reserved - set(concepts.names))]}
    return job_on(suite.model_copy(update=changes | listing), options)


def _meant(synonyms: dict[str, list[str]], name: str) -> str:
    return next((concept for concept, others in synonyms.items() if name.lower() in map(str.lower, others)), name)
