from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.parts import Objective, PartSettings
from toughen.methods.step import Step


class CrossEntropy(Objective[PartSettings]):
    """Cross-entropy on the adversarial images."""

    name = "ce"

    def loss(self, step: Step) -> Tensor:
        return cross_entropy(step.adversarial.logits, step.batch.y)
