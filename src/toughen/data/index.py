"""The splits, labels and class names of a source, known before any image is decoded."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.imageset import class_key
from toughen.data.readers.arrays import checked_labels
from toughen.data.readers.missing_labels import label_text, missing_label_error, missing_labels
from toughen.data.store import ImageStore
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")

_SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def split_named(name: str) -> str | None:
    """Return "train", "val" or "test" for a name such as Training, seg_test or val-00001, or else None."""
    words = re.findall("[a-z]+", name.lower())
    splits = {_SPLIT_WORDS[word] for word in words if word in _SPLIT_WORDS}
    return splits.pop() if len(splits) == 1 else None


def split_of_file(path: str) -> str | None:
    """Return the split that a file, or else its folder, is named after. The path has forward slashes."""
    file = PurePosixPath(path)
    return split_named(file.stem) or split_named(file.parent.name)


def spaced_words(name: str) -> str:
    """Return a name such as trainLabels or Xtrain with a space between its words."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=^[xy])(?=train|test|val))", " ", name)


class LabelledImages(NamedTuple):
    """One split as a reader finds it, before its classes are numbered."""

    images: ImageStore | Tensor
    labels: Sequence[Any] | NDArray[Any] | Tensor  # all names, or all numbers


def with_checked_labels(
    splits: Mapping[str, LabelledImages], known_classes: Collection[str], locate: Callable[[str, int], str]
) -> dict[str, LabelledImages]:
    """Refuse labels that stand for no label, and turn negative numbers that are classes into names.

    Args:
        splits: The splits that a reader found, each with a list or a vector of labels.
        known_classes: Names that are classes whatever they look like.
        locate: Returns the place of a split's row, to start a sentence with.
    """
    distinct: set[Any] = set()
    for split in splits.values():
        distinct.update(np.unique(split.labels).tolist() if isinstance(split.labels, np.ndarray) else split.labels)
    missing = missing_labels(distinct, known_classes)
    if missing:
        for name, split in splits.items():
            for row, label in enumerate(split.labels):
                if label_text(label) in missing:
                    raise missing_label_error(locate(name, row), label)
    if not any(isinstance(label, int | float) and label < 0 and label % 1 == 0 for label in distinct):
        return dict(splits)
    return {name: split._replace(labels=list(map(label_text, split.labels))) for name, split in splits.items()}


@dataclass
class SplitIndex:
    """One split: where its images are, and their class numbers."""

    images: ImageStore | Tensor
    labels: Tensor
    class_names: tuple[str, ...] | None

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, row: int) -> str:
        """Return the name of an image within the source: its file, or its row."""
        if isinstance(self.images, ImageStore):
            return self.images.name(row)
        return f"row {row}"


@dataclass
class DataSource:
    """A data set that has been indexed but not yet decoded."""

    splits: dict[str, SplitIndex]  # a source without splits has only "train"
    published: bool = False  # a benchmark, whose splits are used exactly as they are
    in_memory: bool = False  # arrays or a Dataset, of which nothing is held out
    path: Path | None = None  # the file or folder that it was read from
    mirrorable: bool = False  # a benchmark whose images keep their class in a mirror
    commit: str | None = None  # of a set on the Hub

    @property
    def lacks_test_split(self) -> bool:
        """Whether these are files without a test split, so that training holds some of them out."""
        return "test" not in self.splits and not self.in_memory

    @property
    def is_named_as_test(self) -> bool:
        """Whether the name of the file or folder says that it holds test or validation images."""
        return self.path is not None and split_named(self.path.name) in ("val", "test")

    @classmethod
    def from_splits(
        cls,
        location: Path | str,
        splits: Mapping[str, LabelledImages],
        class_names: Sequence[str] = (),
        published: bool = False,
    ) -> DataSource:
        """Check a reader's splits, and number the classes of all of them alike.

        Args:
            location: The path or the name of the data, for messages.
            splits: Any of "train", "val" and "test". Without "test", "val" takes its place.
            class_names: The names that the data lists, if any. Numeric labels point into them.
            published: Whether this is a benchmark.
        """
        splits = {name: splits[name] for name in ("train", "val", "test") if name in splits}
        for name, split in splits.items():
            if len(split.labels) == 0:
                raise ToughenError(f"The {name} split of {location} is empty; it needs at least one image.")
        if len(set(class_names)) < len(class_names):
            raise ToughenError(f"{location} gives two classes the same name; make the names distinct.")

        labels, all_names = _number_labels(location, splits, class_names)
        _require_classes_in_train(location, labels, all_names)
        indexes = {name: SplitIndex(split.images, labels[name], all_names) for name, split in splits.items()}
        if "test" not in indexes and "val" in indexes:
            indexes["test"] = indexes.pop("val")
        return cls(indexes, published, path=location if isinstance(location, Path) else None)


def _number_labels(
    location: Path | str, splits: Mapping[str, LabelledImages], listed_names: Sequence[str]
) -> tuple[dict[str, Tensor], tuple[str, ...] | None]:
    """Return the class numbers of each split, and the class names if there are any."""
    has_names = [isinstance(split.labels[0], str) for split in splits.values()]
    labels = {}
    if not any(has_names):
        listed = tuple(listed_names) or None
        for name, split in splits.items():
            labels[name] = checked_labels(torch.as_tensor(split.labels), listed)
        return labels, listed
    if not all(has_names):
        raise ToughenError(f"{location} has names as labels in one split and numbers in another; use one kind.")
    class_names, numbers = _number_classes([split.labels for split in splits.values()], listed_names)
    for name, split in splits.items():
        labels[name] = torch.tensor([numbers[label] for label in split.labels])
    return labels, class_names


def _number_classes(
    label_lists: Iterable[Iterable[Any]], listed_names: Sequence[str]
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return the class names, and the class number of each spelling.

    A class that is not listed is named by its commonest spelling in the first split that has it.
    """
    name_by_key = {class_key(name): name for name in listed_names}
    name_by_spelling = {name: name for name in listed_names}
    for labels in label_lists:
        for spelling, _ in Counter(labels).most_common():
            if spelling in name_by_spelling:
                continue
            text = unicodedata.normalize("NFC", str(spelling).strip())
            text = text.encode(errors="backslashreplace").decode()  # a file's name need not be valid UTF-8
            name = name_by_key.setdefault(class_key(text), text)
            name_by_spelling[spelling] = name
            if name != text:
                log.warning("%r and %r are taken as one class.", name, text)

    unlisted_names = sorted(set(name_by_spelling.values()) - set(listed_names))
    if all(name.isdecimal() for name in unlisted_names):
        unlisted_names.sort(key=Decimal)
    class_names = (*listed_names, *unlisted_names)
    number_by_name = {name: number for number, name in enumerate(class_names)}
    return class_names, {spelling: number_by_name[name] for spelling, name in name_by_spelling.items()}


def _require_classes_in_train(
    location: Path | str, labels: Mapping[str, Tensor], class_names: tuple[str, ...] | None
) -> None:
    if "train" not in labels:
        return
    for split in sorted(labels.keys() - {"train"}):
        unknown = labels[split][~torch.isin(labels[split], labels["train"])]
        if len(unknown) > 0:
            label = int(unknown[0])
            name = class_names[label] if class_names else label
            raise ToughenError(
                f"The class {name!r} is in the {split} split of {location} but not "
                "in its train split; add training images of it, or remove it."
            )
