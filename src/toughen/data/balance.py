"""Classes of very different sizes: when they count as such, and how to draw from them equally often."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

_UNEVEN_RATIO = 3
_LEAST_UNEVEN_GAP = 10  # images; a small sample of even classes has a high ratio by chance
_MOST_WEIGHT = 100  # or one stray file would fill as much of each batch as a real class
# Chosen on 48 images of one CIFAR-10 class beside 720 of another, where the margin is then 2.1.
_MARGIN_SCALE = 20
_MOST_MARGIN = 3


def class_sizes(labels: Tensor) -> dict[int, int]:
    """Return the number of images for each label that occurs."""
    classes, counts = labels.cpu().unique(return_counts=True)
    return dict(zip(classes.tolist(), counts.tolist(), strict=True))


def is_uneven(sizes: Collection[int]) -> bool:
    """Return whether the classes' sizes are so far apart that plain accuracy hides the rare ones."""
    return _is_rare(min(sizes), max(sizes))


def rare_classes[Key](sizes: Mapping[Key, int]) -> set[Key]:
    """Return the classes that are far smaller than the largest."""
    largest = max(sizes.values())
    return {key for key, size in sizes.items() if _is_rare(size, largest)}


def _is_rare(size: int, largest: int) -> bool:
    return largest >= _UNEVEN_RATIO * size and largest - size >= _LEAST_UNEVEN_GAP


def class_margins(labels: Tensor, outputs: int) -> Tensor:
    """Return the lead in logits that training asks of each class, beyond what it asks of the largest.

    A model memorises the few images of a rare class, and then misses new ones. So, as in LDAM (Cao et al. 2019),
    the margin follows the error of a class's sample: here 1 / sqrt(size), up to the log of the sizes' ratio.
    """
    sizes = class_sizes(labels)
    largest = max(sizes.values())
    margins = [0.0] * outputs
    for label, size in sizes.items():
        margins[label] = min(_MARGIN_SCALE * (size**-0.5 - largest**-0.5), math.log(largest / size), _MOST_MARGIN)
    return torch.tensor(margins)


def balanced_rows(labels: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Return `count` shuffled rows in which each class has the same share.

    This is systematic sampling, so two images of a class are drawn equally often, give or take one.

    Args:
        labels: The label of each row, on the CPU.
        count: How many rows to draw.
        generator: On the CPU.
    """
    shuffle = torch.randperm(len(labels), generator=generator)
    rows = shuffle[labels[shuffle].argsort(stable=True)]
    _, sizes = labels.unique(return_counts=True)
    class_weights = (sizes.max() / sizes.double()).clamp(max=_MOST_WEIGHT)
    ends = class_weights.repeat_interleave(sizes).cumsum(0)
    offset = torch.rand((), generator=generator, dtype=torch.float64)
    points = (torch.arange(count, dtype=torch.float64) + offset) / count * ends[-1]
    drawn = rows[torch.searchsorted(ends, points)]
    return drawn[torch.randperm(count, generator=generator)]
