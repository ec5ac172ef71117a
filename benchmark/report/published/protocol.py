"""Whether a record follows a paper's protocol.

No name decides it, neither the model's nor the suite's. Nor do the weights: wrong ones are what the check is to find.
"""

import json
import re
from functools import cache
from typing import Any

from eraselab.metrics.images import UNEDITED
from eraselab.plugins.built_in import BUILT_IN
from eraselab.plugins.spec import MethodSpec
from eraselab.storage.records import Record
from eraselab.suites.loading import load_suite
from eraselab.suites.schema import Suite

SIZE = 512
IMAGENETTE = (
    "tench", "English springer", "cassette player", "chain saw", "church", "French horn", "garbage truck", "gas pump",
    "golf ball", "parachute",
)  # fmt: skip
# By the first word of a metric: its column, how to ask for the papers' judge, and that judge's identity.
JUDGES = {
    "acc": ("found", "resnet50", r"resnet50 IMAGENET1K_V2 .*"),
    "clip": ("clip", "clip", r"clip ViT-B-32-quickgelu .*"),
    "lpips": ("lpips", "lpips", r"lpips alex \w+, 64 px .*"),
}
# Options that act only when debiasing, which `debias` shows.
DORMANT = {"step", "rounds", "images", "tolerance"}


def has_prompts_of(suite: str, record: Record) -> bool:
    if suite == "imagenette":  # its file has one prompt a class, and any seeds are as good a sample as its own
        papers = {(c.casefold(), f"an image of {'an' if c[0] == 'E' else 'a'} {c}") for c in IMAGENETTE}
        return papers.issuperset(zip(record.scores["concept"].str.casefold(), record.scores["prompt"], strict=True))
    return bool(record.provenance.get("prompt_files") == [prompts.sha256 for prompts in _built_in(suite).generation])


def is_method(method: str, record: Record) -> bool:
    """Whether the record is of that built-in method, under any label and options."""
    name = method.partition(":")[0]
    return record.method == name if name == UNEDITED else record.provenance.get("source") == BUILT_IN["method"][name]


def drawing_differs(suite: str, record: Record) -> list[str]:
    papers = _built_in(suite).sampler.model_dump(include={"name", "steps", "guidance"}) | {"size": SIZE}
    prompts = [] if has_prompts_of(suite, record) else ["its prompts are not known to be the paper's"]
    return prompts + _differing("the sampler", record.protocol["sampler"], papers)


def method_differs(method: str, record: Record) -> list[str]:
    defaults = json.loads(json.dumps(MethodSpec.parse(method).all_options))  # as a record stores them
    papers = {name: value for name, value in defaults.items() if name not in DORMANT}
    found = _differing("the method", papers | record.provenance.get("options", {}), papers)
    if "keep" in papers and record.scores["kept"].any():
        found.append("the method was told to keep concepts, and the paper's none")
    return found


def judge_differs(metric: str, record: Record) -> list[str]:
    _, name, identity = JUDGES[metric.partition("_")[0]]
    if any(re.fullmatch(identity, used) for used in record.protocol["judges"].values()):
        return []
    return [f"it was not scored by the paper's judge (--judge {name}, with no options)"]


def _differing(owner: str, ours: dict[str, Any], papers: dict[str, Any]) -> list[str]:
    return [
        f"{owner} has {name} = {json.dumps(ours.get(name), ensure_ascii=False)}, the paper {json.dumps(value)}"
        for name, value in papers.items()
        if ours.get(name) != value
    ]


@cache
def _built_in(suite: str) -> Suite:
    return load_suite(suite)
