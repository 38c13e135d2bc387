"""A short, wide network for small budgets. It never works on more than 16 x 16 positions."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from toughen.models.architectures.residual import Activation, Layers, head

_LARGEST_MAP = 16


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        conv, norm, activation = self
        branch: Tensor = activation(norm(conv(input)))
        return input + branch


def compact(depth: int, width: int, shape: Sequence[int], classes: int, activation: Activation) -> Layers:
    """Three stages of 1, 2 and 4 times `width`. Each shrinks the map, then has `depth` residual convolutions."""

    def unit(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
        conv = nn.Conv2d(inputs, outputs, size, stride, padding=(size - stride + 1) // 2, bias=False)
        return [conv, nn.BatchNorm2d(outputs), activation()]

    stride = math.ceil(max(shape[1:]) / _LARGEST_MAP)
    entries = [(shape[0], width, stride + 2, stride), (width, 2 * width, 3, 2), (2 * width, 4 * width, 3, 2)]
    stages: Layers = {
        f"layer{number}": nn.Sequential(
            *unit(*entry), *(_Residual(*unit(entry[1], entry[1], 3, 1)) for _ in range(depth))
        )
        for number, entry in enumerate(entries, start=1)
    }
    return stages | head(4 * width, classes)
