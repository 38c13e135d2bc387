"""The compiled backend, against the plain module. Most tests run its graphs without compiling them."""

import copy
import random

import networks
import pytest
import torch
import torchvision
from helpers import blobs, quick_train, tiny_net
from torch import nn

import toughen
from toughen.attacks import log_odds
from toughen.engine import Engine, EngineSettings, TrainingForward, randomized_copy
from toughen.engine.backends.compiled.int8_conv import largest_weight
from toughen.models import LAST_FEATURES

FLOAT32 = EngineSettings(compile=True, precision="float32")
PLAIN = EngineSettings(fast=False)
SHAPE = (3, 8, 8)
THREAT = toughen.Threat("linf", 0.03)
MODELS = {
    "residual": lambda: networks.PreActNet(16, [48, 64], 1, classes=3),
    "two-conv": lambda: networks.TwoConv(3, 8, 3),
    "vit": lambda: torchvision.models.VisionTransformer(8, 4, 1, 2, 32, 64, num_classes=3),
}
needs_int8 = pytest.mark.skipif(largest_weight() is None, reason="this processor has no int8 products")


@pytest.fixture
def graphs(monkeypatch):
    """Collect what would be compiled, and run it as it is."""
    captured = []

    def compile_nothing(function, **_):
        captured.append(function)
        return function

    monkeypatch.setattr(torch, "compile", compile_nothing)
    return captured


def randomized(name):
    return randomized_copy(MODELS[name](), torch.device("cpu"))


def relative_error(ours, plain):
    return float((ours - plain).norm() / plain.norm())


def gradient_error(engine, x, y):
    plain = Engine(engine.module, x, PLAIN).using(batch_statistics=engine.batch_statistics)
    return relative_error(engine.gradient(x, log_odds, y).gradient, plain.gradient(x, log_odds, y).gradient)


def test_really_compiled_gradients_match_and_follow_updates(device, notices):
    model = nn.Sequential(nn.Conv2d(3, 16, 1), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.Flatten(), nn.Linear(576, 3))
    model = model.to(device)
    x, y = (tensor.to(device) for tensor in blobs(16, shape=SHAPE))
    engine = Engine(model, x, EngineSettings(compile=True)).using(int8=True)
    for _ in range(2):
        assert gradient_error(engine, x[:14], y[:14]) < 0.2
        with torch.no_grad():
            model[2].weight.neg_()
    assert "compiled" in engine.describe()
    assert not notices()


@pytest.mark.parametrize("name", MODELS)
def test_traced_gradients_match_and_follow_updates(name, graphs, notices):
    model = randomized(name)
    x, y = blobs(6, shape=SHAPE)
    engine = Engine(model, x, FLOAT32)
    assert gradient_error(engine, x, y) < 0.01
    model.load_state_dict(randomized_copy(MODELS[name](), torch.device("cpu")).state_dict())
    for parameter in model.parameters():
        parameter.data *= -0.9
    assert gradient_error(engine, x, y) < 0.01
    assert relative_error(engine.logits(x[:5]), model.eval()(x[:5]).detach()) < 1e-4
    assert len(graphs) == 2, "one forward and one backward graph serve all of these calls"
    assert not notices()


@needs_int8
@pytest.mark.parametrize(("name", "precision"), [("residual", torch.float32), ("vit", torch.bfloat16)])
def test_int8_is_close_and_each_image_is_on_its_own(name, precision, graphs, monkeypatch, notices):
    monkeypatch.setattr("toughen.engine.backends.select.fastest_dtype", lambda _: precision)
    x, y = blobs(16, shape=SHAPE)
    engine = Engine(randomized(name), x, EngineSettings(compile=True)).using(int8=True)
    assert 1e-3 < gradient_error(engine, x, y) < 0.3
    assert "int8" in engine.describe()
    among_others = torch.cat([x[:1], torch.zeros_like(x[1:])])
    assert torch.equal(engine.logits(among_others)[0], engine.logits(x)[0])
    assert not notices()


def test_the_update_gives_the_plain_features_gradients_and_statistics(graphs, notices):
    model = randomized("residual")
    plain = copy.deepcopy(model)
    x, y = blobs(6, shape=SHAPE)
    for module, settings in [(model, FLOAT32), (plain, PLAIN)]:
        update = TrainingForward(Engine(module, x, settings), LAST_FEATURES)
        first, second = update(x), update(x.flip(2))  # both await their backward pass
        (log_odds(first.logits, y).sum() + second.features.square().mean()).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert relative_error(ours.grad, theirs.grad) < 0.01
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    assert graphs
    assert not notices()


@pytest.mark.parametrize("method", ["fat+faat", "free+alp", "nfgsm+awp"])
def test_training_takes_few_graphs(method, graphs, notices):
    settings = {"method": method, "epochs": 3, "eps_warmup": 0.5}
    compiled = quick_train(tiny_net(dropout=0.2), engine={"compile": True, "precision": "float32"}, **settings)
    assert 0 < len(graphs) <= 6
    assert compiled.history[-1]["loss"] < compiled.history[0]["loss"] * 1.5
    assert not notices()


class Scaled(nn.Module):
    def __init__(self, scale):
        super().__init__()
        self.net = tiny_net()
        self.scale = scale
        self.temperature = 1.0

    def forward(self, x):
        return self.net(x) * self.scale(x) / self.temperature


def test_a_changed_attribute_is_traced_again(graphs, notices):
    model = Scaled(lambda x: 1)
    x, y = blobs(6)
    engine = Engine(model, x, FLOAT32)
    engine.logits(x)
    model.temperature = 0.1
    assert gradient_error(engine, x, y) < 0.01
    assert not notices()


@pytest.mark.parametrize(
    "scale",
    [
        lambda x: 2 if x.mean() > 0.4 else 1,
        lambda x: 1 + 0 * random.random(),
        lambda x: torch.from_numpy(x.detach().numpy()[:, 0, 0, :1].copy()),
    ],
    ids=["branch", "Python's generator", "NumPy"],
)
def test_what_a_trace_would_miss_runs_eagerly(scale, graphs, notices):
    x, y = blobs(6)
    engine = Engine(Scaled(scale), x, FLOAT32)
    assert gradient_error(engine, x, y) < 0.01
    assert engine.describe() == str(engine.checked_tuning())
    assert "without torch.compile" in notices()[0]


def test_a_forward_hook_sees_every_pass(graphs):
    model = tiny_net()
    seen = []
    model[0].register_forward_hook(lambda *_: seen.append(1))
    x, _ = blobs(6)
    engine = Engine(model, x, FLOAT32)
    engine.logits(x)
    seen.clear()
    engine.logits(x)
    assert seen == [1]


def test_without_a_compiler_the_run_goes_on_in_16_bits(monkeypatch, notices):
    def broken(*args, **kwargs):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", broken)
    x, _ = blobs(6)
    engine = Engine(tiny_net(), x, EngineSettings(compile=True, precision="bfloat16"))
    engine.logits(x)
    assert engine.describe().startswith("bfloat16")
    assert "no compiler" in notices()[0]


def test_only_a_long_job_is_compiled():
    x, _ = blobs(6, shape=(3, 32, 32))
    engine = Engine(networks.wrn_10_2(), x)
    assert not engine.expecting(20 * 1_000).is_compiled
    assert engine.expecting(20 * 1_000_000).is_compiled


@pytest.mark.parametrize(("eps", "is_compiled"), [(0.001, True), (0.9, False)])
def test_an_evaluation_compiles_only_if_images_withstand(eps, is_compiled, graphs, monkeypatch):
    monkeypatch.setattr("toughen.engine.runner.Runner.should_compile", lambda _, passes: passes > 0)
    model = quick_train(method="natural", epochs=5, lr=0.05).model
    graphs.clear()
    result = toughen.evaluate(model, blobs(16), attacks="pgd-3", threat=toughen.Threat("linf", eps), progress=False)
    assert ("compiled" in result.path) == is_compiled
    assert bool(graphs) == is_compiled


def test_a_loop_of_ones_own_is_compiled_once_it_has_run_long(graphs, monkeypatch):
    monkeypatch.setattr("toughen.engine.runner.Runner.should_compile", lambda _, passes: passes > 40)
    attacker = toughen.Attacker(tiny_net(), "pgd-2", threat=THREAT)
    attacker(*blobs(8))
    assert not graphs
    for _ in range(4):
        attacker(*blobs(8))
    assert graphs


def around(*layers):
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 4, 3), *layers, nn.Flatten(), nn.Linear(144, 3))


class RunningScale(nn.Module):
    """Divides by a running mean, which it then overwrites or replaces."""

    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.scale = torch.ones(4)

    def forward(self, x):
        y = x / (self.scale.view(-1, 1, 1) + 1e-3)
        mean = x.detach().abs().mean((0, 2, 3))
        if self.training and self.in_place:
            self.scale.lerp_(mean, 0.03)
        elif self.training:
            self.scale = self.scale.lerp(mean, 0.03)
        return y


class Recording(nn.Module):
    def __init__(self):
        super().__init__()
        self.seen = []

    def forward(self, x):
        self.seen.append(x.detach())
        return x


@pytest.mark.parametrize(
    ("make", "split", "is_compiled"),
    [
        (lambda: around(nn.BatchNorm2d(4), nn.Dropout(0.5)), 2, True),
        (lambda: nn.Sequential(torchvision.transforms.Normalize([0.5] * 3, [0.2] * 3), around()), 1, True),
        (lambda: around(RunningScale(in_place=True)), 1, True),
        (lambda: around(RunningScale(in_place=False)), 1, False),
    ],
    ids=["gradient accumulation and dropout", "Normalize", "overwritten state", "replaced state"],
)
def test_updates_are_the_eager_ones(make, split, is_compiled, graphs):
    x, y = blobs(6)
    gradients = []
    for compiles in (False, True):
        model = make()
        settings = EngineSettings(compile=compiles, precision="float32", split=split)
        update = TrainingForward(Engine(model, x, settings), None)
        for _ in range(2):
            update.begin()
            log_odds(update(x).logits, y).sum().backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert relative_error(gradients[1], gradients[0]) < 1e-4
    assert ("compiled" in update.describe()) == is_compiled


def test_an_eager_pass_can_await_its_gradient_across_a_compiled_one(graphs):
    x, _ = blobs(6)
    model = around(nn.BatchNorm2d(4))
    update = TrainingForward(Engine(model, x, FLOAT32), None)
    (update(x[:4]).logits.sum() + update(x).logits.sum()).backward()
    assert model[-1].bias.grad.tolist() == [10, 10, 10]
    with pytest.raises(RuntimeError, match="second derivative"):
        torch.autograd.grad(update(x).logits.sum(), model[0].weight, create_graph=True)


def test_smaller_micro_batches_are_compiled_too(graphs):
    x, _ = blobs(6)
    update = TrainingForward(Engine(around(), x, FLOAT32), None)
    update.split_further()
    update(x)
    assert graphs


def test_a_list_on_the_module_gets_every_pass_and_only_real_tensors(graphs):
    model = around(Recording())
    x, _ = blobs(6)
    engine = Engine(model, x, FLOAT32)
    engine.logits(x)
    passes = len(model[1].seen)
    engine.logits(x)
    assert len(model[1].seen) == passes + 1
    assert {type(tensor) for tensor in model[1].seen} == {torch.Tensor}
    assert "compiled" not in engine.describe_used()


@needs_int8
def test_int8_keeps_the_gradient_through_weights_that_depend_on_the_image(graphs):
    class Dynamic(nn.Module):
        def forward(self, x):
            rows = x.view(-1, 16)
            return nn.functional.linear(rows.detach(), rows[:16]).view_as(x) + x

    x, y = blobs(8)
    model = around(Dynamic())
    plain = Engine(model, x, PLAIN).using(batch_statistics=True).gradient(x, log_odds, y).gradient
    engine = Engine(model, x, EngineSettings(compile=True)).using(int8=True, batch_statistics=True)
    assert relative_error(engine.gradient(x, log_odds, y).gradient, plain) < 0.1
    assert "int8" in engine.describe_used()


def test_an_attacker_compiles_the_usual_batch_and_not_the_first(graphs, monkeypatch):
    monkeypatch.setattr("toughen.engine.runner.Runner.should_compile", lambda _, passes: passes > 40)
    attacker = toughen.Attacker(around(), "pgd-2", threat=THREAT)
    attacker(*blobs(1))
    for _ in range(3):
        attacker(*blobs(8))
    assert graphs


def test_logits_under_inference_mode_leave_the_gradients_fast(graphs, notices):
    x, y = blobs(6)
    engine = Engine(around(nn.BatchNorm2d(4)), x, FLOAT32)
    with torch.inference_mode():
        engine.logits(x.clone())
    assert gradient_error(engine, x, y) < 0.01
    assert not notices()
