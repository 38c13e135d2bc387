"""AFD, adversarial feature desensitisation."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from toughen.methods.addons.features import FeatureSettings
from toughen.methods.base import Addon, Context
from toughen.methods.step import Needs, Step
from toughen.models import pooled
from toughen.utils.settings import NonNegative, Positive


class AfdSettings(FeatureSettings):
    weight: NonNegative = 0.1
    """The weight of the critic's term in the model's loss."""
    width: PositiveInt = 512
    """The width of the critic."""
    lr: Positive = 0.1
    """The critic's learning rate, for SGD."""


class Critic(nn.Module):
    """s(f, y) = linear(h) + <embedding(y), h>, where h is two layers on f. All are spectrally normalised."""

    def __init__(self, channels: int, classes: int, width: int) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for in_features in (channels, width):
            self.hidden.append(spectral_norm(nn.Linear(in_features, width)))
            self.hidden.append(nn.LeakyReLU(0.2))
        self.linear = spectral_norm(nn.Linear(width, 1))
        self.embedding = spectral_norm(nn.Embedding(classes, width))

    def forward(self, features: Tensor, y: Tensor) -> Tensor:
        hidden = self.hidden(pooled(features))
        score: Tensor = self.linear(hidden)[:, 0] + torch.linalg.vecdot(self.embedding(y), hidden)
        return score


class Afd(Addon[AfdSettings]):
    """Adversarial feature desensitisation: a Wasserstein critic aligns the features (Bashivan et al. 2021).

    critic:  s(f', y) - s(f, y)      on detached features
    model:   -weight * s(f', y)      with the critic frozen
    """

    settings_type = AfdSettings
    stored = ("critic", "optimizer")

    @property
    def needs(self) -> Needs:
        return Needs(adversarial_images=True, clean_gradient=False, features=self.settings.layer)

    def setup(self, context: Context) -> None:
        assert context.features is not None
        channels = pooled(context.features).shape[1]
        self.critic = context.build(lambda: Critic(channels, context.classes, self.settings.width))
        self.optimizer = torch.optim.SGD(
            self.critic.parameters(), self.settings.lr, momentum=0.9, weight_decay=1e-5
        )

    def prepare(self, step: Step) -> None:
        self.critic.train().requires_grad_(True)
        features = torch.cat(step.features).detach()
        clean_scores, adversarial_scores = self.critic(features, step.batch.y.repeat(2)).chunk(2)
        loss = (adversarial_scores - clean_scores).mean()
        self.descend(self.optimizer, loss)
        self.critic.eval().requires_grad_(False)  # in train mode, a pass would move its estimates of the norms
        step.batch.log("critic_loss", loss)

    def loss(self, step: Step) -> Tensor:
        _, adversarial_features = step.features
        scores: Tensor = self.critic(adversarial_features, step.batch.y)
        return -self.settings.weight * scores.mean()
