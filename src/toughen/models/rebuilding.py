"""Build a named network to fit stored weights, and give it a head for other classes."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from toughen.models.checkpoints import load_weights, without_wrappers
from toughen.models.named_network import LibraryNetwork, NamedNetwork
from toughen.models.preprocessing import Normalize, network_weights
from toughen.utils.errors import ToughenError

MOST_CLASSES = 100_000


def build_from_weights(
    network: NamedNetwork, shape: Sequence[int], weights: Mapping[str, Tensor], origin: str
) -> nn.Module:
    """Return the network with as many classes as the weights have, and their normalisation if they hold one."""
    stored = without_wrappers(weights)
    has_normalisation = "normalize.mean" in stored
    is_librarys_own_file = isinstance(network, LibraryNetwork) and not has_normalisation
    if isinstance(network, LibraryNetwork):
        bare = network.with_present_names(network_weights(stored) or stored, shape)
        stored = {
            key: tensor for key, tensor in stored.items() if has_normalisation and key.startswith("normalize.")
        }
        stored |= {f"network.{key}": tensor for key, tensor in bare.items()}

    classes = 2  # if the head is missing, loading says so
    for layer in network.head_layers(shape):
        head = stored.get(f"{layer}.weight")
        if head is not None and head.dim() > 0:
            classes = len(head)
    if classes > MOST_CLASSES:
        raise ToughenError(f"{origin} has {classes:,} classes, past the limit of {MOST_CLASSES:,}; check the file.")

    channels = len(stored["normalize.mean"]) if has_normalisation else 0
    placeholder = Normalize([0.0] * channels, [1.0] * channels) if has_normalisation else None
    with torch.random.fork_rng(devices=[]):
        module = network.build(shape, classes, placeholder)
    if is_librarys_own_file:
        stored |= module.get_submodule("normalize").state_dict(prefix="normalize.")
    load_weights(module, stored, origin)
    return module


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
