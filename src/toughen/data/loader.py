"""The training set as the loop sees it: batches on the device, in a seeded order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from toughen.data.decode import in_parallel
from toughen.data.imageset import ImageSet, to_pixels
from toughen.data.sampling import ranks_in_class
from toughen.utils.distributed import Ranks
from toughen.utils.settings import Number, Settings

_SHARE_OF_DEVICE_MEMORY = 0.25


class ExtraSettings(Settings):
    data: str | None = None
    share: Annotated[Number, Field(gt=0, lt=1)] = 0.7  # of each batch


class RawBatch(NamedTuple):
    rows: Tensor  # the number of each image, below `BatchLoader.distinct`
    images: Tensor  # as they are stored, before augmentation
    labels: Tensor


class BatchLoader:
    """Sets that fit live on the device. Others are read on a thread, a few batches ahead, in the same order.

    With `extra`, that `share` of each batch is drawn from it, and an epoch keeps its length.
    """

    def __init__(
        self, data: ImageSet, device: torch.device, extra: ImageSet | None = None, share: float = 0.0
    ) -> None:
        self.device, self._share, sets = device, share if extra else 0.0, [data, extra] if extra else [data]
        if device.type == "cuda":
            room = _SHARE_OF_DEVICE_MEMORY * torch.cuda.get_device_properties(device).total_memory
            self._streams = sum(len(it) * it.image_bytes for it in sets) > room
        else:
            self._streams = device.type == "cpu" and any(it.mapped for it in sets)
        # Without the digests, which stay on the host: to take some of them would wait for the device.
        self._sets = [replace(it if self._streams else it.to(device), digests=None) for it in sets]

    def __len__(self) -> int:
        """The images in an epoch."""
        return len(self._sets[0])

    @property
    def distinct(self) -> int:
        """The images that any epoch may draw on."""
        return sum(map(len, self._sets))

    def first(self, count: int) -> ImageSet:
        """Some training images, on the device, from each class in turn."""
        ranks = ranks_in_class(self._sets[0].labels.cpu())[0]
        return self._sets[0][ranks.argsort(stable=True)[:count]].to(self.device)

    def require_outputs(self, classes: int) -> None:
        for images in self._sets:
            images.require_outputs(classes)

    def epoch(
        self, sizes: Sequence[int], generator: torch.Generator, skipped: int = 0, ranks: Ranks | None = None
    ) -> Iterator[RawBatch]:
        """This rank's share of batches of these sizes, after the `skipped` ones.

        `generator` is used for nothing else. On the CPU, it gives every device the same order.
        """
        ranks, place = ranks or Ranks(), generator.device
        ends = [round(self._share * total) for total in accumulate(sizes, initial=0)]
        extras = [end - start for start, end in pairwise(ends)]
        order = torch.randperm(len(self), generator=generator, device=place)[: sum(sizes) - ends[-1]]
        draws = [(order, [size - extra for size, extra in zip(sizes, extras, strict=True)])]
        for extra in self._sets[1:]:
            draws.append((torch.randint(len(extra), ends[-1:], generator=generator, device=place), extras))
        home = "cpu" if self._streams else self.device
        batches = list(zip(*(rows.to(home).split(counts) for rows, counts in draws), strict=True))[skipped:]
        # Dealt like cards, with the extra images after the own ones.
        plan = [
            (
                own[ranks.rank :: ranks.count],
                *(it[(ranks.rank - len(own)) % ranks.count :: ranks.count] for it in more),
            )
            for own, *more in batches
        ]
        if not self._streams:
            yield from map(self._gather, plan)
            return
        for raw in in_parallel(self._gather, plan, threads=1):
            yield RawBatch(*(tensor.to(self.device, non_blocking=True) for tensor in raw))

    def _gather(self, rows: tuple[Tensor, ...]) -> RawBatch:
        own, *more = (images[some] for images, some in zip(self._sets, rows, strict=True))
        raw = RawBatch(rows[0], own.images, own.labels)
        for extra in more:
            images = [raw.images, extra.images]
            if images[0].dtype != images[1].dtype:
                images = [to_pixels(it, torch.promote_types(images[0].dtype, images[1].dtype)) for it in images]
            raw = RawBatch(
                torch.cat([rows[0], len(self) + rows[1]]), torch.cat(images), torch.cat([own.labels, extra.labels])
            )
        if self._streams and self.device.type == "cuda":
            with torch.cuda.device(self.device):
                return RawBatch(*(tensor if tensor.is_cuda else tensor.pin_memory() for tensor in raw))
        return raw
