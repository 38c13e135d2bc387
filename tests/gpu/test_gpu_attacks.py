"""Every attack in every norm on a GPU, and verdicts against those of the CPU."""

import copy

import pytest
import torch
from helpers import THREAT, THREATS, blobs, quick_train, tiny_net
from torch import nn

import toughen
from toughen.attacks import ATTACKS

ORDERS = {"linf": torch.inf, "l2": 2, "l1": 1}
SHORT_OPTIONS = {
    "square": ":steps=20",
    "cw-l2": ":steps=20:rounds=2:constant=1",
    "cw-min-inf": ":steps=10:rounds=2:constant=1",
    "vmi": ":steps=3:neighbours=2",
}


def every_attack_and_threat():
    cases = []
    for name, definition in ATTACKS.items():
        spec = name + SHORT_OPTIONS.get(name, ":steps=5" if definition.has_steps else "")
        for threat in THREATS:
            if definition.only_norm in (None, threat.norm) and not definition.is_thorough:
                cases.append(pytest.param(spec, threat, id=f"{name}-{threat.norm}"))
    return cases


def check_attack(model, device, spec, threat, **options):
    """The images must be allowed, and the model on the CPU must find them harder than the clean ones."""
    x, y = blobs(12)
    found = toughen.attack(
        copy.deepcopy(model).to(device), x.to(device), y.to(device), spec, threat=threat, **options
    )
    assert found.device == device
    found = found.cpu()
    assert (found - x).flatten(1).norm(ORDERS[threat.norm], dim=1).max() <= threat.eps * (1 + 1e-4)
    assert 0 <= found.min() <= found.max() <= 1
    return nn.functional.cross_entropy(model(found), y) - nn.functional.cross_entropy(model(x), y)


@pytest.mark.parametrize(("spec", "threat"), every_attack_and_threat())
def test_an_attack_finds_allowed_and_harder_images(spec, threat, trained, gpu, notices):
    rise = check_attack(trained, gpu, spec, threat)
    assert not notices()
    finds_least_change = spec.startswith(("fab", "cw-l2", "cw-min"))  # which may lie outside the threat
    assert rise >= 0 if finds_least_change else rise > 0


@pytest.mark.parametrize("spec", ["pgd-5:target=random", "pgd-5:target=least-likely", "pgd-5:restarts=2"])
def test_targets_and_restarts(spec, trained, gpu):
    assert check_attack(trained, gpu, spec, THREAT) > 0


def linear_model_and_distances(norm):
    """Return a linear model, images near mid-grey, their labels, and their exact distances to a boundary."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(36, 2)).requires_grad_(False)
    x = 0.45 + 0.1 * torch.rand(24, 1, 6, 6)
    model[1].bias -= model(torch.full_like(x[:1], 0.5))[0]
    logits = model(x)
    dual_order = {"linf": 1, "l2": 2, "l1": torch.inf}[norm]
    distances = logits.diff().abs()[:, 0] / model[1].weight.diff(dim=0)[0].norm(dual_order)
    return model, x, logits.argmax(1), distances


@pytest.mark.usefixtures("few_steps")
@pytest.mark.parametrize("norm", ORDERS)
@pytest.mark.parametrize("name", [name for name, definition in ATTACKS.items() if definition.is_thorough])
def test_verdicts_match_a_linear_models_exact_distances(name, norm, gpu):
    model, x, y, distances = linear_model_and_distances(norm)
    eps = float(distances.sort().values[13:15].mean())
    threat = toughen.Threat(norm, eps)
    result = toughen.evaluate(model, (x, y), attacks=name, threat=threat, device=gpu, progress=False)
    assert result.robust[distances > eps].all()
    assert not result.robust[distances < eps / 1.5].any()


class Rounding(nn.Module):
    def forward(self, x):
        return (32 * x).round() / 32


class Noisy(nn.Module):
    def forward(self, x):
        return x + 0.01 * torch.randn_like(x)


@pytest.mark.usefixtures("few_steps")
@pytest.mark.parametrize("layer", [nn.Identity, Rounding, Noisy])
def test_an_evaluation_agrees_with_the_cpus(layer, trained, gpu):
    model = nn.Sequential(layer(), trained)
    attacks = "fgsm" if layer is Noisy else "cascade"  # each step on a random model takes many draws
    on_gpu, on_cpu = (
        toughen.evaluate(model, blobs(24), attacks=attacks, eps=0.05, device=device, progress=False)
        for device in (gpu, "cpu")
    )
    assert 0 < on_cpu.robust_accuracy < on_cpu.clean_accuracy
    assert on_gpu.clean_accuracy == pytest.approx(on_cpu.clean_accuracy, abs=0.1 if layer is Noisy else 0)
    assert on_gpu.robust_accuracy == pytest.approx(on_cpu.robust_accuracy, abs=0.1)
    assert on_gpu.warning_codes == on_cpu.warning_codes
    assert next(model.parameters()).is_cpu


def test_a_transfer_attack(trained, gpu):
    sources = [trained, tiny_net()]
    result = toughen.evaluate(
        trained, blobs(24), attacks="mi-5:ila", eps=0.1, sources=sources, device=gpu, progress=False
    )
    assert result.robust_accuracy < result.clean_accuracy


def own_fgsm(model, x, y, threat):
    (gradient,) = torch.autograd.grad(nn.functional.cross_entropy(model(x.requires_grad_()), y), x)
    return threat.project(x, x + threat.eps * gradient.sign()).cpu()


@pytest.mark.parametrize("attack", [own_fgsm, "pgd-3:loss=dlr:eot=2"], ids=["function", "options"])
def test_an_own_attack_or_loss_finds_allowed_and_harder_images(attack, trained, gpu):
    assert check_attack(trained, gpu, attack, THREAT) > 0


def test_an_own_attack_is_an_adversary_too(gpu):
    run = quick_train(method=own_fgsm, device=gpu, epochs=1)
    assert (run.history[0]["backward_passes"], run.history[0]["outside_threat"]) == (1, 0)
