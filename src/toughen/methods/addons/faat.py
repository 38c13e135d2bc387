from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.methods.addons.discriminator import Discriminator
from toughen.methods.addons.features import FeatureSettings
from toughen.methods.base import Addon, Context
from toughen.methods.step import Needs, Step
from toughen.utils.settings import NonNegative, Positive, Share

_CLEAN, _ADVERSARIAL = 0, 1


class FaatSettings(FeatureSettings):
    weight: NonNegative = 0.0015  # lambda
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
        settings, features = self.settings, context.features
        assert features is not None
        self._classes = context.classes if settings.conditional else 1
        self.discriminator = context.build(lambda: Discriminator(features, self._classes, settings.width))
        self.discriminator.to(memory_format=torch.channels_last)
        parameters = self.discriminator.parameters()
        self.optimizer = (
            torch.optim.Adam(parameters, settings.lr, betas=(0.9, 0.99), fused=True)
            if settings.optimizer == "adam"
            else torch.optim.SGD(parameters, settings.lr, momentum=0.9, fused=True)
        )

    def prepare(self, step: Step) -> None:
        features = torch.cat(step.features).detach()
        clean, adversarial = self.discriminator.requires_grad_(True)(features).chunk(2)
        y = step.batch.y
        loss = 0.5 * self._entropy(clean[:, _CLEAN], y) + 0.5 * self._entropy(adversarial[:, _ADVERSARIAL], y)
        self.descend(self.optimizer, loss)
        self.discriminator.requires_grad_(False)
        clean_side, adversarial_side = (q.detach().logsumexp(2).argmax(1) for q in (clean, adversarial))
        right = torch.cat([clean_side == _CLEAN, adversarial_side == _ADVERSARIAL])
        step.batch.log("discriminator_loss", loss)
        step.batch.log("discriminator_accuracy", right.float().mean())

    def loss(self, step: Step) -> Tensor:
        judged = self.discriminator(step.features[1])
        return self.settings.weight * self._entropy(judged[:, _CLEAN], step.batch.y)

    def _entropy(self, head: Tensor, y: Tensor) -> Tensor:
        """The batch mean of H(d, q), for one head's log-probabilities. The other head's label is zero."""
        if self._classes == 1:
            return -head.mean()
        confidence = self.settings.confidence
        label = torch.full_like(head, (1 - confidence) / (self._classes - 1)).scatter_(1, y[:, None], confidence)
        return -(label * head).sum(1).mean()
