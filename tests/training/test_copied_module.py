"""The copy that is trained is the user's whole model, and the user's own module is left alone."""

import logging
import threading
import weakref
from functools import partial

import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net
from torch import nn

import toughen
from toughen import ToughenError


def add_adapted(adapter, layer, inputs, output):
    return output + adapter(output)


class Adapted(nn.Module):
    """Each `kind` is another way to add `adapter` to the first layer's output."""

    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(192, 8)
        self.adapter = adapter = nn.Linear(8, 8)
        self.head = nn.Linear(8, 3)
        self.unused_head = nn.Linear(8, 3)
        self.kept = {}
        self.adapt = adapter.forward if kind == "forward" else None
        reference = weakref.ref(self)
        multiply = adapter.weight.matmul

        def keep_and_adapt(layer, inputs, output):
            self.kept["features"] = [output]
            return output + self.adapter(self.kept["features"][0])

        def through_helper(layer, inputs, output):
            return keep_and_adapt(layer, inputs, output)

        hooks = {
            "self": lambda layer, inputs, output: output + self.adapter(output),
            "layer": lambda layer, inputs, output: output + adapter(output),
            "default": lambda layer, inputs, output, chosen=adapter: output + chosen(output),
            "partial": partial(add_adapted, adapter),
            "partial of a closure": partial(keep_and_adapt),
            "method": self.hook,
            "helper": through_helper,
            "weak": lambda layer, inputs, output: output + reference().adapter(output),
            "tensor method": lambda layer, inputs, output: output + (multiply(output.T).T + adapter.bias),
        }
        if kind in hooks:
            self.first.register_forward_hook(hooks[kind])
        if kind == "attribute":
            self.adapt = lambda features: self.adapter(features)

    def hook(self, layer, inputs, output):
        return output + self.adapter(output)

    def forward(self, x):
        features = self.first(x.flatten(1))
        if self.adapt is not None:
            features = features + self.adapt(features)
        return self.head(features.relu())


def train_exactly(model, **settings):
    return quick_train(model.double(), epochs=1, average=0.5, pgd={"steps": 2}, **settings).model


@pytest.fixture(scope="module")
def trained_without_hooks():
    return train_exactly(Adapted("forward"))


@pytest.mark.parametrize(
    "kind",
    [
        *("self", "layer", "default", "partial", "partial of a closure", "method"),
        *("helper", "weak", "tensor method", "attribute"),
    ],
)
def test_a_hook_trains_the_copy(kind, trained_without_hooks, notices):
    model = Adapted(kind)
    trained = train_exactly(model)
    torch.testing.assert_close(trained.state_dict(), trained_without_hooks.state_dict())
    assert not same_weights(trained.adapter, model.adapter)
    assert same_weights(model, Adapted(kind).double())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not model.kept
    assert not notices()


class Monitor:
    """It holds the model beside things that cannot be copied."""

    def __init__(self, model, file):
        self.parts = {"model": model, "file": file}
        self.lock = threading.Lock()
        self.log = logging.getLogger("monitor")
        self.batch_sizes = []

    def __call__(self, layer, inputs, output):
        with self.lock:
            self.parts["file"].write(".")
            self.batch_sizes.append(len(output))
        return output + self.parts["model"].adapter(output)


@pytest.mark.parametrize("kind", ["lambda", "method", "partial", "object"])
def test_a_monitor_follows_the_copy_and_keeps_its_file(kind, trained_without_hooks, tmp_path):
    model = Adapted("none")
    with (tmp_path / "log").open("w") as file:
        monitor = Monitor(model, file)
        hooks = {
            "lambda": lambda layer, inputs, output: monitor(layer, inputs, output),
            "method": monitor.__call__,
            "partial": partial(Monitor.__call__, monitor),
            "object": monitor,
        }
        model.first.register_forward_hook(hooks[kind])
        trained = train_exactly(model)
    torch.testing.assert_close(trained.state_dict(), trained_without_hooks.state_dict())
    assert monitor.parts["model"] is model
    assert len((tmp_path / "log").read_text()) == len(monitor.batch_sizes) > 0


def test_a_hook_that_names_a_global_variable_trains_the_copy(trained_without_hooks, tmp_path):
    script = {"model": Adapted("none")}
    exec("model.first.register_forward_hook(lambda m, i, o: o + model.adapter(o))", script)
    trained = train_exactly(script["model"], out=tmp_path)
    torch.testing.assert_close(trained.state_dict(), trained_without_hooks.state_dict())
    x = blobs(dtype=torch.float64)[0]
    torch.testing.assert_close(toughen.load(tmp_path, script["model"])(x), trained_without_hooks(x))


@pytest.mark.parametrize("reach", ["always", "large batches", "statistics"])
def test_a_copy_that_still_reaches_the_original_is_refused(reach, tmp_path):
    shared = nn.BatchNorm1d(3, affine=False) if reach == "statistics" else nn.Linear(3, 3)

    class Reaching(nn.Sequential):
        def forward(self, x):
            logits = self[0](x)
            return shared(logits) if reach == "always" or len(x) > 8 else logits

    model = Reaching(tiny_net(), shared)
    with pytest.raises(ToughenError, match=r"still reaches the original's 1\."):
        quick_train(model, out=tmp_path / "run")
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not (tmp_path / "run").exists()
    model(blobs()[0]).sum().backward()


@pytest.mark.parametrize("method", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_pruning_mask_on_a_parameter_holds(method):
    model = tiny_net()
    weight = model[0].weight
    mask = torch.rand_like(weight) < 0.5
    weight.data *= mask

    def mask_in_place(parameter):
        parameter.grad *= mask

    getattr(weight, method)(mask.mul if method == "register_hook" else mask_in_place)
    trained = quick_train(model, epochs=1).model[0].weight
    assert not trained[~mask].any()
    assert (trained != weight)[mask].all()


def statistics_moved(model, **settings):
    trained = quick_train(model, epochs=1, **settings).model
    pairs = zip(model.modules(), trained.modules(), strict=True)
    return [
        not torch.equal(old.running_mean, new.running_mean) for old, new in pairs if hasattr(old, "running_mean")
    ]


def test_statistics_in_eval_mode_stay_frozen():
    model = tiny_net()
    model[1].eval()
    assert statistics_moved(model, method="nfgsm+trades") == [False, True]


def test_statistics_without_parameters_stay_frozen_with_their_trunk():
    model = tiny_net()
    model[1] = nn.BatchNorm2d(8, affine=False)
    model[:3].requires_grad_(False)
    assert statistics_moved(model.eval(), method="natural") == [False, True]


def test_a_loaded_model_trains_its_statistics():
    with_new_head = tiny_net().eval()
    with_new_head[-1] = nn.Linear(8, 3)
    for model in (tiny_net().eval(), nn.Sequential(nn.Identity(), tiny_net().eval()), with_new_head):
        assert statistics_moved(model, method="natural") == [True, True]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("images", torch.tensor(0))

    def forward(self, x):
        if self.training:
            self.calls += 1
            self.images = self.images + len(x)
        return x


def test_only_updates_advance_the_state():
    model = nn.Sequential(Counting(), tiny_net())
    model[1][3] = nn.utils.parametrizations.spectral_norm(model[1][3])
    fast = quick_train(model, epochs=1, method="natural", engine={"precision": "float32"}).model
    plain = quick_train(model, epochs=1, method="natural", engine={"fast": False}).model
    assert (fast[0].calls, fast[0].images) == (3, 48)
    torch.testing.assert_close(fast.state_dict(), plain.state_dict(), atol=1e-4, rtol=0)
