import copy
import itertools
import math
from types import SimpleNamespace

import networks
import pytest
import torch
from helpers import THREAT, THREATS, blobs, quick_train, same_weights, set_up, tiny_net
from torch.nn import functional

from toughen import Threat, ToughenError
from toughen.engine import Engine
from toughen.methods import Method, part_names


@pytest.mark.parametrize("objective", ["ce", "trades"])
def test_training_matches_a_loop_written_from_the_papers(objective):
    (x, y), model = blobs(16, dtype=torch.float64), tiny_net().double()
    # A clean start needs no random numbers. TRADES has no gradient there, so it gets radius 0.
    eps = 0.05 * (objective == "ce")
    schedule = {"name": "step", "warmup": 0, "drops": [0.5]}
    run = quick_train(
        model,
        (x, y),
        method=objective,
        threat=Threat("linf", eps),
        epochs=4,
        pgd={"start": "clean"},
        schedule=schedule,
    )
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    for lr in (0.1, 0.1, 0.01, 0.01):
        adv = x.clone()
        for _ in range(10):
            (gradient,) = torch.autograd.grad(functional.cross_entropy(model.eval()(adv.requires_grad_()), y), adv)
            adv = (adv.detach() + eps / 4 * gradient.sign()).clamp(x - eps, x + eps).clamp(0, 1)
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        if objective == "trades":
            model.train()(x)
        functional.cross_entropy(model.train()(adv), y).backward()
        optimizer.step()
    torch.testing.assert_close(run.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("shape", [(6,), (6, 3, 3), (4, 6)], ids=["vector", "map", "tokens"])
@pytest.mark.parametrize("conditional", [True, False])
def test_faats_two_losses_by_hand(shape, conditional):
    clean, adversarial = (torch.randn(2, *shape, dtype=torch.float64, requires_grad=True) for _ in range(2))
    y = torch.tensor([2, 0])
    method, batch = set_up("faat", {"faat": {"conditional": conditional, "weight": 0.5}}, clean, y=y)
    faat, step = (
        method.addons[0],
        SimpleNamespace(batch=batch, features=(clean, adversarial)),
    )
    labels = [[0.05, 0.05, 0.9], [0.9, 0.05, 0.05]] if conditional else [[1.0], [1.0]]

    def entropy(network, features, half):
        raw = []
        with network.heads.register_forward_hook(lambda _, __, output: raw.extend(output.tolist())):
            network(features)
        total = 0
        for logits, label in zip(raw, labels, strict=True):
            target = [label + [0] * len(label), [0] * len(label) + label][half]
            q = [math.exp(z) / sum(map(math.exp, logits)) for z in logits]
            total -= sum(t * math.log(p) for t, p in zip(target, q, strict=True))
        return total / 2

    before = copy.deepcopy(faat.discriminator)
    faat.prepare(step)
    expected = 0.5 * entropy(before, clean, 0) + 0.5 * entropy(before, adversarial, 1)
    assert batch.meter.means()["discriminator_loss"] == pytest.approx(expected, rel=1e-12)
    assert not same_weights(before, faat.discriminator)
    assert adversarial.grad is None

    loss = faat.loss(step)
    assert loss.item() == pytest.approx(0.5 * entropy(faat.discriminator, adversarial, 0), rel=1e-12)
    loss.backward()
    assert adversarial.grad.abs().sum() > 0
    assert clean.grad is None
    assert all(parameter.grad is None for parameter in faat.discriminator.parameters())


@pytest.mark.parametrize(("tau", "rho"), [(0, 0), (1, 0), (3, 0), (1, 0.3)])
def test_fat_stops_as_a_loop_over_single_images_does(tau, rho):
    x, y = blobs(dtype=torch.float64)
    model = quick_train(tiny_net().double(), (x, y), method="natural", epochs=6).model
    y[:3] = (y[:3] + 1) % 3  # wrong from the start
    method, batch = set_up("fat", {"fat": {"tau": tau, "rho": rho, "noise": 0, "step": 0.008}}, y=y, clean=x)
    engine = Engine(model, x)
    ours = method.adversary.perturb(batch, engine, method.objective, THREAT)

    counts = []
    for image, label, point, result in zip(
        x, y, THREAT.sample(x, torch.Generator().manual_seed(0)), ours, strict=True
    ):
        left, taken = tau, 0
        while taken < 10:
            logits = model(point.requires_grad_()[None])[0]
            if max(z for k, z in enumerate(logits) if k != label) - logits[label] > rho:
                if left == 0:
                    break
                left -= 1
            (gradient,) = torch.autograd.grad(functional.cross_entropy(logits, label), point)
            point = (point.detach() + 0.008 * gradient.sign()).clamp(image - 0.05, image + 0.05).clamp(0, 1)
            taken += 1
        counts.append(taken)
        torch.testing.assert_close(result, point.detach())
    assert len(set(counts)) > 2
    assert batch.meter.means()["backward_passes"] == pytest.approx(sum(counts) / len(counts))
    assert engine.passes.backward == sum(min(count + 1, 10) for count in counts), "finished images must leave"


def test_tau_follows_its_schedule():
    taus = lambda **fat: [line["tau"] for line in quick_train(method="fat", epochs=4, fat=fat).history]  # noqa: E731
    assert taus(tau_rises=[0.25, 0.75]) == [0, 1, 1, 2]
    assert taus(tau=2) == [2, 2, 2, 2]
    assert taus()[::3] == [0, 2]


@pytest.mark.parametrize(
    ("spec", "threat"),
    list(
        zip(
            map("+".join, itertools.product(["pgd", "fat"], ["ce", "trades"], ["ce", "faat"])),
            itertools.cycle(THREATS),
        )
    ),
)
def test_every_mix_learns(spec, threat, device):
    spec = spec.removesuffix("+ce")
    history = quick_train(method=spec, threat=threat, epochs=8, device=device).history
    assert history[-1]["train_accuracy"] > 0.8


@pytest.mark.parametrize("layer", ["auto", "conv2"])
def test_faat_on_a_users_module(layer):
    run = quick_train(
        networks.TwoConv(3, 8, 3), method="fat+faat", faat={"layer": layer}, fat={"batch_statistics": True}
    )
    assert run.history[0]["discriminator_loss"] == pytest.approx(math.log(6), abs=0.1)


def test_specs():
    assert part_names("FAAT") == ["pgd", "ce", "faat"]
    assert part_names("faat + trades+fat") == ["fat", "trades", "faat"]
    for spec, message in [("trade", "trades"), ("pgd+fat", "one adversary"), ("natural+faat", "makes none")]:
        with pytest.raises(ToughenError, match=message):
            Method.build(spec, {}, THREAT)
