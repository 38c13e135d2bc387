"""The engine and the training forward pass, against the plain module."""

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
from toughen.engine.backends.ops import BatchNormArgs
from toughen.engine.backends.verify import randomized_copy
from toughen.models import LAST_FEATURES, build

FLOAT32 = EngineSettings(precision="float32")
BFLOAT16 = EngineSettings(precision="bfloat16")
SHAPE = (3, 16, 16)


def loss(logits, y):
    return functional.cross_entropy(logits, y, reduction="none")


def plain_answer(model, x, y, training=False):
    x = x.clone().requires_grad_()
    logits = copy.deepcopy(model).train(training)(x)
    return logits.detach(), torch.autograd.grad(loss(logits, y).sum(), x)[0]


def relative_error(ours, plain):
    return float((ours - plain).norm() / plain.norm())


def assert_matches(engine, x, y, logit_error=1e-4, gradient_error=1e-3):
    answer = engine.gradient(x, loss, y)
    logits, gradient = plain_answer(engine.module, x, y)
    if x.is_cuda:  # the search may use TF32
        logit_error = max(logit_error, 0.01)
        gradient_error = max(gradient_error, 0.1)
    assert relative_error(answer.logits, logits) < logit_error
    assert relative_error(engine.logits(x), logits) < logit_error
    # The median, because rounding can flip a ReLU or a pooling choice in one image.
    assert median(map(relative_error, answer.gradient, gradient, strict=True)) < gradient_error


class Tangled(nn.Module):
    """A shared convolution, and one whose output is also read before its BatchNorm: neither may be folded."""

    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, padding="same")
        self.shared = nn.Conv2d(8, 8, 3, padding=1, padding_mode="reflect")
        self.norms = nn.ModuleList(nn.BatchNorm2d(8, affine=affine) for affine in (True, True, False))
        self.flat_norm = nn.BatchNorm1d(8)
        self.head = nn.Linear(8, 3)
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
    model = randomized(name, device)
    x, y = (tensor.to(device) for tensor in blobs(6, shape=SHAPE))
    engine = Engine(model, x, FLOAT32)
    assert_matches(engine, x, y)
    before = engine.logits(x)
    loss(model.train()(x), y).mean().backward()  # moves the running statistics too
    for parameter in model.parameters():
        if parameter.grad is not None:
            parameter.data -= 0.1 * parameter.grad  # through .data, which no version counter sees
    assert relative_error(before, plain_answer(model, x, y)[0]) > 0.01
    assert_matches(engine, x, y)
    assert engine.describe().startswith("float32, channels-last")
    assert not notices()


@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_close(name, device, notices):
    x, y = (tensor.to(device) for tensor in blobs(6, shape=SHAPE))
    engine = Engine(randomized(name, device), x, BFLOAT16)
    assert_matches(engine, x, y, 0.05, 0.4)
    assert engine.logits(x).bfloat16().float().ne(engine.logits(x)).any(), "the head must not be rounded"
    assert_matches(engine.using(float32=True), x, y)
    assert not notices()


def test_replaced_parameters_are_served():
    model = randomized("own")
    x, y = blobs(6, shape=SHAPE)
    engine = Engine(model, x, FLOAT32)
    engine.logits(x)
    model.load_state_dict(MODELS["own"]().state_dict(), assign=True)
    assert_matches(engine, x, y)


@pytest.fixture
def chunks_of_four(monkeypatch):
    monkeypatch.setattr("toughen.engine.runner.chunk_size", lambda *_: 4)


def test_chunks_join_up(chunks_of_four):
    x, y = blobs(11, shape=SHAPE)
    engine = Engine(randomized("own"), x, FLOAT32)
    assert engine.chunk == 4
    assert_matches(engine, x, y)


def test_leaves_the_module_as_it_was():
    model = tiny_net(dropout=0.5)
    x, y = blobs()
    model[1].eval()
    model[0].bias.requires_grad_(False)
    before = copy.deepcopy(model)
    engine = Engine(model, x)
    engine.gradient(x, loss, y)
    engine.using(batch_statistics=True).gradient(x, loss, y)
    engine.scores(x)
    assert same_weights(model, before)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert [p.requires_grad for p in model.parameters()] == [p.requires_grad for p in before.parameters()]
    assert all(p.grad is None for p in model.parameters())
    assert model[1].track_running_stats


def test_batch_statistics_come_from_the_whole_batch_and_not_from_a_chunk(chunks_of_four):
    model = randomized("own")
    x, y = blobs(12, shape=SHAPE)
    engine = Engine(model, x, FLOAT32)
    answer = engine.using(batch_statistics=True).gradient(x, loss, y)
    logits, gradient = plain_answer(model, x, y, training=True)
    assert relative_error(answer.logits, logits) < 1e-4
    assert relative_error(answer.gradient, gradient) < 0.02


def test_serves_a_named_layer_before_its_batch_norm():
    model = randomized_copy(tiny_net(), torch.device("cpu")).eval()
    x, _ = blobs()
    engine = Engine(model, x, FLOAT32)
    assert relative_error(engine.using(layer="3").logits(x), model[:4](x).detach()) < 1e-5
    with pytest.raises(ToughenError, match="Unknown layer"):
        engine.using(layer="conv").logits(x)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("wrn", (256, 4, 4)), ("own", (128, 8, 8)), ("smallcnn", (200,)), ("two-conv", (100,)), ("vit", (32,))],
)
def test_finds_the_last_features(name, shape):
    model = randomized(name)
    x, _ = blobs(6, shape=SHAPE)
    update = TrainingForward(Engine(model, x, FLOAT32), LAST_FEATURES)
    logits, features = update(x)
    head = [layer for layer in model.modules() if isinstance(layer, nn.Linear)][-1]
    assert features.shape[1:] == shape
    pooled = features.mean((2, 3)) if features.dim() == 4 else features
    torch.testing.assert_close(head(pooled), logits)


@pytest.mark.parametrize(("settings", "tolerance"), [(FLOAT32, 0.01), (BFLOAT16, 0.2)])
def test_update_pass_gives_the_plain_weight_gradients_and_statistics(settings, tolerance):
    model = randomized("own")
    x, y = blobs(12, shape=SHAPE)
    plain = copy.deepcopy(model)
    loss(TrainingForward(Engine(model, x, settings), None)(x).logits, y).mean().backward()
    loss(plain(x), y).mean().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < tolerance
    assert relative_error(model.norm.running_var, plain.norm.running_var) < tolerance / 10


def test_a_wrong_fast_backend_is_caught_on_a_fresh_network(monkeypatch, notices):
    # With identity statistics and a zero head, only the randomised copy can show this fault.
    monkeypatch.setattr(BatchNormArgs, "affine", lambda norm: (-norm.weight, norm.bias))
    model = tiny_net()
    x, _ = blobs()
    nn.init.zeros_(model[-1].weight)
    assert not Engine(model, x).checked_tuning().folded
    assert len(notices()) == 1


def test_a_module_that_cannot_be_copied_runs_plain(notices):
    model = tiny_net()
    x, y = blobs()
    expected = plain_answer(model, x, y)[1]
    model.lock = threading.Lock()
    torch.testing.assert_close(Engine(model, x).gradient(x, loss, y).gradient, expected)
    assert "runs as: plain" in notices()[0]


class Wrapped(nn.Module):
    def __init__(self, inner, wrap):
        super().__init__()
        self.inner = inner
        self.wrap = wrap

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
    model = tiny_net()
    x, y = blobs()
    gradient = Engine(Wrapped(model, wrap), x, FLOAT32).gradient(x, loss, y).gradient
    assert relative_error(gradient, plain_answer(model, x, y)[1]) < 1e-3


def test_unusable_models_are_named():
    x, _ = blobs()
    with pytest.raises(ToughenError, match="fails on 3x8x8"):
        Engine(tiny_net(channels=1), x)
    with pytest.raises(ToughenError, match="a row of float scores"):
        Engine(Wrapped(tiny_net(), lambda z: z.argmax(1)), x)
