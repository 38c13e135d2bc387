"""A weight file that is named as FILE or FILE:KEY, matched to a network."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from toughen.models.checkpoints import (
    Checkpoint,
    FoundWeights,
    find_weights,
    read_checkpoint,
    some_of,
    with_our_layer_names,
)
from toughen.models.info import METADATA_KEY
from toughen.models.named_network import BuiltInNetwork, LibraryNetwork, NamedNetwork
from toughen.utils.atomic_io import reading
from toughen.utils.errors import ToughenError
from toughen.utils.weight_files import read_from_torch_file

_OUR_NORMALISATION = {"normalize.mean", "normalize.std"}


def split_key(path: Path) -> tuple[Path, str | None]:
    """Return the file and the key in "FILE:KEY". A path that exists as it is has no key."""
    file, colon, key = str(path).rpartition(":")
    if path.exists() or not colon or not Path(file).is_file():
        return path, None
    return Path(file), key or None


@dataclass(frozen=True)
class WeightFile:
    """What a file holds for one network."""

    path: Path
    found: FoundWeights
    metadata: str | None  # that of toughen's exports

    @classmethod
    def read(cls, path: Path, key: str | None, network: NamedNetwork | nn.Module) -> WeightFile:
        """Read the file, and find the network's weights in it."""
        checkpoint = read_checkpoint(path)
        if isinstance(network, BuiltInNetwork):
            _refuse_large_stem(checkpoint, network.name)
            checkpoint = with_our_layer_names(checkpoint)
        if isinstance(network, LibraryNetwork):
            network = network.for_weights(checkpoint.tensors)
            tensors = network.with_present_names(checkpoint.tensors, network.card.image_format.shape)
            if tensors is not checkpoint.tensors:
                checkpoint = replace(checkpoint, tensors=tensors, containers=dict.fromkeys(tensors, ""))
        metadata = checkpoint.metadata.get(METADATA_KEY) or read_from_torch_file(path, METADATA_KEY)
        return cls(path, find_weights(checkpoint, _example(network), key), metadata)

    @property
    def normalisation(self) -> tuple[list[float], list[float]] | None:
        """The mean and the deviation that lie beside the weights, or in the metadata of an exported .pth file."""
        if self.found.normalisation is not None:
            return self.found.normalisation.mean, self.found.normalisation.std
        with reading(self.path):
            exported = json.loads(self.metadata or "{}").get("normalization")
            return None if exported is None else (list(exported["mean"]), list(exported["std"]))

    def notes(self, is_normalisation_chosen: bool) -> dict[str, str]:
        """Return what the user must be told of the choices that were made, by the code of its warning."""
        found = self.found
        notes = {}
        if found.other_keys:
            notes["several-weights"] = (
                f"{self.path} holds several sets of weights that fit. The one under {found.key} was taken, and not "
                f"{some_of(found.other_keys)}; choose with --weights {self.path}:{found.other_keys[0]}."
            )
        is_ours = found.as_saved.keys() >= _OUR_NORMALISATION
        if found.normalisation is not None and not is_ours and not is_normalisation_chosen:
            notes["stored-normalisation"] = (
                f"The images were normalised with {some_of(found.normalisation.names)} of {self.path}; if the "
                "model does that itself, pass --mean 0 --std 1."
            )
        if found.unused:
            notes["unused-weights"] = (
                f"{self.path} also holds {some_of(found.unused)}, which the model does not use; if the saved model "
                "did, this is another one."
            )
        return notes


def _refuse_large_stem(checkpoint: Checkpoint, name: str) -> None:
    """Raise if toughen's own ResNet is named for weights that have the 7x7 stem of a ResNet for ImageNet."""
    stems = [tensor for path, tensor in checkpoint.tensors.items() if path.endswith("conv1.weight")]
    if name.lower().startswith("resnet") and any(stem.shape[2:] == (7, 7) for stem in stems):
        raise ToughenError(
            f"{checkpoint.origin} is of a ResNet of torchvision or timm, and {name} is the one for small images; "
            f"name the model as torchvision:{name} or timm:{name}."
        )


def _example(network: NamedNetwork | nn.Module) -> nn.Module:
    """Return a module with the names that the network's weights have, without a normalisation of toughen's."""
    if isinstance(network, nn.Module):
        return network
    with torch.random.fork_rng(devices=[]):
        if isinstance(network, LibraryNetwork):
            return network.create(network.card.image_format.shape, classes=2, pretrained=False)
        with torch.device("meta"):
            return network.build((3, 32, 32), classes=2, normalize=None)
