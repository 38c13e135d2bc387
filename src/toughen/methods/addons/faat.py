"""FAAT, feature-adaptive adversarial training."""

from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.methods.addons.discriminator import Discriminator
from toughen.methods.addons.features import FeatureSettings
from toughen.methods.base import Addon, Context
from toughen.methods.step import Needs, Step
from toughen.utils.settings import NonNegative, Positive, Share

# The discriminator's two heads.
_CLEAN = 0
_ADVERSARIAL = 1


class FaatSettings(FeatureSettings):
    weight: NonNegative = 0.0015  # the paper's lambda
    conditional: bool = True  # false is the binary ablation
    confidence: Share = 0.9  # the true class's share of the soft label; 1 minus the paper's alpha
    width: PositiveInt | None = None
    optimizer: Literal["adam", "sgd"] = "adam"
    lr: Positive = 1e-4


class Faat(Addon[FaatSettings]):
    """Feature adaptation: a class-conditional discriminator aligns adversarial and clean features.

    With soft class label d, discriminator output q and H(t, q) = -sum(t * log q):

        discriminator:  0.5 * H([d; 0], q(f)) + 0.5 * H([0; d], q(f'))    on detached features
        model:          weight * H([d; 0], q(f'))                         with the discriminator frozen
    """

    settings_type = FaatSettings
    stored = ("discriminator", "optimizer")

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, clean_gradient=False, features=self.settings.layer)

    def setup(self, context: Context) -> None:
        settings = self.settings
        features = context.features
        assert features is not None
        self._classes = context.classes if settings.conditional else 1
        self.discriminator = context.build(lambda: Discriminator(features, self._classes, settings.width))
        self.discriminator.to(memory_format=torch.channels_last)
        self.optimizer = self._make_optimizer()

    def _make_optimizer(self) -> torch.optim.Optimizer:
        parameters = self.discriminator.parameters()
        if self.settings.optimizer == "adam":
            return torch.optim.Adam(parameters, self.settings.lr, betas=(0.9, 0.99), fused=True)
        return torch.optim.SGD(parameters, self.settings.lr, momentum=0.9, fused=True)

    def prepare(self, step: Step) -> None:
        features = torch.cat(step.features).detach()
        self.discriminator.requires_grad_(True)
        clean, adversarial = self.discriminator(features).chunk(2)
        clean_loss = self._soft_cross_entropy(clean[:, _CLEAN], step.batch.y)
        adversarial_loss = self._soft_cross_entropy(adversarial[:, _ADVERSARIAL], step.batch.y)
        loss = 0.5 * clean_loss + 0.5 * adversarial_loss
        self.descend(self.optimizer, loss)
        self.discriminator.requires_grad_(False)

        correct = torch.cat([_likelier_head(clean) == _CLEAN, _likelier_head(adversarial) == _ADVERSARIAL])
        step.batch.log("discriminator_loss", loss)
        step.batch.log("discriminator_accuracy", correct.float().mean())

    def loss(self, step: Step) -> Tensor:
        _, adversarial_features = step.features
        log_probabilities = self.discriminator(adversarial_features)
        return self.settings.weight * self._soft_cross_entropy(log_probabilities[:, _CLEAN], step.batch.y)

    def _soft_cross_entropy(self, head: Tensor, y: Tensor) -> Tensor:
        """Return the batch mean of H(d, q), for one head's log-probabilities. The other head's label is zero."""
        if self._classes == 1:
            return -head.mean()
        confidence = self.settings.confidence
        soft_label = torch.full_like(head, (1 - confidence) / (self._classes - 1))
        soft_label.scatter_(1, y[:, None], confidence)
        return -(soft_label * head).sum(1).mean()


def _likelier_head(log_probabilities: Tensor) -> Tensor:
    """Return for each image the head on which the discriminator puts more probability."""
    return log_probabilities.detach().logsumexp(2).argmax(1)
