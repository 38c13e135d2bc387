"""Several source models as one, and the layer of a source that transfer attacks work on."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toughen.models import LAYER_SEPARATOR, OutputReader
from toughen.utils.errors import ToughenError
from toughen.utils.modules import frozen


class Ensemble(nn.Module):
    """The mean of its members' logits (Dong et al. 2018)."""

    def __init__(self, members: Sequence[nn.Module], images: Tensor) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.training = False
        with frozen(self):
            self._readers = [OutputReader.of(member, images.clone()) for member in members]
        if len({reader.classes for reader in self._readers}) > 1:
            raise ToughenError("The source models have different numbers of classes; use sources of one task.")

    def forward(self, x: Tensor) -> Tensor:
        logits = [read(member, x).logits for read, member in zip(self._readers, self.members, strict=True)]
        return torch.stack(logits).mean(0)


def _weighted_layers(module: nn.Module) -> int:
    return sum(parameter.dim() > 1 for parameter in module.parameters())


def middle_layer(module: nn.Module) -> str:
    """The name of the block that ends nearest to the middle of the network's depth."""
    if isinstance(module, Ensemble):
        return LAYER_SEPARATOR.join(f"members.{i}.{middle_layer(it)}" for i, it in enumerate(module.members))
    total, passed = _weighted_layers(module), 0
    for name, child in module.named_children():
        own = _weighted_layers(child)
        passed += own
        if own and passed >= 0.4 * total:
            too_large = (2 * own > total and own > 1) or isinstance(child, nn.ModuleList)
            return f"{name}.{middle_layer(child)}" if too_large and any(child.children()) else name
    raise ToughenError("The source model has no inner layer for ILA to work on; use a deeper one.")
