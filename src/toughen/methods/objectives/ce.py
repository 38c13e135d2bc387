from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.parts import Objective, PartSettings
from toughen.methods.step import Needs, Step
from toughen.settings import NonNegative


class CrossEntropySettings(PartSettings):
    adversarial: NonNegative = 1.0
    clean: NonNegative = 0.0


class CrossEntropy(Objective[CrossEntropySettings]):
    """Cross-entropy on the adversarial images.

    L = adversarial * CE(z', y) + clean * CE(z, y)
    """

    name = "ce"
    settings_type = CrossEntropySettings

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=self.settings.clean > 0, clean_statistics=self.settings.clean > 0)

    def loss(self, step: Step) -> Tensor:
        y, settings = step.batch.y, self.settings
        loss = settings.adversarial * cross_entropy(step.adversarial.logits, y)
        return loss + settings.clean * cross_entropy(step.clean.logits, y) if settings.clean else loss
