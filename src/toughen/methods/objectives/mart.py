from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.engine import Engine
from toughen.methods.base import Climb
from toughen.methods.objectives.trades import Comparing, TradesSettings, kl
from toughen.methods.step import Batch, Step


class Mart(Comparing[TradesSettings]):
    """A boosted cross-entropy, plus a divergence that counts most on doubtful images (Wang et al. 2020).

    L = CE(z', y) - log(1.0001 - max(p'_k for k != y)) + beta * (1 - p_y) * KL(p || p')
    """

    settings_type = TradesSettings

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb.cross_entropy(batch, engine)

    def loss(self, step: Step) -> Tensor:
        y, adversarial = step.batch.y, step.adversarial.logits
        rival = adversarial.softmax(1).scatter(1, y[:, None], 0).amax(1)
        doubt = 1 - step.clean.logits.softmax(1).gather(1, y[:, None])[:, 0]
        return (
            cross_entropy(adversarial, y) + (self.settings.beta * doubt * kl(step) - (1.0001 - rival).log()).mean()
        )
