"""The backend under torch.compile. Where there is no GPU, the same code runs on the CPU."""

from functools import partial

import pytest
import torch
from helpers import blobs, quick_train, tiny_net

from toughen.attacks import log_odds
from toughen.engine import Engine, EngineSettings


@pytest.fixture
def graphs(monkeypatch, device):
    """Turn graph breaks into errors. On the CPU, also collect the graphs and run them without generating code."""
    captured = []

    def backend(graph, inputs):
        captured.append(graph)
        return graph

    real = partial(torch.compile, fullgraph=True)
    counting = partial(real, backend=backend)
    monkeypatch.setattr(torch, "compile", counting if device.type == "cpu" else real)
    return captured


@pytest.mark.slow
def test_compiled_gradients_match_and_follow_updates(device, notices):
    model = tiny_net().to(device).eval()
    x, y = (tensor.to(device) for tensor in blobs(16))
    engine = Engine(model, x, EngineSettings(compile=True, precision="float32"))
    for _ in range(3):
        ours = engine.gradient(x[:14], log_odds, y[:14])
        plain = Engine(model, x, EngineSettings(fast=False)).gradient(x[:14], log_odds, y[:14])
        assert (ours.gradient - plain.gradient).norm() < 0.05 * plain.gradient.norm()
        with torch.no_grad():
            model[0].weight.neg_()
            model[1].running_var.mul_(2)
    assert "compiled" in engine.describe()
    assert not notices()


@pytest.mark.parametrize("method", ["fat+faat", "trades+faat", "free+alp+dial", "cat+awp+ccg"])
def test_training_has_no_graph_break_and_few_graphs(method, graphs, device, notices):
    settings = {"method": method, "epochs": 6, "eps_warmup": 0.5, "device": device}
    compiled = quick_train(engine={"compile": True, "precision": "bfloat16"}, **settings)
    eager = quick_train(engine={"compile": False, "precision": "bfloat16"}, **settings)
    assert not notices()
    assert compiled.history[-1]["loss"] == pytest.approx(eager.history[-1]["loss"], rel=0.1)
    # Four batch sizes for the attack and two passes for the update, as images leave and the radius grows.
    assert device.type == "cuda" or 2 <= len(graphs) <= 6


def test_without_a_compiler_the_run_goes_on(monkeypatch, notices):
    def broken(*args, **kwargs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", broken)
    assert quick_train(engine={"compile": True}).history[-1]["backward_passes"] == 10
    assert "no compiler" in notices()[0]
