"""Labelled images in memory, and the ways to take some of them."""

import hashlib
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from toughen.errors import ToughenError
from toughen.randomness import generator


def to_pixels(images: Tensor, dtype: torch.dtype) -> Tensor:
    return images.to(dtype).div_(255) if images.dtype == torch.uint8 else images.to(dtype)


@dataclass(frozen=True)
class ImageSet:
    images: Tensor  # (n, channels, height, width): uint8, or float in [0, 1]
    labels: Tensor  # (n,) int64
    class_names: tuple[str, ...] | None = None

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Tensor | slice) -> "ImageSet":
        return replace(self, images=self.images[index], labels=self.labels[index])

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.images.shape[1:])

    @property
    def classes(self) -> int:
        return len(self.class_names) if self.class_names else int(self.labels.max()) + 1

    def to(self, device: torch.device) -> "ImageSet":
        return replace(self, images=self.images.to(device), labels=self.labels.to(device))

    def pixels(self, dtype: torch.dtype | None = None) -> Tensor:
        """Floats in [0, 1]: by default in the images' own precision, and at least float32."""
        return to_pixels(self.images, dtype or torch.promote_types(self.images.dtype, torch.float32))

    def fingerprint(self) -> str:
        digest = hashlib.sha256(repr((self.images.shape, self.class_names)).encode())
        for tensor in (self.images, self.labels):
            digest.update(tensor.cpu().contiguous().view(torch.uint8).numpy().data)
        return digest.hexdigest()

    def require_labels_below(self, classes: int) -> None:
        if (largest := int(self.labels.max())) >= classes:
            raise ToughenError(
                f"The label {largest} is out of range for a model with {classes} outputs; "
                f"labels must run from 0 to {classes - 1}."
            )

    def relabelled(self, class_names: tuple[str, ...] | None) -> "ImageSet":
        """With the labels that a model trained on `class_names` uses. Classes are matched by name."""
        if not class_names or not self.class_names or class_names == self.class_names:
            return self
        numbers = {name: number for number, name in enumerate(class_names)}
        for label in self.labels.unique().tolist():
            if self.class_names[label] not in numbers:
                raise ToughenError(
                    f"The data has the class {self.class_names[label]!r}, which the model was not "
                    "trained on; evaluate it on data with its own classes."
                )
        table = torch.tensor([numbers.get(name, -1) for name in self.class_names])
        return ImageSet(self.images, table[self.labels], class_names)

    def hold_out(self, count: int, seed: int) -> tuple["ImageSet", "ImageSet"]:
        """The rest, and a seeded sample of `count` images in which each class has its share."""
        order = _stratified_order(self.labels, seed)
        return self[order[count:].sort().values], self[order[:count].sort().values]


def _stratified_order(labels: Tensor, seed: int, every_class: bool = False) -> Tensor:
    """A shuffle in which every prefix has the classes in proportion."""
    shuffle = torch.randperm(len(labels), generator=generator("cpu", seed, "sample"))
    _, classes, counts = labels.cpu()[shuffle].unique(return_inverse=True, return_counts=True)
    rank = classes.argsort(stable=True).argsort() - (counts.cumsum(0) - counts)[classes]
    place = (rank + (0 if every_class else 0.5)) / counts[classes]
    return shuffle[place.argsort(stable=True)]


def limited(labels: Tensor, limit: int | None) -> Tensor | slice:
    """The first `limit` images, as papers take them, or a sample of all classes if stored in class order."""
    if limit is None or limit >= len(labels):
        return slice(None)
    if len(labels.unique_consecutive()) > len(labels.unique()):
        return slice(limit)
    return _stratified_order(labels, 0, every_class=True)[:limit].sort().values
