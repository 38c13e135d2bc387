"""Choose some rows of a split from their labels alone."""

import math

import numpy as np
import torch
from torch import Tensor

from toughen.utils.random import generator

# A split is grouped by class if its label changes less often than this, relative to a shuffled one.
_GROUPED_CHANGE_RATIO = 0.6
# A class comes late if shuffling would do that to some class less often than this ...
_LATE_CLASS_CHANCE = 1e-3
# ... or if it is absent from this share of the split, which also catches a class of one image.
_LATE_CLASS_POSITION = 0.9
# Class proportions are wrong if they are off both beyond chance and by enough to matter (Cohen's w).
_CHI_SQUARE_DEVIATIONS = 6
_SMALLEST_EFFECT_SIZE = 0.1


def ranks_in_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each image, how many of its class come before it and how many the class has."""
    _, classes, class_sizes = labels.unique(return_inverse=True, return_counts=True)
    class_starts = class_sizes.cumsum(0) - class_sizes
    sorted_positions = classes.argsort(stable=True).argsort()
    return sorted_positions - class_starts[classes], class_sizes[classes]


def first_occurrences(*columns: Tensor) -> Tensor:
    """Return the ascending rows at which each combination of the columns' values first occurs."""
    table = torch.stack(columns, 1).numpy()
    order = np.lexsort(table.T)
    is_first = np.ones(len(table), bool)
    is_first[1:] = (table[order[1:]] != table[order[:-1]]).any(1)
    return torch.from_numpy(np.sort(order[is_first]))


def stratified_order(
    labels: Tensor, seed: int, every_class_first: bool = False, eligible: Tensor | None = None
) -> Tensor:
    """Return a shuffle of the rows in which every prefix has the classes in proportion.

    Args:
        labels: The label of each row.
        seed: Seeds the shuffle.
        every_class_first: Whether to start with one row of each class, however rare.
        eligible: A mask of the rows to use. It does not change the order within a class.
    """
    shuffle = torch.randperm(len(labels), generator=generator("cpu", seed, "sample"))
    if eligible is not None:
        shuffle = shuffle[eligible[shuffle]]
    ranks, class_sizes = ranks_in_class(labels.cpu()[shuffle])
    offset = 0 if every_class_first else 0.5
    return shuffle[((ranks + offset) / class_sizes).argsort(stable=True)]


def sample_by_class(labels: Tensor, limit: int | None, eligible: Tensor | None = None) -> Tensor:
    """Return up to `limit` ascending rows: a seeded sample that has every class, in proportion."""
    order = stratified_order(labels, seed=0, every_class_first=True, eligible=eligible)
    return order[:limit].sort().values


def select_limited(labels: Tensor, limit: int | None, eligible: Tensor | None = None) -> Tensor:
    """Return the ascending rows that a limit keeps.

    These are the first rows, as papers take them. If those are plainly not a fair sample of the split,
    they are a seeded sample by class.

    Args:
        labels: The label of each row.
        limit: The most rows to keep, or None for all.
        eligible: A mask of the rows to choose from. By default, all.
    """
    rows = torch.arange(len(labels))
    if eligible is not None:
        rows = rows[eligible]
    if limit is None or limit >= len(rows):
        return rows
    if _first_rows_are_fair(labels.cpu()[rows], limit):
        return rows[:limit]
    return sample_by_class(labels, limit, eligible)


def select_limited_v1(labels: Tensor, limit: int | None) -> Tensor:
    """Return the rows that a limit keeps in split version 1, which notices only a perfect class order."""
    if limit is not None and limit < len(labels) and _is_sorted_by_class(labels):
        return sample_by_class(labels, limit)
    return torch.arange(len(labels))[:limit]


def _first_rows_are_fair(labels: Tensor, count: int) -> bool:
    """Return whether the first `count` rows could pass for a random sample of all."""
    _, classes, class_sizes = labels.unique(return_inverse=True, return_counts=True)
    shares = class_sizes.double() / len(labels)
    if _is_sorted_by_class(classes) or _is_grouped_by_class(classes, shares):
        return False
    return not (_misses_a_late_class(classes, class_sizes, count) or _has_wrong_shares(classes[:count], shares))


def _is_sorted_by_class(labels: Tensor) -> bool:
    return len(labels.unique_consecutive()) == len(labels.unique())


def _is_grouped_by_class(classes: Tensor, shares: Tensor) -> bool:
    """Return whether neighbours share a class far more often than in a shuffled split."""
    changes = len(classes.unique_consecutive()) - 1
    changes_if_shuffled = len(classes) * (1 - float(shares.square().sum()))
    return changes < _GROUPED_CHANGE_RATIO * changes_if_shuffled


def _misses_a_late_class(classes: Tensor, class_sizes: Tensor, count: int) -> bool:
    """Return whether a class that the first `count` rows lack begins too late for that to be chance."""
    total = len(classes)
    first_rows = torch.full_like(class_sizes, total).scatter_reduce(0, classes, torch.arange(total), "amin")
    positions = first_rows.double() / total
    chances = (1 - positions) ** class_sizes
    is_late = (len(class_sizes) * chances < _LATE_CLASS_CHANCE) | (positions >= _LATE_CLASS_POSITION)
    return bool((is_late & (first_rows >= count)).any())


def _has_wrong_shares(sample: Tensor, shares: Tensor) -> bool:
    """Return whether the sample's class counts fail Pearson's chi-square test by a wide margin."""
    size = len(sample)
    classes = len(shares)
    expected = size * shares
    chi_square = float(((sample.bincount(minlength=classes) - expected).square() / expected).sum())
    # The exact mean and variance under random draws, which hold even for less than one image a class.
    mean = classes - 1
    variance = 2 * mean + (float(shares.reciprocal().sum()) - classes**2 - 2 * classes + 2) / size
    is_beyond_chance = chi_square > mean + _CHI_SQUARE_DEVIATIONS * math.sqrt(max(variance, 1))
    return is_beyond_chance and math.sqrt(chi_square / size) > _SMALLEST_EFFECT_SIZE
