"""CUDA graphs and the fused kernels. Without a GPU, a stand-in replays and Triton's interpreter computes."""

import os
import random
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from helpers import blobs, quick_train, tiny_net
from torch import nn

import toughen.engine.engine
from toughen.attacks import log_odds
from toughen.engine import Engine, EngineSettings, TrainingForward
from toughen.engine.backends.cuda import cuda_graphs as graphs
from toughen.engine.backends.verify import randomized_copy
from toughen.methods import Addon
from toughen.models import build

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture
def recordings(monkeypatch, device):
    made, record = [], graphs._record

    def rerun(work, pool):
        places = []

        def replay():
            with torch.set_grad_enabled(enabled):
                results = work()
            for place, result in zip(places, results, strict=True):
                if place is not None:
                    place.copy_(result)

        enabled = torch.is_grad_enabled()
        places += [None if it is None else it.clone() for it in work()]
        return replay, places

    if device.type == "cpu":
        choose = toughen.engine.engine.choose_tuning
        graphed = lambda settings, *rest: replace(choose(settings, *rest), graphed=settings.graphs)  # noqa: E731
        monkeypatch.setattr(toughen.engine.engine, "choose_tuning", graphed)
        monkeypatch.setattr(graphs, "_never_waiting", nullcontext)
        monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    real = rerun if device.type == "cpu" else record
    monkeypatch.setattr(graphs, "_record", lambda *args: made.append(args) or real(*args))
    return made


def test_replays_follow_changed_and_replaced_weights(recordings, device, notices):
    model, (x, y) = tiny_net().to(device).eval(), (t.to(device) for t in blobs(16))
    engine = Engine(model, x, EngineSettings(precision="float32"))
    for turn in range(10):
        plain = Engine(model, x, EngineSettings(fast=False)).gradient(x, log_odds, y).gradient
        assert (engine.gradient(x, log_odds, y).gradient - plain).norm() < 0.05 * plain.norm()
        x = x.roll(1, 0)
        model.load_state_dict(randomized_copy(model, device).state_dict(), assign=turn == 4)
        model[0].weight.data.mul_((-1) ** turn)
    assert len(recordings) == 4
    assert not notices()


@pytest.mark.parametrize(
    "method", ["fat+faat", "trades+faat+awp", "free+alp+dial", "nfgsm+lbgat+ccg", "atta+mart+afd"]
)
def test_training_is_the_same_with_graphs(method, recordings, device, notices):
    settings = {"method": method, "epochs": 4, "lr": 0.01, "device": device}
    runs = [
        quick_train(
            tiny_net(dropout=0.2 * (device.type == "cuda")),
            engine={"graphs": graphed, "precision": "float32"},
            **settings,
        )
        for graphed in (True, False)
    ]
    assert recordings
    assert not notices()
    # The stand-in runs a pass while it records, and so moves the statistics once more.
    for (name, first), second in zip(runs[0].model.named_parameters(), runs[1].model.parameters(), strict=True):
        assert torch.allclose(first, second, atol=0.01), name
    assert device.type == "cpu" or torch.allclose(*(run.model[4].running_var for run in runs), rtol=0.01)


class Shaky(nn.Module):
    def forward(self, x):
        return x * (1 + 1e-4 * random.random())


class Waiting(nn.Module):
    def forward(self, x):
        return x if x.sum() > -1 else -x


@pytest.mark.parametrize("layer", [Shaky, Waiting])
def test_what_a_replay_would_freeze_is_not_recorded(layer, recordings, device, notices):
    if layer is Waiting and device.type == "cpu":
        pytest.skip("only a GPU makes the host wait")
    quick_train(nn.Sequential(layer(), tiny_net(dropout=0.1)), device=device)
    assert not recordings
    assert "without CUDA graphs" in notices()[0]


def test_an_own_part_may_take_second_derivatives(recordings, device):
    class Flat(Addon):
        def loss(self, step):
            weight = self.context.model[0].weight
            return torch.autograd.grad(step.adversarial.logits.square().mean(), weight, create_graph=True)[0].norm()

    plain, flat = (quick_train(method=method, device=device) for method in ("pgd", ["pgd", Flat]))
    assert not torch.allclose(plain.model[0].weight, flat.model[0].weight, atol=1e-3)


@pytest.mark.skipif(not (INTERPRETED or torch.cuda.is_available()), reason="no CUDA device")
@pytest.mark.parametrize("name", ["wrn-10-1", "compact-1-18-silu"])
def test_fused_kernels_match_torch(name, notices):
    device = torch.device("cpu" if INTERPRETED else "cuda:0")
    model = randomized_copy(build(name, (3, 6, 7), 3).to(device), device)
    x, y = (t.to(device) for t in blobs(5, shape=(3, 6, 7)))
    answers = []
    for fast in (True, False):
        engine = Engine(twin := randomized_copy(model, device), x, EngineSettings(fast=fast, precision="float32"))
        engine.tuning = engine.tuning and replace(engine.tuning, fused=True, winograd=False)
        with toughen.utils.modules.full_precision(device):
            gradient = engine.gradient(x, log_odds, y).gradient
            twin.train()
            update = TrainingForward(engine, None)
            log_odds(update(x).logits, y).sum().backward()
        assert not fast or "fused" in engine.describe() + update.describe()
        answers.append([gradient, *(it.grad for it in twin.parameters()), *(it.float() for it in twin.buffers())])
    assert not notices()
    for ours, theirs in zip(*answers, strict=True):
        assert (ours - theirs).norm() <= 1e-3 * theirs.norm() + 1e-5


@pytest.mark.skipif(INTERPRETED or torch.cuda.is_available(), reason="the kernels run in this process")
def test_fused_kernels_in_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", f"{__file__}::test_fused_kernels_match_torch"]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert "2 passed" in done.stdout, done.stdout
