"""Winograd convolution F(4x4, 3x3): 36 products give a 4x4 tile where a direct convolution needs 144.

    Y = A' [(G g G') * (B' d B)] A        (Lavin and Gray 2016)

The transforms are matrix products too, so no compiler is needed.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

TILE = 4
WINDOW = 6
# These points give 0.016 relative error a layer in bfloat16, the usual 0, +-1, +-2 give 0.026, and
# every entry of the two data transforms is exact in bfloat16.
_POINTS = (0.0, 1.0, -1.0, 0.5, -2.0)
_CACHE_BYTES = 3 << 20  # of transformed tiles in flight
_MIN_ROWS = 256  # with fewer tiles a product waits for its weights, not for arithmetic


class _Transform(NamedTuple):
    """Computes M t M' for each tile t.

    In bfloat16 one product with the Kronecker square is fastest, and it rounds only once. Float32 is
    short of arithmetic instead, and takes one side after the other at a third of the cost.
    """

    side: Tensor
    square: Tensor

    @classmethod
    def of(cls, side: Tensor, dtype: torch.dtype) -> _Transform:
        return cls(side.to(dtype).contiguous(), torch.kron(side.contiguous(), side.contiguous()).to(dtype))

    def __call__(self, tiles: Tensor) -> Tensor:
        """Turn (size, size, ..., channels) into (new size, new size, tiles, channels), in any memory layout."""
        new, size = self.side.shape
        channels = tiles.shape[-1]
        if tiles.dtype == torch.bfloat16:
            return (self.square @ tiles.reshape(size * size, -1)).view(new, new, -1, channels)
        if tiles.is_contiguous():
            half = self._times(tiles.view(size, -1, channels).transpose(0, 1))
            whole = self._times(half.view(size, -1, new * channels).transpose(0, 1))
            return whole.view(-1, new, new, channels).permute(2, 1, 0, 3)
        half = self._times(tiles.movedim((0, 1), (-3, -2)).reshape(-1, size, size * channels))
        return self._times(half.view(-1, size, channels)).view(-1, new, new, channels).permute(1, 2, 0, 3)

    def _times(self, matrices: Tensor) -> Tensor:
        return torch.bmm(self.side.expand(len(matrices), -1, -1), matrices)


class _Transforms(NamedTuple):
    weight: _Transform  # G
    input: _Transform  # B'
    output: _Transform  # A'
    output_gradient: _Transform  # A


@cache
def transforms(dtype: torch.dtype, mirrored: bool) -> _Transforms:
    """Return the matrices of Toom-Cook interpolation at `_POINTS` and infinity. `mirrored` flips the kernel."""

    def powers(count: int) -> Tensor:
        rows = [[point**power for power in range(count)] for point in _POINTS]
        return torch.tensor([*rows, [0] * (count - 1) + [1]], dtype=torch.float64, device="cpu")

    interpolate = powers(WINDOW).inverse().T
    # Monic polynomials have exact coefficients; the awkward fractions move to the weights.
    scale = torch.cat([interpolate[:-1, -2], interpolate[-1:, -1]])[:, None]
    g = powers(3) * scale
    b = (interpolate / scale).round(decimals=9)
    a = powers(TILE).T
    if mirrored:
        b = b.flip(1)
        a = a.flip(0)
    return _Transforms(*(_Transform.of(side, dtype) for side in (g, b, a, a.T)))


def saved_share(height: int, width: int) -> float:
    """Return the share of multiplications saved on an output of this size; partly empty tiles save less."""
    return 1 - _tile_count(height) * _tile_count(width) * WINDOW**2 / (9 * height * width)


def _tile_count(side: int) -> int:
    return math.ceil(side / TILE)


def transform_weight(weight: Tensor) -> Tensor:
    """Turn an (out, in, 3, 3) weight into Winograd's kernel, of shape (36, in, out)."""
    outputs, inputs = weight.shape[:2]
    taps = weight.reshape(outputs * inputs, 9).T
    return (transforms(weight.dtype, False).weight.square @ taps).view(WINDOW**2, outputs, inputs).mT


def _tiles(x: Tensor, window: int, padding: int, transform: _Transform) -> Tensor:
    """Cut (n, height, width, c) into windows 4 apart and transform each: (36, tiles, c)."""
    _, height, width, channels = x.shape
    below, right = (-(side + 2 * padding - window) % TILE for side in (height, width))
    x = pad(x, (0, 0, padding, padding + right, padding, padding + below))
    windows = x.unfold(1, window, TILE).unfold(2, window, TILE).permute(4, 5, 0, 1, 2, 3)
    return transform(windows).reshape(WINDOW**2, -1, channels)


def _group_size(x: Tensor, channels: int) -> int:
    """Return how many images to take at a time, so that their tiles stay in the cache."""
    tiles = _tile_count(x.shape[2]) * _tile_count(x.shape[3])
    rows = max(_CACHE_BYTES // (WINDOW**2 * channels * x.element_size()), _MIN_ROWS)
    return max(1, rows // tiles)


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def products(tiles: Tensor, kernel: Tensor) -> Tensor:
    """Multiply (36, tiles, in) by (36, in, out)."""
    if tiles.dtype != torch.float32 or not has_avx512():
        return torch.bmm(tiles, kernel)
    # MKL leaves AMD's AVX-512 idle. As a grouped convolution, oneDNN does the same at twice the speed.
    groups, count, _ = tiles.shape
    image = tiles.transpose(0, 1).reshape(1, count, 1, -1).permute(0, 3, 1, 2)
    if kernel.is_contiguous():
        result = torch.conv_transpose2d(image, kernel.flatten(0, 1)[..., None, None], groups=groups)
    else:
        result = torch.conv2d(image, kernel.mT.flatten(0, 1)[..., None, None], groups=groups)
    return result.permute(0, 2, 3, 1).reshape(count, groups, -1).transpose(0, 1)


def _convolve(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int, mirrored: bool) -> Tensor:
    matrices = transforms(x.dtype, mirrored)
    outputs = kernel.shape[2]
    height, width = (side + 2 * padding - 2 for side in x.shape[2:])
    rows = _tile_count(height)
    columns = _tile_count(width)
    shape = (len(x), outputs, rows * TILE, columns * TILE)
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    y_tiles = y.permute(0, 2, 3, 1).view(len(x), rows, TILE, columns, TILE, outputs)
    group = _group_size(x, max(kernel.shape[1:]))
    for images, target in zip(x.permute(0, 2, 3, 1).split(group), y_tiles.split(group), strict=True):
        tiles = products(_tiles(images, WINDOW, padding, matrices.input), kernel)
        tiles = matrices.output(tiles.view(WINDOW, WINDOW, -1, outputs))
        tiles = tiles.unflatten(2, (len(images), rows, columns)).permute(2, 3, 0, 4, 1, 5)
        if bias is None:
            target.copy_(tiles)
        else:
            torch.add(tiles, bias, out=target)
    if shape[2:] == (height, width):
        return y
    return y[:, :, :height, :width].clone(memory_format=torch.channels_last)


def _kernel_gradient(x: Tensor, grad: Tensor, padding: int) -> Tensor:
    matrices = transforms(x.dtype, False)
    group = _group_size(x, max(x.shape[1], grad.shape[1]))
    total = x.new_zeros(WINDOW**2, grad.shape[1], x.shape[1])
    image_groups = x.permute(0, 2, 3, 1).split(group)
    grad_groups = grad.permute(0, 2, 3, 1).split(group)
    for images, grads in zip(image_groups, grad_groups, strict=True):
        spread = _tiles(grads, TILE, 0, matrices.output_gradient)
        total.baddbmm_(spread.mT, _tiles(images, WINDOW, padding, matrices.input))
    return total.mT


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(x if kernel.requires_grad else None, kernel)
        ctx.padding = padding
        return _convolve(x, kernel, bias, padding, mirrored=False)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        x, kernel = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        return (
            _convolve(grad, kernel.mT, None, 2 - ctx.padding, mirrored=True) if wanted[0] else None,
            _kernel_gradient(x, grad, ctx.padding) if wanted[1] else None,
            grad.sum((0, 2, 3)) if wanted[2] else None,
            None,
        )


def winograd_conv(x: Tensor, kernel: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Return a 3x3 convolution of stride 1, with `kernel` from `transform_weight`. The result is channels-last."""
    result: Tensor = _Winograd.apply(x, kernel, bias, padding)
    return result
