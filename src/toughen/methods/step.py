"""What the parts of a method ask of an update, and what they see of it."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from toughen.data import CropAndFlip
from toughen.engine import TrainingForward
from toughen.models import Output
from toughen.utils.mps import widened
from toughen.utils.random import seeded

type Totals = dict[str, tuple[float, int]]  # by name: a sum over images, and their count


class LazyMeans(Mapping[str, float]):
    """Means by name, from sums and counts. The host waits for a GPU only when a value is read."""

    def __init__(self, totals: Mapping[str, tuple[Tensor | float, int]]) -> None:
        self._totals = totals

    def __getitem__(self, name: str) -> float:
        total, count = self._totals[name]
        return float(total) / count

    def __contains__(self, name: object) -> bool:
        return name in self._totals

    def __iter__(self) -> Iterator[str]:
        return iter(self._totals)

    def __len__(self) -> int:
        return len(self._totals)

    def __repr__(self) -> str:
        return repr(dict(self))


class Meter:
    """Running means over an epoch. They stay on the device until they are read, so logging never waits."""

    def __init__(self, totals: Iterable[Totals] = ()) -> None:
        """Start from the sum of other meters' `totals`, such as those of every rank."""
        self._sums: dict[str, Tensor | float] = {}
        self._counts: dict[str, int] = {}
        self._latest: dict[str, tuple[Tensor | float, int]] = {}
        for meter_totals in totals:
            for name, (total, count) in meter_totals.items():
                self._accumulate(name, total, count)

    def add(self, name: str, mean: Tensor | float, count: int) -> None:
        """Record the `mean` of `count` images under `name`."""
        if isinstance(mean, Tensor):
            mean = widened(mean.detach())
        total = mean * count  # a new tensor, which no replay of a CUDA graph overwrites
        self._accumulate(name, total, count)
        self._latest[name] = (total, count)

    def take_latest(self, **more: float) -> LazyMeans:
        """Return the last mean of each name that has been recorded since the previous call, and `more`."""
        latest, self._latest = self._latest, {}
        return LazyMeans(latest | {name: (value, 1) for name, value in more.items()})

    def _accumulate(self, name: str, total: Tensor | float, count: int) -> None:
        self._sums[name] = self._sums.get(name, 0) + total  # never in place, as copies share the tensors
        self._counts[name] = self._counts.get(name, 0) + count

    def copy(self) -> Meter:
        """Return an independent meter with the same totals, without waiting for the device."""
        meter = Meter()
        meter._sums = dict(self._sums)
        meter._counts = dict(self._counts)
        return meter

    def restore(self, copy: Meter) -> None:
        """Forget what has been recorded since `copy` was made."""
        self._sums = dict(copy._sums)
        self._counts = dict(copy._counts)

    def totals(self) -> Totals:
        """Return each name's sum and count, as plain numbers."""
        return {name: (float(total), self._counts[name]) for name, total in self._sums.items()}

    def means(self) -> dict[str, float]:
        """Return each name's mean over the images so far."""
        return {name: total / count for name, (total, count) in self.totals().items()}


@dataclass(frozen=True)
class Needs:
    """What a part requires of the trainer. A method gets the most that any of its parts asks for.

    Attributes:
        adversarial_images: The part has no meaning without an attack.
        clean_gradient: The part learns through the clean pass. If none does, that pass keeps no graph.
        clean_statistics: The clean pass updates BatchNorm's running statistics too.
        joined: Clean and adversarial images go through the model as one batch.
        validation: Images must be held out, for `EpochEnd.accuracy`.
        views: The number of augmentations of each image. They lie in neighbouring rows.
        features: The layer whose output the part reads: a submodule's name, or `LAST_FEATURES`.
        higher_order: The part differentiates a pass more than once, or to a higher order, which the fastest
            path does not allow. If it is not given, it is true for a user's part and false for a built-in one.
    """

    adversarial_images: bool = False
    clean_gradient: bool = True
    clean_statistics: bool = False
    joined: bool = False
    validation: bool = False
    views: int = 1
    features: str = ""
    higher_order: bool | None = None


@dataclass
class Batch:
    """The images of one update. Under torchrun, they are this rank's share.

    Attributes:
        index: Each image's position in the training set. One may occur several times.
        view: The random crop and mirror that each image was given.
        clean: The augmented images, NCHW in [0, 1].
        y: Their labels.
        progress: The share of the run that is done, from 0 to 1.
        meter: Collects what is logged.
        views: The number of neighbouring rows that show the same image.
        soft_labels: A row of probabilities for each image, if an `Attacker` was given those. `y` is their argmax.
    """

    index: Tensor
    view: CropAndFlip
    clean: Tensor
    y: Tensor
    progress: float
    meter: Meter
    views: int = 1
    soft_labels: Tensor | None = None

    def log(self, name: str, value: Tensor | float) -> None:
        """Record a figure, whose mean over the epoch goes to metrics.jsonl.

        Args:
            name: Its key in that file.
            value: Its mean over this batch.
        """
        self.meter.add(name, value, len(self.y))


@dataclass
class Step:
    """The clean and adversarial passes of one update. Each runs once, and only if a part asks for it.

    Both are in train mode and one precision, or a discriminator would learn that difference.

    Attributes:
        batch: The clean images and their labels.
        adversarial_images: What the adversary made of them.
        run: The model's forward pass.
        needs: The needs of the whole method.
        key: Seeds dropout, so that one pass more or less does not change another.
        tracks: Whether any pass may update BatchNorm's running statistics.
        margins: With `balance`, an amount for each class that is taken from its logit in both passes. So every
            objective asks that much more of the class.
    """

    batch: Batch
    adversarial_images: Tensor
    run: TrainingForward
    needs: Needs
    key: tuple[object, ...]
    tracks: bool = True
    margins: Tensor | None = None

    @cached_property
    def clean(self) -> Output:
        """Return the model's logits and features on the clean images."""
        if self.needs.joined:
            return self._joined_outputs[0]
        with torch.set_grad_enabled(self.needs.clean_gradient):
            return self.model_pass(self.batch.clean, "clean", self.needs.clean_statistics)

    @cached_property
    def adversarial(self) -> Output:
        """Return the model's logits and features on the adversarial images."""
        if self.needs.joined:
            return self._joined_outputs[1]
        if self.needs.clean_statistics:
            _ = self.clean  # the running statistics must not depend on which part asks first
        with torch.enable_grad():
            return self.model_pass(self.adversarial_images, "adversarial")

    @property
    def predicted(self) -> Tensor:
        """Return the class that the model itself gives each adversarial image."""
        logits = self.adversarial.logits.detach()
        if self.margins is not None:
            logits = logits + self.margins
        return logits.argmax(1)

    @property
    def features(self) -> tuple[Tensor, Tensor]:
        """Return the clean and the adversarial features, for a part that needs features."""
        clean = self.clean.features
        adversarial = self.adversarial.features
        assert clean is not None, "declare Needs(features=...)"
        assert adversarial is not None
        return clean, adversarial

    def forward(self, network: TrainingForward, images: Tensor, name: str, track_statistics: bool = True) -> Output:
        """Return the output of a network in train mode.

        Args:
            network: The model's `run`, or what `Context.tune` returned.
            images: Its input.
            name: Gives this pass its own random stream for dropout.
            track_statistics: Whether this pass updates BatchNorm's running statistics.
        """
        with seeded(images.device, *self.key, name):
            return network(images, track_statistics=self.tracks and track_statistics)

    def model_pass(self, images: Tensor, name: str, track_statistics: bool = True) -> Output:
        """Return the model's output on other images of this batch. The arguments are those of `forward`."""
        output = self.forward(self.run, images, name, track_statistics)
        if self.margins is None:
            return output
        return Output(output.logits - self.margins, output.features)

    @cached_property
    def _joined_outputs(self) -> tuple[Output, Output]:
        """Return the clean and the adversarial output of one pass over both batches."""
        with torch.enable_grad():
            images = torch.cat([self.batch.clean, self.adversarial_images])
            logits, features = self.model_pass(images, "both")
            clean_logits, adversarial_logits = logits.chunk(2)
            if features is None:
                return Output(clean_logits, None), Output(adversarial_logits, None)
            clean_features, adversarial_features = features.chunk(2)
            return Output(clean_logits, clean_features), Output(adversarial_logits, adversarial_features)
