"""Keep the copies of held-out images out of training, and say what was found."""

import logging
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from toughen.data.copies import find_copies
from toughen.data.imageset import ImageSet
from toughen.data.sampling import first_occurrences
from toughen.utils.errors import ToughenError

log = logging.getLogger("toughen")


def group_copies(
    train: ImageSet, validation: ImageSet | None, test: ImageSet | None, name_of: Callable[[int], str]
) -> tuple[ImageSet, ImageSet | None, ImageSet | None]:
    """Return the splits with their groups of copies marked, and report the copies and any conflicting labels.

    `name_of` names the training image at a position.
    """
    if has_two_labels(train.hashes()[:, 1], train.labels.cpu()).all():
        raise ToughenError(
            f"Every training image, such as {name_of(0)}, is there under two or more labels, so no model can tell "
            "the classes apart; check the labels, and that the images are not blank."
        )
    copies = find_copies([images for images in (train, validation, test) if images])
    if len(copies.conflicts) > 0:
        _report_conflicts(copies.image_sets, copies.conflicts, name_of)

    grouped = iter(copies.image_sets)
    train = next(grouped)
    validation = next(grouped) if validation else None
    test = next(grouped) if test else None
    repeats = len(train) - len(_groups(train).unique())
    if repeats > 0:
        log.warning("%d images are copies or near copies of others; each group stays in one split.", repeats)
    return train, validation, test


def has_two_labels(hashes: Tensor, labels: Tensor) -> Tensor:
    """Return whether each image's hash also occurs with another label."""
    values, label_counts = hashes[first_occurrences(hashes, labels)].unique(return_counts=True)
    return torch.isin(hashes, values[label_counts > 1])


def is_copy_of(images: ImageSet, others: Sequence[ImageSet | None]) -> Tensor:
    """Return whether each image has a copy in `others`. Near copies count if all were grouped together."""
    is_copy = torch.zeros(len(images), dtype=torch.bool)
    for other in filter(None, others):
        if images.groups is None or other.groups is None:
            is_copy |= torch.isin(images.identities(), other.identities())
        else:
            is_copy |= torch.isin(images.groups, other.groups)
    return is_copy


def leave_out(images: ImageSet, is_copy: Tensor, role: str) -> ImageSet:
    """Return the images that are not copies, and log how many were."""
    if not is_copy.any():
        return images
    log.warning(
        "%d %s images are copies or near copies of held-out ones, so they are left out.", is_copy.sum(), role
    )
    return images[~is_copy]


def training_without_copies(train: ImageSet, held_out: Sequence[ImageSet | None]) -> ImageSet:
    """Return the training images without the copies of held-out ones, but for a class that has no others."""
    labels = train.labels.cpu()
    is_copy = is_copy_of(train, held_out)
    is_needed = ~torch.isin(labels, labels[~is_copy])
    if not is_needed.any():
        return leave_out(train, is_copy, "training")

    name = train.class_name(int(labels[is_needed][0]))
    if train.groups is None:
        is_needed = is_copy  # split version 1 then keeps all
    elif _contradicts(train[is_needed], held_out):
        raise ToughenError(
            f"All training images of the class {name!r} are also held out, some under another label; check the "
            "labels, and that the images are not blank."
        )
    log.warning(
        "%d training images are copies or near copies of held-out ones, but stay, as the class %r has no others.",
        is_needed.sum(),
        name,
    )
    return leave_out(train, is_copy & ~is_needed, "training")


def report_untested_classes(images: ImageSet, chosen: Tensor) -> None:
    """Log the classes that have none of the images that were chosen for testing."""
    labels = images.labels.cpu()
    untested = labels[~torch.isin(labels, labels[chosen])].unique()
    if len(untested) > 0:
        log.warning(
            "%d of the classes, such as %r, have too few different, unseen images to hold one out for testing.",
            len(untested),
            images.class_name(int(untested[0])),
        )


def _groups(images: ImageSet) -> Tensor:
    return images.identities() if images.groups is None else images.groups


def _contradicts(images: ImageSet, others: Sequence[ImageSet | None]) -> bool:
    """Return whether one of the images is also in `others` under another label."""
    image_sets = [images, *filter(None, others)]
    hashes = torch.cat([each.hashes()[:, 1] for each in image_sets])
    labels = torch.cat([each.labels.cpu() for each in image_sets])
    return bool(has_two_labels(hashes, labels)[: len(images)].any())


def _report_conflicts(image_sets: Sequence[ImageSet], conflicts: Tensor, name_of: Callable[[int], str]) -> None:
    train = image_sets[0]
    groups = torch.cat([_groups(images) for images in image_sets])
    labels = torch.cat([images.labels.cpu() for images in image_sets])
    first, second = sorted(conflicts[conflicts.amin(1).argmin()].tolist())
    log.warning(
        "%d images are there under two labels, such as %s as %r and %r; check the labels.",
        len(groups[conflicts].unique()),
        name_of(first) if first < len(train) else "a held-out one",
        train.class_name(int(labels[first])),
        train.class_name(int(labels[second])),
    )
