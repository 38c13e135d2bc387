"""What a source holds, known before any image is decoded."""

import logging
import os
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.decode import ImageFormat, Item
from toughen.data.imageset import class_key
from toughen.data.readers.arrays import checked_labels
from toughen.utils.errors import ToughenError
from toughen.utils.random import derive_seed

log = logging.getLogger("toughen")

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "class_name", "category", "target")
_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str | None:
    """ "train", "val" or "test", from a name such as Training, seg_test or val-00001."""
    splits = {_SPLIT_WORDS[word] for word in re.findall("[a-z]+", name.lower()) if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def file_key(path: str | Path) -> int:
    """Changes with the file. The change time also shows a replacement that kept the size and modification time."""
    status = os.stat(path)
    return derive_seed(str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns)


class ImageStore(ABC):
    """The images of one split, on disk."""

    origin: str  # names the split's place in the cache
    form: ImageFormat | None = None  # if all images are known to share one

    @property
    @abstractmethod
    def keys(self) -> NDArray[np.int64]:
        """One for each image, which changes when the image may have."""

    @abstractmethod
    def name(self, row: int) -> str:
        """Within the source."""

    @abstractmethod
    def items(self, rows: NDArray[np.int64]) -> Iterator[tuple[Item, str]]:
        """For ascending rows: each image, and how a message names it."""


class Files(ImageStore):
    def __init__(self, origin: str, folder: Path, names: Sequence[str]) -> None:
        self.origin, self._folder, self._names = origin, str(folder), names

    def _path(self, row: int) -> str:
        return os.path.join(self._folder, self._names[row])

    @cached_property
    def keys(self) -> NDArray[np.int64]:
        try:
            return np.fromiter((file_key(self._path(row)) for row in range(len(self._names))), np.int64)
        except OSError as error:
            raise ToughenError(
                f"The image {error.filename} cannot be read ({error.strerror}); repair or remove it."
            ) from None

    def name(self, row: int) -> str:
        return self._names[row]

    def items(self, rows: NDArray[np.int64]) -> Iterator[tuple[Item, str]]:
        return ((path, path) for path in map(self._path, rows))


class Part(NamedTuple):
    """One split, as a reader finds it."""

    images: ImageStore | Tensor
    labels: Sequence[Any] | NDArray[Any] | Tensor  # all names, or all numbers


@dataclass
class SplitIndex:
    images: ImageStore | Tensor
    labels: Tensor
    class_names: tuple[str, ...] | None

    def name(self, row: int) -> str:
        return self.images.name(row) if isinstance(self.images, ImageStore) else f"row {row}"


@dataclass
class Source:
    splits: dict[str, SplitIndex]  # "train" is everything, if it stands alone
    published: bool = False  # a benchmark, whose splits are used exactly as they are
    in_memory: bool = False  # arrays or a Dataset, which are taken whole

    @classmethod
    def of(
        cls, title: object, parts: Mapping[str, Part], listed: Sequence[str] = (), published: bool = False
    ) -> Source:
        """Number the classes of all splits alike. Numbers point into `listed`, if there is such a list."""
        parts = {split: parts[split] for split in ("train", "val", "test") if split in parts}
        for split, part in parts.items():
            if len(part.labels) == 0:
                raise ToughenError(f"The {split} split of {title} is empty; it needs at least one image.")
        if len(set(listed)) < len(listed):
            raise ToughenError(f"{title} gives two classes the same name; make the names distinct.")
        if len(named := {isinstance(part.labels[0], str) for part in parts.values()}) > 1:
            raise ToughenError(f"{title} has names as labels in one split and numbers in another; use one kind.")
        names = tuple(listed) or None
        if named.pop():
            names, numbers = _numbering([part.labels for part in parts.values()], listed)
            labels = {split: torch.tensor([numbers[it] for it in part.labels]) for split, part in parts.items()}
        else:
            labels = {split: checked_labels(torch.as_tensor(part.labels), names) for split, part in parts.items()}
        for split in sorted(labels.keys() - {"train"}) if "train" in labels else ():
            for label in labels[split][~torch.isin(labels[split], labels["train"])][:1].tolist():
                raise ToughenError(
                    f"The class {names[label] if names else label!r} is in the {split} split of {title} but not "
                    "in its train split; add training images of it, or remove it."
                )
        splits = {split: SplitIndex(part.images, labels[split], names) for split, part in parts.items()}
        if "test" not in splits and "val" in splits:
            splits["test"] = splits.pop("val")
        return cls(splits, published)


def _numbering(splits: Iterable[Iterable[Any]], listed: Sequence[str]) -> tuple[tuple[str, ...], dict[str, int]]:
    """The class names, and the number for each spelling. The first split's commonest spelling is the name."""
    names = {class_key(name): name for name in listed}
    spellings: dict[str, str] = {name: name for name in listed}
    for labels in splits:
        for spelling, _ in Counter(labels).most_common():
            if spelling not in spellings:
                text = (
                    unicodedata.normalize("NFC", str(spelling).strip()).encode(errors="backslashreplace").decode()
                )
                spellings[spelling] = names.setdefault(class_key(text), text)
                if spellings[spelling] != text:
                    log.warning("%r and %r are taken as one class.", spellings[spelling], text)
    found = sorted(set(spellings.values()) - set(listed))
    if all(name.isdecimal() for name in found):
        found.sort(key=Decimal)
    numbers = {name: number for number, name in enumerate([*listed, *found])}
    return tuple(numbers), {spelling: numbers[name] for spelling, name in spellings.items()}
