"""The user's own code in the stored study."""

from torch import nn

from toughen.methods import Addon


def net():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 4), nn.ReLU(), nn.Linear(4, 10))


class Shrink(Addon):
    name = "shrink"

    def loss(self, step):
        return 0.01 * step.adversarial.logits.square().mean()
