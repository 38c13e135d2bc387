"""Labelled images, in memory or mapped from the cache, and the ways to take some of them."""

import hashlib
import math
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from toughen.data.decode import digest, resized
from toughen.data.sampling import stratified_order
from toughen.utils.errors import ToughenError

_CHUNK_BYTES = 16 << 20


def to_pixels(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.to(dtype).div_(255) if images.dtype == torch.uint8 else images.to(dtype)


def class_key(name: str) -> str:
    """What two spellings of one class share. Single letters keep their case, as sets of characters need."""
    name = unicodedata.normalize("NFC", name.strip())
    return name.casefold() if len(name) > 1 else name


@dataclass(frozen=True)
class ImageSet:
    """Taking some of the images copies no pixels. Only reading `images` does."""

    stored: Tensor  # (any, channels, height, width): uint8, or float in [0, 1]
    labels: Tensor  # (n,) int64
    class_names: tuple[str, ...] | None = None
    rows: Tensor | None = None  # (n,): where each image is in `stored`, if that holds others or another order
    digests: Tensor | None = None  # (n, 2): hashes of each image as its source has it, and as it is stored
    mapped: bool = False  # `stored` is a read-only file

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> ImageSet:
        def taken(column: Tensor) -> Tensor:
            return column[index if isinstance(index, slice) else index.to(column.device)]

        some = replace(
            self, labels=taken(self.labels), digests=None if self.digests is None else taken(self.digests)
        )
        if self.rows is not None:
            return replace(some, rows=taken(self.rows))
        if isinstance(index, slice):
            return replace(some, stored=self.stored[index])
        return replace(some, rows=(index.nonzero()[:, 0] if index.dtype == torch.bool else index).to(self.device))

    @property
    def images(self) -> Tensor:
        """(n, channels, height, width)"""
        if self.rows is None:
            return self.stored
        if self.mapped:  # NumPy copies on one thread, which leaves the others to the model
            return torch.from_numpy(self.stored.numpy().take(self.rows.numpy(), 0))
        return self.stored[self.rows].contiguous()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.stored.shape[1:])

    @property
    def device(self) -> torch.device:
        return self.stored.device

    @property
    def image_bytes(self) -> int:
        return math.prod(self.shape) * self.stored.element_size()

    @property
    def classes(self) -> int:
        return len(self.class_names) if self.class_names else int(self.labels.max()) + 1

    def to(self, device: torch.device) -> ImageSet:
        if device == self.device:
            return replace(self, labels=self.labels.to(device))
        return ImageSet(self.images.to(device), self.labels.to(device), self.class_names, digests=self.digests)

    def pixels(self, dtype: torch.dtype | None = None) -> Tensor:
        """Floats in [0, 1]: by default in the images' own precision, and at least float32."""
        return to_pixels(self.images, dtype or torch.promote_types(self.stored.dtype, torch.float32))

    def _chunks(self) -> Iterator[Tensor]:
        size = max(1, _CHUNK_BYTES // self.image_bytes)
        return (self[start : start + size].images.cpu() for start in range(0, len(self), size))

    def hashes(self) -> Tensor:
        """`digests`, computed if need be. Floats hash as the nearest 8-bit image does."""
        if self.digests is not None:
            return self.digests
        eight_bit = (it if it.dtype == torch.uint8 else (255 * it.float()).round().byte() for it in self._chunks())
        hashes = [digest(image) for it in eight_bit for image in it.permute(0, 2, 3, 1).contiguous().numpy()]
        return torch.tensor(hashes, dtype=torch.long)[:, None].repeat(1, 2)

    def hashed(self) -> ImageSet:
        return replace(self, digests=self.hashes())

    def identities(self) -> Tensor:
        """Equal for copies of an image, whatever their files' names and formats, and their size here."""
        return self.hashes()[:, 0].contiguous()

    def resized(self, size: tuple[int, ...]) -> ImageSet:
        if self.shape[1:] == size:
            return self
        other = ImageSet(resized(self.images, size), self.labels, self.class_names)
        return replace(other, digests=torch.stack([self.identities(), other.identities()], 1))

    def in_fixed_order(self) -> ImageSet:
        """An order that follows from the pixels and labels alone, and not from how they were stored."""
        hashed = self.hashed()
        by_pixels = hashed[hashed.hashes()[:, 1].argsort(stable=True)]
        return by_pixels[by_pixels.labels.argsort(stable=True)]

    def fingerprint(self) -> str:
        content = hashlib.sha256(repr((len(self), self.shape, self.class_names)).encode())
        exact = self.stored.dtype == torch.uint8 or self.mapped  # other floats may differ below 8 bits
        for tensor in [self.hashes()] if exact else self._chunks():
            content.update(tensor.contiguous().view(torch.uint8).numpy().data)
        content.update(self.labels.cpu().contiguous().numpy().data)
        return content.hexdigest()

    def require_labels_below(self, classes: int) -> None:
        if (largest := int(self.labels.max())) >= classes:
            raise ToughenError(
                f"The label {largest} is out of range for a model with {classes} outputs; "
                f"labels must run from 0 to {classes - 1}."
            )

    def require_outputs(self, outputs: int) -> None:
        """A model's head fits if it has an output for each label, and none that lacks a class name."""
        if self.class_names and outputs != self.classes:
            shown = ", ".join(self.class_names[:5]) + ", ..." * (self.classes > 5)
            raise ToughenError(
                f"The model has {outputs} outputs but the data has {self.classes} classes ({shown}); "
                "its head needs one output for each class."
            )
        self.require_labels_below(outputs)

    def relabelled(self, class_names: tuple[str, ...] | None) -> ImageSet:
        """With the labels that a model trained on `class_names` uses. Classes are matched by name.

        For a model without names, a class that is called 7 is its output 7.
        """
        if not self.class_names or class_names == self.class_names:
            return self
        if not class_names:
            if not all(name.isdecimal() and len(name) < 10 for name in self.class_names):
                return self
            table = torch.tensor([int(name) for name in self.class_names])
            return replace(self, labels=table[self.labels], class_names=None)
        numbers = {class_key(name): number for number, name in enumerate(class_names)}
        numbers |= {name: number for number, name in enumerate(class_names)}
        table = torch.tensor([numbers.get(name, numbers.get(class_key(name), -1)) for name in self.class_names])
        for label in self.labels[table[self.labels] < 0][:1].tolist():
            raise ToughenError(
                f"The data has the class {self.class_names[label]!r}, which is not one of the training "
                "classes; rename or remove it."
            )
        return replace(self, labels=table[self.labels], class_names=class_names)

    def hold_out(self, count: int, seed: int) -> tuple[ImageSet, ImageSet]:
        """The rest, and a seeded sample of `count` images in which each class has its share."""
        order = stratified_order(self.labels, seed)
        return self[order[count:].sort().values], self[order[:count].sort().values]
