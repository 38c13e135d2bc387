"""A norm that toughen has never heard of needs only its class and a line in the registry."""

import math

import pytest
import torch
from helpers import blobs, linear_net, quick_train
from torch.nn.functional import cross_entropy

import toughen
from toughen import Threat, ToughenError
from toughen.threats import NORMS, ApgdRules, Norm

WEIGHTS = torch.tensor([1.0, 2.0, 4.0]).view(3, 1, 1)


class Tinted(Norm):
    """An l-inf norm in which red may change by the radius, green by half of it and blue by a quarter."""

    order = math.inf
    dual_order = 1
    usual_radius = 0.05
    sentence = "tint the image by up to {}"

    def largest_radius(self, values):
        return 4

    def measure(self, delta):
        return (delta * WEIGHTS).flatten(1).abs().amax(1)

    def noise(self, x, generator):
        return torch.empty_like(x).uniform_(-1, 1, generator=generator) / WEIGHTS

    def direction(self, gradient):
        return gradient.sign() / WEIGHTS

    def project(self, x, candidate, radius):
        reach = radius / WEIGHTS.to(x)
        return candidate.clamp(x - reach, x + reach).clamp(0, 1)


class TintedWithApgd(Tinted):
    def attack_rules(self):
        return [ApgdRules(random_start=lambda x, radius, generator: x.clone(), update="momentum")]


@pytest.fixture(autouse=True)
def _registered(monkeypatch):
    monkeypatch.setitem(NORMS, "tinted", Tinted())
    monkeypatch.setitem(NORMS, "tinted-apgd", TintedWithApgd())


def worst_images(model, x, y, eps):
    """Return the closed-form optimum for a linear model of two classes."""
    weight = model[1].weight.detach()
    return (x + eps * (weight[1 - y] - weight[y]).view_as(x).sign() / WEIGHTS).clamp(0, 1)


@pytest.mark.parametrize(("norm", "attack"), [("tinted", "pgd-10"), ("tinted-apgd", "apgd-ce-10")])
def test_evaluation_gives_a_linear_models_exact_verdicts(norm, attack):
    model = linear_net()
    x, _ = blobs(200, dtype=torch.float64)
    y = model(x).argmax(1)
    worst = worst_images(model, x, y, 0.02)
    result = toughen.evaluate(model, (x, y), attacks=attack, threat=Threat(norm, 0.02), progress=False)
    assert 0.1 < result.robust_accuracy < 0.9
    assert torch.equal(result.robust, model(worst).argmax(1) == y)
    assert result.threat.describe() == "tint the image by up to 0.02"


def test_training_minimises_the_loss_on_the_worst_images():
    model = linear_net().float()
    x, y = blobs(classes=2)
    expected = cross_entropy(model(worst_images(model, x, y, 0.05)), y).item()
    run = quick_train(model, (x, y), method="pgd", threat=Threat("tinted", 0.05), batch_size=48, validation=0)
    first, second = run.history
    assert first["loss"] == pytest.approx(expected, rel=1e-4)
    assert second["loss"] < first["loss"]


@pytest.mark.parametrize(
    ("norm", "attack", "missing"),
    [
        ("tinted", "apgd-ce", "APGD"),
        ("tinted", "apgd-t", "APGD"),
        ("tinted", "fab-t", "FAB"),
        ("tinted", "square", "Square"),
        ("tinted-apgd", "autoattack", "FAB"),
        ("tinted-apgd", "cascade", "the cascade"),
    ],
)
def test_an_attack_refuses_a_norm_without_its_rules(norm, attack, missing):
    with pytest.raises(ToughenError, match=f"{norm} has no rules for {missing}; use .* pgd-100"):
        toughen.evaluate(linear_net(), blobs(classes=2), attacks=attack, threat=Threat(norm, 0.02))
