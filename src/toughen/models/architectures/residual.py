"""Residual networks in their CIFAR form: a 3x3 stem and no early pooling."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn

Layers = dict[str, nn.Module]
Activation = Callable[[], nn.Module]


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.activation: Callable[[Tensor], Tensor] = activation()
        self.bn1, self.conv1 = nn.BatchNorm2d(inputs), _conv(inputs, outputs, 3, stride)
        self.bn2, self.conv2 = nn.BatchNorm2d(outputs), _conv(outputs, outputs, 3)
        reshapes = stride != 1 or inputs != outputs
        self.shortcut = nn.Sequential(_conv(inputs, outputs, 1, stride)) if reshapes else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(self.bn1(x))
        branch: Tensor = self.conv2(self.activation(self.bn2(self.conv1(activated))))
        return branch.add_(x if self.shortcut is None else self.shortcut(activated))


class PostActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.activation: Callable[[Tensor], Tensor] = activation()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        self.shortcut = nn.Sequential()
        if stride != 1 or inputs != outputs:
            self.shortcut = nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        branch: Tensor = self.bn2(self.conv2(self.activation(self.bn1(self.conv1(x)))))
        return self.activation(branch.add_(self.shortcut(x)))


def _groups(block: Callable[[int, int, int], nn.Module], inputs: int, widths: Sequence[int], depth: int) -> Layers:
    groups: Layers = {}
    for number, width in enumerate(widths, start=1):
        first = block(inputs, width, 1 if number == 1 else 2)
        groups[f"layer{number}"] = nn.Sequential(first, *(block(width, width, 1) for _ in range(depth - 1)))
        inputs = width
    return groups


def head(width: int, classes: int) -> Layers:
    return {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "linear": nn.Linear(width, classes)}


def _pre_activation(
    channels: int, stem: int, widths: Sequence[int], depth: int, classes: int, activation: Activation
) -> Layers:
    return {
        "conv1": _conv(channels, stem, 3),
        **_groups(partial(PreActivationBlock, activation=activation), stem, widths, depth),
        "bn": nn.BatchNorm2d(widths[-1]),
        "relu": activation(),
        **head(widths[-1], classes),
    }


def wide_resnet(depth: int, widen: int, shape: Sequence[int], classes: int, activation: Activation) -> Layers:
    """WRN-depth-widen (Zagoruyko and Komodakis 2016), as adversarial training uses it: no dropout."""
    widths = [16 * widen, 32 * widen, 64 * widen]
    layers = _pre_activation(shape[0], 16, widths, round((depth - 4) / 6), classes, activation)
    for module in nn.ModuleDict(layers).modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
        elif isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return layers


def preact_resnet18(shape: Sequence[int], classes: int, activation: Activation) -> Layers:
    return _pre_activation(shape[0], 64, [64, 128, 256, 512], 2, classes, activation)


def resnet18(shape: Sequence[int], classes: int, activation: Activation) -> Layers:
    return {
        "conv1": _conv(shape[0], 64, 3),
        "bn1": nn.BatchNorm2d(64),
        "relu": activation(),
        **_groups(partial(PostActivationBlock, activation=activation), 64, [64, 128, 256, 512], 2),
        **head(512, classes),
    }
