"""APGD and the transfer attacks, against closed forms and the papers' own recursions."""

import pytest
import torch
from helpers import THREAT, THREATS, linear_net
from torch import nn

import toughen
from toughen.attacks import AttackState, parse_attack
from toughen.engine import Engine

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}


def grey_images(count=4):
    """Return images so far from 0 and 1 that only the ball limits an attack."""
    return 0.4 + 0.2 * torch.rand(count, 3, 8, 8, dtype=torch.float64)


def lengths(delta, order):
    return torch.linalg.vector_norm(delta, order, dim=(1, 2, 3), keepdim=True)


def project_onto_ball(delta, threat):
    """Return the textbook projection, which for l1 is by sorting (Duchi et al. 2008)."""
    if threat.norm == "linf":
        return delta.clamp(-threat.eps, threat.eps)
    if threat.norm == "l2":
        return delta * (threat.eps / lengths(delta, 2)).clamp(max=1)
    sizes = delta.flatten(1).abs().sort(descending=True).values
    thresholds = (sizes.cumsum(1) - threat.eps) / torch.arange(1, sizes.shape[1] + 1)
    threshold = thresholds.amax(1).clamp(min=0).view(-1, 1, 1, 1)
    return delta.sign() * (delta.abs() - threshold).clamp(min=0)


class Bowl(nn.Module):
    """Always predicts class 0, but less surely the nearer the image is to `centre`."""

    def __init__(self, centre):
        super().__init__()
        self.centre = nn.Parameter(centre)

    def forward(self, x):
        confidence = 1 + (x - self.centre).square().sum((1, 2, 3))
        return torch.stack([confidence, -confidence], 1)


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_apgd_finds_the_point_of_the_ball_that_is_nearest_to_a_bowls_centre(threat):
    x = grey_images()
    centre = grey_images(1)
    found = toughen.attack(Bowl(centre), x, torch.zeros(4, dtype=torch.long), "apgd-ce:restarts=1", threat=threat)
    optimum = x + project_onto_ball(centre - x, threat)
    clean_distance = lengths(x - centre, 2)
    share_gained = (clean_distance - lengths(found - centre, 2)) / (clean_distance - lengths(optimum - centre, 2))
    assert share_gained.min() > 0.97
    assert share_gained.max() < 1 + 1e-9


@pytest.fixture
def queries(monkeypatch):
    """A list that collects every batch at which an attack asks for a gradient."""
    asked = []
    gradient = Engine.gradient

    def recording(engine, x, loss, target):
        asked.append(x.clone())
        return gradient(engine, x, loss, target)

    monkeypatch.setattr(Engine, "gradient", recording)
    return asked


def run_attack(name, model, x, y, threat):
    state = AttackState(Engine(model, x), x, y, threat, torch.Generator().manual_seed(1), stop_early=False)
    parse_attack(name)(state)
    return state.found


def log_odds_gradient(model, x, y):
    x = x.clone().requires_grad_()
    right = model(x).softmax(1)[torch.arange(len(x)), y]
    return torch.autograd.grad(((1 - right) / right).log().sum(), x)[0]


def step_along(velocity, size, threat):
    if threat.norm == "linf":
        return size * velocity.sign()
    if threat.norm == "l2":
        return size * velocity / lengths(velocity, 2)
    return size / threat.eps * velocity / lengths(velocity, torch.inf)  # for a radius of 1 or more


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize(("name", "neighbours"), [("mi-5", 0), ("vmi-5", 20)])
def test_momentum_and_variance_tuning_follow_the_papers(name, neighbours, threat, queries):
    model = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.Tanh(), nn.Linear(16, 3)).double()
    model[1].weight.data *= 10  # so that the gradient changes across the ball
    x = grey_images()
    y = model(x).argmax(1)
    found = run_attack(name, model, x, y, threat)
    assert len(queries) == 5 * (1 + neighbours)

    point = x
    velocity = torch.zeros_like(x)
    variance = torch.zeros_like(x)
    for _, *nearby in torch.stack(queries).split(1 + neighbours):
        gradient = log_odds_gradient(model, point, y)
        velocity = velocity + (gradient + variance) / lengths(gradient + variance, 1)
        if nearby:
            farthest = lengths(torch.cat([other - point for other in nearby]), ORDERS[threat.norm]).max()
            assert 1.4 * threat.eps < farthest < 1.5001 * threat.eps
            variance = sum(log_odds_gradient(model, other, y) for other in nearby) / neighbours - gradient
        point = x + project_onto_ball(point + step_along(velocity, threat.eps / 5, threat) - x, threat)
    torch.testing.assert_close(found, point)


@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_diverse_inputs_send_the_gradient_back_through_the_resizing(threat, queries):
    model = linear_net((1, 32, 32))
    x = torch.linspace(0.4, 0.6, 1024, dtype=torch.float64).view(1, 1, 32, 32)
    y = model(x).argmax(1)
    found = run_attack("di-1:diversity=1:step=0.1", model, x, y, threat)

    # All pixels differ, so the image that the model saw tells where each of its pixels came from.
    seen = queries[0].flatten()
    copied = seen > 0
    origin = torch.searchsorted(x.flatten(), seen[copied])
    assert torch.equal(x.flatten()[origin], seen[copied])
    assert (origin // 32).diff().min() >= 0, "rows keep their order"
    assert (7 / 8) ** 2 <= copied.float().mean() < 1, "the padding takes at most an eighth of each side"
    weight = model[1].weight.detach()
    gradient = torch.zeros_like(seen).index_add(0, origin, (weight[1 - y] - weight[y])[0, copied])
    expected = x + project_onto_ball(step_along(gradient.view_as(x), 0.1, threat), threat)
    torch.testing.assert_close(found, expected)


def test_diverse_inputs_resize_half_of_the_time(queries):
    model = linear_net()
    x = grey_images(1)
    run_attack("di-200", model, x, model(x).argmax(1), THREAT)
    padded = [bool((seen == 0).any()) for seen in queries]
    # At this size, the padding is lost in shrinking back unless it is above or to the left: 3 times in 4.
    assert sum(padded) / 200 == pytest.approx(0.5 * 0.75, abs=0.08)
