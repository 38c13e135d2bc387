"""Short, wide networks for small budgets. They never work on more than 16 x 16 positions."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from toughen.models.architectures.base import (
    Activation,
    Architecture,
    Layers,
    classifier_head,
    require_within_limits,
)
from toughen.utils.errors import ToughenError

_MAX_MAP_SIDE = 16
_HIDDEN_UNITS = 256


class _Residual(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        conv, norm, activation = self
        branch: Tensor = activation(norm(conv(input)))
        return input + branch


def compact(shape: Sequence[int], classes: int, depth: int, width: int, activation: Activation) -> Layers:
    """Return the three stages, global average pooling and a linear layer."""
    return _stages(shape, depth, width, activation) | classifier_head(4 * width, classes)


def compact_fc(shape: Sequence[int], classes: int, depth: int, width: int, activation: Activation) -> Layers:
    """Return the three stages and two linear layers. They add many weights, but hardly any arithmetic."""
    _, *sides = shape
    # The first stage rounds a side down, and the two that halve it round up.
    positions = math.prod(math.ceil(side // _stem_stride(sides) / 4) for side in sides)
    return _stages(shape, depth, width, activation) | {
        "flatten": nn.Flatten(),
        "hidden": nn.Linear(4 * width * positions, _HIDDEN_UNITS, bias=False),
        "norm": nn.BatchNorm1d(_HIDDEN_UNITS),
        "activation": activation(),
        "linear": nn.Linear(_HIDDEN_UNITS, classes),
    }


def _stem_stride(sides: Sequence[int]) -> int:
    return math.ceil(max(sides) / _MAX_MAP_SIDE)


def _stages(shape: Sequence[int], depth: int, width: int, activation: Activation) -> Layers:
    """Return three stages of 1, 2 and 4 times `width`. Each shrinks the map, then has `depth` residual units."""

    def unit(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> list[nn.Module]:
        padding = (kernel_size - stride + 1) // 2
        conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
        return [conv, nn.BatchNorm2d(out_channels), activation()]

    def stage(in_channels: int, out_channels: int, kernel_size: int, stride: int) -> nn.Module:
        layers = unit(in_channels, out_channels, kernel_size, stride)
        for _ in range(depth):
            layers.append(_Residual(*unit(out_channels, out_channels, kernel_size=3, stride=1)))
        return nn.Sequential(*layers)

    channels, *sides = shape
    stem_stride = _stem_stride(sides)
    return {
        "layer1": stage(channels, width, kernel_size=stem_stride + 2, stride=stem_stride),
        "layer2": stage(width, 2 * width, kernel_size=3, stride=2),
        "layer3": stage(2 * width, 4 * width, kernel_size=3, stride=2),
    }


def _check_sizes(name: str, depth: int, width: int) -> None:
    if width < 1:
        family = name.partition("-")[0]
        raise ToughenError(f"{name} has no channels; the smallest is {family}-0-1.")
    # A residual unit in each stage has 189 * width^2 weights in all, and the two shrinking ones 90 * width^2.
    require_within_limits(name, depth, parameters=(189 * depth + 90) * width**2)


COMPACT = Architecture(
    "compact-D-W",
    "a short network of width W for small budgets, such as compact-1-64",
    compact,
    takes_activation=True,
    examples=("compact-1-64",),
    check_sizes=_check_sizes,
)
COMPACT_FC = Architecture(
    "compactfc-D-W",
    "compact-D-W with a fully connected layer in place of pooling, which learns more in a short time",
    compact_fc,
    takes_activation=True,
    examples=("compactfc-1-32",),
    check_sizes=_check_sizes,
)
