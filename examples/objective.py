"""A training objective of your own: the focal loss (Lin et al. 2017) on adversarial images. From the clone's root:

toughen train --data digits --method fat+examples/objective.py:Focal --set focal.gamma=1 --out runs/focal
"""

from torch.nn.functional import cross_entropy

import toughen
from toughen.methods import Needs, Objective, PartSettings


class FocalSettings(PartSettings):
    gamma: float = 2.0


class Focal(Objective):
    """Weight each image's cross-entropy by (1 - p) ** gamma, where p is the probability of its class."""

    settings_type = FocalSettings
    # It uses no clean pass and takes no derivative of its own. Saying so keeps the fastest path.
    needs = Needs(clean_gradient=False, higher_order=False)

    def loss(self, step):
        losses = cross_entropy(step.adversarial.logits, step.batch.y, reduction="none")
        doubt = (1 - (-losses).exp()).clamp(min=1e-6)  # a power below 1 has no gradient at 0
        return (doubt**self.settings.gamma * losses).mean()


if __name__ == "__main__":
    run = toughen.train("smallcnn", "digits", method=["fat", Focal], epochs=3)
    print(toughen.evaluate(run, attacks="pgd-20"))
