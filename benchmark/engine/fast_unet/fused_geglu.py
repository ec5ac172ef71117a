"""GEGLU as one Triton kernel. Its product is eight times as wide as its input, and this way never reaches memory."""
# mypy: ignore-errors

import triton
import triton.language as tl
from torch import Tensor

ROWS, COLUMNS, DEPTH = 128, 64, 64  # of a tile


def fused_geglu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """The first half of `weight` gives the values, and the second their gates."""
    width, depth = len(weight) // 2, x.shape[-1]
    out, rows = x.new_empty(*x.shape[:-1], width), x.numel() // depth
    tiles = triton.cdiv(rows, ROWS) * (width // COLUMNS)
    inputs = x.contiguous(), weight.contiguous(), bias
    _kernel[(tiles,)](*inputs, out, rows, width, depth, ROWS, COLUMNS, DEPTH, num_warps=4, num_stages=3)
    return out


@triton.jit
def _kernel(
    x, weight, bias, out, rows, width: tl.constexpr, depth: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    tile = tl.program_id(0)
    row = (tile // (width // COLUMNS)).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tile % (width // COLUMNS) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    x += row % rows * depth + tl.arange(0, DEPTH)[None, :]
    weight += column * depth + tl.arange(0, DEPTH)[:, None]
    value, gate = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    for at in range(0, depth, DEPTH):
        part = tl.load(x + at)
        value = tl.dot(part, tl.load(weight + at), value)
        gate = tl.dot(part, tl.load(weight + width * depth + at), gate)
    value += tl.load(bias + column)
    gate += tl.load(bias + width + column)
    gelu = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476))
    tl.store(out + row * width + column, value * gelu, row < rows)
