"""A training adversary of your own: PGD with momentum (Dong et al. 2018). From the clone's root:

toughen train --data digits --method examples/adversary.py:Momentum+trades --set momentum.steps=3 --out runs/mom

A plain function `f(model, x, y, threat)` can be an adversary too. A class has settings, follows the objective's
loss and runs on toughen's fast engine.
"""

import torch

import toughen
from toughen.methods import Adversary, Needs, PartSettings


class MomentumSettings(PartSettings):
    steps: int = 5
    decay: float = 0.9


class Momentum(Adversary):
    """Follow a running sum of the normalised gradients, from a random start."""

    settings_type = MomentumSettings
    needs = Needs(clean_gradient=False, higher_order=False)

    @property
    def gradient_steps(self):
        return self.settings.steps

    def perturb(self, batch, engine, objective, threat):
        loss, target = objective.climb(batch, engine)  # the cross-entropy, or the KL divergence under TRADES
        step = 2.5 * threat.eps / self.settings.steps
        images = threat.sample(batch.clean, self.context.generator)
        velocity = torch.zeros_like(images)
        for _ in range(self.settings.steps):
            gradient = engine.gradient(images, loss, target).gradient
            size = gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-30)
            velocity = self.settings.decay * velocity + gradient / size
            images = threat.project(batch.clean, threat.step(images, velocity, step))
        return images


if __name__ == "__main__":
    run = toughen.train("smallcnn", "digits", method=[Momentum, "trades"], epochs=3)
    print(toughen.evaluate(run, attacks="pgd-20"))
