"""ResNet-18 for small images, in its original and its pre-activation form."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from toughen.models.architectures.base import Activation, Architecture, Layers, classifier_head
from toughen.models.architectures.residual import (
    PostActivationBlock,
    PreActivationBlock,
    RawShortcutBlock,
    conv,
    pre_activation_network,
    residual_stages,
)

_STEM_WIDTH = 64
_WIDTHS = (64, 128, 256, 512)
_BLOCKS_PER_STAGE = 2


def preact_resnet18(
    shape: Sequence[int], classes: int, activation: Activation, block: type[PreActivationBlock] = PreActivationBlock
) -> Layers:
    """Return the layers of PreActResNet-18."""
    return pre_activation_network(
        shape[0],
        classes,
        stem_width=_STEM_WIDTH,
        widths=_WIDTHS,
        blocks_per_stage=_BLOCKS_PER_STAGE,
        activation=activation,
        block=block,
    )


def resnet18(shape: Sequence[int], classes: int, activation: Activation) -> Layers:
    """Return the layers of ResNet-18."""
    return {
        "conv1": conv(shape[0], _STEM_WIDTH, 3),
        "bn1": nn.BatchNorm2d(_STEM_WIDTH),
        "relu": activation(),
        **residual_stages(PostActivationBlock, _STEM_WIDTH, _WIDTHS, _BLOCKS_PER_STAGE, activation),
        **classifier_head(_WIDTHS[-1], classes),
    }


RAW_SHORTCUT_RESNET18 = Architecture(
    "preactresnet18-rawshortcut",
    "that of fast_adversarial and robust_overfitting, whose shortcuts take the raw input",
    partial(preact_resnet18, block=RawShortcutBlock),
    takes_activation=True,
)
PREACT_RESNET18 = Architecture(
    "preactresnet18",
    "pre-activation ResNet-18",
    preact_resnet18,
    takes_activation=True,
    variants={RAW_SHORTCUT_RESNET18.pattern: "shortcuts that take the raw input"},
)
RESNET18 = Architecture("resnet18", "ResNet-18 with a 3x3 stem", resnet18, takes_activation=True)
