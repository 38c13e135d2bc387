from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.attacks import divergence
from toughen.engine import Engine
from toughen.methods.parts import Climb, Needs, Objective, PartSettings
from toughen.methods.step import Batch, Step
from toughen.settings import NonNegative


class TradesSettings(PartSettings):
    beta: NonNegative = 6.0


class Trades(Objective[TradesSettings]):
    """Clean cross-entropy, plus the divergence of the adversarial prediction (Zhang et al. 2019).

    L = CE(z, y) + beta * KL(p || p'), with the gradient through both p and p'.
    """

    name = "trades"
    settings_type = TradesSettings

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, clean_gradient=True)

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb(divergence, engine.logits(batch.clean).log_softmax(1), near_clean=True)

    def loss(self, step: Step) -> Tensor:
        clean = step.clean.logits
        kl = divergence(step.adversarial.logits, clean.log_softmax(1)).mean()
        return cross_entropy(clean, step.batch.y) + self.settings.beta * kl
