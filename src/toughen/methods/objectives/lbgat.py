from collections.abc import Iterable

from torch import Tensor, nn
from torch.nn.functional import cross_entropy, mse_loss

from toughen.methods.base import Context
from toughen.methods.objectives.trades import Comparing, TradesSettings, kl
from toughen.methods.step import Needs, Step
from toughen.models import build
from toughen.utils.modules import copy_module, start_training

_COPY = "copy"


class LbgatSettings(TradesSettings):
    teacher: str = _COPY  # of the model as it starts, or an architecture's name


class Lbgat(Comparing[LbgatSettings]):
    """Adversarial logits follow those of a teacher that learns from clean images alongside (Cui et al. 2021).

    L = mean((z' - T(x))^2) + CE(T(x), y) + beta * KL(p || p'), with the gradient through T too
    """

    settings_type = LbgatSettings
    stored = ("teacher",)

    @property
    def needs(self) -> Needs:
        return super().needs if self.settings.beta else Needs(adversarial_images=True, clean_gradient=False)

    def setup(self, context: Context) -> None:
        name, shape = self.settings.teacher, context.example.shape[1:]
        self.teacher = context.build(
            lambda: copy_module(context.model) if name == _COPY else build(name, shape, context.classes)
        )
        self._run_teacher = context.tune(start_training(self.teacher))

    def parameters(self) -> Iterable[nn.Parameter]:
        return self.teacher.parameters()

    def loss(self, step: Step) -> Tensor:
        taught = step.through(self._run_teacher, step.batch.clean, "teacher").logits
        loss = mse_loss(step.adversarial.logits, taught) + cross_entropy(taught, step.batch.y)
        return loss + self.settings.beta * kl(step).mean() if self.settings.beta else loss
