"""What the objectives in the family of TRADES share."""

from torch import Tensor

from toughen.attacks import divergence
from toughen.engine import Engine
from toughen.methods.base import Climb, Objective, PartSettings
from toughen.methods.step import Batch, Needs


class DivergenceObjective[S: PartSettings](Objective[S]):
    """An objective that learns from the clean and the adversarial prediction. Its adversary drives them apart."""

    near_clean = True

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, clean_statistics=True)

    def climb(self, batch: Batch, engine: Engine) -> Climb:
        return Climb(divergence, engine.logits(batch.clean).log_softmax(1))


def kl(clean_logits: Tensor, adversarial_logits: Tensor) -> Tensor:
    """Return each image's KL(p || p'), with the gradient through both p and p'."""
    return divergence(adversarial_logits, clean_logits.log_softmax(1))
