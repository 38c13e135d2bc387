"""`Attacker` and `FaatLoss` on a GPU, in a loop that changes the model between their calls."""

import gc

import pytest
import torch
from helpers import THREAT, blobs, quick_train, tiny_net
from torch import nn
from torch.nn.functional import cross_entropy

from toughen import Attacker
from toughen.methods import Addon, FaatLoss


class Gate(nn.Module):
    """Multiplies the logits by what its attributes say."""

    def __init__(self):
        super().__init__()
        self.factor = 1.0
        self.branch = "clean"
        self.on_host = torch.ones(3)
        self.weight = nn.Parameter(torch.ones(3))
        self.cache = {}

    def train(self, mode=True):
        if mode and self.cache:  # as timm's LeViT does with its attention biases
            self.cache = {}
        return super().train(mode)

    def forward(self, logits):
        if self.branch == "cached" and not self.training:
            if not self.cache:
                self.cache["weight"] = self.weight.detach().clone()
            return logits * self.cache["weight"]
        sign = -1 if self.branch == "adversarial" else 1
        self.latest = logits * (sign * self.factor) * self.on_host.to(logits.device)
        return self.latest


class Negated(nn.Module):
    def forward(self, logits):
        return -logits


CHANGES = {
    "number": lambda model: setattr(model[1], "factor", -1.0),
    "string": lambda model: setattr(model[1], "branch", "adversarial"),
    "host tensor": lambda model: model[1].on_host.neg_(),
    "layer": lambda model: model.add_module("1", Negated()),
    "hook": lambda model: model.register_forward_hook(lambda _, __, logits: -logits),
}


def agreement_with_plain_module(attacker, x, y):
    plain = Attacker(attacker.model, "fgsm", threat=THREAT, engine={"fast": False})
    return float((attacker(x, y) == plain(x, y)).float().mean())


@pytest.mark.parametrize("change", CHANGES)
def test_graphs_follow_a_change_that_is_no_weight(change, gpu):
    model = nn.Sequential(tiny_net(), Gate()).to(gpu)
    x, y = (tensor.to(gpu) for tensor in blobs(16))
    attacker = Attacker(model, "fgsm", threat=THREAT)
    for _ in range(4):
        attacker(x, y)
    CHANGES[change](model)
    assert agreement_with_plain_module(attacker, x, y) > 0.9


def test_graphs_follow_a_cache_that_train_mode_clears(gpu):
    model = nn.Sequential(tiny_net(), Gate()).to(gpu)
    model[1].branch = "cached"
    x, y = (tensor.to(gpu) for tensor in blobs(16))
    attacker = Attacker(model, "fgsm", threat=THREAT)
    for _ in range(4):
        attacker(x, y)
    model[1].weight.data.neg_()
    assert agreement_with_plain_module(attacker, x, y) > 0.9


@pytest.mark.parametrize(("growth", "most"), [(0, 2), (0.01, 6)])
def test_graphs_are_not_recorded_over_and_over(growth, most, simulator):
    model = nn.Sequential(tiny_net(), Gate()).cuda()
    x, y = (tensor.cuda() for tensor in blobs(16))
    attacker = Attacker(model, "pgd-3", threat=THREAT)
    for step in range(15):
        model[1].factor = 1 + growth * step
        model(attacker(x, y))
    assert 0 < simulator.recordings <= most


def test_the_updates_graphs_follow_a_part_that_changes_the_model(gpu):
    class Annealing(Addon):
        def after_update(self, step):
            self.context.model[1].factor = 1 + 4 * (step.batch.progress > 0.6)

    def train(graphs):
        model = nn.Sequential(tiny_net(), Gate())
        return quick_train(model, method=["natural", Annealing], device=gpu, epochs=3, engine={"graphs": graphs})

    torch.testing.assert_close(train(graphs=True).model.state_dict(), train(graphs=False).model.state_dict())


T4 = pytest.param("T4", marks=pytest.mark.simulated_gpu(capability=(7, 5)))
MAC = pytest.param("Mac", marks=pytest.mark.simulated_gpu(kind="mps"))


@pytest.mark.parametrize("hardware", [T4, MAC])
def test_a_faat_loop_follows_its_model_to_the_gpu_and_never_waits(hardware, simulator, notices):
    model = tiny_net()
    attacker = Attacker(model, "pgd-2", threat=THREAT)
    faat = FaatLoss(model, blobs(2)[0])
    optimizer = torch.optim.SGD(model.to(simulator.device).parameters(), lr=0.1)
    x, y = (tensor.to(simulator.device) for tensor in blobs(16))
    losses = []
    for _ in range(4):
        waits = simulator.waits.total()
        with torch.autocast(simulator.kind):
            logits, alignment = faat(model, x, attacker(x, y), y)
            losses.append(cross_entropy(logits, y) + alignment)
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert simulator.waits.total() == waits
    assert losses[-1] < losses[0]
    assert not notices()


def test_inspecting_a_model_leaves_no_activations_to_the_garbage_collector(simulator):
    x, y = (tensor.cuda() for tensor in blobs(4, shape=(3, 32, 32)))
    attacker = Attacker(tiny_net().cuda(), "fgsm", threat=THREAT)
    gc.disable()
    try:
        attacker(x, y)
    finally:
        gc.enable()
    assert simulator.memory.allocated < 3 * x.nbytes
