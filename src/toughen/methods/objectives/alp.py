"""ALP, adversarial logit pairing."""

from torch import Tensor
from torch.nn.functional import cross_entropy, mse_loss

from toughen.methods.base import Objective, PartSettings
from toughen.methods.step import Needs, Step
from toughen.models import as_labels, as_logits
from toughen.utils.settings import NonNegative


def alp_loss(clean_logits: Tensor, adversarial_logits: Tensor, y: Tensor, weight: float = 0.5) -> Tensor:
    """Return (CE(z, y) + CE(z', y)) / 2 + weight * mean((z - z')^2). `y` holds classes or probabilities."""
    clean_logits = as_logits(clean_logits)
    adversarial_logits = as_logits(adversarial_logits)
    y = as_labels(y, clean_logits.shape[1])
    classification_loss = (cross_entropy(clean_logits, y) + cross_entropy(adversarial_logits, y)) / 2
    return classification_loss + weight * mse_loss(clean_logits, adversarial_logits)


class AlpSettings(PartSettings):
    weight: NonNegative = 0.5
    """The weight of the distance between clean and adversarial logits."""


class Alp(Objective[AlpSettings]):
    """Adversarial logit pairing: both cross-entropies, plus the distance of the logits (Kannan et al. 2018).

    L = (CE(z, y) + CE(z', y)) / 2 + weight * mean((z - z')^2), over images and classes
    """

    settings_type = AlpSettings

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, joined=True)

    def loss(self, step: Step) -> Tensor:
        return alp_loss(step.clean.logits, step.adversarial.logits, step.batch.y, self.settings.weight)
