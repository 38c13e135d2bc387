"""Other GPUs than the one at hand: old ones, and ones that are too small for the work."""

import gc
import json

import pytest
import torch
from helpers import blobs, quick_train, tiny_net
from torch import nn

import toughen
from toughen.attacks import log_odds
from toughen.data import ImageSet
from toughen.engine import Engine, resolve_device
from toughen.evaluation.block_attack import block_size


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
def test_a_full_gpu_gives_up_its_graphs_and_trains_the_same(method, simulator, notices, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)  # the limit is a surprise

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


def nearest_mean_task(count):
    """Images that are far larger than the model's activations, with a known share that an attack can break."""
    x = 0.1 + 0.8 * blobs(count, shape=(3, 16, 16))[0]
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 1)).requires_grad_(False)
    model[2].weight.fill_(1 / 3)
    model[2].bias.fill_(-x.mean())
    margins = model(x)[:, 0]
    return model, (x, (margins > 0).long()), margins.abs()


@pytest.mark.parametrize("attack", ["apgd-ce-3", "pgd-3:restarts=2"])
def test_an_attack_whose_own_tensors_do_not_fit_takes_the_images_in_parts(attack, simulator):
    model, data, margins = nearest_mean_task(64)
    eps = float(margins.sort().values[31:33].mean())
    simulator.memory.used_by_others = simulator.total_memory - 9 * data[0].nbytes
    result = toughen.evaluate(model, data, attacks=attack, eps=eps, device="cuda", progress=False)
    assert torch.equal(result.robust, margins > eps)


@pytest.mark.parametrize("side", [224, 384, 512])
def test_a_block_of_photos_leaves_room_on_a_16_gb_card(side):
    images = ImageSet(torch.zeros(1, 3, side, side), torch.zeros(1, dtype=torch.long))
    assert 35 * block_size(images, torch.device("cuda")) * images.images.nbytes < 8 * 2**30


def test_data_is_streamed_to_a_gpu_that_others_have_nearly_filled(simulator):
    data = blobs(2000)
    simulator.memory.used_by_others = simulator.total_memory - data[0].nbytes // 2
    run = quick_train(
        nn.Sequential(nn.Flatten(), nn.Linear(192, 3)),
        data,
        method="natural",
        epochs=1,
        batch_size=64,
        validation=0,
        device="cuda",
    )
    assert run.history[-1]["train_accuracy"] > 0.5


def test_a_check_that_runs_out_of_memory_takes_that_of_the_graphs(simulator, notices):
    x, y = (tensor.cuda() for tensor in blobs(256))
    engine = Engine(tiny_net().cuda(), x)
    for _ in range(3):
        engine.gradient(x, log_odds, y)
    gc.collect()
    simulator.memory.used_by_others += simulator.memory.free - 4000
    assert engine.using(float32=True).describe().startswith("float32, channels-last")
    assert notices() == ["The GPU ran out of memory, so the work goes on without CUDA graphs."]
