from dataclasses import dataclass, fields, replace
from typing import Self

from torch import Tensor


@dataclass
class Rows:
    """An attack's tensors, each with one row for every image that is still being attacked."""

    index: Tensor  # of the image in the search

    def __len__(self) -> int:
        return len(self.index)

    def without(self, finished: Tensor) -> Self:
        if not finished.any():
            return self
        kept = (~finished).nonzero()[:, 0]
        return replace(self, **{it.name: getattr(self, it.name).index_select(0, kept) for it in fields(self)})
