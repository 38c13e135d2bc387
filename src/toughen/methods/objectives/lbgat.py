"""LBGAT, adversarial training guided by a learnable boundary."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from toughen.methods.base import Context
from toughen.methods.objectives.divergence import DivergenceObjective, kl
from toughen.methods.objectives.trades import TradesSettings
from toughen.methods.step import Needs, Step
from toughen.models import as_labels, as_logits, build
from toughen.utils.modules import copy_module, start_training

_COPY = "copy"


def lbgat_loss(
    clean_logits: Tensor | None, adversarial_logits: Tensor, teacher_logits: Tensor, y: Tensor, beta: float = 6.0
) -> Tensor:
    """Return the batch mean of LBGAT's loss, which `Lbgat` states. Without `clean_logits` it has no KL term."""
    adversarial_logits = as_logits(adversarial_logits)
    teacher_logits = as_logits(teacher_logits)
    y = as_labels(y, teacher_logits.shape[1])
    loss = mse_loss(adversarial_logits, teacher_logits) + cross_entropy(teacher_logits, y)
    if clean_logits is None:
        return loss
    return loss + beta * kl(as_logits(clean_logits), adversarial_logits).mean()


class LbgatSettings(TradesSettings):
    teacher: str = _COPY
    """The teacher: `copy` for a copy of the model as it starts, or an architecture's name."""


class Lbgat(DivergenceObjective[LbgatSettings]):
    """Adversarial logits follow those of a teacher that learns from clean images alongside (Cui et al. 2021).

    L = mean((z' - T(x))^2) + CE(T(x), y) + beta * KL(p || p'), with the gradient through T too
    """

    settings_type = LbgatSettings
    stored = ("teacher",)

    @property
    def needs(self) -> Needs:
        if self.settings.beta == 0:  # only the KL term takes the model's clean pass
            return Needs(adversarial_images=True, clean_gradient=False)
        return super().needs

    def setup(self, context: Context) -> None:
        self.teacher = context.build(self._make_teacher)
        self._teacher_forward = context.tune(start_training(self.teacher))

    def _make_teacher(self) -> nn.Module:
        if self.settings.teacher == _COPY:
            return copy_module(self.context.model)
        return build(self.settings.teacher, self.context.example.shape[1:], self.context.classes)

    def parameters(self) -> Iterable[nn.Parameter]:
        return self.teacher.parameters()

    def loss(self, step: Step) -> Tensor:
        teacher_logits = step.forward(self._teacher_forward, step.batch.clean, "teacher").logits
        adversarial_logits = step.adversarial.logits
        clean_logits = step.clean.logits if self.settings.beta > 0 else None
        return lbgat_loss(clean_logits, adversarial_logits, teacher_logits, step.batch.y, self.settings.beta)
