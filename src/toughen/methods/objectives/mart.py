"""MART, misclassification-aware adversarial training."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.engine import Engine
from toughen.methods.base import Climb
from toughen.methods.objectives.divergence import DivergenceObjective, kl
from toughen.methods.objectives.trades import TradesSettings
from toughen.methods.step import Batch, Step


class Mart(DivergenceObjective[TradesSettings]):
    """A boosted cross-entropy, plus a divergence that counts most on doubtful images (Wang et al. 2020).

    L = CE(z', y) - log(1.0001 - max(p'_k for k != y)) + beta * (1 - p_y) * KL(p || p')
    """

    settings_type = TradesSettings

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb.cross_entropy(batch, engine)

    def loss(self, step: Step) -> Tensor:
        y = step.batch.y
        adversarial = step.adversarial.logits
        best_wrong_probability = adversarial.softmax(1).scatter(1, y[:, None], 0).amax(1)
        doubt = 1 - step.clean.logits.softmax(1).gather(1, y[:, None])[:, 0]
        adversarial_loss = cross_entropy(adversarial, y)
        weighted_kl = self.settings.beta * doubt * kl(step)
        margin_loss = -(1.0001 - best_wrong_probability).log()
        return adversarial_loss + (weighted_kl + margin_loss).mean()
