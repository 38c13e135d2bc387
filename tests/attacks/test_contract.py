"""What holds for every attack in every norm."""

import copy

import pytest
import torch
from helpers import THREATS, blobs, linear_net, same_weights, tiny_net

import toughen
from toughen import Threat
from toughen.attacks import ATTACKS

SHORT = {
    "square": ":steps=60",
    "cw-l2": ":steps=30:rounds=2:constant=1",
    "cw-min-inf": ":steps=20:rounds=3:constant=1",
}
CASES = [
    pytest.param(name + SHORT.get(name, ":steps=5" * kind.has_steps), threat, id=f"{name}-{threat.norm}")
    for name, kind in ATTACKS.items()
    for threat in THREATS
    if threat.norm in kind.norms
]


@pytest.fixture(autouse=True)
def _short_random_search(monkeypatch):
    from toughen.attacks import autoattack, masking, square

    monkeypatch.setattr(autoattack, "SquareOptions", lambda: square.SquareOptions(steps=30))
    monkeypatch.setattr(masking, "_SQUARE_ROUNDS", (range(10), range(10, 20), range(20, 30)))


@pytest.mark.parametrize(("shape", "classes"), [((1, 5, 13), 2), ((2, 2, 4), 3), ((3, 9, 8), 5)])
@pytest.mark.parametrize(("name", "threat"), CASES)
def test_contract(name, threat, shape, classes, device):
    model = tiny_net(classes, shape[0], dropout=0.5).to(device)
    x = (1.6 * blobs(4, shape=shape)[0] - 0.3).clamp(0, 1).to(device)
    y = copy.deepcopy(model).eval()(x).argmax(1)
    before, images, state = copy.deepcopy(model), x.clone(), torch.get_rng_state()
    with torch.inference_mode():
        found = toughen.attack(model, x, y, name, threat=threat)
    assert (found.shape, found.dtype, found.device, found.requires_grad) == (x.shape, x.dtype, x.device, False)
    order = {"linf": torch.inf, "l2": 2, "l1": 1}[threat.norm]
    assert (found - x).flatten(1).norm(order, dim=1).max() <= threat.eps * (1 + 1e-4)
    assert 0 <= found.min() <= found.max() <= 1
    assert torch.equal(x, images)
    assert torch.equal(torch.get_rng_state(), state)
    assert same_weights(model, before)
    assert all(layer.training for layer in model.modules())
    assert all(parameter.grad is None and parameter.requires_grad for parameter in model.parameters())


def exact_distances(model, x, y, norm):
    """To a linear model's nearest boundary, for images so far from the box that it does not matter."""
    weight, logits = model[1].weight.detach(), model(x).detach()
    dual = (weight[y][:, None] - weight).norm({"linf": 1, "l2": 2, "l1": torch.inf}[norm], dim=2)
    return ((logits.gather(1, y[:, None]) - logits) / dual).nan_to_num(torch.inf).amin(1)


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
    model, x = linear_net((1, 6, 6), 5), 0.45 + 0.1 * torch.rand(80, 1, 6, 6, dtype=torch.float64)
    model[1].bias.data -= model(torch.full_like(x[:1], 0.5))[0].detach()  # all boundaries meet in the middle
    distances = exact_distances(model, x, y := model(x).argmax(1), norm)
    eps = float(distances.quantile(0.6))
    robust = toughen.evaluate(model, (x, y), attacks=name, threat=Threat(norm, eps), progress=False).robust
    assert eps < 0.45
    assert robust[distances > eps].all()
    assert (distances < eps / slack).any()
    assert not robust[distances < eps / slack].any()
