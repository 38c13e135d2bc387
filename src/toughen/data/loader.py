"""Serve training batches on the device, in a seeded order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from toughen.data.balance import balanced_rows
from toughen.data.imageset import ImageSet, to_pixels
from toughen.data.parallel import parallel_map
from toughen.data.sampling import ranks_in_class
from toughen.utils.distributed import Ranks
from toughen.utils.memory import device_memory
from toughen.utils.mps import fitted
from toughen.utils.settings import Number, Settings

_SHARE_OF_DEVICE_MEMORY = 0.25


class ExtraSettings(Settings):
    """Extra training images, such as generated ones."""

    data: str | None = None
    """A source of more training images, such as generated ones."""
    share: Annotated[Number, Field(gt=0, lt=1)] = 0.7
    """Their share of each batch."""


class RawBatch(NamedTuple):
    """A batch before augmentation and before its conversion to floats."""

    rows: Tensor  # the number of each image, below `BatchLoader.distinct`
    images: Tensor
    labels: Tensor


class _BatchRows(NamedTuple):
    """The rows that one batch takes from the training set, and from the extra set if there is one."""

    train: Tensor
    extra: Tensor | None


class BatchLoader:
    """A loader that keeps a set on the device if it fits, and otherwise prefetches on a thread, in the same order.

    Args:
        data: The training images.
        device: Where the batches go.
        extra: Extra images, which are drawn with replacement. An epoch keeps its length.
        share: The share of each batch that comes from `extra`.
        balance: Whether to draw each class equally often. An epoch keeps its length, and a batch may hold a rare
            image several times.
    """

    def __init__(
        self,
        data: ImageSet,
        device: torch.device,
        extra: ImageSet | None = None,
        share: float = 0.0,
        balance: bool = False,
    ) -> None:
        self.device = device
        self.classes = data.classes
        self.labels = torch.cat([images.labels.cpu() for images in (data, extra) if images])  # by `RawBatch.rows`
        self._balance = balance
        self._is_streaming = _should_stream([data, extra] if extra else [data], device)
        self._train = self._place(data)
        self._extra = self._place(extra) if extra else None
        self._extra_share = share if extra else 0.0

    def _place(self, images: ImageSet) -> ImageSet:
        if not self._is_streaming:
            images = images.to(self.device)
        # The digests stay on the host, so indexing them would wait for the device.
        return replace(images, digests=None)

    def __len__(self) -> int:
        """Return the number of images in an epoch."""
        return len(self._train)

    @property
    def distinct(self) -> int:
        """The number of images that any epoch may draw on."""
        if self._extra is None:
            return len(self._train)
        return len(self._train) + len(self._extra)

    def first(self, count: int) -> ImageSet:
        """Return `count` training images on the device, taken from each class in turn."""
        ranks, _ = ranks_in_class(self._train.labels.cpu())
        return self._train[ranks.argsort(stable=True)[:count]].to(self.device)

    def require_outputs(self, classes: int) -> None:
        """Raise unless a model with this many outputs fits the labels."""
        self._train.require_outputs(classes)
        if self._extra is not None:
            self._extra.require_outputs(classes)

    def epoch(
        self, sizes: Sequence[int], generator: torch.Generator, skipped: int = 0, ranks: Ranks | None = None
    ) -> Iterator[RawBatch]:
        """Yield this process's part of each batch of one epoch.

        Args:
            sizes: The size of each batch, over all processes.
            generator: Draws the order, and must be used for nothing else. One on the CPU gives every device
                the same order.
            skipped: How many batches to pass over, when resuming within the epoch.
            ranks: The processes that share each batch.
        """
        ranks = ranks or Ranks()
        batch_rows = [_shard(rows, ranks) for rows in self._draw_rows(sizes, generator)[skipped:]]
        if not self._is_streaming:
            yield from map(self._gather, batch_rows)
            return
        for batch in parallel_map(self._gather, batch_rows, threads=1):
            yield RawBatch(*map(self._send, batch))

    def _send(self, tensor: Tensor) -> Tensor:
        is_pinned = self.device.type == "cuda"  # other memory may be freed before a non-blocking copy has read it
        return fitted(tensor, self.device).to(self.device, non_blocking=is_pinned)

    def _draw_rows(self, sizes: Sequence[int], generator: torch.Generator) -> list[_BatchRows]:
        # Rounding the running total keeps the share exact over the epoch.
        extra_totals = [round(self._extra_share * total) for total in accumulate(sizes, initial=0)]
        extra_sizes = [end - start for start, end in pairwise(extra_totals)]
        train_sizes = [size - extra_size for size, extra_size in zip(sizes, extra_sizes, strict=True)]
        rows_device = "cpu" if self._is_streaming else self.device

        train_rows = self._draw_train(sum(train_sizes), generator).to(rows_device).split(train_sizes)
        if self._extra is None:
            return [_BatchRows(rows, None) for rows in train_rows]
        extra_rows = self._draw_extra(sum(extra_sizes), generator).to(rows_device).split(extra_sizes)
        return [_BatchRows(train, extra) for train, extra in zip(train_rows, extra_rows, strict=True)]

    def _draw_train(self, count: int, generator: torch.Generator) -> Tensor:
        if self._balance:
            return balanced_rows(self.labels[: len(self)], count, generator)
        return torch.randperm(len(self), generator=generator, device=generator.device)[:count]

    def _draw_extra(self, count: int, generator: torch.Generator) -> Tensor:
        labels = self.labels[len(self) :]
        if self._balance:
            return balanced_rows(labels, count, generator)
        return torch.randint(len(labels), (count,), generator=generator, device=generator.device)

    def _gather(self, rows: _BatchRows) -> RawBatch:
        train = self._train[rows.train]
        batch = RawBatch(rows.train, train.images, train.labels)
        if self._extra is not None and rows.extra is not None:
            extra = self._extra[rows.extra]
            batch = _concatenate(batch, RawBatch(len(self) + rows.extra, extra.images, extra.labels))
        if self._is_streaming and self.device.type == "cuda":
            with torch.cuda.device(self.device):
                return RawBatch(*(tensor if tensor.is_cuda else tensor.pin_memory() for tensor in batch))
        return batch


def _should_stream(image_sets: Sequence[ImageSet], device: torch.device) -> bool:
    """Return whether to read each batch from where the sets are, instead of moving them to the device."""
    if device.type == "cpu":
        return any(images.mapped for images in image_sets)
    needed = sum(len(images) * images.image_bytes for images in image_sets if images.device != device)
    return needed > _SHARE_OF_DEVICE_MEMORY * device_memory(device)


def _shard(rows: _BatchRows, ranks: Ranks) -> _BatchRows:
    """Return this process's rows. They are dealt round-robin, and the extra rows carry on from the others."""
    train = rows.train[ranks.rank :: ranks.count]
    if rows.extra is None:
        return _BatchRows(train, None)
    first_extra = (ranks.rank - len(rows.train)) % ranks.count
    return _BatchRows(train, rows.extra[first_extra :: ranks.count])


def _concatenate(first: RawBatch, second: RawBatch) -> RawBatch:
    images = [first.images, second.images]
    if first.images.dtype != second.images.dtype:
        dtype = torch.promote_types(first.images.dtype, second.images.dtype)
        images = [to_pixels(part, dtype) for part in images]
    rows = torch.cat([first.rows, second.rows])
    labels = torch.cat([first.labels, second.labels])
    return RawBatch(rows, torch.cat(images), labels)
