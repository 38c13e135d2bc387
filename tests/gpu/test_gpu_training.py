"""Training on a GPU: every part, norm and optimiser. A notice would mean that a fast path has failed."""

import pytest
import torch
from helpers import THREATS, blobs, quick_train, tiny_net
from torch import nn

from toughen.methods import PARTS, Addon
from toughen.training import collapse

METHODS = [
    "natural",
    "pgd+trades+faat+awp",
    "fat+faat",
    "free+alp+dial",
    "nfgsm+lbgat+ccg",
    "atta+mart+afd",
    "cat+ikl",
    "dat",
    "fast",
]


def assert_graphs_change_nothing(device, **settings):
    """Train with and without CUDA graphs, which run the same kernels on the same random numbers."""
    settings |= {"lr": 0.01, "device": device, "augment": {"crop": 1, "flip": True}}
    graphed = quick_train(tiny_net(dropout=0.2), engine={"graphs": True}, **settings)
    eager = quick_train(tiny_net(dropout=0.2), engine={"graphs": False}, **settings)
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), atol=1e-5, rtol=1e-4)


def test_the_methods_hold_every_part():
    assert {"ce", *"+".join(METHODS).split("+")} == set(PARTS)


@pytest.mark.parametrize("method", METHODS)
def test_graphs_do_not_change_the_training(method, gpu, notices):
    assert_graphs_change_nothing(gpu, method=method)
    assert not notices()


@pytest.mark.parametrize("threat", THREATS[1:], ids=str)
def test_graphs_do_not_change_the_training_in_other_norms(threat, gpu, notices):
    assert_graphs_change_nothing(gpu, method="pgd", pgd={"steps": 2}, threat=threat)
    assert not notices()


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_training_without_random_draws_ends_where_it_does_on_a_cpu(optimizer, gpu, notices):
    settings = {"method": "natural", "optimizer": optimizer, "lr": 0.003, "average": 0.9, "validation": 0.25}
    settings |= {"augment": {"crop": 0, "flip": False}, "engine": {"precision": "float32"}}
    on_gpu = quick_train(device=gpu, **settings)
    on_cpu = quick_train(device="cpu", **settings)
    assert not notices()
    assert on_gpu.history[-1]["loss"] == pytest.approx(on_cpu.history[-1]["loss"], rel=0.01)
    weights = on_gpu.model[3].weight.cpu(), on_cpu.model[3].weight
    assert torch.dist(*weights) < 0.2 * torch.dist(tiny_net()[3].weight, weights[1])


@pytest.mark.parametrize("name", ["compact-0-8", "wrn-10-1"])
def test_a_built_in_network_learns(name, gpu, notices):
    run = quick_train(name, method="fast", epochs=3, device=gpu)
    assert not notices()
    assert run.history[-1]["loss"] < 0.8 * run.history[0]["loss"]


def test_streamed_images_and_images_on_the_gpu_give_the_same_training(gpu, monkeypatch):
    x, y = blobs()
    settings = {"method": "fast", "device": gpu, "extra": {"data": (1 - x[:12], y[:12]), "share": 0.25}}
    resident = quick_train(data=(x, y), **settings)
    given_on_gpu = quick_train(data=(x.to(gpu), y.to(gpu)), **settings)
    monkeypatch.setattr("toughen.data.loader._SHARE_OF_DEVICE_MEMORY", 0)
    streamed = quick_train(data=(x, y), **settings)
    for run in (given_on_gpu, streamed):
        torch.testing.assert_close(run.model.state_dict(), resident.model.state_dict(), atol=0, rtol=0)


def test_a_collapse_is_seen_and_undone(gpu, monkeypatch):
    class Saboteur(Addon):
        def after_update(self, step):
            if step.batch.progress > 0.8:
                self.context.model[-1].weight.data.zero_()

    monkeypatch.setattr(collapse, "CHECK_INTERVAL", 8)
    run = quick_train(method=["fast", Saboteur], epochs=8, lr=0.05, device=gpu)
    assert run.warnings[0].code == "training-collapsed"
    assert run.model[-1].weight.any()


@pytest.mark.parametrize("is_on_gpu", [False, True])
def test_a_lazy_module_trains(is_on_gpu, gpu, monkeypatch):
    # The simulator reads a device from the storage, which a lazy parameter shows only through `data`.
    monkeypatch.setattr(nn.UninitializedParameter, "device", property(lambda self: self.data.device))
    home = gpu if is_on_gpu else "cpu"
    model = nn.Sequential(nn.LazyConv2d(4, 3, device=home), nn.ReLU(), nn.Flatten(), nn.LazyLinear(3, device=home))
    run = quick_train(model, method="natural", device=gpu)
    assert run.history[-1]["loss"] < run.history[0]["loss"]
