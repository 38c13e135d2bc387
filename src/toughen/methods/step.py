"""What the parts of a method see of one update."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from toughen.data import View
from toughen.engine import Output, UpdatePass
from toughen.randomness import seeded


class Meter:
    """Means over an epoch. They stay on the device until they are read, so logging never waits."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}
        self._counts: dict[str, int] = {}

    def add(self, name: str, mean: Tensor, count: int) -> None:
        self._sums[name] = self._sums.get(name, 0) + mean.detach().double() * count
        self._counts[name] = self._counts.get(name, 0) + count

    def means(self) -> dict[str, float]:
        return {name: float(total) / self._counts[name] for name, total in self._sums.items()}


@dataclass
class Batch:
    index: Tensor  # of each image in the training set
    view: View
    clean: Tensor
    y: Tensor
    progress: float  # the share of the run that is done
    meter: Meter

    def log(self, name: str, value: Tensor) -> None:
        """Record a mean over this batch. Its mean over the epoch goes to metrics.jsonl."""
        self.meter.add(name, value, len(self.y))


@dataclass
class Step:
    """The clean and adversarial passes of one update. Each runs once, and only if a part asks for it."""

    batch: Batch
    adversarial_images: Tensor
    run: UpdatePass
    learns_from_clean: bool
    key: tuple[int, ...]  # seeds dropout, so that one pass more or less does not change another

    @cached_property
    def clean(self) -> Output:
        # Always in train mode, like the adversarial pass, or a discriminator would learn the mode.
        with seeded(self.batch.y.device, *self.key, "clean"), torch.set_grad_enabled(self.learns_from_clean):
            return self.run(self.batch.clean, track_statistics=self.learns_from_clean)

    @cached_property
    def adversarial(self) -> Output:
        if self.learns_from_clean:
            _ = self.clean  # BatchNorm's running statistics must not depend on which part asks first
        with seeded(self.batch.y.device, *self.key, "adversarial"), torch.enable_grad():
            return self.run(self.adversarial_images)
