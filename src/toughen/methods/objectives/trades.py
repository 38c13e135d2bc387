"""TRADES, which trades clean accuracy against agreement under attack."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.base import PartSettings
from toughen.methods.objectives.divergence import DivergenceObjective, kl
from toughen.methods.step import Step
from toughen.utils.settings import NonNegative


class TradesSettings(PartSettings):
    beta: NonNegative = 6.0


class Trades(DivergenceObjective[TradesSettings]):
    """Clean cross-entropy, plus the divergence of the adversarial prediction (Zhang et al. 2019).

    L = CE(z, y) + beta * KL(p || p')
    """

    settings_type = TradesSettings

    def loss(self, step: Step) -> Tensor:
        return cross_entropy(step.clean.logits, step.batch.y) + self.settings.beta * kl(step).mean()
