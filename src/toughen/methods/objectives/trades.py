from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.attacks import divergence
from toughen.engine import Engine
from toughen.methods.base import Climb, Objective, PartSettings
from toughen.methods.step import Batch, Needs, Step
from toughen.utils.settings import NonNegative


class Comparing[S: PartSettings](Objective[S]):
    """An objective that learns from the clean and the adversarial prediction. Its adversary drives them apart."""

    near_clean = True

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, clean_statistics=True)

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb(divergence, engine.logits(batch.clean).log_softmax(1))


def kl(step: Step) -> Tensor:
    """Each image's KL(p || p'), with the gradient through both p and p'."""
    return divergence(step.adversarial.logits, step.clean.logits.log_softmax(1))


class TradesSettings(PartSettings):
    beta: NonNegative = 6.0


class Trades(Comparing[TradesSettings]):
    """Clean cross-entropy, plus the divergence of the adversarial prediction (Zhang et al. 2019).

    L = CE(z, y) + beta * KL(p || p')
    """

    settings_type = TradesSettings

    def loss(self, step: Step) -> Tensor:
        return cross_entropy(step.clean.logits, step.batch.y) + self.settings.beta * kl(step).mean()
