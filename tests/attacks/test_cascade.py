"""The cascade's hardest case: gradients that mislead on a few images only."""

import pytest
import torch
from torch import nn

import toughen
from toughen.attacks import AttackState, parse_attack
from toughen.engine import Engine

THREAT = toughen.Threat("linf", 0.05)


class Misleading(nn.Module):
    """Predicts whether an image is brighter than grey. Where its first pixel is white, the gradient is reversed."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(10.0))

    def forward(self, x):
        pixels = x.flatten(1)
        brightness = self.scale * (pixels[:, 1:].mean(1) - 0.5)
        reversed_gradient = 2 * brightness.detach() - brightness
        brightness = torch.where(pixels[:, 0] > 0.8, reversed_gradient, brightness)
        return torch.stack([-brightness, brightness], 1)


def robust_images_and_a_few_that_are_not(first_pixel):
    """Return 60 images and their labels, and a mask of the three that the threat can turn."""
    vulnerable = torch.isin(torch.arange(60), torch.tensor([17, 29, 44]))
    distances = torch.linspace(0.08, 0.2, 60).where(~vulnerable, 0.03)
    y = torch.arange(60) % 2
    x = (0.5 + (2 * y - 1) * distances).view(-1, 1, 1, 1).repeat(1, 1, 4, 4)
    x[vulnerable, 0, 0, 0] = first_pixel
    return x, y, vulnerable


@pytest.mark.parametrize(("first_pixel", "misleads"), [(1.0, True), (0.5, False)])
def test_the_cascade_notices_gradients_that_mislead_on_a_few_images(first_pixel, misleads):
    x, y, vulnerable = robust_images_and_a_few_that_are_not(first_pixel)
    state = AttackState(Engine(Misleading(), x), x, y, THREAT, torch.Generator().manual_seed(0))
    parse_attack("cascade")(state)
    assert state.gradients_misled == misleads
    assert torch.equal(state.broken, vulnerable)


def test_the_result_warns_of_them_and_pgd_alone_is_fooled():
    x, y, vulnerable = robust_images_and_a_few_that_are_not(first_pixel=1.0)
    result = toughen.evaluate(Misleading(), (x, y), attacks="pgd-10,cascade", threat=THREAT, progress=False)
    assert result.attacks["pgd-10"].robust_accuracy == 1
    assert torch.equal(result.robust, ~vulnerable)
    assert any("gradients mislead" in warning for warning in result.warnings)
