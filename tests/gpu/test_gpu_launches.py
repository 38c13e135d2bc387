"""A GPU is fed with few launches and waits, and the forms of the work that allow it give the CPU's answers."""

import pytest
import torch
from helpers import THREATS, blobs, quick_train
from torch import nn

import toughen
from toughen.training.muon import Muon
from toughen.training.trainer import Trainer


def launches_of_an_update(simulator, monkeypatch, **settings):
    counts = []
    update = Trainer.update

    def counted(trainer, batch):
        before = simulator.launches.total()
        update(trainer, batch)
        counts.append(simulator.launches.total() - before)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "update", counted)
        quick_train(device="cuda", **settings)
    return counts[-2]


def test_l2_and_l1_take_under_twice_the_launches_of_linf(simulator, monkeypatch):
    linf, l2, l1 = (launches_of_an_update(simulator, monkeypatch, method="pgd", threat=t) for t in THREATS)
    assert max(l2, l1) < 2 * linf


@pytest.mark.parametrize("threat", THREATS, ids=str)
@pytest.mark.parametrize("name", ["apgd-ce:restarts=1", "square"])
def test_an_attack_waits_at_most_once_a_step(name, threat, simulator):
    model = quick_train(method="natural", epochs=10, lr=0.05).model.to("cuda")
    x, y = (tensor.to("cuda") for tensor in blobs(12))

    def waits(steps):
        before = simulator.waits.total()
        result = toughen.evaluate(model, (x, y), attacks=f"{name}:steps={steps}", threat=threat, progress=False)
        assert result.robust.any()
        return simulator.waits.total() - before

    assert waits(100) - waits(50) <= 50


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("scale", [1e-3, 0.1, 10])
def test_a_projection_gives_the_cpus_answer(norm, scale, gpu):
    """The two devices solve it by different methods. Some pixels are saturated, equal or unchanged."""
    x = (1.4 * torch.rand(32, 3, 16, 16) - 0.2).clamp(0, 1)
    delta = scale * torch.randn_like(x) * (torch.rand_like(x) < torch.linspace(0, 1, 32).view(-1, 1, 1, 1))
    delta[::3] = scale * delta[::3].sign()
    for eps in (0, 0.05, 3, 25):
        threat = toughen.Threat(norm, eps)
        on_gpu = threat.project(x.to(gpu), (x + delta).to(gpu))
        assert threat.allows(x.to(gpu), on_gpu).all()
        exact = threat.project(x.double(), (x + delta).double())
        torch.testing.assert_close(on_gpu.cpu(), exact.float(), atol=2e-5 * max(1, scale), rtol=0)


def test_an_l1_budget_that_whole_pixels_use_up_is_spent_exactly(gpu):
    """Beyond those pixels the sum is flat, and a GPU's running total of it wavers by rounding."""
    room = 0.1 + 0.05 * torch.rand(256, 40)
    room *= 5 / room.sum(1, keepdim=True)
    x = torch.cat([1 - room, torch.zeros(256, 24)], 1).view(-1, 1, 8, 8)
    moves = torch.cat([room + 0.1 + 0.2 * torch.rand(256, 40), 0.05 * torch.rand(256, 24)], 1)
    target = x + moves.view_as(x)
    threat = toughen.Threat("l1", 5)
    exact = threat.project(x.double(), target.double())
    torch.testing.assert_close(threat.project(x.to(gpu), target.to(gpu)).cpu(), exact.float(), atol=1e-3, rtol=0)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


def test_apgd_notices_gradients_that_are_not_finite(gpu):
    """Only the black pixels matter, and their gradient is infinite."""
    model = nn.Sequential(Root(), nn.Flatten(), nn.Linear(4, 2)).requires_grad_(False)
    model[2].weight.copy_(torch.tensor([[0.0] * 4, [1.0] * 4]))
    model[2].bias.copy_(torch.tensor([0.85, 0]))
    data = torch.zeros(8, 1, 2, 2), torch.zeros(8, dtype=torch.long)
    result = toughen.evaluate(model, data, attacks="apgd-ce:steps=3", eps=0.05, device=gpu, progress=False)
    assert result.clean_accuracy == 1
    assert result.robust_accuracy == 0


def test_muon_is_replayed_and_ends_where_it_does_on_a_cpu(gpu):
    def moves(device):
        torch.manual_seed(0)
        weights = [
            nn.Parameter(torch.zeros(shape).to(device)) for shape in [(32, 4, 3, 3), (32, 4, 3, 3), (40, 24)]
        ]
        optimizer = Muon(weights, lr=0.1, momentum=0.9, weight_decay=0.1)
        for _ in range(6):
            for weight in weights:
                weight.grad = torch.randn(weight.shape).to(device)
            optimizer.step()
        return torch.cat([weight.detach().cpu().flatten() for weight in weights])

    assert torch.dist(moves(gpu), moves("cpu")) < 0.05 * moves("cpu").norm()


@pytest.mark.parametrize(("method", "for_each_layer"), [("natural", 0), ("natural+awp", 1)])
def test_muon_launches_nothing_for_each_layer_and_awp_one_product(method, for_each_layer, simulator, monkeypatch):
    def launches(depth):
        hidden = [nn.Linear(24, 24) for _ in range(depth)]
        model = nn.Sequential(nn.Flatten(), nn.Linear(192, 24), *hidden, nn.Linear(24, 3))
        settings = {"model": model, "method": method, "optimizer": "muon"}
        if "awp" in method:
            settings["awp"] = {"warmup": 0}
        return launches_of_an_update(simulator, monkeypatch, **settings)

    assert launches(depth=8) - launches(depth=1) == 7 * for_each_layer
