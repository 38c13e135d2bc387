"""Other GPUs than the one at hand: old ones, and ones that are too small for the work."""

import json

import pytest
import torch
from helpers import blobs, quick_train, tiny_net

import toughen
from toughen.engine import resolve_device


@pytest.mark.simulated_gpu(name="Tesla T4", capability=(7, 5))
def test_a_t4_attacks_in_float16_and_updates_in_float32(simulator, notices, tmp_path):
    run = quick_train(method="pgd+trades", device="auto", out=tmp_path)
    paths = json.loads((tmp_path / "run.json").read_text())["paths"]
    assert paths["attack"].startswith("float16")
    assert paths["update"].startswith("float32")
    assert simulator.products["bfloat16"] == 0
    assert not notices()
    assert run.history[-1]["loss"] == pytest.approx(quick_train(method="pgd+trades").history[-1]["loss"], rel=0.1)


@pytest.mark.simulated_gpu(name="Tesla V100", capability=(7, 0))
def test_a_gpu_without_kernels_is_named(simulator, notices):
    with pytest.raises(toughen.ToughenError, match=r"no kernels for the Tesla V100 \(compute capability 7.0\)"):
        quick_train(device="cuda")
    assert resolve_device("auto").type == "cpu"
    assert "Tesla V100" in notices()[0]


@pytest.mark.parametrize(
    ("capability", "architecture", "runs"),
    [((8, 9), "sm_86", True), ((8, 0), "sm_86", False), ((10, 0), "sm_90a", False), ((13, 0), "compute_120", True)],
)
def test_machine_code_runs_within_its_generation_and_ptx_on_later_ones(capability, architecture, runs, simulator):
    simulator.capability = capability
    simulator.architectures = (architecture,)
    assert resolve_device("auto").type == ("cuda" if runs else "cpu")


def test_a_driver_that_is_too_old_is_named(simulator, monkeypatch, notices):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        assert resolve_device("auto").type == "cpu"
    assert "update the driver" in notices()[0]


@pytest.mark.parametrize("method", ["pgd", "trades+faat+awp"])
def test_a_full_gpu_gives_up_its_graphs_and_trains_the_same(method, simulator, notices, tmp_path):
    def train(out=None, **engine):
        data = blobs(80, shape=(3, 16, 16))
        settings = {"method": method, "pgd": {"steps": 2}, "batch_size": 32, "engine": engine}
        return quick_train(tiny_net(), data, device="cuda", out=out, **settings).model.cpu().state_dict()

    eager = train(graphs=False)
    simulator.memory.fraction = 1.1 * simulator.memory.peak_reserved / simulator.total_memory
    crowded = train(tmp_path)
    assert notices() == ["The GPU ran out of memory, so the work goes on without CUDA graphs."]
    torch.testing.assert_close(crowded, eager, atol=0, rtol=0)
    metadata = json.loads((tmp_path / "run.json").read_text())
    assert metadata["split"] == 1
    assert "CUDA graphs" not in str(metadata["paths"])
