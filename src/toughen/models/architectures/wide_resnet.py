"""Wide ResNets (Zagoruyko and Komodakis 2016) as adversarial training uses them, without dropout."""

from collections.abc import Sequence

from torch import nn

from toughen.models.architectures.base import Activation, Architecture, Layers, require_within_limits
from toughen.models.architectures.residual import pre_activation_network
from toughen.utils.errors import ToughenError


def wide_resnet(shape: Sequence[int], classes: int, depth: int, widen: int, activation: Activation) -> Layers:
    """Return the layers of WRN-depth-widen."""
    layers = pre_activation_network(
        shape[0],
        classes,
        stem_width=16,
        widths=[16 * widen, 32 * widen, 64 * widen],
        blocks_per_stage=round((depth - 4) / 6),  # rounded, as some papers call WRN-34 "WRN-32"
        activation=activation,
    )
    for module in nn.ModuleDict(layers).modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out")
        elif isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return layers


def _check_sizes(name: str, depth: int, widen: int) -> None:
    if depth < 8 or widen < 1:
        raise ToughenError(f"{name} has no blocks; the smallest is wrn-10-1.")
    # Each stage has about depth / 3 convolutions, of 9 * width^2 weights each.
    require_within_limits(name, depth, parameters=16_128 * depth * widen**2)


WIDE_RESNET = Architecture(
    "wrn-D-K",
    "Wide ResNet of depth D and width K, such as wrn-34-10",
    wide_resnet,
    takes_activation=True,
    examples=("wrn-34-10", "wrn-28-10", "wrn-16-4"),
    check_sizes=_check_sizes,
)
