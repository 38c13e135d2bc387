"""A model's name, sent on to timm or to toughen's own architectures."""

from collections.abc import Sequence

from torch import nn

from toughen.models import architectures
from toughen.models.preprocessing import Normalize
from toughen.models.timm_models import build_timm, is_timm, timm_card, timm_head

MODELS = {
    **architectures.ARCHITECTURE_SUMMARIES,
    "timm:NAME": "a pretrained network, such as timm:resnet18.a1_in1k",
    "file.py:factory": "a function or class that builds your own module",
    "RUN": "an earlier run's folder, to train on from its weights",
}
_USUAL_SIDE, _USUAL_SIDE_OF_OWN_MODULES = 64, 224


def is_architecture(name: str) -> bool:
    return architectures.is_architecture(name) or is_timm(name)


def usual_side(name: str | None) -> int:
    """The image size that suits an architecture, which is checked. None stands for the user's own module."""
    if name is None:
        return _USUAL_SIDE_OF_OWN_MODULES
    if is_timm(name):
        return int(timm_card(name).input_size[1])
    architectures.require_architecture(name)
    return _USUAL_SIDE  # they keep the full resolution through their first group of blocks


def head_layers(name: str, shape: Sequence[int]) -> list[str]:
    """The layers that have a row for each class."""
    if is_timm(name):
        return timm_head(name)
    return [architectures.head_layer(name, shape)]


def build(name: str, shape: Sequence[int], classes: int, normalize: Normalize | None = None) -> nn.Module:
    """A fresh network for images of `shape` (channels, height, width). timm's bring their own normalisation."""
    if is_timm(name):
        return build_timm(name, shape, classes, pretrained=False)
    return architectures.build_architecture(name, shape, classes, normalize)
