"""Several source models of a transfer attack, as one."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from toughen.models import OutputReader
from toughen.utils.errors import ToughenError
from toughen.utils.modules import frozen


class Ensemble(nn.Module):
    """A model that returns the mean of its members' logits (Dong et al. 2018).

    Args:
        members: Models of one task.
        images: A few images, which show what kind of output each member returns.
    """

    def __init__(self, members: Sequence[nn.Module], images: Tensor) -> None:
        super().__init__()
        self.members = nn.ModuleList(members)
        self.training = False  # `eval()` would also switch the members, which belong to the user
        with frozen(self):
            self._readers = [OutputReader.of(member, images.clone()) for member in members]
        if len({reader.classes for reader in self._readers}) > 1:
            raise ToughenError("The source models have different numbers of classes; use sources of one task.")

    def forward(self, x: Tensor) -> Tensor:
        logits = [read(member, x).logits for read, member in zip(self._readers, self.members, strict=True)]
        return torch.stack(logits).mean(0)
