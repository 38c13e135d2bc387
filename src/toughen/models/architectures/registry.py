"""Architectures by name. To add one, describe it as an `Architecture` in a file of its own and register it here."""

from collections import OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from toughen.models.architectures.base import Architecture, Layers
from toughen.models.architectures.compact import COMPACT, COMPACT_FC
from toughen.models.architectures.resnet import PREACT_RESNET18, RAW_SHORTCUT_RESNET18, RESNET18
from toughen.models.architectures.small import SMALL_CNN, SMALL_CNN_CIFAR
from toughen.models.architectures.wide_resnet import WIDE_RESNET
from toughen.utils.errors import ToughenError, unknown

_SILU_SUFFIX = "-silu"
_RELU_SUFFIX = "-relu"  # names the plain network, where a weight file might be taken for a variant

ARCHITECTURES: dict[str, Architecture] = {}
ARCHITECTURE_SUMMARIES: dict[str, str] = {}  # by name pattern, for `toughen list`


def register(architecture: Architecture) -> None:
    """Make `architecture` known by name, to `toughen list` and to the suggestions for a misspelt name."""
    ARCHITECTURES[architecture.pattern] = architecture
    ARCHITECTURE_SUMMARIES[architecture.pattern] = architecture.summary
    if architecture.takes_activation:
        ARCHITECTURE_SUMMARIES[architecture.pattern + _SILU_SUFFIX] = "the same with SiLU in place of ReLU"


register(WIDE_RESNET)
register(PREACT_RESNET18)
register(RAW_SHORTCUT_RESNET18)
register(RESNET18)
register(COMPACT)
register(COMPACT_FC)
register(SMALL_CNN)
register(SMALL_CNN_CIFAR)


class _ParsedName(NamedTuple):
    architecture: Architecture
    sizes: list[int]
    suffix: str  # which names the activation


def _parse(name: str) -> _ParsedName | None:
    """Return what `name` stands for, or None if it fits no registered pattern."""
    name = name.lower()
    for architecture in ARCHITECTURES.values():
        for suffix in ("", _SILU_SUFFIX, _RELU_SUFFIX) if architecture.takes_activation else ("",):
            sizes = architecture.sizes_in(name.removesuffix(suffix))
            if sizes is not None:
                return _ParsedName(architecture, sizes, suffix)
    return None


def _unknown_name(name: str) -> ToughenError:
    suggestions: list[str] = []
    for architecture in ARCHITECTURES.values():
        suggestions.extend(architecture.examples or [architecture.pattern])
    return unknown("model", name, suggestions)


def _parse_and_check(name: str) -> _ParsedName:
    parsed = _parse(name)
    if parsed is None:
        raise _unknown_name(name)
    if parsed.architecture.check_sizes is not None:
        parsed.architecture.check_sizes(name, *parsed.sizes)
    return parsed


def is_architecture(name: str) -> bool:
    """Return whether `name` has the form of one of toughen's own networks, whatever sizes it holds."""
    return _parse(name) is not None


def require_architecture(name: str) -> None:
    """Raise a `ToughenError` if `name` is unknown, or asks for sizes that cannot be built."""
    _parse_and_check(name)


def variants_of(name: str) -> dict[str, str]:
    """Return the other networks that have the same keys, and how each differs. A name with a suffix has none."""
    architecture, _, suffix = _parse_and_check(name)
    if suffix or not architecture.takes_activation:
        return {}
    variants = dict(architecture.variants)
    variants[name + _SILU_SUFFIX] = "SiLU"
    for variant, difference in architecture.variants.items():
        variants[variant + _SILU_SUFFIX] = f"{difference}, and SiLU"
    return variants


def build_architecture(
    name: str, shape: Sequence[int], classes: int, normalize: nn.Module | None = None
) -> nn.Module:
    """Return a freshly initialised network.

    Args:
        name: An architecture's name, such as "resnet18" or "wrn-34-10-silu".
        shape: The images' (channels, height, width).
        classes: The number of logits.
        normalize: A layer to put first, under the name "normalize".
    """
    architecture, sizes, suffix = _parse_and_check(name)
    make_layers = architecture.make_layers
    if architecture.takes_activation:
        activation = nn.SiLU if suffix == _SILU_SUFFIX else partial(nn.ReLU, inplace=True)
        make_layers = partial(make_layers, activation=activation)

    layers: Layers = {}
    if normalize is not None:
        layers["normalize"] = normalize
    layers |= make_layers(shape, classes, *sizes)
    return nn.Sequential(OrderedDict(layers))


def head_layer(name: str, shape: Sequence[int]) -> str:
    """Return the name of the layer that has a row for each class, in architecture `name` for images of `shape`."""
    with torch.device("meta"):
        network = build_architecture(name, shape, classes=2)
    last_key = list(network.state_dict())[-1]
    return last_key.rpartition(".")[0]
