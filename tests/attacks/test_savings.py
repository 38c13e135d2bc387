"""What the attacks do to save time must leave their budgets and their verdicts as they were."""

import pytest
import torch
from helpers import THREAT, THREATS, linear_net
from torch import nn

from toughen import Threat
from toughen.attacks import AttackState, parse_attack
from toughen.engine import Engine, Gradient
from toughen.threats import SquareRules


def attacked(name, engine, x, y, threat):
    state = AttackState(engine, x, y, threat, torch.Generator().manual_seed(0))
    parse_attack(name)(state)
    return state


def brightness_net(weight):
    """Return a model that always predicts class 0, and whose other logit is `weight` times the sum of pixels."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2)).double().requires_grad_(False)
    model[1].weight.copy_(torch.tensor([[0.0], [weight]]))
    model[1].bias.copy_(torch.tensor([1000.0, 0]))
    return model


def grey_images(count):
    return torch.full((count, 1, 8, 8), 0.5, dtype=torch.float64), torch.zeros(count, dtype=torch.long)


@pytest.mark.parametrize("acceptance", [0, 0.1, 1])
def test_square_accepts_as_many_proposals_as_if_it_asked_in_turn(acceptance, monkeypatch):
    def brighten_or_darken(sampler, x, points, side):
        is_better = torch.rand(len(x), 1, 1, 1, generator=sampler.generator) < acceptance
        return points + 1e-5 * (2 * is_better.double() - 1)

    sampler = THREAT.rules(SquareRules).sampler
    monkeypatch.setattr(sampler, "start", lambda _, x: x.clone())
    monkeypatch.setattr(sampler, "propose", brighten_or_darken)
    x, y = grey_images(4)
    engine = Engine(brightness_net(1), x)
    state = attacked("square-500", engine, x, y, THREAT)
    accepted = (state.found - x).mean() / 1e-5
    assert accepted == pytest.approx(500 * acceptance, abs=10 if acceptance == 0.1 else 1e-3)
    if acceptance == 0:
        assert engine.passes.forward == 4 * (1 + 500 + 1)  # with the start and the verdict
    else:
        assert engine.passes.forward > 4 * (1 + 500 + 1), "some proposals were made ahead, and thrown away"


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("name", ["apgd-t", "fab-t"])
def test_an_image_without_a_gradient_is_not_asked_about_again(name, threat):
    x, y = grey_images(4)
    engine = Engine(brightness_net(0), x)
    attacked(name, engine, x, y, threat)
    assert engine.passes.backward <= 3 * len(x)  # once for each radius of l1's warm-up


class RoughEngine:
    """Stands in for an engine in low precision: one entry in 24 of each gradient has the wrong sign."""

    def __init__(self, engine, is_low_precision=True):
        self.engine = engine
        self.is_low_precision = is_low_precision

    def __getattr__(self, name):
        return getattr(self.engine, name)

    def using(self, float32=False, **changes):
        return RoughEngine(self.engine.using(**changes), self.is_low_precision and not float32)

    def gradient(self, x, loss, target):
        logits, losses, gradient = self.engine.gradient(x, loss, target)
        if self.is_low_precision:
            gradient[..., ::4, ::6] *= -1
        return Gradient(logits, losses, gradient)


@pytest.mark.parametrize("name", ["apgd-ce", "apgd-t", "fab-t", "cascade"])
def test_low_precision_costs_no_image(name):
    model = linear_net((1, 12, 12))
    weight = model[1].weight.detach()
    weight.copy_(weight[0].sign() * torch.tensor([[-0.1], [0.1]]))
    rise = (weight[1] - weight[0]).view(1, 1, 12, 12)
    model[1].bias.data = -weight.sum(1) / 2  # so that the boundary passes through grey
    distances = torch.tensor([0.5, 0.9, 0.95, 0.98, 1.02, 1.1, 2], dtype=torch.float64)  # in radii
    x = 0.5 - 0.02 * distances.view(-1, 1, 1, 1) * rise.sign()
    y = torch.zeros(len(x), dtype=torch.long)
    state = attacked(name, RoughEngine(Engine(model, x)), x, y, Threat("linf", 0.02))
    assert torch.equal(state.broken, distances < 1)
