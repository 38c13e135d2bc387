"""The training set as the loop sees it: batches on the device, in a seeded order."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.data.imageset import ImageSet


class Raw(NamedTuple):
    rows: Tensor  # the number of each image, below `Feed.distinct`
    images: Tensor  # as they are stored, before augmentation
    labels: Tensor


class Feed:
    def __init__(self, data: ImageSet, device: torch.device) -> None:
        self.device, self._data = device, data.to(device)

    def __len__(self) -> int:
        """The images in an epoch."""
        return len(self._data)

    @property
    def distinct(self) -> int:
        """The images that any epoch may draw on."""
        return len(self._data)

    def first(self, count: int) -> ImageSet:
        """Some training images, on the device."""
        return self._data[:count]

    def require_labels_below(self, classes: int) -> None:
        self._data.require_labels_below(classes)

    def epoch(self, sizes: Sequence[int], generator: torch.Generator) -> Iterator[Raw]:
        """Batches of these sizes. `generator` is on the device, and is used for nothing else."""
        for index in torch.randperm(len(self), generator=generator, device=self.device).split(list(sizes)):
            yield Raw(index, self._data.images[index], self._data.labels[index])
