from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.engine import LAST_FEATURES, Output
from toughen.methods.addons.discriminator import Discriminator
from toughen.methods.parts import Addon, Context, Needs, PartSettings
from toughen.methods.step import Step
from toughen.randomness import seeded
from toughen.settings import NonNegative, Positive, Share

_CLEAN, _ADVERSARIAL = 0, 1


class FaatSettings(PartSettings):
    weight: NonNegative = 0.0015  # lambda
    conditional: bool = True  # false is the binary ablation
    confidence: Share = 0.9  # the true class's share of the soft label; the paper's alpha
    layer: str = LAST_FEATURES
    width: PositiveInt | None = None
    optimizer: Literal["adam", "sgd"] = "adam"
    lr: Positive = 1e-4


class Faat(Addon[FaatSettings]):
    """Feature adaptation: a class-conditional discriminator aligns adversarial and clean features.

    With soft class label d, discriminator output q and H(t, q) = -sum(t * log q):

        discriminator:  0.5 * H([d; 0], q(f)) + 0.5 * H([0; d], q(f'))    on detached features
        model:          weight * H([d; 0], q(f'))                         with the discriminator frozen
    """

    name = "faat"
    settings_type = FaatSettings

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, features=self.settings.layer or LAST_FEATURES)

    def setup(self, context: Context) -> None:
        super().setup(context)
        assert context.features is not None
        settings, device = self.settings, context.features.device
        dtype = torch.promote_types(context.features.dtype, torch.float32)
        self._classes = context.classes if settings.conditional else 1
        with seeded(device, context.generator.initial_seed()):
            self.discriminator = Discriminator(context.features, self._classes, settings.width)
        self.discriminator.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        parameters = self.discriminator.parameters()
        self.optimizer = (
            torch.optim.Adam(parameters, settings.lr, betas=(0.9, 0.99), fused=True)
            if settings.optimizer == "adam"
            else torch.optim.SGD(parameters, settings.lr, momentum=0.9, fused=True)
        )

    def prepare(self, step: Step) -> None:
        features = torch.cat([_features(step.clean), _features(step.adversarial)]).detach()
        clean, adversarial = self.discriminator.requires_grad_(True)(features).chunk(2)
        y = step.batch.y
        loss = 0.5 * self._entropy(clean[:, _CLEAN], y) + 0.5 * self._entropy(adversarial[:, _ADVERSARIAL], y)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.discriminator.requires_grad_(False)
        clean_side, adversarial_side = (q.detach().logsumexp(2).argmax(1) for q in (clean, adversarial))
        right = torch.cat([clean_side == _CLEAN, adversarial_side == _ADVERSARIAL])
        step.batch.log("discriminator_loss", loss)
        step.batch.log("discriminator_accuracy", right.float().mean())

    def loss(self, step: Step) -> Tensor:
        judged = self.discriminator(_features(step.adversarial))
        return self.settings.weight * self._entropy(judged[:, _CLEAN], step.batch.y)

    def _entropy(self, head: Tensor, y: Tensor) -> Tensor:
        """The batch mean of H(d, q), for one head's log-probabilities. The other head's label is zero."""
        if self._classes == 1:
            return -head.mean()
        confidence = self.settings.confidence
        label = torch.full_like(head, (1 - confidence) / (self._classes - 1)).scatter_(1, y[:, None], confidence)
        return -(label * head).sum(1).mean()

    def state_dict(self) -> dict[str, Any]:
        return {"discriminator": self.discriminator.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.discriminator.load_state_dict(state["discriminator"])
        self.optimizer.load_state_dict(state["optimizer"])


def _features(output: Output) -> Tensor:
    assert output.features is not None
    return output.features
