"""Per-image tensors from which finished images can be dropped, so that they cost no more passes."""

from dataclasses import dataclass, fields, replace
from typing import Self

from torch import Tensor


@dataclass
class ActiveSet:
    """The base of an attack's working tensors. Every field has one row for each image still under attack."""

    index: Tensor  # the image's position in the `AttackState`

    def __len__(self) -> int:
        return len(self.index)

    def without(self, finished: Tensor) -> Self:
        """Return the set without the rows that the mask `finished` marks."""
        kept = (~finished).nonzero()[:, 0]
        if len(kept) == len(self):
            return self
        remaining = {field.name: getattr(self, field.name).index_select(0, kept) for field in fields(self)}
        return replace(self, **remaining)
