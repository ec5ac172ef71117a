"""Tells what a method did to a pipeline: which weights changed, and whether anything else did."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from eraselab.engine.load import Pipeline
from eraselab.files import digest

Weights = dict[str, Tensor]  # by names such as "unet.conv_in.weight"


def networks(pipe: Pipeline) -> dict[str, nn.Module]:
    return {name: part for name, part in sorted(vars(pipe).items()) if isinstance(part, nn.Module)}


def weights_of(pipe: Pipeline) -> Weights:
    """The live tensors, not copies."""
    return {
        f"{part}.{name}": tensor.detach()
        for part, network in networks(pipe).items()
        for name, tensor in (*network.named_parameters(), *network.named_buffers())
    }


def changed_weights(pipe: Pipeline, original: Mapping[str, Tensor]) -> Weights:
    """Copies on the CPU of the weights that are new or differ."""
    changed = {}
    for name, weight in weights_of(pipe).items():
        weight = weight.to("cpu", torch.float32 if weight.is_floating_point() else None)
        if name not in original or not torch.equal(weight, original[name]):
            changed[name] = weight.clone(memory_format=torch.contiguous_format)
    return changed


def weights_digest(weights: Mapping[str, Tensor]) -> str:
    sha = hashlib.sha256()
    for name in sorted(weights):
        # Whether transformers writes this prefix depends on its version.
        sha.update(name.replace(".text_model.", ".").encode())
        sha.update(weights[name].contiguous().numpy().data)
    return sha.hexdigest()[:32]


def model_digest(pipe: Pipeline) -> str:
    """Equal for equal weights and vocabulary, on any machine and under any library version."""
    parameters = {f"{part}.{n}": p.detach() for part, net in networks(pipe).items() for n, p in net.named_parameters()}
    return digest(weights_digest(parameters), pipe.tokenizer.get_vocab(), pipe.tokenizer.model_max_length)


def structure(pipe: Pipeline) -> list[Any]:
    """All that decides a pipeline's behaviour besides the values of its weights, to compare before and after."""
    facts: list[Any] = [type(pipe), type(pipe).__call__, {n: w.shape for n, w in weights_of(pipe).items()}]
    for name, part in sorted(vars(pipe).items()):
        if isinstance(part, PreTrainedTokenizerBase):
            facts.append((id(part), len(part), part.model_max_length))
        elif callable(part) and not isinstance(part, nn.Module):
            facts.append((name, id(part)))
    for network in networks(pipe).values():
        for module in network.modules():
            facts += [type(module), type(module).forward, _described(vars(module))]
    return facts


_BOOKKEEPING = {
    "training", "_parameters", "_buffers", "_modules", "_is_full_backward_hook", "_hf_peft_config_loaded",
    "lora_scale", "_safe_fusing",
    "name_or_path", "_name_or_path", "_diffusers_version", "_use_default_values", "transformers_version", "dtype",
}  # fmt: skip


def _described(value: Any) -> object:
    if isinstance(value, Tensor):
        return id(value), value._version
    if isinstance(value, dict):
        return {key: _described(item) for key, item in value.items() if key not in _BOOKKEEPING}
    if type(value).__module__.startswith(("diffusers.", "transformers.")) and hasattr(value, "__dict__"):
        return type(value), _described(vars(value))  # a config or an attention processor
    return repr(value)
