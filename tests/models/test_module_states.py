"""A module is evaluated, attacked and trained in whatever state torch allows, and stays in it."""

import copy
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch
from helpers import blobs, quick_train, tiny_net
from torch import nn
from torch.nn.utils import parametrizations, prune

import toughen
from toughen import ToughenError

X = blobs(24)[0]
OPTIONS = {"attacks": "pgd-5", "eps": 0.004, "progress": False}


def plain_net():
    model = tiny_net()
    with torch.no_grad():
        for _ in range(30):
            model(X)
        model.eval()[-1].bias -= model(X).mean(0)
    return model


@pytest.fixture(scope="module")
def reference():
    """The data, whose labels are the plain network's answers, and that network's result."""
    data = X, plain_net()(X).argmax(1)
    result = toughen.evaluate(plain_net(), data, **OPTIONS)
    assert 0.1 < result.robust_accuracy < 0.9
    return data, result


def exported(model, batch=None):
    shapes = None if batch else ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (X[: batch or 2].clone(),), dynamic_shapes=shapes)


def made_in_inference_mode(model):
    with torch.inference_mode():
        return copy.deepcopy(model)


def changed(change):
    def make(model):
        change(model)
        return model

    return make


STATES = {
    "exported": lambda model: exported(model).module(),
    "exported and wrapped": lambda model: nn.Sequential(nn.Identity(), exported(model).module()),
    "exported for one batch size": lambda model: exported(model, batch=5).module(),
    "a program": lambda model: exported(model, batch=1),
    "unflattened": lambda model: torch.export.unflatten(exported(model)),
    "traced": torch.fx.symbolic_trace,
    "compiled": lambda model: torch.compile(model, backend="eager"),
    "DataParallel": nn.DataParallel,
    "in train mode": nn.Module.train,
    "frozen": lambda model: model.requires_grad_(False),
    "made in inference mode": made_in_inference_mode,
    "float64": nn.Module.double,
    "float16": nn.Module.half,
    "bfloat16": nn.Module.bfloat16,
    "channels-last": lambda model: model.to(memory_format=torch.channels_last),
    "parametrized": changed(lambda model: parametrizations.weight_norm(model[0])),
    "pruned": changed(lambda model: prune.identity(model[3], "weight")),
}


@pytest.mark.parametrize("state", STATES)
def test_the_figures_are_those_of_the_plain_module(reference, state):
    data, expected = reference
    result = toughen.evaluate(STATES[state](plain_net()), data, **OPTIONS)
    slack = 3 if "16" in state else 0
    assert result.clean.sum() >= len(X) - slack
    assert (result.robust != expected.robust).sum() <= slack + 1


@pytest.mark.parametrize(
    "state", [state for state in STATES if state not in ("frozen", "a program", "exported for one batch size")]
)
def test_a_copy_is_trained(state):
    module = STATES[state](plain_net())
    before = copy.deepcopy(module.state_dict())
    run = quick_train(module, method="fast", epochs=1)
    assert all(torch.equal(before[name], tensor) for name, tensor in module.state_dict().items())
    assert not torch.equal(next(run.model.parameters()).double(), next(module.parameters()).double())


def test_a_module_in_a_process_group(reference, tmp_path):
    data, expected = reference
    torch.distributed.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        module = nn.parallel.DistributedDataParallel(plain_net())
        assert torch.equal(toughen.evaluate(module, data, **OPTIONS).robust, expected.robust)
        assert quick_train(module, method="fast", epochs=1).model(X).shape == (len(X), 3)
    finally:
        torch.distributed.destroy_process_group()


def test_a_module_without_values_is_refused():
    with pytest.raises(ToughenError, match="device 'meta'"):
        toughen.evaluate(tiny_net().to("meta"), blobs(), **OPTIONS)


class SeveralOutputs(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.net = plain_net()
        self.projection = nn.Linear(8, 5)
        self.auxiliary = nn.Linear(8, 3)
        self.pack = pack

    def forward(self, x):
        features = self.net[:-1](x)
        logits = self.net[-1](features)
        return self.pack(
            logits=logits, features=features, projected=self.projection(features), other=self.auxiliary(features)
        )


Named = namedtuple("Named", ["aux_logits", "logits"])
PACKS = {
    "features first": lambda logits, features, **_: (features, logits),
    "a projection first": lambda logits, projected, **_: [projected, logits],
    "a dict": lambda logits, features, **_: {"embedding": features, "out": logits, "loss": logits.sum()},
    "nested": lambda logits, features, **_: ([features, features[:, :, None]], {"scores": logits}, None),
    "probabilities too": lambda logits, **_: (logits.argmax(1), logits.softmax(1), logits),
    "a named tuple": lambda logits, other, **_: Named(other, logits),
    "an object": lambda logits, features, **_: SimpleNamespace(hidden=features, prediction=logits),
}


@pytest.mark.parametrize("pack", PACKS)
def test_the_logits_are_the_output_that_fits_the_classes(reference, pack):
    data, expected = reference
    result = toughen.evaluate(SeveralOutputs(PACKS[pack]), data, **OPTIONS)
    assert result.clean_accuracy == 1
    assert torch.equal(result.robust, expected.robust)


def test_features_as_wide_as_the_logits_are_told_by_the_head_after_them():
    class Square(nn.Sequential):
        def forward(self, x):
            features = self[1](self[0](x))
            return features, self[2](features)

    model = Square(nn.Flatten(), nn.Linear(192, 3), nn.Linear(3, 3))
    assert toughen.evaluate(model, (X, model(X)[1].argmax(1)), **OPTIONS).clean_accuracy == 1


def test_two_heads_that_fit_are_a_question(reference):
    model = SeveralOutputs(lambda logits, other, **_: {"colour": other, "shape": logits})
    with pytest.raises(ToughenError, match="outputs colour, shape could each be its logits"):
        toughen.evaluate(model, reference[0], **OPTIONS)
    with pytest.raises(ToughenError, match="could each be its logits"):
        quick_train(model)


def test_training_and_export_take_the_same_output(tmp_path):
    run = quick_train(SeveralOutputs(PACKS["a projection first"]), method="fast", epochs=1)
    start = SeveralOutputs(None)
    assert not torch.equal(run.model.net[-1].bias, start.net[-1].bias)
    toughen.export(run, tmp_path / "model.pt2")
    assert torch.allclose(torch.export.load(tmp_path / "model.pt2").module()(X), run.model(X)[1])
