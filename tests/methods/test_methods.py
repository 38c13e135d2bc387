"""Whole methods, against loops and losses written from their papers."""

import copy
import itertools
import math
from types import SimpleNamespace

import networks
import pytest
import torch
from helpers import THREAT, THREATS, blobs, quick_train, same_weights, set_up, tiny_net
from torch.nn import functional

from toughen import ToughenError
from toughen.engine import Engine
from toughen.methods import PARTS, Method, part_names

EPS = THREAT.eps
# One batch an epoch, so that the order of the images does not matter.
X, Y = blobs(16, dtype=torch.float64)
LEARNING_RATES = (0.1, 0.1, 0.01, 0.01)
SCHEDULE = {"name": "step", "warmup": 0, "drops": [0.5]}


def train_with_toughen(method, **settings):
    return quick_train(tiny_net().double(), (X, Y), method=method, epochs=4, schedule=SCHEDULE, **settings).model


def train_by_hand(loss_of_epoch):
    model = tiny_net().double()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-4)
    for epoch, lr in enumerate(LEARNING_RATES):
        optimizer.param_groups[0]["lr"] = lr
        optimizer.zero_grad()
        loss_of_epoch(model, epoch).backward()
        optimizer.step()
    return model


def pgd_by_hand(model, start, loss_of_logits):
    model.eval()
    point = start.clone()
    for _ in range(10):
        point.requires_grad_()
        (gradient,) = torch.autograd.grad(loss_of_logits(model(point)), point)
        point = (point.detach() + EPS / 4 * gradient.sign()).clamp(X - EPS, X + EPS).clamp(0, 1)
    model.train()
    return point


def kl_divergence(clean_logits, adversarial_logits):
    return functional.kl_div(adversarial_logits.log_softmax(1), clean_logits.softmax(1), reduction="batchmean")


def test_pgd_training_matches_a_loop_written_from_the_paper():
    def madry_loss(model, epoch):
        adversarial = pgd_by_hand(model, X, lambda logits: functional.cross_entropy(logits, Y))
        return functional.cross_entropy(model(adversarial), Y)

    ours = train_with_toughen("pgd", pgd={"start": "clean"})
    torch.testing.assert_close(ours.state_dict(), train_by_hand(madry_loss).state_dict())


def test_trades_matches_a_loop_written_from_the_paper():
    starts = []

    class Recorded(PARTS["pgd"]):
        """PGD that tells the hand-written loop its random starts, in the order of the data."""

        def start(self, batch, objective, threat):
            start = super().start(batch, objective, threat)
            row_in_batch = torch.cdist(X.flatten(1), batch.clean.flatten(1)).argmin(1)
            starts.append(start[row_in_batch])
            return start

    def trades_loss(model, epoch):
        frozen_logits = model.eval()(X).detach()
        adversarial = pgd_by_hand(model, starts[epoch], lambda logits: kl_divergence(frozen_logits, logits))
        clean_logits = model(X)
        return functional.cross_entropy(clean_logits, Y) + 6 * kl_divergence(clean_logits, model(adversarial))

    recorded = train_with_toughen([Recorded, "trades"])
    assert (torch.stack(starts) - X).std().item() == pytest.approx(0.001, rel=0.05)
    expected = train_by_hand(trades_loss).state_dict()
    torch.testing.assert_close(recorded.state_dict(), expected)
    torch.testing.assert_close(train_with_toughen("trades").state_dict(), expected)

    for mistake in ({"trades.beta": 5.9}, {"pgd.climb": "ce"}):
        wrong = train_with_toughen("trades", settings=mistake)
        with pytest.raises(AssertionError, match="not close"):
            torch.testing.assert_close(wrong[0].weight, expected["0.weight"])


@pytest.mark.parametrize("shape", [(6,), (6, 3, 3), (4, 6)], ids=["vector", "map", "tokens"])
@pytest.mark.parametrize("conditional", [True, False])
def test_faats_two_losses_by_hand(shape, conditional):
    clean = torch.randn(2, *shape, dtype=torch.float64, requires_grad=True)
    adversarial = torch.randn_like(clean, requires_grad=True)
    y = torch.tensor([2, 0])
    method, batch = set_up("faat", {"faat": {"conditional": conditional, "weight": 0.5}}, clean, y=y)
    faat = method.addons[0]
    step = SimpleNamespace(batch=batch, features=(clean, adversarial))
    labels = [[0.05, 0.05, 0.9], [0.9, 0.05, 0.05]] if conditional else [[1.0], [1.0]]

    def entropy(network, features, head):
        raw = []
        with network.heads.register_forward_hook(lambda _, __, output: raw.extend(output.tolist())):
            network(features)
        total = 0
        for logits, label in zip(raw, labels, strict=True):
            zeros = [0] * len(label)
            target = label + zeros if head == "clean" else zeros + label
            q = [math.exp(z) / sum(map(math.exp, logits)) for z in logits]
            total -= sum(t * math.log(p) for t, p in zip(target, q, strict=True))
        return total / 2

    before = copy.deepcopy(faat.discriminator)
    faat.prepare(step)
    expected = 0.5 * entropy(before, clean, "clean") + 0.5 * entropy(before, adversarial, "adversarial")
    assert batch.meter.means()["discriminator_loss"] == pytest.approx(expected, rel=1e-12)
    assert not same_weights(before, faat.discriminator)
    assert adversarial.grad is None

    loss = faat.loss(step)
    assert loss.item() == pytest.approx(0.5 * entropy(faat.discriminator, adversarial, "clean"), rel=1e-12)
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
    starts = THREAT.sample(x, torch.Generator().manual_seed(0))
    for image, label, point, result in zip(x, y, starts, ours, strict=True):
        left = tau
        taken = 0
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
    def taus(**fat):
        return [line["tau"] for line in quick_train(method="fat", epochs=4, fat=fat).history]

    assert taus(tau_rises=[0.25, 0.75]) == [0, 1, 1, 2]
    assert taus(tau=2) == [2, 2, 2, 2]
    assert taus()[::3] == [0, 2]


MIXES = ["pgd", "pgd+faat", "pgd+trades", "pgd+trades+faat", "fat", "fat+faat", "fat+trades", "fat+trades+faat"]


@pytest.mark.parametrize(("spec", "threat"), list(zip(MIXES, itertools.cycle(THREATS))))
def test_every_mix_learns(spec, threat, device):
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
