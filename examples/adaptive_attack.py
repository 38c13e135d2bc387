"""An adaptive attack of your own, on a defence that makes PGD follow the wrong gradient. From the clone's root:

python examples/adaptive_attack.py

On the command line, an attack is named as in `--attacks cascade,examples/adaptive_attack.py:past_the_defence`.
"""

import torch
from torch import nn
from torch.nn.functional import cross_entropy

import toughen


class Defended(nn.Module):
    """Keeps the classifier's answers, but scales its logits by a factor that jumps with any change of the image.

    The factor's gradient drowns the classifier's, so a gradient attack wanders at random.
    """

    def __init__(self, classifier):
        super().__init__()
        self.classifier = classifier

    def forward(self, x):
        jitter = torch.sin(1000 * x).flatten(1).sum(1, keepdim=True).sin()
        return self.classifier(x) * (1 + jitter / 2)


def past_the_defence(model, x, y, threat, steps=20):
    """Run PGD on the classifier inside the defence. toughen judges the images on the whole model."""
    adversarial = x
    for _ in range(steps):
        adversarial = adversarial.detach().requires_grad_()
        loss = cross_entropy(model.classifier(adversarial), y)
        (gradient,) = torch.autograd.grad(loss, adversarial)
        adversarial = threat.project(x, threat.step(adversarial.detach(), gradient, threat.eps / 4))
    return adversarial


if __name__ == "__main__":
    run = toughen.train("smallcnn", "digits", method="natural", epochs=10)
    threat = toughen.Threat("linf", 0.2)
    result = toughen.evaluate(Defended(run.model), "digits", attacks=["pgd-20", past_the_defence], threat=threat)
    for name, attack in result.attacks.items():
        print(f"{name} leaves {attack.robust_accuracy:.1%}")
