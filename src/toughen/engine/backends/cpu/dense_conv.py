"""A convolution on a map so small that every output sees all of it, as one matrix product.

An ImageNet network ends in such maps on small images. A direct convolution there mostly multiplies padding: eight
ninths of its work on one pixel, and five ninths on four.
"""

from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import linear

_MAX_POSITIONS = 4  # the matrix grows with their square


def dense_taps(sides: torch.Size, size: int, stride: int, padding: int) -> Tensor | None:
    """Return the kernel's tap that joins each output position to each input one, or None if the map is too large.

    The result has the shape (output height, output width, input positions).
    """
    height, width = sides
    if height * width > _MAX_POSITIONS or height * width >= size * size:
        return None
    rows, columns = ((side + 2 * padding - size) // stride + 1 for side in sides)
    taps = []
    for row, column, y, x in product(range(rows), range(columns), range(height), range(width)):
        kernel_y = y - row * stride + padding
        kernel_x = x - column * stride + padding
        if not (0 <= kernel_y < size and 0 <= kernel_x < size):
            return None
        taps.append(kernel_y * size + kernel_x)
    return torch.tensor(taps, device="cpu").view(rows, columns, -1) if taps else None


def dense_weight(weight: Tensor, taps: Tensor) -> Tensor:
    """Turn an (out, in, k, k) weight into one of shape (output height, output width, out, positions * in)."""
    by_tap = weight.permute(0, 2, 3, 1).flatten(1, 2)
    matrices = [by_tap.index_select(1, seen).flatten(1) for seen in taps.flatten(0, 1)]
    return torch.unflatten(torch.stack(matrices), 0, taps.shape[:2])


def dense_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the convolution of `x` with a weight from `dense_weight`. The result is channels-last."""
    y: Tensor = linear(x.permute(0, 2, 3, 1).flatten(1), weight.flatten(0, 2)).unflatten(1, weight.shape[:3])
    if bias is not None:
        y = y + bias
    return y.permute(0, 3, 1, 2)
