from functools import partial

from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.base import Objective, PartSettings
from toughen.methods.step import Needs, Step
from toughen.utils.settings import NonNegative, Share


class CrossEntropySettings(PartSettings):
    adversarial: NonNegative = 1.0
    clean: NonNegative = 0.0
    smoothing: Share = 0.0  # of the labels, spread over all classes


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
        settings = self.settings
        entropy = partial(cross_entropy, target=step.batch.y, label_smoothing=settings.smoothing)
        loss = settings.adversarial * entropy(step.adversarial.logits)
        return loss + settings.clean * entropy(step.clean.logits) if settings.clean else loss
