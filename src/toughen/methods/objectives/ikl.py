"""IKL, the improved Kullback-Leibler loss."""

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from toughen.methods.base import Context, EpochEnd, PartSettings
from toughen.methods.objectives.divergence import DivergenceObjective
from toughen.methods.step import Step
from toughen.models import as_labels, as_logits
from toughen.utils.settings import NonNegative, Positive


def ikl_loss(
    clean_logits: Tensor, adversarial_logits: Tensor, y: Tensor, s: Tensor, alpha: float = 20.0, beta: float = 4.0
) -> Tensor:
    """Return the batch mean of IKL's loss, which `Ikl` states. `s` is the mean prediction of each image's class."""
    clean_logits = as_logits(clean_logits)
    adversarial_logits = as_logits(adversarial_logits)
    y = as_labels(y, clean_logits.shape[1])
    u = clean_logits - adversarial_logits
    # The variance of u under s is half of the double sum, without a table of class pairs for each image.
    variance: Tensor = (s * (u - (s * u).sum(1, keepdim=True)).square()).sum(1).mean()
    soft_label_loss = cross_entropy(adversarial_logits, clean_logits.detach().softmax(1))
    return cross_entropy(clean_logits, y) + beta * soft_label_loss + alpha / 2 * variance


class IklSettings(PartSettings):
    alpha: NonNegative = 20.0
    """The weight of the squared differences of logits."""
    beta: NonNegative = 4.0
    """The weight of the cross-entropy between the clean and the adversarial prediction."""
    temperature: Positive = 4.0
    """The temperature of the mean prediction of each class."""


class Ikl(DivergenceObjective[IklSettings]):
    """TRADES with the improved, decoupled KL divergence (Cui et al. 2024).

    L = CE(z, y) + beta * H(stop_gradient(p), p') + alpha / 4 * sum(s_j * s_k * (u_j - u_k)^2)

    u = z - z', and s is the last epoch's mean of softmax(z / temperature) over the image's class.
    """

    settings_type = IklSettings
    stored = ("class_means", "sums")

    def setup(self, context: Context) -> None:
        shape = (2, context.classes, context.classes)
        advice = "ikl keeps a number for each pair of classes, so use trades"
        self.class_means, self.sums = context.store(shape, context.example.dtype, advice)
        self.class_means.fill_(1 / context.classes)

    def loss(self, step: Step) -> Tensor:
        y = step.batch.y
        logits = step.clean.logits, step.adversarial.logits
        return ikl_loss(*logits, y, self.class_means[y], self.settings.alpha, self.settings.beta)

    def after_update(self, step: Step) -> None:
        ranks = self.context.ranks
        probabilities = (step.clean.logits.detach() / self.settings.temperature).softmax(1)
        self.sums.index_add_(0, ranks.joined(step.batch.y), ranks.joined(probabilities))

    def end_epoch(self, end: EpochEnd) -> None:
        counts = self.sums.sum(1, keepdim=True)  # each image added probabilities that sum to 1
        self.class_means.copy_(torch.where(counts > 0, self.sums / counts, self.class_means))
        self.sums.zero_()
