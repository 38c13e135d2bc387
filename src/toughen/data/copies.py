"""Group the images that are copies or near copies of each other.

Being close is not enough: all X-rays are close, and so are all photos of one machine part. Near copies are few, and
much closer to each other than to any other image.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from toughen.data.imageset import ImageSet
from toughen.data.neighbours import Rows, is_within, nearest_neighbours
from toughen.data.signatures import (
    SIGNATURE_BYTES,
    Hues,
    Signatures,
    colour_thumbnails,
    colours_differ,
    grey_thumbnails,
    has_signatures,
    hues_differ,
    hues_of,
    signatures_of,
)

# Distances between signatures. At 16 pixels, 95% of photos move less than 22 as a JPEG of quality 75, and less than
# 65 at half the size. Half of CIFAR-10's images have no other within 170.
_COPY_DISTANCE = 72
_ROUNDING_DISTANCE = 2
_GAP = 2  # other images must be this many times as far away
_HORIZON = _GAP * _COPY_DISTANCE + _ROUNDING_DISTANCE

# More images than this, or than half of a class, are alike by nature.
_MOST_NEAR_COPIES = 32
_ALWAYS_PLAUSIBLE_COPIES = 4

# Compression and resizing change an image all over, and keep its brightness. A defect is one peak.
_PEAK_OVER_TYPICAL_DIFFERENCE = 4
_HARMLESS_GREY_LEVELS = 4
_COMPARED_SIDES = (8, 64)
_PAIRS_AT_ONCE = 64
_TOLERATED_FALSE_MATCHES = 0.02

BALL_BYTES = SIGNATURE_BYTES + 2  # a signature, a hue and a radius


@dataclass(frozen=True)
class Copies:
    """What `find_copies` has found.

    Attributes:
        image_sets: The sets, now with their `groups` and `balls`. A group's number is its least identity.
        conflicts: (k, 2) rows that show one picture under two labels. Rows count through all the sets.
    """

    image_sets: list[ImageSet]
    conflicts: Tensor


def find_copies(image_sets: Sequence[ImageSet]) -> Copies:
    """Find the copies within and between sets of one format. The images' order makes no difference."""
    hashes = torch.cat([images.hashes() for images in image_sets]).numpy()
    labels = torch.cat([images.labels.cpu() for images in image_sets]).numpy()
    identities = hashes[:, 0]

    # Equal images are searched once, in the order of their hashes.
    order = np.lexsort((labels, hashes[:, 1]))
    _, firsts, positions = np.unique(hashes[order, 1], return_index=True, return_inverse=True)
    distinct = order[firsts]
    node_of_row = positions[order.argsort()]
    equal_pairs = np.stack([distinct[node_of_row], np.arange(len(labels))], 1)

    balls = np.zeros((len(distinct), BALL_BYTES), np.uint8)
    near_pairs = np.zeros((0, 2), np.int64)
    if has_signatures(image_sets[0]):
        signatures = np.concatenate([signatures_of(images) for images in image_sets])[distinct]
        hues = np.concatenate([hues_of(images) for images in image_sets])[distinct]
        near_pairs, radii = _find_near_pairs(image_sets, distinct, signatures, hues, labels[distinct])
        balls = np.column_stack([signatures, hues, radii])

    # Near copies under two labels may be meant, as with and without a defect, so their pixels are compared.
    near_conflicts = _with_two_labels(near_pairs, labels)
    near_conflicts = near_conflicts[_show_one_picture(image_sets, near_conflicts)]
    conflicts = np.concatenate([_with_two_labels(equal_pairs, labels), near_conflicts])
    groups = _least_connected(identities, np.concatenate([equal_pairs, near_pairs]))

    sizes = [len(images) for images in image_sets]
    set_groups = torch.from_numpy(groups).split(sizes)
    set_balls = torch.from_numpy(balls[node_of_row]).split(sizes)
    grouped = [
        replace(images, groups=set_groups[number], balls=set_balls[number])
        for number, images in enumerate(image_sets)
    ]
    return Copies(grouped, torch.from_numpy(conflicts))


def is_near_copy(images: ImageSet, balls: Tensor) -> Tensor:
    """Return whether each image is a near copy of one of those that `balls` stand for."""
    if len(balls) == 0 or not has_signatures(images):
        return torch.zeros(len(images), dtype=torch.bool)
    centres = balls[:, :SIGNATURE_BYTES].numpy()
    centre_hues, radii = balls[:, SIGNATURE_BYTES:].numpy().T
    signatures = signatures_of(images)
    is_copy = is_within(signatures, centres, radii)

    # The few that match in grey are searched again, among the images whose hue fits.
    matches = np.flatnonzero(is_copy)
    hues = hues_of(images[torch.from_numpy(matches)])
    for hue in np.unique(hues):
        rows = matches[hues == hue]
        fits = ~hues_differ(centre_hues, np.full_like(centre_hues, hue))
        if not fits.all():
            is_copy[rows] = is_within(signatures[rows], centres[fits], radii[fits])
    return torch.from_numpy(is_copy)


def _find_near_pairs(
    image_sets: Sequence[ImageSet], rows: Rows, signatures: Signatures, hues: Hues, labels: NDArray[np.int64]
) -> tuple[Rows, NDArray[np.uint8]]:
    """Return the (k, 2) pairs of near copies among the images in `rows`, and the radius of each image's ball."""
    nodes, neighbours, distances = nearest_neighbours(signatures, _MOST_NEAR_COPIES, _HORIZON)
    _, classes, class_sizes = np.unique(labels, return_inverse=True, return_counts=True)
    largest_groups = np.maximum(class_sizes[classes[nodes]] // 2, _ALWAYS_PLAUSIBLE_COPIES)
    counts = _count_before_gap(distances, largest_groups)
    next_distances = distances[np.arange(len(nodes)), counts]

    owners, ranks = np.nonzero(np.arange(_MOST_NEAR_COPIES) < counts[:, None])
    has_other_hue = hues_differ(hues[nodes[owners]], hues[neighbours[owners, ranks]])
    owners = owners[~has_other_hue]
    ranks = ranks[~has_other_hue]
    pairs = rows[np.stack([nodes[owners], neighbours[owners, ranks]], 1)]

    # Among images that are all alike, a signature is too coarse to decide alone.
    is_crowded = np.isfinite(next_distances)
    is_checked = is_crowded[owners]
    is_copy = np.ones(len(pairs), bool)
    is_copy[is_checked] = _show_one_picture(image_sets, pairs[is_checked])

    near_radii = ((next_distances - _ROUNDING_DISTANCE) / _GAP).clip(0, _COPY_DISTANCE)
    if len(np.unique(owners[~is_copy])) > _TOLERATED_FALSE_MATCHES * is_crowded.sum():
        # Signatures mislead in this set, and a ball is used without the pixels.
        is_copy[~is_checked] = _show_one_picture(image_sets, pairs[~is_checked])
        near_radii[is_crowded] = 0
    is_copy[is_copy] = ~_differ_in_colour(image_sets, pairs[is_copy])
    near_radii[owners[~is_copy]] = 0
    radii = np.full(len(rows), _COPY_DISTANCE, np.uint8)
    radii[nodes] = near_radii
    return pairs[is_copy], radii


def _count_before_gap(distances: NDArray[np.float32], largest_groups: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return how many of each image's nearest neighbours are close, and far closer than all the rest."""
    counts = np.zeros(len(distances), np.int64)
    for count in range(1, distances.shape[1]):
        last = distances[:, count - 1]
        has_gap = distances[:, count] >= _GAP * last + _ROUNDING_DISTANCE
        counts[has_gap & (last <= _COPY_DISTANCE) & (count < largest_groups)] = count
    return counts


def _with_two_labels(pairs: Rows, labels: NDArray[np.int64]) -> Rows:
    return pairs[np.not_equal(labels[pairs[:, 0]], labels[pairs[:, 1]])]


def _show_one_picture(image_sets: Sequence[ImageSet], pairs: Rows) -> NDArray[np.bool_]:
    """Return whether the pixels of each pair differ only as compression or resizing would make them."""
    side = int(np.clip(min(image_sets[0].shape[1:]) // 2, *_COMPARED_SIDES))
    shrink = partial(grey_thumbnails, side=side)
    answers = [np.zeros(0, bool)]
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        first, second = pairs[start : start + _PAIRS_AT_ONCE].T
        difference = _thumbnails(image_sets, first, shrink) - _thumbnails(image_sets, second, shrink)
        typical = np.sqrt(np.square(difference).mean((1, 2)))
        peak = np.abs(difference).max((1, 2))
        is_spread = peak <= _HARMLESS_GREY_LEVELS + _PEAK_OVER_TYPICAL_DIFFERENCE * typical
        answers.append(is_spread & (np.abs(difference.mean((1, 2))) <= _HARMLESS_GREY_LEVELS))
    return np.concatenate(answers)


def _differ_in_colour(image_sets: Sequence[ImageSet], pairs: Rows) -> NDArray[np.bool_]:
    """Return whether the colours of each pair clearly differ in some place, which one hue cannot show."""
    answers = [np.zeros(0, bool)]
    for start in range(0, len(pairs), _PAIRS_AT_ONCE):
        first, second = pairs[start : start + _PAIRS_AT_ONCE].T
        colours = [_thumbnails(image_sets, rows, colour_thumbnails) for rows in (first, second)]
        answers.append(colours_differ(*colours))
    return np.concatenate(answers)


def _thumbnails(
    image_sets: Sequence[ImageSet], rows: Rows, shrink: Callable[[Tensor], NDArray[Any]]
) -> NDArray[Any]:
    """Return the thumbnails that `shrink` makes of rows that count through all the sets."""
    parts = []
    positions = []
    start = 0
    for images in image_sets:
        is_here = (start <= rows) & (rows < start + len(images))
        parts.append(shrink(images[torch.from_numpy(rows[is_here] - start)].images))
        positions.append(np.flatnonzero(is_here))
        start += len(images)
    return np.concatenate(parts)[np.concatenate(positions).argsort()]


def _least_connected(values: NDArray[np.int64], pairs: Rows) -> NDArray[np.int64]:
    """Return, for each row, the least value among the rows that a chain of pairs joins it to."""
    least = values.copy()
    first, second = pairs.T
    while (least[first] != least[second]).any():
        np.minimum.at(least, first, least[second])
        np.minimum.at(least, second, least[first])
    return least
