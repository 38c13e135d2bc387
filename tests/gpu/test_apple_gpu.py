"""Apple's GPU, which has no float64 and lacks some operations. It is the default device where there is no CUDA."""

from functools import partial

import pytest
import torch
from every_part import for_every_part
from helpers import THREAT, THREATS, blobs, quick_train, same_weights, tiny_net, write_folder, write_images
from torch import nn

import toughen
from toughen import ToughenError
from toughen.attacks import ATTACKS
from toughen.training import collapse
from toughen.utils.distributed import joining, own_device

pytestmark = pytest.mark.simulated_gpu(kind="mps")


@for_every_part
def test_every_part_trains_there_by_default(settings, gpu, notices):
    run = quick_train(device=None, epochs=1, **settings)
    assert not notices()
    assert run.model[0].weight.device == gpu
    assert not torch.allclose(run.model[0].weight.cpu(), tiny_net()[0].weight)


@pytest.mark.parametrize(("optimizer", "threat"), [("muon", THREATS[1]), ("adamw", THREATS[2])], ids=str)
def test_a_resumed_run_ends_where_an_unbroken_one_does(optimizer, threat, gpu, interrupt, tmp_path, monkeypatch):
    def train(out):
        settings = {"method": "atta", "optimizer": optimizer, "threat": threat, "average": 0.9, "validation": 0.25}
        return quick_train(tiny_net(dropout=0.2), device="mps", out=out, **settings)

    monkeypatch.setattr(collapse, "CHECK_INTERVAL", 3)
    interrupt(partial(train, tmp_path), after=4)
    assert same_weights(train(tmp_path).model, train(None).model)


def test_a_time_budget_is_planned(gpu, monkeypatch):
    monkeypatch.setattr("toughen.engine.throughput._CHANNELS", 2)
    run = toughen.train(data=blobs(), minutes=1e-6, progress=False)
    assert next(run.model.parameters()).device == gpu


@pytest.mark.usefixtures("few_steps")
@pytest.mark.parametrize("threat", THREATS, ids=str)
def test_every_attack_gives_the_verdicts_that_the_cpu_confirms(threat, trained, gpu):
    specs = []
    for name, definition in ATTACKS.items():
        if definition.only_norm in (None, threat.norm) and name != "autoattack":  # its stages are attacks here
            specs.append(f"{name}-2" if definition.has_steps else name)
    x, y = blobs(12)
    result = toughen.evaluate(trained, (x, y), attacks=specs, threat=threat, device="auto", progress=False)
    found = toughen.attack(trained, x, y, "pgd-5", threat=threat, device="auto")
    is_broken = trained(found).argmax(1) != y
    assert result.clean_accuracy == (trained(x).argmax(1) == y).sum().item() / len(x)
    assert 0 < is_broken.sum() < len(x)
    assert not result.robust[is_broken].any()


@pytest.mark.usefixtures("short_analyses")
def test_a_stored_run_is_reported_and_predicts(gpu, tmp_path, notices):
    write_folder(tmp_path / "data")
    write_images(tmp_path, ["new"], 2)
    toughen.train("smallcnn", tmp_path / "data", method="natural", epochs=1, out=tmp_path / "run", progress=False)
    page = toughen.report(tmp_path / "run", tmp_path / "report.html", attacks="fgsm", limit=9, progress=False)
    assert "% robust" in page.read_text("utf-8")
    on_gpu, on_cpu = (toughen.predict(tmp_path / "run", tmp_path / "new", device=name) for name in ("mps", "cpu"))
    assert [it.confidence for it in on_gpu] == pytest.approx([it.confidence for it in on_cpu], abs=1e-4)
    assert not [line for line in notices() if "Apple" in line]


@pytest.mark.parametrize("share_that_fits", [0.25, 0], ids=["resident", "streamed"])
def test_float64_images_are_taken_as_float32(share_that_fits, gpu, monkeypatch):
    monkeypatch.setattr("toughen.data.loader._SHARE_OF_DEVICE_MEMORY", share_that_fits)
    x, y = blobs()
    runs = [quick_train(data=(images, y), method="fast", epochs=1, device=gpu) for images in (x, x.double())]
    assert same_weights(runs[0].model, runs[1].model)
    assert toughen.evaluate(runs[0], (x.double(), y), attacks="fgsm", progress=False).n == len(x)


class WrongOnTheGpu(nn.Module):
    """As a faulty kernel: its output is right, and its gradient is not."""

    def forward(self, x):
        return 2 * x.detach() - x if x.is_mps else x


class InDouble(nn.Module):
    def forward(self, x):
        return x.double().sqrt().float()


class WithMode(nn.Module):
    def forward(self, x):
        return x + 0 * x.mode().values.mean()


UNFIT_MODELS = {
    "float64": lambda: tiny_net().double(),
    "in-double": lambda: nn.Sequential(InDouble(), tiny_net()),
    "missing-operation": lambda: nn.Sequential(WithMode(), tiny_net()),
    "wrong-kernel": lambda: nn.Sequential(WrongOnTheGpu(), tiny_net()),
}


@pytest.mark.parametrize("make", UNFIT_MODELS.values(), ids=UNFIT_MODELS)
def test_a_model_that_does_not_run_there_stays_on_the_cpu(make, simulator, notices):
    evaluate = partial(toughen.evaluate, make(), blobs(12), attacks="fgsm", threat=THREAT, progress=False)
    run = quick_train(make(), method="natural", epochs=1, device="auto")
    assert same_weights(run.model, quick_train(make(), method="natural", epochs=1).model)
    assert evaluate(device="auto").broken_by == evaluate(device="cpu").broken_by
    assert ["so the CPU does the work" in line for line in notices()] == [True, True]
    with pytest.raises(ToughenError, match=r"does not run on Apple's GPU .* use the device cpu"):
        evaluate(device="mps")
    simulator.errors.clear()


def test_a_full_gpu_splits_the_batch(simulator, notices):
    class Hungry(nn.Module):
        def forward(self, x):
            return x + x.new_zeros(len(x) ** 3, 512).sum()  # 8 MiB for a batch, and 1 MiB for half of one

    simulator.memory.used_by_others = simulator.total_memory - 6 * 2**20
    quick_train(nn.Sequential(Hungry(), tiny_net()), method="fast", epochs=1, device="mps")
    assert "2 pieces" in notices()[-1]


def test_under_torchrun_the_cpu_is_the_default_and_the_gpu_is_refused(gpu, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert own_device("auto") == "cpu"
    with pytest.raises(ToughenError, match="start one process"), joining(gpu):
        pass


@pytest.mark.skipif(torch.mps.is_available(), reason="there is an Apple GPU")
def test_an_absent_gpu_is_named():
    with pytest.raises(ToughenError, match="no Apple GPU here"):
        quick_train(device="mps")
