"""A 3x3 convolution with a quarter of the multiplications: Winograd's F(4x4, 3x3), as in Lavin and Gray (2016).

A GPU's libraries do this by themselves, and torch's for the CPU does not. Each kernel and each 6x6 patch of the input
is evaluated at 36 points. At each point the convolution is one matrix product over the channels, and those give a
tile of 4x4 pixels. It takes no gradients, and differs from the direct sum by about a millionth in float32.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILE, PATCH = 4, 6
POINTS = (0, 2**-0.5, -(2**-0.5), 2**0.5, -(2**0.5))  # and infinity. These round less than whole numbers do.
TILES_AT_ONCE = 256  # more would overflow the caches


def _powers(count: int) -> Tensor:
    """Takes a polynomial's coefficients to its values at the points."""
    finite = torch.vander(torch.tensor(POINTS, dtype=torch.float64), count, increasing=True)
    return torch.cat([finite, torch.eye(count, dtype=torch.float64)[-1:]])


def _on_both_axes(matrix: Tensor) -> Tensor:
    return torch.kron(matrix.contiguous(), matrix.contiguous()).float()


_OF_KERNEL = _on_both_axes(_powers(3))
_OF_PATCH = _on_both_axes(_powers(PATCH).inverse().T)
_TO_TILE = _on_both_axes(_powers(TILE).T)


def fits(layer: nn.Module) -> bool:
    """Whether `convolve` computes what this layer does."""
    if not isinstance(layer, nn.Conv2d) or layer.bias is None:
        return False
    settings = layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.groups, layer.padding_mode
    return settings == ((3, 3), (1, 1), (1, 1), (1, 1), 1, "zeros")


def evaluated(weight: Tensor) -> Tensor:
    """A layer's kernels at the points: points x inputs x outputs."""
    return (_OF_KERNEL @ weight.permute(2, 3, 0, 1).reshape(9, -1)).view(-1, *weight.shape[:2]).mT


def convolve(x: Tensor, kernels: Tensor, bias: Tensor) -> Tensor:
    """By `evaluated` kernels. The result is channels-last, and so should the input be."""
    images, channels, height, width = x.shape
    padded = F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1 + -width % TILE, 1, 1 + -height % TILE))
    patches = padded.unfold(1, PATCH, TILE).unfold(2, PATCH, TILE).movedim(3, -1)
    rows, columns = patches.shape[1:3]
    result = x.new_empty(images, rows * TILE, columns * TILE, len(bias))
    tiles = result.view(images, rows, TILE, columns, TILE, -1).transpose(2, 3)

    some_images, some_rows = max(1, TILES_AT_ONCE // (rows * columns)), max(1, TILES_AT_ONCE // columns)
    for image in range(0, images, some_images):
        for row in range(0, rows, some_rows):
            part = slice(image, image + some_images), slice(row, row + some_rows)
            values = _each(_OF_PATCH, patches[part].reshape(-1, PATCH**2, channels))
            products = values.transpose(0, 1).bmm(kernels).transpose(0, 1)
            torch.add(_each(_TO_TILE, products).view_as(tiles[part]), bias, out=tiles[part])
    return result[:, :height, :width].permute(0, 3, 1, 2)


def _each(matrix: Tensor, batch: Tensor) -> Tensor:
    """`matrix @ batch` might copy the batch into one matrix first."""
    return matrix.expand(len(batch), -1, -1).bmm(batch)
