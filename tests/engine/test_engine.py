import copy
import threading
from statistics import median
from types import SimpleNamespace

import networks
import pytest
import torch
import torchvision
from helpers import blobs, same_weights, tiny_net
from torch import nn
from torch.nn import functional

from toughen import ToughenError
from toughen.engine import Engine, EngineSettings, TrainingForward
from toughen.engine.backends import ops as live
from toughen.engine.backends.verify import randomized_copy
from toughen.models import LAST_FEATURES, build

FLOAT32, BFLOAT16 = EngineSettings(precision="float32"), EngineSettings(precision="bfloat16")
SHAPE = (3, 16, 16)


def loss(logits, y):
    return functional.cross_entropy(logits, y, reduction="none")


def plain_answer(model, x, y, training=False):
    x = x.clone().requires_grad_()
    logits = copy.deepcopy(model).train(training)(x)
    return logits.detach(), torch.autograd.grad(loss(logits, y).sum(), x)[0]


def error(ours, plain):
    return float((ours - plain).norm() / plain.norm())


def assert_matches(engine, x, y, logit_error=1e-4, gradient_error=1e-3):
    answer, (logits, gradient) = engine.gradient(x, loss, y), plain_answer(engine.module, x, y)
    logit_error = max(logit_error, 0.01 * x.is_cuda)  # the search may use TF32
    assert error(answer.logits, logits) < logit_error
    assert error(engine.logits(x), logits) < logit_error
    # The median, because rounding can flip a ReLU or a pooling choice in one image.
    assert median(map(error, answer.gradient, gradient, strict=True)) < max(gradient_error, 0.1 * x.is_cuda)


class Tangled(nn.Module):
    """A shared convolution, and one whose output is also read before its BatchNorm: neither may be folded."""

    def __init__(self):
        super().__init__()
        self.first, self.shared = (
            nn.Conv2d(3, 8, 3, padding="same"),
            nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect"),
        )
        self.norms = nn.ModuleList(nn.BatchNorm2d(8, affine=affine) for affine in (True, True, False))
        self.flat_norm, self.head = nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.offset = torch.tensor(0.5)

    def forward(self, x):
        out = self.first(x - self.offset.to(x.device))
        out = functional.relu(self.norms[0](out)) + out
        for norm in self.norms[1:]:
            out = functional.silu(norm(self.shared(out)))
        return self.head(self.flat_norm(out.view(len(out), 8, -1).mean(2)))


MODELS = {
    "wrn": lambda: build("wrn-10-4", SHAPE, 3),
    "resnet18": lambda: build("resnet18", SHAPE, 3),
    "smallcnn": lambda: build("smallcnn", SHAPE, 3),
    "smallcnn-cifar": lambda: build("smallcnn-cifar", SHAPE, 3),
    "own": lambda: networks.PreActNet(16, [16, 128], 1, classes=3),
    "two-conv": lambda: networks.TwoConv(3, 16, 3),
    "tangled": Tangled,
    "mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
    "vit": lambda: torchvision.models.VisionTransformer(16, 4, 2, 2, 32, 64, num_classes=3),
}


def randomized(name, device="cpu"):
    return randomized_copy(MODELS[name]().to(device), torch.device(device))


@pytest.mark.parametrize("name", MODELS)
def test_matches_the_plain_module_also_after_an_update(name, device, notices):
    model, (x, y) = randomized(name, device), (t.to(device) for t in blobs(6, shape=SHAPE))
    engine = Engine(model, x, FLOAT32)
    assert_matches(engine, x, y)
    before = engine.logits(x)
    loss(model.train()(x), y).mean().backward()  # moves the running statistics too
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= 0.1 * parameter.grad  # through .data, which no version counter sees
    assert error(before, plain_answer(model, x, y)[0]) > 0.01
    assert_matches(engine, x, y)
    assert engine.describe().startswith("float32, channels-last")
    assert not notices()


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_close(name, device, notices):
    x, y = (t.to(device) for t in blobs(6, shape=SHAPE))
    engine = Engine(randomized(name, device), x, BFLOAT16)
    assert_matches(engine, x, y, 0.05, 0.4)
    assert engine.logits(x).bfloat16().float().ne(engine.logits(x)).any(), "the head must not be rounded"
    assert_matches(engine.using(float32=True), x, y)
    assert not notices()


def test_replaced_parameters_are_served():
    model, (x, y) = randomized("own"), blobs(6, shape=SHAPE)
    engine = Engine(model, x, FLOAT32)
    engine.logits(x)
    model.load_state_dict(MODELS["own"]().state_dict(), assign=True)
    assert_matches(engine, x, y)


def test_chunks_join_up():
    x, y = blobs(11, shape=SHAPE)
    engine = Engine(randomized("own"), x, FLOAT32)
    engine._shared.chunk = 4
    assert_matches(engine, x, y)


def test_leaves_the_module_as_it_was():
    model, (x, y) = tiny_net(dropout=0.5), blobs()
    model[1].eval()
    model[0].bias.requires_grad_(False)
    before = copy.deepcopy(model)
    engine = Engine(model, x)
    for view in (engine, engine.using(batch_statistics=True)):
        view.gradient(x, loss, y)
    engine.scores(x)
    assert same_weights(model, before)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    assert all(p.grad is None for p in model.parameters())
    assert model[1].track_running_stats


def test_batch_statistics():
    model, (x, y) = randomized("own"), blobs(12, shape=SHAPE)
    engine = Engine(model, x, FLOAT32)
    engine._shared.chunk = 4
    answer, (logits, gradient) = (
        engine.using(batch_statistics=True).gradient(x, loss, y),
        plain_answer(model, x, y, True),
    )
    assert error(answer.logits, logits) < 1e-4
    assert error(answer.gradient, gradient) < 0.02


def test_serves_a_named_layer_before_its_batch_norm():
    model, (x, _) = randomized_copy(tiny_net(), torch.device("cpu")).eval(), blobs()
    engine = Engine(model, x, FLOAT32)
    assert error(engine.using(layer="3").logits(x), model[:4](x).detach()) < 1e-5
    with pytest.raises(ToughenError, match="Unknown layer"):
        engine.using(layer="conv").logits(x)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("wrn", (256, 4, 4)), ("own", (128, 8, 8)), ("smallcnn", (200,)), ("two-conv", (100,)), ("vit", (32,))],
)
def test_finds_the_last_features(name, shape):
    model, (x, _) = randomized(name), blobs(6, shape=SHAPE)
    update = TrainingForward(Engine(model, x, FLOAT32), LAST_FEATURES)
    logits, features = update(x)
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    assert features.shape[1:] == shape
    torch.testing.assert_close(head(features.mean((2, 3)) if features.dim() == 4 else features), logits)


@pytest.mark.parametrize(("settings", "tolerance"), [(FLOAT32, 0.01), (BFLOAT16, 0.2)])
def test_update_pass_gives_the_plain_weight_gradients_and_statistics(settings, tolerance):
    model, (x, y) = randomized("own"), blobs(12, shape=SHAPE)
    plain = copy.deepcopy(model)
    loss(TrainingForward(Engine(model, x, settings), None)(x).logits, y).mean().backward()
    loss(plain(x), y).mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert error(ours.grad, theirs.grad) < tolerance
    assert error(model.norm.running_var, plain.norm.running_var) < tolerance / 10


def test_a_wrong_fast_path_is_caught_on_a_fresh_network(monkeypatch, notices):
    # With identity statistics and a zero head, only the randomised copy can show this fault.
    monkeypatch.setattr(live.Normalization, "affine", lambda n: (-n.weight, n.bias))
    model, (x, _) = tiny_net(), blobs()
    nn.init.zeros_(model[-1].weight)
    assert Engine(model, x).describe() == "plain"
    assert len(notices()) == 1


def test_a_module_that_cannot_be_copied_runs_plain(notices):
    model, (x, y) = tiny_net(), blobs()
    expected = plain_answer(model, x, y)[1]
    model.lock = threading.Lock()
    torch.testing.assert_close(Engine(model, x).gradient(x, loss, y).gradient, expected)
    assert "runs as: plain" in notices()[0]


class Wrapped(nn.Module):
    def __init__(self, inner, wrap):
        super().__init__()
        self.inner, self.wrap = inner, wrap

    def forward(self, x):
        return self.wrap(self.inner(x))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda z: {"logits": z},
        lambda z: SimpleNamespace(logits=z),
        lambda z: (z, None),
        lambda z: z.softmax(1),
        lambda z: z.exp() / z.exp().sum(1, keepdim=True),
    ],
)
def test_any_kind_of_output_gives_the_same_gradient(wrap):
    model, (x, y) = tiny_net(), blobs()
    gradient = Engine(Wrapped(model, wrap), x, FLOAT32).gradient(x, loss, y).gradient
    assert error(gradient, plain_answer(model, x, y)[1]) < 1e-3


def test_unusable_models_are_named():
    x, _ = blobs()
    for model, message in [(tiny_net(channels=1), "fails on 3x8x8"), (tiny_net(classes=1), "at least 2")]:
        with pytest.raises(ToughenError, match=message):
            Engine(model, x)
