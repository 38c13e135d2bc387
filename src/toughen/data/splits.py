"""Divide a source into training, validation and test images, so that no image has two roles."""

import hashlib
import logging
from dataclasses import dataclass, field, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from toughen.data.blank import require_visible
from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet
from toughen.data.index import DataSource, SplitIndex
from toughen.data.levels import LEGACY_LEVELS
from toughen.data.materialize import Sizing, load_rows
from toughen.data.sampling import ranks_in_class, sample_by_class, select_limited, select_limited_v1
from toughen.utils.errors import ToughenError
from toughen.utils.random import derive_seed
from toughen.utils.settings import Number, Settings

log = logging.getLogger("toughen")

# Raise this whenever the same settings would select other images: a stored run resumes under its own version.
SPLIT_VERSION = 2

_MAX_HELD_OUT_IMAGES = 10_000
_MAX_RECORDED_EXTRA_IMAGES = 1_000_000  # each takes 16 bytes in the run


@dataclass
class SplitRecord:
    """What a run remembers of its images.

    Attributes:
        seen: The identities of the images that trained the model or chose its checkpoint.
        held_out: The identity of each test image by its name, if the source had no test split.
    """

    seen: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))
    held_out: dict[str, int] = field(default_factory=dict)


@dataclass
class Splits:
    """The images of one training run."""

    train: ImageSet
    validation: ImageSet | None  # if the source has one besides its test split
    test: ImageSet | None  # arrays have none
    extra: ImageSet | None
    image_format: ImageFormat
    image_size: int | None  # if the images were resized
    record: SplitRecord

    def fingerprint(self) -> str:
        """Return a hash that changes with any image that training depends on."""
        image_sets = (self.train, self.validation, self.extra)
        fingerprints = [images.fingerprint() if images else None for images in image_sets]
        held_out = sorted(self.record.held_out.values())
        return hashlib.sha256(repr((fingerprints, held_out)).encode()).hexdigest()


class HoldOutSettings(Settings):
    """How to make a test split for a source that has none."""

    share: Annotated[Number, Field(ge=0, lt=1)] = 0.2
    seed: int = 0  # not the run's, so that runs with different seeds are tested alike

    def choose(self, images: ImageSet, seen: Tensor) -> Tensor:
        """Return the ascending positions of the images to hold out.

        Each class gives its share and keeps at least one image. Copies count once, and `seen` images are never
        chosen. The draw follows from the pixels, so it is the same whatever the files' names, format or order.
        """
        identities = images.identities()
        draws = torch.tensor([derive_seed(self.seed, identity) for identity in identities.tolist()])
        order = draws.argsort(stable=True)

        # Copies have the same draw, so they are now neighbours.
        is_first_copy = torch.ones(len(order), dtype=torch.bool)
        is_first_copy[1:] = identities[order[1:]] != identities[order[:-1]]
        order = order[is_first_copy]

        is_seen = torch.isin(identities, seen)
        order = order[is_seen[order].argsort(stable=True)]  # unseen images first
        ranks, class_sizes = ranks_in_class(images.labels.cpu()[order])
        share = min(self.share, _MAX_HELD_OUT_IMAGES / len(order))
        quotas = (share * class_sizes).round().clamp(min=1).minimum(class_sizes - 1)
        return order[(ranks < quotas) & ~is_seen[order]].sort().values


def open_training(
    source: DataSource,
    sizing: Sizing,
    holdout: HoldOutSettings,
    limit: int | None = None,
    extra: DataSource | None = None,
    earlier: SplitRecord | None = None,
    progress: bool = False,
    split_version: int = SPLIT_VERSION,
) -> Splits:
    """Load the images of a training run.

    Args:
        source: The data.
        sizing: How to choose the images' size and channels.
        holdout: How to make a test split, if the source's files have none.
        limit: The most images to take from each split.
        extra: A source of extra training images.
        earlier: The record of the run that training starts from. What that has seen is never held out.
        progress: Whether to show a progress bar while decoding.
        split_version: The version of the rules that apply `limit`. A stored run passes its own.
    """
    if "train" not in source.splits:
        raise ToughenError("The data has a test split but no train split; add one, or name the split's own folder.")
    train_index = source.splits["train"]
    _require_two_classes(train_index)
    seen_earlier = (earlier or SplitRecord()).seen

    # `select` picks rows of a split. `trim` cuts a selection down again, and must not undo its care for classes.
    select = select_limited_v1 if split_version == 1 else select_limited
    trim = select_limited_v1 if split_version == 1 else sample_by_class

    holds_out = source.lacks_test_split and holdout.share > 0
    rows_needed = round(limit / (1 - holdout.share)) if limit and holds_out else limit
    rows = select(train_index.labels, rows_needed)
    if split_version == 1:
        sizing = sizing._replace(levels=LEGACY_LEVELS)
    other_splits = [split for name, split in source.splits.items() if name != "train"]
    image_format, image_size = sizing.choose(train_index, rows, other_splits)

    def load_split(split: SplitIndex, limit: int | None) -> ImageSet:
        return load_rows(split, select(split.labels, limit), image_format, progress).hashed()

    train = load_rows(train_index, rows, image_format, progress).hashed()
    if split_version > 1:
        require_visible(train)
    validation = None
    if "val" in source.splits:
        validation = load_split(source.splits["val"], limit)

    test = None
    held_out = {}
    if "test" in source.splits:
        # Extra images are checked against the whole test split.
        test = load_split(source.splits["test"], None if extra else limit)
    elif holds_out:
        chosen = holdout.choose(train, seen_earlier)
        chosen = chosen[trim(train.labels.cpu()[chosen], limit)]
        test = train[chosen]
        train = train[~torch.isin(torch.arange(len(train)), chosen)]
        names = [train_index.name(row) for row in rows[chosen].tolist()]
        held_out = dict(zip(names, test.identities().tolist(), strict=True))

    if holds_out or not source.published:
        if validation:
            validation = _without_copies(validation, [test], "validation")
        train = _without_copies(train, [test, validation], "training", keep_every_class=True)
    if limit is not None and len(train) > limit:
        train = train[trim(train.labels.cpu(), limit)]
    train = train.in_fixed_order()

    extra_images = None
    if extra:
        extra_images = load_split(extra.splits.get("train") or extra.splits["test"], limit)
        extra_images = _prepare_extra(extra_images, train, validation, test)

    seen = [seen_earlier, train.identities()]
    if validation:
        seen.append(validation.identities())
    if extra_images and len(extra_images) <= _MAX_RECORDED_EXTRA_IMAGES:
        seen.append(extra_images.identities())
    record = SplitRecord(torch.cat(seen).unique(), held_out)
    return Splits(train, validation or None, test, extra_images, image_format, image_size, record)


def _require_two_classes(split: SplitIndex) -> None:
    labels = split.labels.unique().tolist()
    if len(labels) < 2:
        name = split.class_names[labels[0]] if split.class_names else labels[0]
        raise ToughenError(
            f"All training images have the same label, {name!r}; a classifier needs at least 2 classes, "
            "each with a label or a folder of its own."
        )


def _prepare_extra(
    extra: ImageSet, train: ImageSet, validation: ImageSet | None, test: ImageSet | None
) -> ImageSet:
    """Return the extra images with the training set's labels, and without copies of the data's own images."""
    # The checkpoint is chosen on some of the training images, so their copies must go as well.
    extra = _without_copies(extra.relabelled(train.class_names), [test, validation, train], "extra")
    if not extra:
        raise ToughenError("Every extra image is already in the data; give other images as extra.data.")
    extra.require_labels_below(train.classes)
    return replace(extra, class_names=train.class_names).in_fixed_order()


def _without_copies(
    images: ImageSet, others: list[ImageSet | None], role: str, keep_every_class: bool = False
) -> ImageSet:
    """Return `images` without those that `others` also hold, and log how many there were.

    With `keep_every_class`, a set that would lose a class is returned whole.
    """
    is_copy = torch.zeros(len(images), dtype=torch.bool)
    for other in others:
        if other:
            is_copy |= torch.isin(images.identities(), other.identities())
    if not is_copy.any():
        return images
    kept = images[~is_copy]
    if keep_every_class and len(kept.labels.unique()) < len(images.labels.unique()):
        log.warning("%d %s images are copies of held-out ones, but a class has no others.", is_copy.sum(), role)
        return images
    log.warning("%d %s images are copies of held-out ones, so they are left out.", is_copy.sum(), role)
    return kept
