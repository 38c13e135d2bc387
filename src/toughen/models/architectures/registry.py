"""Architectures by name."""

import re
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

from toughen.models.architectures.compact import compact
from toughen.models.architectures.residual import Layers, preact_resnet18, resnet18, wide_resnet
from toughen.models.architectures.small import smallcnn, smallcnn_cifar
from toughen.models.preprocessing import Normalize
from toughen.models.timm_models import build_timm, is_timm, timm_card, timm_head
from toughen.utils.errors import ToughenError, unknown

Builder = Callable[[Sequence[int], int], Layers]

_RESIDUAL = {"preactresnet18": preact_resnet18, "resnet18": resnet18}
_SMALL: dict[str, Builder] = {"smallcnn": smallcnn, "smallcnn-cifar": smallcnn_cifar}
MODELS = {
    "wrn-D-K": "Wide ResNet of depth D and width K, such as wrn-34-10",
    "preactresnet18": "pre-activation ResNet-18",
    "resnet18": "ResNet-18 with a 3x3 stem",
    "compact-D-W": "a short network of width W for small budgets, such as compact-1-64",
    "NAME-silu": "any of the above with SiLU in place of ReLU",
    "smallcnn": "the MNIST network of TRADES",
    "smallcnn-cifar": "the small CIFAR-10 network of FAT",
    "timm:NAME": "a pretrained network, such as timm:resnet18.a1_in1k",
    "file.py:factory": "a function or class that builds your own module",
    "RUN": "an earlier run's folder, to train on from its weights",
}
_SIZED = re.compile(r"(wrn|compact)-(\d{1,9})-(\d{1,9})")
_SMOOTH = "-silu"
_MOST_PARAMETERS = 4e9
_USUAL_SIDE, _USUAL_SIDE_OF_OWN_MODULES = 64, 224


def is_architecture(name: str) -> bool:
    family = name.lower().removesuffix(_SMOOTH)
    return name.lower() in _SMALL or family in _RESIDUAL or bool(_SIZED.fullmatch(family)) or is_timm(name)


def _builder(name: str) -> Builder:
    family = name.lower().removesuffix(_SMOOTH)
    activation = nn.SiLU if name.lower().endswith(_SMOOTH) else partial(nn.ReLU, inplace=True)
    if match := _SIZED.fullmatch(family):
        wide, depth, width = match[1] == "wrn", int(match[2]), int(match[3])
        if depth < 8 * wide or width < 1:
            raise ToughenError(f"{name} has no blocks; the smallest are wrn-10-1 and compact-0-1.")
        if depth > 2000 or (16_128 * depth if wide else 189 * depth + 90) * width**2 > _MOST_PARAMETERS:
            raise ToughenError(
                f"{name} is past the limit of depth 2,000 and 4 billion parameters; choose a smaller one."
            )
        return partial(wide_resnet if wide else compact, depth, width, activation=activation)
    if family in _RESIDUAL:
        return partial(_RESIDUAL[family], activation=activation)
    if name.lower() not in _SMALL:
        raise unknown("model", name, [*_RESIDUAL, *_SMALL, "wrn-34-10", "wrn-28-10", "wrn-16-4", "compact-1-64"])
    return _SMALL[name.lower()]


def usual_side(name: str | None) -> int:
    """The image size that suits an architecture, which is checked. None stands for the user's own module."""
    if name is None:
        return _USUAL_SIDE_OF_OWN_MODULES
    if is_timm(name):
        return int(timm_card(name).input_size[1])
    _builder(name)
    return _USUAL_SIDE  # they keep the full resolution through their first group of blocks


def head_layers(name: str, shape: Sequence[int]) -> list[str]:
    """The layers that have a row for each class."""
    if is_timm(name):
        return timm_head(name)
    with torch.device("meta"):
        return [list(build(name, shape, 2).state_dict())[-1].removesuffix(".bias")]


def build(name: str, shape: Sequence[int], classes: int, normalize: Normalize | None = None) -> nn.Module:
    """A fresh network for images of `shape` (channels, height, width). timm's bring their own normalisation."""
    if is_timm(name):
        return build_timm(name, shape, classes, pretrained=False)
    first = {} if normalize is None else {"normalize": normalize}
    return nn.Sequential(OrderedDict(first | _builder(name)(shape, classes)))
