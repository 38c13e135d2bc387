"""Consistency regularisation between two augmentations of each image."""

import math
from typing import Literal

from torch import Tensor

from toughen.attacks import divergence
from toughen.data import auto_augment, colour_jitter, cutout
from toughen.methods.base import Addon, PartSettings
from toughen.methods.step import Batch, Needs, Step
from toughen.utils.settings import NonNegative, Positive, Share


class CcgSettings(PartSettings):
    weight: NonNegative = 1.0
    """The weight of the consistency loss."""
    temperature: Positive = 0.5
    """The temperature of its softmax."""
    augment: Literal["auto", "autoaugment", "colour", "none"] = "auto"
    """`autoaugment` is CIFAR-10's policy with Cutout, and `colour` is jitter and grey. `auto` takes the first for
    colour images, and otherwise the second.
    """
    start: Share | None = None
    """The share of the run before that augmentation starts. By default 0.5 for `autoaugment`, and otherwise 0."""


class Ccg(Addon[CcgSettings]):
    """Consistency: two views of each image are attacked, and their predictions must agree (Tack et al. 2022).

    L = weight * JS(a, b), with a and b the two views' softmax(z' / temperature)
    """

    settings_type = CcgSettings

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False, views=2)

    def augment(self, batch: Batch) -> Tensor:
        x = batch.clean
        kind = self.settings.augment
        if kind == "auto":  # AutoAugment's policy was found for photos, and inverts or cuts away a digit
            kind = "autoaugment" if x.shape[1] == 3 else "colour"
        start = self.settings.start
        if start is None:
            start = 0.5 if kind == "autoaugment" else 0.0

        if kind == "none" or batch.progress < start:
            return x
        generator = self.context.generator
        if kind == "colour":
            return colour_jitter(x, generator)
        return cutout(auto_augment(x, generator), generator)

    def loss(self, step: Step) -> Tensor:
        views = step.batch.views
        log_probabilities = (step.adversarial.logits / self.settings.temperature).log_softmax(1)
        by_image = log_probabilities.unflatten(0, (-1, views))
        log_mixture = by_image.logsumexp(1) - math.log(views)
        # The Jensen-Shannon divergence is the mean KL from each view to the views' mixture.
        kl_to_mixture = divergence(log_mixture.repeat_interleave(views, 0), by_image.flatten(0, 1))
        return self.settings.weight * kl_to_mixture.mean()
