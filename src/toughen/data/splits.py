"""Divide a source into training, validation and test images, so that no image has two roles."""

import hashlib
from dataclasses import dataclass, replace
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from toughen.data.blank import require_visible
from toughen.data.class_map import ClassMap, match_extra
from toughen.data.copies import find_copies
from toughen.data.decode import ImageFormat
from toughen.data.imageset import ImageSet
from toughen.data.index import DataSource, SplitIndex
from toughen.data.leaks import (
    group_copies,
    has_two_labels,
    is_copy_of,
    leave_out,
    report_untested_classes,
    training_without_copies,
)
from toughen.data.levels import LEGACY_LEVELS
from toughen.data.materialize import Sizing, load_rows
from toughen.data.record import SplitRecord
from toughen.data.sampling import (
    first_occurrences,
    ranks_in_class,
    sample_by_class,
    select_limited,
    select_limited_v1,
)
from toughen.utils.errors import ToughenError
from toughen.utils.random import derive_seed
from toughen.utils.settings import Number, Settings

# Raise this whenever the same settings would select other images: a stored run resumes under its own version.
SPLIT_VERSION = 2

_MAX_HELD_OUT_IMAGES = 10_000
_EXTRA_IMAGES_AT_ONCE = 1_000_000  # bounds the memory that the search for near copies takes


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
    mirrorable: bool = False  # a named set whose images keep their class in a mirror
    commit: str | None = None  # of a set on the Hub

    @property
    def image_sets(self) -> list[ImageSet]:
        """The training images, and then those of the other splits that there are."""
        return [images for images in (self.train, self.validation, self.test, self.extra) if images]

    def relabelled(self, class_map: ClassMap) -> Splits:
        """Return the splits with a model's outputs as their labels."""
        validation, test, extra = (
            class_map.applied_to(images) if images else None for images in (self.validation, self.test, self.extra)
        )
        return replace(self, train=class_map.applied_to(self.train), validation=validation, test=test, extra=extra)

    def fingerprint(self) -> str:
        """Return a hash that changes with any image that training depends on."""
        image_sets = (self.train, self.validation, self.extra)
        fingerprints = [images.fingerprint() if images else None for images in image_sets]
        held_out = sorted(self.record.held_out.values())
        return hashlib.sha256(repr((fingerprints, held_out)).encode()).hexdigest()


class HoldOutSettings(Settings):
    """How to make a test split for a source that has none."""

    share: Annotated[Number, Field(ge=0, lt=1)] = 0.2
    """The share of each class that becomes the test split, if the data has none."""
    seed: int = 0
    """Fixes that split. It is not the run's seed, so that runs with different seeds are tested alike."""

    def choose(self, images: ImageSet, is_barred: Tensor) -> Tensor:
        """Return the ascending positions of the images to hold out.

        Each class gives its share and keeps at least one image. A group of copies counts once, and is never chosen
        if one of it is barred. The draw follows from the pixels, not from the files' names, format or order.
        """
        labels = images.labels.cpu()
        if images.groups is None:  # split version 1 knows exact copies only
            groups = images.identities()
            order = torch.arange(len(images))
        else:
            groups = images.groups
            order = images.fixed_order()
        draws = torch.tensor([derive_seed(self.seed, group) for group in groups.tolist()])
        order = order[draws[order].argsort(stable=True)]
        firsts = order[first_occurrences(groups[order])]

        is_barred = torch.isin(groups, groups[is_barred])
        firsts = firsts[is_barred[firsts].argsort(stable=True)]  # barred groups last
        ranks, class_sizes = ranks_in_class(labels[firsts])
        share = min(self.share, _MAX_HELD_OUT_IMAGES / len(firsts))
        quotas = (share * class_sizes).round().clamp(min=1).minimum(class_sizes - 1)
        chosen = firsts[(ranks < quotas) & ~is_barred[firsts]]

        if images.groups is not None:
            # A photo with and without a defect is one group, and tests both of its classes.
            members = order[torch.isin(groups[order], groups[chosen])]
            chosen = members[first_occurrences(groups[members], labels[members])]
        return chosen.sort().values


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
        split_version: The version of the rules for `limit` and for copies. A stored run passes its own.
    """
    if "train" not in source.splits:
        raise ToughenError("The data has a test split but no train split; add one, or name the split's own folder.")
    train_index = source.splits["train"]
    _require_two_classes(train_index)
    earlier = earlier or SplitRecord()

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
    if "test" in source.splits:
        # Extra images are checked against the whole test split.
        test = load_split(source.splits["test"], None if extra else limit)

    keeps_apart = holds_out or not source.published
    if keeps_apart and split_version > 1:
        train, validation, test = group_copies(train, validation, test, lambda at: train_index.name(int(rows[at])))

    held_out = {}
    if holds_out:
        chosen = holdout.choose(train, _unfit_for_testing(train, earlier))
        report_untested_classes(train, chosen)
        chosen = chosen[trim(train.labels.cpu()[chosen], limit)]
        test = train[chosen]
        train = train[~torch.isin(torch.arange(len(train)), chosen)]
        names = [train_index.name(row) for row in rows[chosen].tolist()]
        held_out = dict(zip(names, test.identities().tolist(), strict=True))

    if keeps_apart:
        if validation:
            validation = leave_out(validation, is_copy_of(validation, [test]), "validation")
        train = training_without_copies(train, [test, validation])
    if limit is not None and len(train) > limit:
        train = train[trim(train.labels.cpu(), limit)]
    train = train.in_fixed_order()

    records = [SplitRecord(held_out=held_out), earlier, SplitRecord.of([train, validation])]
    extra_images = None
    if extra:
        extra_images = load_split(extra.splits.get("train") or extra.splits["test"], limit)
        own = [images for images in (train, validation, test) if images]
        extra_images = _prepare_extra(extra_images, own, split_version)
        records.append(_record_of_extra(extra_images))
    record = SplitRecord.joined(records)
    return Splits(
        train,
        validation or None,
        test,
        extra_images,
        image_format,
        image_size,
        record,
        source.mirrorable,
        source.commit,
    )


def _unfit_for_testing(images: ImageSet, earlier: SplitRecord) -> Tensor:
    """Return a mask of the images that an earlier run has seen, or whose label is in doubt."""
    if images.groups is None:
        return torch.isin(images.identities(), earlier.seen)
    is_seen, is_near_copy = earlier.recognise(images)
    return is_seen | is_near_copy | has_two_labels(images.hashes()[:, 1], images.labels.cpu())


def _require_two_classes(split: SplitIndex) -> None:
    labels = split.labels.unique().tolist()
    if len(labels) < 2:
        name = split.class_names[labels[0]] if split.class_names else labels[0]
        raise ToughenError(
            f"All training images have the same label, {name!r}; a classifier needs at least 2 classes, "
            "each with a label or a folder of its own."
        )


def _prepare_extra(extra: ImageSet, own: list[ImageSet], split_version: int) -> ImageSet:
    """Return the extra images with the training set's labels, and without copies of the data's own images.

    `own` starts with the training set. The checkpoint is chosen on some of that, so its copies must go as well.
    """
    train = own[0]
    extra = match_extra(extra, train.class_names).applied_to(extra)
    if split_version == 1:
        is_copy = is_copy_of(extra, own)
    else:
        if train.balls is None:  # a named set is searched only now
            own = find_copies(own).image_sets
        is_seen, is_near_copy = SplitRecord.of(own).recognise(extra)
        is_copy = is_seen | is_near_copy
    extra = leave_out(extra, is_copy, "extra")
    if not extra:
        raise ToughenError("Every extra image is already in the data; give other images as extra.data.")
    extra.require_labels_below(train.classes)
    return replace(extra, class_names=train.class_names).in_fixed_order()


def _record_of_extra(extra: ImageSet) -> SplitRecord:
    parts = [extra[start : start + _EXTRA_IMAGES_AT_ONCE] for start in range(0, len(extra), _EXTRA_IMAGES_AT_ONCE)]
    return SplitRecord.joined([SplitRecord.of(find_copies([part]).image_sets) for part in parts])
