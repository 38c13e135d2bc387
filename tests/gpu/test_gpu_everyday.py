"""The threats that are no norm give the same verdicts on a GPU as on the CPU."""

import copy

import pytest
import torch
from helpers import blobs, linear_net, quick_train, tiny_net

import toughen
from toughen.attacks.patch import cascade
from toughen.threats import parse_threats

THREATS = parse_threats("patch:4/64,rotation:1,blur:0.5,noise:0.01,jpeg:98,brightness:3/255")
KINDS = [pytest.param(kind, marks=pytest.mark.simulated_gpu(kind=kind)) for kind in ("cuda", "mps")]


@pytest.mark.parametrize("kind", KINDS)
def test_a_sweep_gives_the_cpus_verdicts(kind, gpu, monkeypatch):
    monkeypatch.setattr(cascade, "_TRIAL_QUERIES", 4)
    monkeypatch.setattr(cascade, "_FULL_QUERIES", 12)
    x = torch.randint(256, (24, 3, 8, 8)) / 255
    model = linear_net().float()
    model[1].bias.data -= model(x).mean(0).detach()
    data = (x, model(x).argmax(1))
    on_cpu = toughen.sweep(model, data, threats=THREATS, progress=False)
    on_gpu = toughen.sweep(copy.deepcopy(model).to(gpu), data, threats=THREATS, progress=False)
    assert [result.broken_by for result in on_gpu] == [result.broken_by for result in on_cpu]


@pytest.mark.parametrize("threat", parse_threats("patch:4/64,rotation:30"), ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_training_and_its_attacker_stay_on_the_device(kind, threat, gpu):
    run = quick_train(tiny_net(), method="pgd", threat=threat, pgd={"steps": 2}, epochs=1, device=str(gpu))
    x, y = (tensor.to(gpu) for tensor in blobs(8))
    found = toughen.Attacker(run.model.to(gpu), "pgd-2", threat=threat)(x, y)
    assert found.device == x.device
    assert threat.allows(x, found).all()
    assert not torch.equal(found, x)
