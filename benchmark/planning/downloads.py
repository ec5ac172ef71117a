"""All that a job downloads: listed for a plan, and fetched before a run. The built-in suites need no torch for it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eraselab.models.files import locate_model, where
from eraselab.suites.job import Job, with_files
from eraselab.suites.lists import lists_used
from eraselab.suites.schema import NameList, PromptSet, Suite
from eraselab.utils.downloads import PublicFile, Remote, Unavailable
from eraselab.utils.hub import Repository

# Bytes in the built-in suites' prompt files, by the first digits of their SHA-256.
PROMPT_SIZES = {
    "7e31b4d0": 572_500,  # artists
    "d529b57a": 31_566,  # held-out artists
    "87a3f463": 2_413_151,  # COCO
    "6f82b5a1": 234_872,  # Imagenette
    "d0954850": 111_007,  # professions
    "05400ba3": 8_336,  # AdvUnlearn's objects
    "0a40f6e6": 45_644,  # UnlearnDiffAtk's rows of I2P
}


@dataclass(frozen=True)
class Download:
    """One thing that a run needs from the network."""

    name: str
    size: int | None  # in bytes
    cached: bool  # whether it was there before


def downloads_for(job: Job) -> list[Download]:
    """The hub is asked, briefly, only for the size of a model that is neither cached nor a default."""
    return [
        Download(r.name, r.size(), r.is_cached()) for r in _prompt_files([*job.prompt_sets, *job.lists]) + _weights(job)
    ]


def fetch_downloads(job: Job) -> list[Download]:
    """Download what is not cached. One error names all that cannot be had, each on a line."""
    return _fetch(_prompt_files([*job.prompt_sets, *job.lists]) + _weights(job))


def weight_places(job: Job) -> list[Path]:
    """The files and folders on this machine that the job's models and judges are loaded from."""
    local = [where(origin.model, origin.revision) for origin in (job.suite, job.suite.sources) if origin.model]
    local += [origin for origin in _judges_origins(job) if isinstance(origin, Path)]
    return local + [remote.fetch() for remote in _weights(job) if remote.is_cached()]


def job_to_fetch(
    suite: Suite,
    prompts: Sequence[Path] = (),
    limit: int | None = None,
    reading: Mapping[str, Any] | None = None,
    in_turn: bool = False,
    **wanted: Sequence[Any],
) -> Job:
    """As `Job`, which stops at the first prompt file that it cannot download. This goes on, to name all the rest."""
    try:
        return Job(suite, prompts, limit, reading, in_turn, **wanted)
    except Unavailable:
        sets = with_files(suite.generation, prompts, reading)[0] + suite.editing
    bare = Job(_without_prompt_files(suite), (), None, None, in_turn, **wanted | {"concepts": ["anything"]})
    _fetch(_prompt_files([*sets, *lists_used(suite, bare.methods)]) + _weights(bare))
    return Job(suite, prompts, limit, reading, in_turn, **wanted)


def check_judge_files(job: Job) -> None:
    """Refuse an option of a judge that names a local file which does not exist."""
    _of_judges(job)
    for judge in job.judges:
        if judge.info.classes and judge.given.get("classes"):
            judge.info.classes(judge.options)


def _fetch(remotes: list[Remote]) -> list[Download]:
    found, problems = [], []
    for remote in remotes:
        cached = remote.is_cached()
        try:
            remote.fetch()
            found.append(Download(remote.name, remote.size(), cached))
        except Unavailable as error:
            problems.append(str(error))
    if len(problems) > 1:
        raise Unavailable("\n- ".join([f"{len(problems)} downloads are missing:", *problems]))
    if problems:
        raise Unavailable(problems[0])
    return found


def _prompt_files(sets: Iterable[PromptSet | NameList]) -> list[Remote]:
    files = (PublicFile(s.file, s.sha256, PROMPT_SIZES.get(s.sha256[:8])) for s in sets if s.file and s.sha256)
    return list(dict.fromkeys(files))


def _weights(job: Job) -> list[Remote]:
    suite, sources = job.suite, job.suite.sources
    origins = _of_model(suite.model, suite.revision)
    if sources.model and not sources.folder and any(attack.is_editor for attack in job.attacks):
        origins += _of_model(sources.model, sources.revision)
    return list(dict.fromkeys(origins + _of_judges(job)))


def _of_model(model: str, revision: str | None) -> list[Remote]:
    place = locate_model(model, revision)
    if isinstance(place, Repository):
        return [place]
    if place.is_dir():
        return []

    from eraselab.engine.single_file import configs_of  # only diffusers can tell a file's family

    return [configs] if isinstance(configs := configs_of(place), Repository) else []


def _of_judges(job: Job) -> list[Remote]:
    return [origin for origin in _judges_origins(job) if not isinstance(origin, Path)]


def _judges_origins(job: Job) -> list[Path | Remote]:
    judges = job.judges + job.helper_judges()
    return [origin for judge in judges if judge.info.weights for origin in judge.info.weights(judge.options)]


def _without_prompt_files(suite: Suite) -> Suite:
    """A suite with the same models, methods and judges, whose job can be built without reading anything."""
    sets = [PromptSet(templates=["{}"])]
    # A method needs CLIP if it has many concepts to choose neighbours from. The smallest public file names ten.
    in_files = any(prompts.file and prompts.about is None for prompts in suite.generation)
    concepts = suite.concepts or [f"concept {number}" for number in range(10 * in_files)]
    lists = {name: NameList(names=[f"{name} {number}" for number in range(10)]) for name in suite.lists}
    prompts = {"generation": sets, "editing": sets, "lists": lists}
    return suite.model_copy(update=prompts | {"concepts": concepts, "held_out": []})
