from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.base import Context, EpochEnd, PartSettings
from toughen.methods.objectives.trades import Comparing
from toughen.methods.step import Step
from toughen.utils.settings import NonNegative, Positive


class IklSettings(PartSettings):
    alpha: NonNegative = 20.0
    beta: NonNegative = 4.0
    temperature: Positive = 4.0


class Ikl(Comparing[IklSettings]):
    """TRADES with the improved, decoupled KL divergence (Cui et al. 2024).

    L = CE(z, y) + beta * H(stop_gradient(p), p') + alpha / 4 * sum(s_j * s_k * (u_j - u_k)^2)

    u = z - z', and s is the last epoch's mean of softmax(z / temperature) over the image's class.
    """

    settings_type = IklSettings
    stored = ("class_means", "sums")

    def setup(self, context: Context) -> None:
        refusal = "ikl keeps a number for each pair of classes, so use trades"
        self.class_means, self.sums = context.store((2, *[context.classes] * 2), context.example.dtype, refusal)
        self.class_means.fill_(1 / context.classes)

    def loss(self, step: Step) -> Tensor:
        y, clean, adversarial = step.batch.y, step.clean.logits, step.adversarial.logits
        s, u = self.class_means[y], clean - adversarial
        variance: Tensor = (s * (u - (s * u).sum(1, keepdim=True)).square()).sum(1).mean()  # half of the double sum
        soft = cross_entropy(adversarial, clean.detach().softmax(1))
        return cross_entropy(clean, y) + self.settings.beta * soft + self.settings.alpha / 2 * variance

    def after_update(self, step: Step) -> None:
        joined, softened = self.context.ranks.joined, step.clean.logits.detach() / self.settings.temperature
        self.sums.index_add_(0, joined(step.batch.y), joined(softened.softmax(1)))

    def end_epoch(self, end: EpochEnd) -> None:
        counts = self.sums.sum(1, keepdim=True)
        self.class_means.copy_((self.sums / counts).where(counts > 0, self.class_means))
        self.sums.zero_()
