"""What holds for every attack in every norm."""

import copy

import pytest
import torch
from helpers import THREATS, blobs, linear_net, same_weights, shorten_cascade, shorten_square, tiny_net

import toughen
from toughen import Threat
from toughen.attacks import ATTACKS, AttackDefinition

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}
DUAL_ORDERS = {"linf": 1, "l2": 2, "l1": torch.inf}
SHORT_OPTIONS = {
    "square": ":steps=60",
    "cw-l2": ":steps=30:rounds=2:constant=1",
    "cw-min-inf": ":steps=20:rounds=3:constant=1",
}
EFFECTIVE_OPTIONS = {
    "square": ":steps=300",
    "di": ":steps=20:diversity=0.2",  # resizing scrambles the gradient of a model with random weights
    "cw-l2": ":steps=40:rounds=3:constant=1:lr=0.003",
    "cw-min-inf": ":steps=20:rounds=40:constant=1:lr=0.002",
}


def every_attack_and_threat(options):
    """Return the test cases. An attack has its entry in `options`, or else five steps."""
    cases = []
    for name, definition in ATTACKS.items():
        default = ":steps=5" if definition.has_steps else ""
        for threat in THREATS:
            if definition.only_norm in (None, threat.norm):
                cases.append(pytest.param(name + options.get(name, default), threat, id=f"{name}-{threat.norm}"))
    return cases


@pytest.fixture(autouse=True)
def _short_square(monkeypatch):
    shorten_square(monkeypatch)


@pytest.mark.parametrize(("shape", "classes"), [((1, 5, 13), 2), ((2, 2, 4), 3), ((3, 9, 8), 5)])
@pytest.mark.parametrize(("name", "threat"), every_attack_and_threat(SHORT_OPTIONS))
def test_returns_allowed_images_and_leaves_all_else_alone(name, threat, shape, classes, device, monkeypatch):
    shorten_cascade(monkeypatch)
    model = tiny_net(classes, shape[0], dropout=0.5).to(device)
    x = (1.6 * blobs(4, shape=shape)[0] - 0.3).clamp(0, 1).to(device)
    y = copy.deepcopy(model).eval()(x).argmax(1)
    model_before = copy.deepcopy(model)
    x_before = x.clone()
    rng_before = torch.get_rng_state()
    with torch.inference_mode():
        found = toughen.attack(model, x, y, name, threat=threat)
    assert (found.shape, found.dtype, found.device, found.requires_grad) == (x.shape, x.dtype, x.device, False)
    assert (found - x).flatten(1).norm(ORDERS[threat.norm], dim=1).max() <= threat.eps * (1 + 1e-4)
    assert 0 <= found.min() <= found.max() <= 1
    assert torch.equal(x, x_before)
    assert torch.equal(torch.get_rng_state(), rng_before)
    assert same_weights(model, model_before)
    assert all(layer.training for layer in model.modules())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


def linear_model_and_distances(classes, count, norm):
    """Return a linear model, images, their labels, and their exact distances to the nearest boundary.

    The images are so close to mid-grey, where all boundaries meet, that [0, 1] does not matter.
    """
    model = linear_net((1, 6, 6), classes)
    x = 0.45 + 0.1 * torch.rand(count, 1, 6, 6, dtype=torch.float64)
    model[1].bias.data -= model(torch.full_like(x[:1], 0.5))[0].detach()
    logits = model(x).detach()
    y = logits.argmax(1)
    weight = model[1].weight.detach()
    dual_lengths = (weight[y][:, None] - weight).norm(DUAL_ORDERS[norm], dim=2)
    distances = (logits.gather(1, y[:, None]) - logits) / dual_lengths
    return model, x, y, distances.nan_to_num(torch.inf).amin(1)


def check_fools_a_linear_model(name, norm):
    """The attack must cross every boundary that is within half of the radius, and stay inside the ball."""
    model, x, y, distances = linear_model_and_distances(classes=2, count=24, norm=norm)
    eps = 2 * float(distances.quantile(0.6))
    found = toughen.attack(model, x, y, name, threat=Threat(norm, eps))
    assert (found - x).flatten(1).norm(ORDERS[norm], dim=1).max() <= eps * (1 + 1e-9)
    fooled = model(found).argmax(1) != y
    assert fooled[distances < eps / 2].all(), "the attack missed a near boundary"


@pytest.mark.parametrize(("name", "threat"), every_attack_and_threat(EFFECTIVE_OPTIONS))
def test_fools_a_linear_model(name, threat):
    check_fools_a_linear_model(name, threat.norm)


def returns_its_input(state):
    state.judge(torch.arange(len(state.x)), state.x)


def leaves_the_ball(state):
    state.judge(torch.arange(len(state.x)), 1 - state.x.round())  # fools the model, from far away


@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("faulty", [returns_its_input, leaves_the_ball])
def test_the_contract_fails_a_faulty_attack(faulty, norm, monkeypatch):
    monkeypatch.setitem(ATTACKS, "faulty", AttackDefinition(faulty, "must fail"))
    with pytest.raises(AssertionError, match="missed a near boundary"):
        check_fools_a_linear_model("faulty", norm)


@pytest.mark.parametrize(
    ("name", "norm", "slack"),
    [
        *((name, norm, 1.01) for name in ("cascade", "autoattack", "apgd-t") for norm in ("linf", "l2")),
        *((name, "l1", 1.1) for name in ("cascade", "autoattack", "apgd-t")),
        *(("fab-t", norm, 1.03) for norm in ("linf", "l2", "l1")),
        ("square-1000", "linf", 1.4),
        ("square-1000", "l2", 1.6),
        ("square-1000", "l1", 2),
        ("cw-l2:steps=150:rounds=7:lr=0.003", "l2", 1.3),
        ("cw-min-inf:steps=60:lr=0.002:constant=0.1", "linf", 1.5),
    ],
)
def test_verdicts_match_a_linear_models_exact_distances(name, norm, slack):
    model, x, y, distances = linear_model_and_distances(classes=5, count=80, norm=norm)
    eps = float(distances.quantile(0.6))
    robust = toughen.evaluate(model, (x, y), attacks=name, threat=Threat(norm, eps), progress=False).robust
    assert eps < 0.45
    assert robust[distances > eps].all()
    assert (distances < eps / slack).any()
    assert not robust[distances < eps / slack].any()
