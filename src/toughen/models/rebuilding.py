"""Build a named network to fit stored weights, and give it a head for other classes."""

import re
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from toughen.models.checkpoints import load_weights, without_wrappers
from toughen.models.named_network import BuiltInNetwork, LibraryNetwork, NamedNetwork
from toughen.models.preprocessing import Normalize
from toughen.utils.errors import ToughenError

MOST_CLASSES = 100_000

# From the Wide ResNet of TRADES, which most published checkpoints use, to ours.
_WIDE_RESNET_NAMES = {
    r"^block(\d)\.layer\.": r"layer\1.",
    "convShortcut": "shortcut.0",
    r"^bn1\.": "bn.",
    r"^fc\.": "linear.",
}


def build_from_weights(
    network: NamedNetwork, shape: Sequence[int], weights: Mapping[str, Tensor], origin: str
) -> nn.Module:
    """Return the network with as many classes as the weights have, and their normalisation if they hold one."""
    if (
        isinstance(network, BuiltInNetwork)
        and network.name.lower().startswith("resnet")
        and _has_large_stem(weights)
    ):
        raise ToughenError(
            f"{origin} is of a ResNet of torchvision or timm, and {network.name} is the one for small images; "
            f"name the model as torchvision:{network.name} or timm:{network.name}."
        )
    stored = _with_our_wide_resnet_names(without_wrappers(weights))
    has_normalisation = "normalize.mean" in stored
    is_librarys_own_file = isinstance(network, LibraryNetwork) and not has_normalisation
    if is_librarys_own_file:
        stored = {f"network.{key}": tensor for key, tensor in stored.items()}

    classes = 2  # if the head is missing, loading says so
    for layer in network.head_layers(shape):
        head = stored.get(f"{layer}.weight")
        if head is not None and head.dim() > 0:
            classes = len(head)
    if classes > MOST_CLASSES:
        raise ToughenError(f"{origin} has {classes:,} classes, past the limit of {MOST_CLASSES:,}; check the file.")

    placeholder = Normalize([0.0] * shape[0], [1.0] * shape[0]) if has_normalisation else None
    with torch.random.fork_rng(devices=[]):
        module = network.build(shape, classes, placeholder)
    if is_librarys_own_file:
        stored |= module.get_submodule("normalize").state_dict(prefix="normalize.")
    load_weights(module, stored, origin)
    return module


def _has_large_stem(weights: Mapping[str, Tensor]) -> bool:
    """Return whether the first convolution is the 7x7 one of a ResNet for ImageNet."""
    return any(key.endswith("conv1.weight") and tensor.shape[2:] == (7, 7) for key, tensor in weights.items())


def _with_our_wide_resnet_names(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    if not any(key.startswith("block1.layer.") for key in weights):
        return weights
    weights = {key: tensor for key, tensor in weights.items() if not key.startswith("sub_block1.")}  # never run
    for pattern, ours in _WIDE_RESNET_NAMES.items():
        weights = {re.sub(pattern, ours, key): tensor for key, tensor in weights.items()}
    return weights


def with_new_head(
    network: NamedNetwork,
    module: nn.Module,
    shape: Sequence[int],
    classes: int,
    earlier_labels: Sequence[int | None] | None,
) -> nn.Module:
    """Return a network with the weights of `module`, and a head for `classes`.

    A class keeps the row that `earlier_labels` gives for it. Without those, a head of the right size is kept.
    """
    fresh = network.build(shape, classes, getattr(module, "normalize", None))
    weights = module.state_dict()
    head_layers = network.head_layers(shape)
    for key, fresh_rows in fresh.state_dict().items():
        if key.rpartition(".")[0] not in head_layers:
            continue
        if earlier_labels is None and len(weights[key]) == classes:
            continue
        for label, earlier_label in enumerate(earlier_labels or ()):
            if earlier_label is not None:
                fresh_rows[label] = weights[key][earlier_label]
        weights[key] = fresh_rows
    fresh.load_state_dict(weights)
    return fresh
