"""MART, misclassification-aware adversarial training."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.engine import Engine
from toughen.methods.base import Climb
from toughen.methods.objectives.divergence import DivergenceObjective, kl
from toughen.methods.objectives.trades import TradesSettings
from toughen.methods.step import Batch, Step
from toughen.models import as_labels, as_logits, likeliest_classes


def mart_loss(clean_logits: Tensor, adversarial_logits: Tensor, y: Tensor, beta: float = 6.0) -> Tensor:
    """Return the batch mean of MART's loss, which `Mart` states. `y` holds classes or probabilities."""
    clean_logits = as_logits(clean_logits)
    adversarial_logits = as_logits(adversarial_logits)
    y = as_labels(y, clean_logits.shape[1])
    true_class = likeliest_classes(y)[:, None]
    best_wrong_probability = adversarial_logits.softmax(1).scatter(1, true_class, 0).amax(1)
    doubt = 1 - clean_logits.softmax(1).gather(1, true_class)[:, 0]
    adversarial_loss = cross_entropy(adversarial_logits, y)
    weighted_kl = beta * doubt * kl(clean_logits, adversarial_logits)
    margin_loss = -(1.0001 - best_wrong_probability).log()
    return adversarial_loss + (weighted_kl + margin_loss).mean()


class Mart(DivergenceObjective[TradesSettings]):
    """A boosted cross-entropy, plus a divergence that counts most on doubtful images (Wang et al. 2020).

    L = CE(z', y) - log(1.0001 - max(p'_k for k != y)) + beta * (1 - p_y) * KL(p || p')
    """

    settings_type = TradesSettings

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb.cross_entropy(batch, engine)

    def loss(self, step: Step) -> Tensor:
        return mart_loss(step.clean.logits, step.adversarial.logits, step.batch.y, self.settings.beta)
