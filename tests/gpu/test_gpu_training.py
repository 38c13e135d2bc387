"""Training on a GPU: every part, norm and optimiser. A notice would mean that a fast path has failed."""

import pytest
import torch
from every_part import METHODS, for_every_part
from helpers import THREATS, blobs, quick_train, tiny_net
from torch import nn

from toughen.methods import PARTS, Addon
from toughen.training import collapse


def assert_graphs_change_nothing(device, **settings):
    """Train with and without CUDA graphs, which run the same kernels on the same random numbers."""
    settings |= {"lr": 0.01, "device": device, "augment": {"crop": 1, "flip": True}}
    graphed = quick_train(tiny_net(dropout=0.2), engine={"graphs": True}, **settings)
    eager = quick_train(tiny_net(dropout=0.2), engine={"graphs": False}, **settings)
    torch.testing.assert_close(graphed.model.state_dict(), eager.model.state_dict(), atol=1e-5, rtol=1e-4)


def assert_ends_nearby(run, reference):
    """Other rounding may move the weights, but by little beside the way that they have come."""
    start, end, expected = (model[3].weight.cpu() for model in (tiny_net(), run.model, reference.model))
    assert run.history[-1]["loss"] == pytest.approx(reference.history[-1]["loss"], rel=0.02)
    assert torch.dist(end, expected) < 0.2 * torch.dist(start, expected)


def test_the_methods_hold_every_part():
    assert {"ce", *"+".join(METHODS).split("+")} == set(PARTS)


@for_every_part
def test_graphs_do_not_change_the_training(settings, gpu, notices):
    assert_graphs_change_nothing(gpu, **settings)
    assert not notices()


@pytest.mark.parametrize("threat", THREATS[1:], ids=str)
def test_graphs_do_not_change_the_training_in_other_norms(threat, gpu, notices):
    assert_graphs_change_nothing(gpu, method="pgd", pgd={"steps": 2}, threat=threat)
    assert not notices()


def test_the_fast_path_trains_as_the_plain_module_does(gpu, notices):
    settings = {"method": "pgd", "pgd": {"steps": 2}, "lr": 0.05, "device": gpu}
    fast = quick_train(engine={"precision": "float32"}, **settings)
    plain = quick_train(engine={"fast": False}, **settings)
    assert not notices()
    assert_ends_nearby(fast, plain)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "muon"])
def test_training_without_random_draws_ends_where_it_does_on_a_cpu(optimizer, gpu, notices):
    settings = {"method": "natural", "optimizer": optimizer, "lr": 0.003, "average": 0.9, "validation": 0.25}
    settings |= {"augment": {"crop": 0, "flip": False}, "engine": {"precision": "float32"}}
    on_gpu = quick_train(device=gpu, **settings)
    on_cpu = quick_train(device="cpu", **settings)
    assert not notices()
    assert_ends_nearby(on_gpu, on_cpu)


@pytest.mark.parametrize("name", ["compact-0-8", "wrn-10-1"])
def test_a_built_in_network_learns(name, gpu, notices):
    run = quick_train(name, method="fast", epochs=3, device=gpu)
    assert not notices()
    assert run.history[-1]["loss"] < 0.8 * run.history[0]["loss"]


def test_streamed_images_and_images_on_the_gpu_give_the_same_training(gpu, monkeypatch):
    x, y = blobs()
    settings = {
        "method": "fast",
        "epochs": 1,
        "device": gpu,
        "extra": {"data": (1 - x[:12], y[:12]), "share": 0.25},
    }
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
def test_a_lazy_module_trains(is_on_gpu, gpu):
    home = gpu if is_on_gpu else "cpu"
    model = nn.Sequential(nn.LazyConv2d(4, 3, device=home), nn.ReLU(), nn.Flatten(), nn.LazyLinear(3, device=home))
    run = quick_train(model, method="natural", device=gpu)
    assert run.history[-1]["loss"] < run.history[0]["loss"]
