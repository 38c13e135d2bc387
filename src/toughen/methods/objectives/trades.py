"""TRADES, which trades clean accuracy against agreement under attack."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.base import PartSettings
from toughen.methods.objectives.divergence import DivergenceObjective, kl
from toughen.methods.step import Step
from toughen.models import as_labels, as_logits
from toughen.utils.settings import NonNegative


def trades_loss(clean_logits: Tensor, adversarial_logits: Tensor, y: Tensor, beta: float = 6.0) -> Tensor:
    """Return the batch mean of CE(z, y) + beta * KL(p || p'). `y` holds classes or probabilities."""
    clean_logits = as_logits(clean_logits)
    adversarial_logits = as_logits(adversarial_logits)
    y = as_labels(y, clean_logits.shape[1])
    return cross_entropy(clean_logits, y) + beta * kl(clean_logits, adversarial_logits).mean()


class TradesSettings(PartSettings):
    beta: NonNegative = 6.0
    """The weight of the KL divergence. More of it trades clean accuracy for robustness."""


class Trades(DivergenceObjective[TradesSettings]):
    """Clean cross-entropy, plus the divergence of the adversarial prediction (Zhang et al. 2019).

    L = CE(z, y) + beta * KL(p || p')
    """

    settings_type = TradesSettings

    def loss(self, step: Step) -> Tensor:
        return trades_loss(step.clean.logits, step.adversarial.logits, step.batch.y, self.settings.beta)
