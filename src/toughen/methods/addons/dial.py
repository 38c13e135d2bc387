"""DIAL, domain-invariant adversarial learning."""

import math
from collections.abc import Iterable

from torch import Tensor, nn

from toughen.methods.addons.features import FeatureSettings
from toughen.methods.base import Addon, Context
from toughen.methods.step import Needs, Step
from toughen.models import pooled
from toughen.utils.errors import ToughenError
from toughen.utils.settings import NonNegative

_WIDTH = 100
_CLEAN = 0
_ADVERSARIAL = 1


class DialSettings(FeatureSettings):
    weight: NonNegative = 6.0
    """The weight of the domain head's loss."""


class Dial(Addon[DialSettings]):
    """A head tells clean from adversarial features, and its reversed gradient merges them (Levi et al. 2022).

    L = weight * (CE(head(f), 0) + CE(head(f'), 1)). The model gets that gradient times -(2 / (1 + exp(-10 t)) - 1),
    where t is the share of the run that is done.
    """

    settings_type = DialSettings
    stored = ("head",)

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, features=self.settings.layer)

    def setup(self, context: Context) -> None:
        assert context.features is not None
        channels = pooled(context.features).shape[1]
        self.head = context.build(
            lambda: nn.Sequential(
                nn.Linear(channels, _WIDTH),
                nn.BatchNorm1d(_WIDTH, track_running_stats=False),
                nn.ReLU(),
                nn.Linear(_WIDTH, 2),
                nn.LogSoftmax(1),
            )
        )

    def parameters(self) -> Iterable[nn.Parameter]:
        return self.head.parameters()

    def loss(self, step: Step) -> Tensor:
        if len(step.batch.y) < 2:
            raise ToughenError("The head of dial normalises over the batch; use a batch size of 2 or more.")
        reversal = math.tanh(5 * step.batch.progress)  # equal to 2 / (1 + exp(-10 t)) - 1
        clean_features, adversarial_features = step.features
        clean: Tensor = self.head(_reverse_gradient(pooled(clean_features), reversal))
        adversarial: Tensor = self.head(_reverse_gradient(pooled(adversarial_features), reversal))
        return -self.settings.weight * (clean[:, _CLEAN] + adversarial[:, _ADVERSARIAL]).mean()


def _reverse_gradient(features: Tensor, strength: float) -> Tensor:
    """Return the same values, through which a gradient passes multiplied by `-strength`."""
    return features.detach() - strength * (features - features.detach())
