"""Labelled images, in memory or mapped from the cache."""

import hashlib
import math
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from toughen.data.decode import digest
from toughen.data.resize import Resize, resize_batch
from toughen.data.sampling import first_occurrences, stratified_order
from toughen.utils.errors import ToughenError
from toughen.utils.mps import fitted

_CHUNK_BYTES = 16 << 20
_CHUNK_IMAGES = 2048
_CLASSES_IN_MESSAGE = 5


def to_pixels(images: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uint8 or float images as floats in [0, 1]."""
    if images.dtype == torch.uint8:
        return images.to(dtype).div_(255)
    return images.to(dtype)


def class_key(name: str) -> str:
    """Return what all spellings of a class share. Single letters keep their case, as sets of characters need."""
    name = unicodedata.normalize("NFC", name.strip())
    return name.casefold() if len(name) > 1 else name


@dataclass(frozen=True)
class ImageSet:
    """Images with their labels. Indexing a set copies no pixels; only reading `images` does."""

    stored: Tensor  # (any, channels, height, width): uint8, or float in [0, 1]
    labels: Tensor  # (n,) int64
    class_names: tuple[str, ...] | None = None
    rows: Tensor | None = None  # (n,): where each image is in `stored`, if that holds others or another order
    digests: Tensor | None = None  # (n, 2): hashes of each image as its source has it, and as it is stored
    mapped: bool = False  # `stored` is a read-only file
    # These are set once near copies have been sought.
    groups: Tensor | None = None  # (n,): a number that each image shares with its copies and near copies
    balls: Tensor | None = None  # (n, 34): each image's signature, its hue, and the radius of its near copies

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> ImageSet:
        """Return the subset that a slice, a mask or a tensor of positions selects."""

        def select(column: Tensor) -> Tensor:
            return column[index if isinstance(index, slice) else index.to(column.device)]

        digests = None if self.digests is None else select(self.digests)
        groups = None if self.groups is None else select(self.groups)
        balls = None if self.balls is None else select(self.balls)
        subset = replace(self, labels=select(self.labels), digests=digests, groups=groups, balls=balls)
        if self.rows is not None:
            return replace(subset, rows=select(self.rows))
        if isinstance(index, slice):
            return replace(subset, stored=self.stored[index])
        rows = index.nonzero()[:, 0] if index.dtype == torch.bool else index
        return replace(subset, rows=rows.to(self.device))

    @property
    def images(self) -> Tensor:
        """The images as (n, channels, height, width), in the type that they are stored in."""
        if self.rows is None:
            return self.stored
        if self.mapped:  # NumPy copies on one thread, which leaves the others to the model
            return torch.from_numpy(self.stored.numpy().take(self.rows.numpy(), 0))
        return self.stored[self.rows].contiguous()

    @property
    def shape(self) -> tuple[int, ...]:
        """The (channels, height, width) of one image."""
        return tuple(self.stored.shape[1:])

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.element_size()

    @property
    def classes(self) -> int:
        """The number of classes."""
        return len(self.class_names) if self.class_names else int(self.labels.max()) + 1

    def class_name(self, label: int) -> str | int:
        """Return the name of a class, or its number if it has none."""
        return self.class_names[label] if self.class_names else label

    def to(self, device: torch.device) -> ImageSet:
        """Return the set with its images and labels on `device`."""
        if device == self.device:
            return replace(self, labels=self.labels.to(device))
        images = fitted(self.images, device).to(device)
        return ImageSet(images, self.labels.to(device), self.class_names, digests=self.digests)

    def pixels(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return floats in [0, 1]: by default in the images' own precision, and at least float32."""
        return to_pixels(self.images, dtype or torch.promote_types(self.stored.dtype, torch.float32))

    def chunks(self) -> Iterator[Tensor]:
        """Yield the images on the CPU, a few megabytes at a time."""
        size = min(max(1, _CHUNK_BYTES // self.image_bytes), _CHUNK_IMAGES)
        for start in range(0, len(self), size):
            yield self[start : start + size].images.cpu()

    def hashes(self) -> Tensor:
        """Return `digests`, computing them if need be. A float image hashes as the nearest 8-bit one does."""
        if self.digests is not None:
            return self.digests
        hashes: list[int] = []
        for chunk in self.chunks():
            eight_bit = chunk if chunk.dtype == torch.uint8 else (255 * chunk.float()).round().byte()
            channels_last = eight_bit.permute(0, 2, 3, 1).contiguous().numpy()
            hashes.extend(digest(image) for image in channels_last)
        return torch.tensor(hashes, dtype=torch.long)[:, None].repeat(1, 2)

    def hashed(self) -> ImageSet:
        """Return the set with its hashes attached, so that its subsets do not compute them again."""
        return replace(self, digests=self.hashes())

    def identities(self) -> Tensor:
        """Return a number for each image that its copies share, whatever their names, formats and size here."""
        return self.hashes()[:, 0].contiguous()

    def resized(self, size: tuple[int, ...], resize: Resize) -> ImageSet:
        """Return the set at (height, width), unchanged if it has that size. The images keep their identities."""
        if self.shape[1:] == size:
            return self
        resized = ImageSet(resize_batch(self.images, size, resize), self.labels, self.class_names)
        return replace(resized, digests=torch.stack([self.identities(), resized.identities()], 1))

    def fixed_order(self) -> Tensor:
        """Return an order of the images that follows from their pixels and labels alone."""
        by_pixels = self.hashes()[:, 1].argsort(stable=True)
        return by_pixels[self.labels.cpu()[by_pixels].argsort(stable=True)]

    def in_fixed_order(self) -> ImageSet:
        """Return the set in its `fixed_order`."""
        hashed = self.hashed()
        return hashed[hashed.fixed_order()]

    def fingerprint(self) -> str:
        """Return a hash of the images, labels and class names, in order."""
        content = hashlib.sha256(repr((len(self), self.shape, self.class_names)).encode())
        # Floats in memory may differ by less than their 8-bit hashes show.
        hashes_are_exact = self.stored.dtype == torch.uint8 or self.mapped
        tensors: Iterable[Tensor] = [self.hashes()] if hashes_are_exact else self.chunks()
        for tensor in tensors:
            content.update(tensor.contiguous().view(torch.uint8).numpy().data)
        content.update(self.labels.cpu().contiguous().numpy().data)
        return content.hexdigest()

    def require_labels_below(self, classes: int) -> None:
        """Raise unless a model with this many outputs has one for every label."""
        largest = int(self.labels.max())
        if largest >= classes:
            raise ToughenError(
                f"The label {largest} is out of range for a model with {classes} outputs; "
                f"labels must run from 0 to {classes - 1}."
            )

    def require_outputs(self, outputs: int) -> None:
        """Raise unless a model's head has an output for each label, and none that lacks a class name."""
        if self.class_names and outputs != self.classes:
            shown = ", ".join(self.class_names[:_CLASSES_IN_MESSAGE])
            if self.classes > _CLASSES_IN_MESSAGE:
                shown += ", ..."
            raise ToughenError(
                f"The model has {outputs} outputs but the data has {self.classes} classes ({shown}); "
                "its head needs one output for each class."
            )
        self.require_labels_below(outputs)

    def hold_out(self, count: int, seed: int) -> tuple[ImageSet, ImageSet]:
        """Return the remaining images, and a seeded sample of `count` in which each class has its share.

        A group of near copies counts once, so the sample is then smaller, and none of a sampled group remains.
        """
        groups = torch.arange(len(self)) if self.groups is None else self.groups
        labels = self.labels.cpu()
        firsts = first_occurrences(groups)
        group_count = max(1, round(count * len(firsts) / len(self)))
        sampled = firsts[stratified_order(labels[firsts], seed)[:group_count]]
        is_held = torch.isin(groups, groups[sampled])
        held = is_held.nonzero()[:, 0]
        return self[~is_held], self[held[first_occurrences(groups[held], labels[held])]]
