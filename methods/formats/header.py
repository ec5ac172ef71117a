"""What a checkpoint says of itself beside its weights."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress

ALPHA = ("alpha", "ss_network_alpha")  # SPM's and kohya's
# The most exact first: the last two name only a family.
BASE_MODEL = (
    "base_model_name_or_path", "pretrained_model_name_or_path", "base_model", "base_model_id", "ss_sd_model_name",
    "ss_base_model_version", "modelspec.architecture",
)  # fmt: skip


def alpha(header: Mapping[str, str]) -> float | None:
    for key in ALPHA:
        with suppress(KeyError, ValueError):  # kohya writes "None" for a setting that it lacks
            if 0 < (value := float(header[key])) < math.inf:
                return value
    return None


def gate_prompts(header: Mapping[str, str]) -> list[str]:
    """What an SPM was trained to erase. FADE and ACE write the same header, and have no gate."""
    return [name.strip() for name in header.get("prompts", "").split(",") if name.strip()]


def base_model_remarks(header: Mapping[str, str], model: str) -> list[str]:
    """Only names can be compared, so another name is worth a remark and no refusal."""
    named = next((header[key] for key in BASE_MODEL if header.get(key, "None") not in ("", "None")), "")
    theirs, ours = _name(named), _name(model)
    if _letters(ours).startswith(_letters(theirs)):
        return []
    return [f"the checkpoint's header names the base model {theirs[:80]}, and it was applied to {ours}"]


def _name(model: str) -> str:
    """Without the owner or folder, and the kind of file."""
    return re.split(r"[/\\]", re.sub(r"(/lora|/|\.safetensors|\.ckpt)$", "", model))[-1]


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower()).replace("stablediffusion", "sd")
