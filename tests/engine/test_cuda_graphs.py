"""CUDA graphs. Without a GPU, the simulator replays them."""

import copy
import random

import pytest
import torch
from helpers import blobs, quick_train, tiny_net
from torch import nn

from toughen.attacks import log_odds
from toughen.engine import Engine, EngineSettings
from toughen.engine.backends.verify import randomized_copy
from toughen.methods import Addon


@pytest.fixture
def recordings(monkeypatch, gpu):
    """Return a list that gains an entry for each graph that is recorded."""
    recorded = []
    capture_end = torch.cuda.CUDAGraph.capture_end

    def end_and_count(graph):
        capture_end(graph)
        recorded.append(id(graph))

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_end", end_and_count)
    return recorded


def test_replays_follow_changed_and_replaced_weights(recordings, gpu, notices):
    model = tiny_net().to(gpu).eval()
    x, y = (tensor.to(gpu) for tensor in blobs(16))
    engine = Engine(model, x, EngineSettings(precision="float32"))
    for turn in range(10):
        plain = Engine(model, x, EngineSettings(fast=False)).gradient(x, log_odds, y).gradient
        assert (engine.gradient(x, log_odds, y).gradient - plain).norm() < 0.05 * plain.norm()
        x = x.roll(1, 0)
        model.load_state_dict(randomized_copy(model, gpu).state_dict(), assign=turn == 4)
        model[0].weight.data.mul_((-1) ** turn)
    assert len(recordings) == 4
    assert not notices()


def test_a_replay_leaves_earlier_answers_alone(recordings, gpu):
    x, y = (tensor.to(gpu) for tensor in blobs(16))
    engine = Engine(tiny_net().to(gpu).eval(), x)
    answers = []
    copies = []
    for turn in range(5):
        answers.append(engine.gradient(x.roll(turn, 0), log_odds, y))
        copies.append(copy.deepcopy(answers[-1]))
    assert recordings
    torch.testing.assert_close(answers, copies, atol=0, rtol=0)


class Shaky(nn.Module):
    def forward(self, x):
        return x * (1 + 1e-4 * random.random())


class Waiting(nn.Module):
    def forward(self, x):
        return x if x.sum() > -1 else -x


@pytest.mark.parametrize("layer", [Shaky, Waiting])
def test_what_a_replay_would_freeze_is_not_recorded(layer, recordings, gpu, notices):
    quick_train(nn.Sequential(layer(), tiny_net(dropout=0.1)), device=gpu)
    assert not recordings
    assert "without CUDA graphs" in notices()[0]


def test_an_own_part_may_take_second_derivatives(gpu):
    class Flat(Addon):
        def loss(self, step):
            weight = self.context.model[0].weight
            return torch.autograd.grad(step.adversarial.logits.square().mean(), weight, create_graph=True)[0].norm()

    plain = quick_train(method="pgd", device=gpu)
    flat = quick_train(method=["pgd", Flat], device=gpu)
    assert not torch.allclose(plain.model[0].weight, flat.model[0].weight, atol=1e-3)
