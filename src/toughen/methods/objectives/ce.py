"""Cross-entropy, the default objective."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.base import Objective, PartSettings
from toughen.methods.step import Needs, Step
from toughen.utils.settings import NonNegative, Share


class CrossEntropySettings(PartSettings):
    adversarial: NonNegative = 1.0
    """The weight of the cross-entropy on adversarial images."""
    clean: NonNegative = 0.0
    """The weight of the cross-entropy on clean images."""
    smoothing: Share = 0.0
    """Label smoothing: the share of each label that is spread over all classes."""


class CrossEntropy(Objective[CrossEntropySettings]):
    """Cross-entropy on the adversarial images.

    L = adversarial * CE(z', y) + clean * CE(z, y)
    """

    name = "ce"
    settings_type = CrossEntropySettings

    @property
    def needs(self) -> Needs:
        learns_from_clean = self.settings.clean > 0
        return Needs(clean_gradient=learns_from_clean, clean_statistics=learns_from_clean)

    def loss(self, step: Step) -> Tensor:
        settings = self.settings
        y = step.batch.y
        loss = settings.adversarial * cross_entropy(step.adversarial.logits, y, label_smoothing=settings.smoothing)
        if settings.clean > 0:
            loss = loss + settings.clean * cross_entropy(step.clean.logits, y, label_smoothing=settings.smoothing)
        return loss
