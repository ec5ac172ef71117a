"""Finds what is wrong with a job before any model loads."""

from eraselab.errors import BadInput
from eraselab.folders import ImageFolder
from eraselab.job import Job
from eraselab.judges.files import image_paths
from eraselab.methods.checkpoint import resolve
from eraselab.registry import EDITING_ATTACKS


def check_choices(job: Job) -> None:
    """Import every method, attack and judge, and check its options and paths."""
    options = {choice.label: choice.loaded[1] for choice in (*job.attacks, *job.judges, *job.methods)}
    for method in job.methods:
        if method.is_built_in and (path := options[method.label].get("path")):
            for target in job.targets:
                if method.name == "images":
                    ImageFolder(path=path, concepts=target.concepts)
                else:
                    resolve(path, list(target.concepts))


def check_cases(job: Job) -> None:
    """A target that no prompt is about would be ranked on retention alone, with its own images counted as kept."""
    suite = job.suite
    if suite.sources.folder and any(attack.name in EDITING_ATTACKS for attack in job.attacks):
        ImageFolder(path=suite.sources.folder)
    if suite.real_images:
        image_paths([suite.real_images])
    if all(prompts.about == "" for prompts in suite.generation):
        return
    for attack in job.attacks:
        for target in job.targets if attack.name != "synonyms" else ():
            about = list(dict.fromkeys(case.concept for case in job.cases(attack, target)))
            if set(about).isdisjoint(target.concepts):
                others = ", ".join(repr(concept) for concept in about[:5] if concept) or "none of the suite's concepts"
                raise BadInput(
                    f"no prompt under the attack {attack.name} is about {target.name!r}; they are about {others}. "
                    "Name what to erase with --concept, or add a concept column"
                )
