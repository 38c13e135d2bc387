"""Adversarial training of a model that hides its gradient."""

import pytest
import torch
from helpers import quick_train
from torch import nn

import toughen
from toughen import ToughenError

HIDING = {
    "round": lambda x: (x * 255).round() / 255,
    "no_grad": torch.no_grad()(torch.clone),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
}


class Prepared(nn.Module):
    def __init__(self, prepare, zero_head=False):
        super().__init__()
        self.prepare = prepare
        self.linear = nn.Linear(64, 2)
        if zero_head:
            nn.init.zeros_(self.linear.weight)

    def forward(self, x):
        return self.linear(self.prepare(x).flatten(1) - 0.5)


def train(model, method="pgd"):
    """Each pixel hints at the class by less than the radius, so a real attack leaves almost no image right."""
    y = torch.arange(64) % 2
    x = 0.45 + 0.1 * y.view(-1, 1, 1, 1) + 0.02 * torch.randn(64, 1, 8, 8)
    threat = toughen.Threat("linf", 0.1)
    return quick_train(model, (x, y), method=method, threat=threat, eps_warmup=0, epochs=4, lr=0.009)


@pytest.mark.parametrize(
    ("hiding", "method", "zero_head"),
    [("round", "pgd", True), ("no_grad", "fast", False), ("numpy", "pgd", False), ("round", "free", False)],
)
def test_training_attacks_through_a_masked_gradient(hiding, method, zero_head):
    run = train(Prepared(HIDING[hiding], zero_head), method)
    assert run.history[-1]["train_accuracy"] < 0.6
    assert [warning.code for warning in run.warnings] == ["trained-with-bpda"]


def test_rounding_is_bypassed_in_front_of_a_saturating_head():
    assert train(nn.Sequential(Prepared(HIDING["round"]), nn.Tanh())).history[-1]["train_accuracy"] < 0.6
    assert train(nn.Sequential(Prepared(lambda x: x), nn.Tanh())).warnings == []


def test_a_zero_head_is_no_masked_gradient():
    assert train(Prepared(lambda x: x, zero_head=True)).warnings == []


@pytest.mark.parametrize("seed", range(3))
def test_a_sparse_gradient_is_no_masked_gradient(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.MaxPool2d(2), nn.Conv2d(1, 4, 3), nn.Flatten(), nn.Linear(16, 2))
    assert train(model, "fast").warnings == []


def test_a_gradient_that_cannot_be_had_is_refused():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), nn.Linear(8, 2))
    model[1].register_forward_hook(lambda layer, inputs, output: output.detach())
    with pytest.raises(ToughenError, match="no gradient"):
        train(model)
    assert train(model, "natural").warnings == []
