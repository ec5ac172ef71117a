"""Finds what is wrong with a job before any model loads."""

import os
from importlib.util import find_spec
from itertools import product
from pathlib import Path

from eraselab.errors import BadInput
from eraselab.judges.files import image_paths
from eraselab.models.files import locate_model
from eraselab.planning.downloads import check_judge_files
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.isolation.server import can_fork, server
from eraselab.plugins.options import checked_training
from eraselab.plugins.spec import SPECS
from eraselab.report.outputs import LEADERBOARD, require_ours
from eraselab.runner.folder_jobs import files_for
from eraselab.storage.case_folders import SourceFolder
from eraselab.suites.job import Job
from eraselab.suites.schema import Suite
from eraselab.suites.sides import check_sides, no_prompts
from eraselab.utils.imports import import_quickly


def check_choices(job: Job) -> None:
    """Check the model's files, and every method's, attack's and judge's options and paths."""
    locate_model(job.suite.model, job.suite.revision)
    if can_fork() and not all(method.is_built_in for method in job.methods):
        server()  # it imports torch in the background, while this process does the same
        import_quickly("eraselab.runner.worker")
    for specs in (job.attacks, job.judges, job.methods):
        for spec in specs:
            _ = spec.options  # reading them checks them
    check_judge_files(job)
    if job.sensitive and (barred := [attack.name for attack in job.attacks if attack.info.trains_on_concept]):
        raise BadInput(
            f"{barred[0]} trains on pictures of the concept, which a sensitive run never does; "
            f"this one is sensitive because {job.sensitive_because}"
        )
    for method, target in product(job.methods, job.targets):
        info, options = method.info, method.options
        if info.role == "reads images":
            files_for(job, method, target)
        if info.reads and options["path"] is not None:
            info.reads(job.use(method, target))
        if info.keep_option and not (options.get(info.keep_option) or job.concepts.candidates(target)):
            remedy = f"give {method.name}:{info.keep_option}=a+b, or a suite with more concepts"
            raise BadInput(f"{method.name} needs concepts to keep: {remedy}")


def check_settings(suite: Suite) -> None:
    """Check every table that a user's suite file has, also those of methods, attacks and judges that are not run."""
    for table in suite.users_tables:
        checked_training(table.get("training", {}))
        for kind, spec_type in SPECS.items():
            for label, given in table.get(kind, {}).items():
                if (name := label.partition(":")[0]) in BUILT_IN[kind]:
                    spec_type.parse(name).check_settings(given, f"[{kind}.{label}]")
                elif "sensitive" in given:
                    raise BadInput(f"[{kind}.{label}] holds `sensitive`, which belongs above the suite's first table")


def check_classes(job: Job) -> None:
    """Refuse a concept that is not exactly one of a classifier's classes, where those are known without its weights."""
    concepts = {case.concept for case in job.cases(job.attacks[0], job.targets[0])} - {""}
    for judge in job.judges:
        if job.has_suites_concepts and judge.label in job.suite.judges:
            continue  # tests check our suites, and listing the classes may import torch
        if judge.info.classes and (classes := judge.info.classes(judge.options)):
            for concept in sorted(concepts):
                classes.index(concept)


def check_workers(workers: int | None, address: str | None) -> None:
    if workers is not None and not (hasattr(workers, "__index__") and workers >= 1):
        raise BadInput(f"the workers must be a whole number of at least 1, not {workers!r}")
    if address == "local":
        raise BadInput("for workers on this machine, give --workers without --ray-address")
    if address:
        require_ray()


def require_ray() -> None:
    if not find_spec("ray"):
        raise BadInput("several GPUs or machines need Ray: install eraselab with its [ray] extra")


def check_folder(folder: Path) -> None:
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise BadInput(f"cannot use {folder} as the output folder: {nearest} is not a folder that can be written to")
    require_ours(folder, LEADERBOARD)


def check_cases(job: Job) -> None:
    """A target that no prompt is about would be ranked on retention alone, with its own images counted as kept."""
    suite = job.suite
    if any(attack.is_editor for attack in job.attacks):
        if suite.sources.folder:
            SourceFolder(suite.sources.folder)
        elif suite.sources.model:
            locate_model(suite.sources.model, suite.sources.revision)
    if suite.real_images:
        image_paths([suite.real_images])
    for attack in job.attacks:
        if attack.info.prompts == "synonyms" and not any(job.cases(attack, target) for target in job.targets):
            raise BadInput(
                f"the attack {attack.name} needs other names, and {suite.name} has none for its prompts' concepts"
            )
    if all(prompts.about == "" for prompts in [*suite.generation, *filter(None, [job.users_prompts])]):
        return
    for attack in job.attacks:
        for target in job.targets if attack.info.prompts not in ("synonyms", "own") else ():
            about = list(dict.fromkeys(case.concept for case in job.cases(attack, target)))
            if set(about).isdisjoint(target.concepts):
                raise no_prompts(repr(target.name), target.concepts[0], about, f" under the attack {attack.name}")
    for target in job.targets:
        check_sides(job, target)
