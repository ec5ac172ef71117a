"""Compiles the functions that blocks run. Weights are inputs, so one compiled function serves every method's."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

ATTENTION_KERNELS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


@cache
def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` takes a block first. Blocks of the same shapes share their compiled code."""
    fast = torch.compile(function, dynamic=False)

    def run(block: nn.Module, *inputs: Any, **options: Any) -> Any:
        if any(module._forward_hooks or module._forward_pre_hooks for module in block.modules()):
            return function(block, *inputs, **options)  # compiled code would skip an attack's hooks
        # Without a compiler, the function runs as before.
        settings = torch._dynamo.config.patch(recompile_limit=256, suppress_errors=True)
        with settings, sdpa_kernel(ATTENTION_KERNELS, set_priority=True):
            return fast(block, *inputs, **options)

    return run


@contextmanager
def compiling(blocks: Iterable[nn.Module]) -> Iterator[None]:
    """diffusers' `compile_repeated_blocks`, for one pass. That would stay, and compile every shape and gradient."""
    plain = [block for block in blocks if "forward" not in vars(block)]
    try:
        for block in plain:
            vars(block)["forward"] = partial(compiled(type(block).forward), block)
        yield
    finally:
        for block in plain:
            del vars(block)["forward"]
