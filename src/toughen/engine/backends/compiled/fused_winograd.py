"""Winograd convolution for a compiled pass: each transform is two loops, which fuse with the layers around them.

All images here have their channels last: (images, height, width, channels).
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from toughen.engine.backends.compiled.storing import stored
from toughen.engine.backends.cpu.winograd import TILE, WINDOW, products, transforms


def _along(axis: int, matrix: Tensor, tensor: Tensor) -> Tensor:
    """Multiply one axis of `tensor` by a small matrix. The compiler unrolls this sum."""
    weights = matrix.view(*matrix.shape, *[1] * (tensor.dim() - axis - 1))
    return (weights * tensor.unsqueeze(axis)).sum(axis + 1)


def _tiles(images: Tensor, padding: int, matrix: Tensor) -> Tensor:
    """Cut the images into windows 4 apart and transform each: (36, tiles, channels)."""
    size = matrix.shape[1]
    below, right = (-(side + 2 * padding - size) % TILE for side in images.shape[1:3])
    images = pad(images, (0, 0, padding, padding + right, padding, padding + below))
    rows = _along(2, matrix, images.unfold(1, size, TILE).movedim(-1, 2))
    tiles = _along(4, matrix, rows.unfold(3, size, TILE).movedim(-1, 4))
    return tiles.transpose(2, 3).contiguous().view(-1, WINDOW**2, images.shape[-1]).transpose(0, 1)


def _convolve(images: Tensor, kernel: Tensor, padding: int, mirrored: bool) -> Tensor:
    matrices = transforms(images.dtype, mirrored)
    height, width = (side + 2 * padding - 2 for side in images.shape[1:3])
    tiles = products(_tiles(images, padding, matrices.input.side), kernel)
    tiles = tiles.view(WINDOW, WINDOW, len(images), -1, -(-width // TILE), kernel.shape[2])
    # Repeating the sums of the rows would be three times slower.
    rows = stored(_along(2, matrices.output.side, tiles.permute(2, 3, 0, 4, 1, 5)).contiguous())
    pixels = _along(4, matrices.output.side, rows).contiguous().flatten(3, 4).flatten(1, 2)
    return pixels[:, :height, :width]


class _FusedWinograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, images: Tensor, kernel: Tensor, padding: int) -> Tensor:
        ctx.save_for_backward(images, kernel)
        ctx.padding = padding
        return _convolve(images, kernel, padding, mirrored=False).clone()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        images, kernel = ctx.saved_tensors
        image_gradient = None
        kernel_gradient = None
        if ctx.needs_input_grad[0]:
            image_gradient = _convolve(grad, kernel.mT, 2 - ctx.padding, mirrored=True)
        if ctx.needs_input_grad[1]:
            matrices = transforms(images.dtype, False)
            spread = _tiles(grad, 0, matrices.output_gradient.side)
            kernel_gradient = (spread.mT @ _tiles(images, ctx.padding, matrices.input.side)).mT
        return image_gradient, kernel_gradient, None


def fused_winograd_conv(x: Tensor, kernel: Tensor, padding: int) -> Tensor:
    """Return a 3x3 convolution of stride 1, with `kernel` from `transform_weight`. The result is channels-last."""
    images: Tensor = _FusedWinograd.apply(x.permute(0, 2, 3, 1), kernel, padding)
    return images.permute(0, 3, 1, 2)
