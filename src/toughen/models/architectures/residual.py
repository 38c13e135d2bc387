"""The blocks of residual networks in their CIFAR form, which has a 3x3 stem and no early pooling."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from toughen.models.architectures.base import Activation, Layers, classifier_head


def conv(in_channels: int, out_channels: int, kernel_size: int, stride: int = 1) -> nn.Conv2d:
    """Return a convolution without bias that keeps the map's size at stride 1."""
    return nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding=kernel_size // 2, bias=False)


class PreActivationBlock(nn.Module):
    """A basic block with BatchNorm and the activation before each convolution (He et al. 2016)."""

    has_raw_shortcut = False

    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.activation: Callable[[Tensor], Tensor] = activation()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = conv(in_channels, out_channels, 3, stride)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.conv2 = conv(out_channels, out_channels, 3)
        changes_shape = stride != 1 or in_channels != out_channels
        self.shortcut = nn.Sequential(conv(in_channels, out_channels, 1, stride)) if changes_shape else None

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(self.bn1(x))
        hidden = self.activation(self.bn2(self.conv1(activated)))
        branch: Tensor = self.conv2(hidden)
        if self.shortcut is None:
            return branch.add_(x)
        return branch.add_(self.shortcut(x if self.has_raw_shortcut else activated))


class RawShortcutBlock(PreActivationBlock):
    """The form of Wong et al. (2020) and Rice et al. (2020), whose shortcut takes the block's input as it is."""

    has_raw_shortcut = True


class PostActivationBlock(nn.Module):
    """The original basic block, whose last activation follows the sum (He et al. 2015)."""

    def __init__(self, in_channels: int, out_channels: int, stride: int, activation: Activation) -> None:
        super().__init__()
        self.activation: Callable[[Tensor], Tensor] = activation()
        self.conv1 = conv(in_channels, out_channels, 3, stride)
        self.bn1 = nn.BatchNorm2d(out_channels)
        self.conv2 = conv(out_channels, out_channels, 3)
        self.bn2 = nn.BatchNorm2d(out_channels)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != out_channels:
            self.shortcut = nn.Sequential(conv(in_channels, out_channels, 1, stride), nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.activation(self.bn1(self.conv1(x)))
        branch: Tensor = self.bn2(self.conv2(hidden))
        return self.activation(branch.add_(self.shortcut(x)))


def residual_stages(
    block: type[PreActivationBlock | PostActivationBlock],
    in_channels: int,
    widths: Sequence[int],
    blocks_per_stage: int,
    activation: Activation,
) -> Layers:
    """Return one stage of blocks for each width. Each stage after the first halves the map."""
    stages: Layers = {}
    for number, width in enumerate(widths, start=1):
        stride = 1 if number == 1 else 2
        stage = nn.Sequential(block(in_channels, width, stride, activation))
        for _ in range(blocks_per_stage - 1):
            stage.append(block(width, width, 1, activation))
        stages[f"layer{number}"] = stage
        in_channels = width
    return stages


def pre_activation_network(
    channels: int,
    classes: int,
    *,
    stem_width: int,
    widths: Sequence[int],
    blocks_per_stage: int,
    activation: Activation,
    block: type[PreActivationBlock] = PreActivationBlock,
) -> Layers:
    """Return a stem, stages of pre-activation blocks and a head."""
    return {
        "conv1": conv(channels, stem_width, 3),
        **residual_stages(block, stem_width, widths, blocks_per_stage, activation),
        "bn": nn.BatchNorm2d(widths[-1]),
        "relu": activation(),
        **classifier_head(widths[-1], classes),
    }
