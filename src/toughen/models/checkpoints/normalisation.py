"""The mean and deviation that a checkpoint stores with its weights."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import Tensor

from toughen.models.checkpoints.checkpoint import MOST_CHANNELS

_STATISTIC = re.compile(r"(?:^|[._])(?<!running_)(?:(?P<mean>mean|mu)|std|sigma)s?$")
_OWNER = re.compile(r"normali[sz]|preprocess|transform", re.IGNORECASE)


class Normalisation(NamedTuple):
    """A stored mean and deviation, in pixel units of [0, 1]."""

    mean: list[float]
    std: list[float]
    names: list[str]  # of the tensors that hold them


def is_statistic(name: str, tensor: object) -> bool:
    """Return whether a tensor's name and size are those of the channels' means or deviations."""
    return isinstance(tensor, Tensor) and _STATISTIC.search(name) is not None and tensor.numel() <= MOST_CHANNELS


def is_about_pixels(container: str) -> bool:
    """Return whether a mean in this dict, which holds no weights, is of the images and not of a score, say."""
    return container == "" or _OWNER.search(container) is not None


def find_normalisation(tensors: Mapping[str, Tensor], names: Iterable[str]) -> Normalisation | None:
    """Return the normalisation among the tensors with these names, or None unless there is just one."""
    means: dict[str, tuple[float, ...]] = {}
    stds: dict[str, tuple[float, ...]] = {}
    for name in names:
        match = _STATISTIC.search(name)
        if match is not None and is_statistic(name, tensors[name]):
            values = means if match["mean"] else stds
            values[name] = tuple(tensors[name].float().flatten().tolist())
    if len(set(means.values())) != 1 or len(set(stds.values())) != 1:
        return None
    mean = next(iter(means.values()))
    std = next(iter(stds.values()))
    scale = 255 if max(mean + std) > 1 else 1  # such a model was given 8-bit values
    return Normalisation([value / scale for value in mean], [value / scale for value in std], [*means, *stds])
