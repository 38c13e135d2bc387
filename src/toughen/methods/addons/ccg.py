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
    temperature: Positive = 0.5
    augment: Literal["auto", "autoaugment", "colour", "none"] = "auto"
    start: Share | None = None  # the share of the run with only crop and mirror: half for autoaugment, else none


class Ccg(Addon[CcgSettings]):
    """Consistency: two views of each image are attacked, and their predictions must agree (Tack et al. 2022).

    L = weight * JS(a, b), with a and b the two views' softmax(z' / temperature)
    """

    settings_type = CcgSettings

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False, views=2)

    def augment(self, batch: Batch) -> Tensor:
        x, generator, kind, start = batch.clean, self.context.generator, self.settings.augment, self.settings.start
        if kind == "auto":  # the policy was found for photos, and inverts or cuts away a digit
            kind = "autoaugment" if x.shape[1] == 3 else "colour"
        if kind == "none" or batch.progress < (0.5 * (kind == "autoaugment") if start is None else start):
            return x
        return colour_jitter(x, generator) if kind == "colour" else cutout(auto_augment(x, generator), generator)

    def loss(self, step: Step) -> Tensor:
        views = (
            (step.adversarial.logits / self.settings.temperature)
            .log_softmax(1)
            .unflatten(0, (-1, step.batch.views))
        )
        mixture = views.logsumexp(1) - math.log(step.batch.views)
        each = divergence(mixture.repeat_interleave(step.batch.views, 0), views.flatten(0, 1))
        return self.settings.weight * each.mean()
