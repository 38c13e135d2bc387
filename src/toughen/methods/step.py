"""What the parts of a method see of one update."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from toughen.data import CropAndFlip
from toughen.engine import TrainingForward
from toughen.models import Output
from toughen.utils.random import seeded

Totals = dict[str, tuple[float, int]]  # a sum and its count


class Meter:
    """Means over an epoch. They stay on the device until they are read, so logging never waits."""

    def __init__(self, totals: Iterable[Totals] = ()) -> None:
        self._sums: dict[str, Tensor | float] = {}
        self._counts: dict[str, int] = {}
        for name, (total, count) in (item for some in totals for item in some.items()):
            self._add(name, total, count)

    def add(self, name: str, mean: Tensor | float, count: int) -> None:
        self._add(name, (mean.detach().double() if isinstance(mean, Tensor) else mean) * count, count)

    def _add(self, name: str, total: Tensor | float, count: int) -> None:
        self._sums[name] = self._sums.get(name, 0) + total
        self._counts[name] = self._counts.get(name, 0) + count

    def totals(self) -> Totals:
        return {name: (float(total), self._counts[name]) for name, total in self._sums.items()}

    def means(self) -> dict[str, float]:
        return {name: total / count for name, (total, count) in self.totals().items()}


@dataclass(frozen=True)
class Needs:
    adversarial_images: bool = False  # the part has no meaning with `natural`
    clean_gradient: bool = True  # if no part learns from the clean pass, it keeps no graph
    clean_statistics: bool = False  # the clean pass updates BatchNorm's running statistics too
    joined: bool = False  # clean and adversarial images go through the model as one batch
    validation: bool = False  # images must be held out
    views: int = 1  # augmentations of each image, in neighbouring rows
    features: str = ""  # a layer's name, or `LAST_FEATURES`


@dataclass
class Batch:
    index: Tensor  # of each image in the training set
    view: CropAndFlip
    clean: Tensor
    y: Tensor
    progress: float  # the share of the run that is done
    meter: Meter
    views: int = 1

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a mean over this batch. Its mean over the epoch goes to metrics.jsonl."""
        self.meter.add(name, value, len(self.y))


@dataclass
class Step:
    """The clean and adversarial passes of one update. Each runs once, and only if a part asks for it.

    Both are in train mode and one precision, or a discriminator would learn that difference.
    """

    batch: Batch
    adversarial_images: Tensor
    run: TrainingForward
    needs: Needs
    key: tuple[object, ...]  # seeds dropout, so that one pass more or less does not change another
    tracks: bool = True  # false leaves all running statistics alone

    def through(self, run: TrainingForward, images: Tensor, name: str, tracks: bool = True) -> Output:
        with seeded(images.device, *self.key, name):
            return run(images, track_statistics=self.tracks and tracks)

    @cached_property
    def clean(self) -> Output:
        if self.needs.joined:
            return self._joined[0]
        with torch.set_grad_enabled(self.needs.clean_gradient):
            return self.through(self.run, self.batch.clean, "clean", self.needs.clean_statistics)

    @cached_property
    def adversarial(self) -> Output:
        if self.needs.joined:
            return self._joined[1]
        if self.needs.clean_statistics:
            _ = self.clean  # the running statistics must not depend on which part asks first
        with torch.enable_grad():
            return self.through(self.run, self.adversarial_images, "adversarial")

    @property
    def features(self) -> tuple[Tensor, Tensor]:
        """The clean and the adversarial ones, for a part that needs features."""
        clean, adversarial = self.clean.features, self.adversarial.features
        assert clean is not None, "declare Needs(features=...)"
        assert adversarial is not None
        return clean, adversarial

    @cached_property
    def _joined(self) -> list[Output]:
        with torch.enable_grad():
            logits, features = self.through(
                self.run, torch.cat([self.batch.clean, self.adversarial_images]), "both"
            )
            return list(
                map(Output, logits.chunk(2), [None, None] if features is None else features.chunk(2), strict=True)
            )
