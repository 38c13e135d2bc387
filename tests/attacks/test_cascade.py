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


class PartlyHidden(nn.Module):
    """A linear model. Where the first pixel is white, autograd sees only the weights in `visible`."""

    def __init__(self, weights, visible):
        super().__init__()
        self.weights = nn.Parameter(weights)
        self.visible = nn.Parameter(visible)

    def forward(self, x):
        pixels = x.flatten(1)
        centred = pixels[:, 1:] - 0.5
        score = centred @ self.weights
        false_score = centred @ self.visible
        hidden = score.detach() + (false_score - false_score.detach())
        score = torch.where(pixels[:, 0] > 0.8, hidden, score)
        return torch.stack([-score, score], 1)


WEIGHTS = torch.tensor([1.0, -1.0]).repeat(18)[:35]
FALSE_WEIGHTS = {
    "zero": 0 * WEIGHTS,
    "reversed": -WEIGHTS,
    "half detached": WEIGHTS * (torch.arange(35) < 17),  # one full step gains just what it predicts
}


@pytest.mark.parametrize(
    ("gradient", "norm", "eps", "dual_order", "share"),
    [
        ("reversed", "linf", 0.03, 1, 0.7),
        ("half detached", "linf", 0.03, 1, 0.7),
        ("reversed", "l2", 0.1, 2, 0.3),
        ("zero", "l1", 0.2, torch.inf, 0.7),
    ],
)
def test_one_image_in_hundreds_is_enough(gradient, norm, eps, dual_order, share):
    reach = eps * WEIGHTS.norm(dual_order)  # the most that the threat can take from the score
    vulnerable = torch.arange(200) == 77
    scores = reach * torch.linspace(1.5, 4, 200).where(~vulnerable, share)
    pixels = 0.5 + scores[:, None] * WEIGHTS / WEIGHTS.square().sum()
    first_pixel = torch.where(vulnerable, 1.0, 0.5)
    x = torch.cat([first_pixel[:, None], pixels], 1).view(-1, 1, 6, 6)
    y = torch.ones(200, dtype=torch.long)
    engine = Engine(PartlyHidden(WEIGHTS, FALSE_WEIGHTS[gradient]), x)
    state = AttackState(engine, x, y, toughen.Threat(norm, eps), torch.Generator().manual_seed(0))
    with engine.pinned():
        parse_attack("cascade")(state)
    assert torch.equal(state.broken, vulnerable)
    assert engine.passes.forward < 300 * len(x)  # the other images do not pay for it


def test_a_random_model_gets_square_on_each_image_without_a_gradient():
    vulnerable = torch.arange(12) == 11
    scores = torch.where(vulnerable, 0.5, 3.0)
    pixels = 0.5 + scores[:, None] * WEIGHTS / WEIGHTS.square().sum()
    x = torch.cat([torch.where(vulnerable, 1.0, 0.5)[:, None], pixels], 1).view(-1, 1, 6, 6)
    engine = Engine(PartlyHidden(WEIGHTS, FALSE_WEIGHTS["zero"]), x).using(draws=2)
    state = AttackState(engine, x, torch.ones(12, dtype=torch.long), THREAT, torch.Generator().manual_seed(0))
    parse_attack("cascade")(state)
    assert torch.equal(state.broken, vulnerable)


class Thresholds(nn.Module):
    """Loses confidence for each pixel that is past a threshold. The first pixel sets how much it has to lose."""

    def __init__(self):
        super().__init__()
        self.signs = nn.Parameter(torch.randn(399).sign())

    def forward(self, x):
        pixels = x.flatten(1)
        loss = 80 * (self.signs * (pixels[:, 1:] - 0.5) - 0.0375).relu().mean(1)  # at most 1 on a grey image
        score = 2 * pixels[:, 0].round() + 0.9 - loss
        return torch.stack([-score, score], 1)


def test_pixels_behind_a_threshold_are_found_without_a_long_search():
    vulnerable = torch.arange(20) % 4 == 0
    x = torch.full((20, 1, 20, 20), 0.5)
    x[:, 0, 0, 0] = (~vulnerable).float()
    y = torch.ones(20, dtype=torch.long)
    broken = {}
    for name in ("apgd-ce", "cascade"):
        state = AttackState(Engine(Thresholds(), x), x, y, THREAT, torch.Generator().manual_seed(0))
        parse_attack(name)(state)
        broken[name] = state.broken
    assert not broken["apgd-ce"].any()
    assert torch.equal(broken["cascade"], vulnerable)
    assert state.engine.passes.forward < 500 * len(x)
