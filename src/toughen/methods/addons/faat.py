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
    weight: NonNegative = 0.0015
    """The weight of the alignment loss, which the paper calls lambda."""
    conditional: bool = True
    """Whether the discriminator knows the classes. false is the paper's binary ablation."""
    confidence: Share = 0.9
    """The true class's share of the soft label, which is 1 minus the paper's alpha."""
    width: PositiveInt | None = None
    """The width of the discriminator's first layer. By default half the feature width, from 64 to 256."""
    optimizer: Literal["adam", "sgd"] = "adam"
    """The discriminator's optimiser. SGD has a momentum of 0.9."""
    lr: Positive = 1e-4
    """The discriminator's learning rate."""


class FaatDiscriminator(Discriminator):
    """The class-conditional discriminator with FAAT's two losses.

    With soft class label d, discriminator output q and H(t, q) = -sum(t * log q):

        discriminator:  0.5 * H([d; 0], q(f)) + 0.5 * H([0; d], q(f'))    on detached features
        model:          H([d; 0], q(f'))                                  with the discriminator frozen

    Args:
        example: Features of the kind that it will judge.
        classes: The number of the model's classes.
        settings: FAAT's settings.
    """

    def __init__(self, example: Tensor, classes: int, settings: FaatSettings) -> None:
        classes = classes if settings.conditional else 1
        super().__init__(example, classes, settings.width)
        self._classes = classes
        self._settings = settings

    def make_optimizer(self) -> torch.optim.Optimizer:
        """Return the optimiser that the settings name, for this network's parameters."""
        settings = self._settings
        if settings.optimizer == "adam":
            return torch.optim.Adam(self.parameters(), settings.lr, betas=(0.9, 0.99), fused=True)
        return torch.optim.SGD(self.parameters(), settings.lr, momentum=0.9, fused=True)

    def own_loss(self, clean_features: Tensor, adversarial_features: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the discriminator's loss, and how often it tells clean features from adversarial ones."""
        clean, adversarial = self(torch.cat([clean_features, adversarial_features]).detach()).chunk(2)
        clean_loss = self._soft_cross_entropy(clean[:, _CLEAN], y)
        adversarial_loss = self._soft_cross_entropy(adversarial[:, _ADVERSARIAL], y)
        correct = torch.cat([_likelier_head(clean) == _CLEAN, _likelier_head(adversarial) == _ADVERSARIAL])
        return 0.5 * clean_loss + 0.5 * adversarial_loss, correct.float().mean()

    def alignment_loss(self, adversarial_features: Tensor, y: Tensor) -> Tensor:
        """Return the model's loss, before its weight."""
        return self._soft_cross_entropy(self(adversarial_features)[:, _CLEAN], y)

    def _soft_cross_entropy(self, head: Tensor, y: Tensor) -> Tensor:
        """Return the batch mean of H(d, q), for one head's log-probabilities. The other head's label is zero."""
        if self._classes == 1:
            return -head.mean()
        confidence = self._settings.confidence
        others = (1 - confidence) / (self._classes - 1)
        if y.dim() == 2:  # a mixture of classes gets the mixture of their labels
            soft_label = others + (confidence - others) * y
        else:
            soft_label = torch.full_like(head, others).scatter_(1, y[:, None], confidence)
        return -(soft_label * head).sum(1).mean()


class Faat(Addon[FaatSettings]):
    """Feature adaptation: a class-conditional discriminator aligns adversarial and clean features.

    In each update the discriminator takes one step, and the model then gets `weight` times the alignment loss.
    """

    settings_type = FaatSettings
    stored = ("discriminator", "optimizer")

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, clean_gradient=False, features=self.settings.layer)

    def setup(self, context: Context) -> None:
        features = context.features
        assert features is not None
        self.discriminator = context.build(lambda: FaatDiscriminator(features, context.classes, self.settings))
        self.discriminator.to(memory_format=torch.channels_last)
        self.optimizer = self.discriminator.make_optimizer()

    def prepare(self, step: Step) -> None:
        self.discriminator.requires_grad_(True)
        loss, accuracy = self.discriminator.own_loss(*step.features, step.batch.y)
        self.descend(self.optimizer, loss)
        self.discriminator.requires_grad_(False)
        step.batch.log("discriminator_loss", loss)
        step.batch.log("discriminator_accuracy", accuracy)

    def loss(self, step: Step) -> Tensor:
        _, adversarial_features = step.features
        return self.settings.weight * self.discriminator.alignment_loss(adversarial_features, step.batch.y)


def _likelier_head(log_probabilities: Tensor) -> Tensor:
    """Return for each image the head on which the discriminator puts more probability."""
    return log_probabilities.detach().logsumexp(2).argmax(1)
