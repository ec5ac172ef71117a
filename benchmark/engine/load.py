"""Loads a diffusers pipeline, refusing the ways in which that goes wrong silently."""

import json
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from eraselab.errors import BadInput, one_line
from eraselab.sandbox import WEIGHTS

Pipeline = Any  # diffusers has no usable annotations


def load_pipeline(model: str) -> Pipeline:
    """The pipeline of a hub id or folder, in float32 on the CPU, without a safety checker."""
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
        library.utils.logging.disable_progress_bar()
    try:
        folder = _folder(model)
        index = json.loads((folder / "model_index.json").read_text())
        # The checker swaps flagged images for black ones, which would look like perfect erasure.
        absent = {name for name, part in index.items() if part == [None, None]}
        parts = dict.fromkeys(absent | ({"safety_checker", "feature_extractor"} & index.keys()))
        for name in index.keys() - parts.keys():
            if isinstance(index[name], list) and (network := _network(folder / name, *index[name])) is not None:
                parts[name] = network
        pipe = diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32, **parts)
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(
            f"cannot load the model {model} ({one_line(error)[:200]}); "
            "download its diffusers folder from huggingface.co and pass that with --model"
        ) from error
    if pipe.tokenizer("cat").input_ids == pipe.tokenizer("dog").input_ids:
        raise BadInput(f"the tokenizer of {model} has no vocabulary: every prompt would draw the same image")
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _folder(model: str) -> Path:
    if model == "sandbox":
        return WEIGHTS / "pipeline"
    if (path := Path(model).expanduser()).exists():
        return path
    return Path(diffusers.DiffusionPipeline.download(model, safety_checker=None))


def _network(folder: Path, library: str | None, class_name: str | None) -> torch.nn.Module | None:
    """Loaded here because a pipeline fills missing weights with random ones and goes on."""
    cls = getattr({"diffusers": diffusers, "transformers": transformers}.get(library or ""), class_name or "", None)
    if cls is None or not issubclass(cls, torch.nn.Module):
        return None
    network: torch.nn.Module
    network, report = cls.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        raise BadInput(f"{folder} lacks {len(missing)} weights, such as {missing[0]}")
    return network
