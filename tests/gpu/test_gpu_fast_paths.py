"""The GPU's fast paths: each must prove itself, keep float32 exact, and suit the models that people write."""

import subprocess
import sys

import pytest
import torch
from helpers import blobs, quick_train, tiny_net
from torch import nn
from torch.nn import functional
from torchvision import transforms
from torchvision.transforms import v2

from toughen.attacks import log_odds
from toughen.engine import Engine, EngineSettings
from toughen.engine.backends.cuda import cuda_graphs

MEAN = (0.5, 0.4, 0.3)
STD = (0.2, 0.3, 0.4)


def cross_entropy(logits, y):
    return functional.cross_entropy(logits, y, reduction="none")


def exact_gradient(model, x, y, loss=log_odds):
    x = x.cpu().double().requires_grad_()
    logits = model.cpu().double().eval()(x)
    return torch.autograd.grad(loss(logits, y.cpu()).sum(), x)[0]


def relative_errors(actual, expected):
    return (actual.cpu() - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)


def replayed_gradient(model, gpu, loss=log_odds, **settings):
    """Return an engine that has had enough calls to record a graph, and the errors of its last gradient."""
    x, y = (tensor.to(gpu) for tensor in blobs(16))
    engine = Engine(model.to(gpu), x, EngineSettings(**settings))
    for shift in range(5):
        gradient = engine.gradient(x.roll(shift, 0), loss, y.roll(shift, 0)).gradient
    description = engine.describe()
    return description, relative_errors(gradient.roll(-shift, 0), exact_gradient(model, x, y, loss))


class Preprocessing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


ON_HOST = torch.tensor(MEAN).view(3, 1, 1)
CONSTANTS = {
    "Normalize": transforms.Normalize(MEAN, STD),
    "v2.Normalize": v2.Normalize(MEAN, STD),
    "tensor": lambda x: x - torch.tensor(MEAN, device=x.device).view(3, 1, 1),
    "new_tensor": lambda x: x / x.new_tensor(STD)[:, None, None],
    "to": lambda x: x - ON_HOST.to(x.device),
    "written to": lambda x: x * torch.tensor(STD, device=x.device).mul_(3).view(3, 1, 1),
    "by name": lambda x: x - torch.tensor(data=MEAN, device=x.device, requires_grad=False).view(3, 1, 1),
    "type_as": lambda x: x - ON_HOST.type_as(x),
    "BGR": lambda x: x[:, [2, 1, 0]],
    "BGR by tuple": lambda x: x[:, (2, 1, 0)],
    "BGR by tensor": lambda x: x[:, torch.tensor([2, 1, 0])],
}


@pytest.mark.parametrize("name", CONSTANTS)
def test_a_model_that_sends_constants_to_the_gpu_keeps_its_graphs(name, gpu, notices):
    model = nn.Sequential(Preprocessing(CONSTANTS[name]), tiny_net())
    description, errors = replayed_gradient(model, gpu, precision="float32")
    assert "CUDA graphs" in description
    assert errors.median() < 1e-4
    assert not notices()


def test_a_model_that_reads_the_gpu_is_told_once_where(gpu, notices, tmp_path, monkeypatch):
    monkeypatch.setattr("toughen.utils.process.is_library_file", lambda name: name != __file__)  # the simulator too

    def branch(x):
        return x if x.sum() > -1 else -x

    quick_train(nn.Sequential(Preprocessing(branch), tiny_net()), device=gpu, out=tmp_path)
    (notice,) = notices()
    assert f"{__file__}:{branch.__code__.co_firstlineno + 1}" in notice
    assert "CUDA graphs" not in (tmp_path / "run.json").read_text()


def test_a_graph_that_ignores_its_input_is_refused(gpu, monkeypatch, notices):
    def replay_without_input(recording, x):
        return cuda_graphs.Output(cuda_graphs._Replay.apply(recording, x.flip(0))[0], None)

    monkeypatch.setattr(cuda_graphs._Recording, "__call__", replay_without_input)
    description, errors = replayed_gradient(tiny_net(), gpu, precision="float32")
    assert "CUDA graphs" not in description
    assert "differ from the plain module" in notices()[0]
    assert errors.median() < 1e-4


def test_a_wrong_compilation_is_refused(gpu, monkeypatch, notices):
    compile = torch.compile

    def miscompile(function, **settings):
        run = compile(function, **settings)
        return lambda *inputs: run(*inputs[:-1], inputs[-1].flip(0))

    monkeypatch.setattr(torch, "compile", miscompile)
    description, errors = replayed_gradient(tiny_net(), gpu, compile=True)
    assert description.startswith("bfloat16")
    assert "compiled" not in description
    assert "differ from the plain module" in notices()[0]
    assert errors.median() < 0.3


def test_a_gradient_hook_runs_once_in_each_update(gpu):
    def train(graphs):
        model = tiny_net()
        model[0].weight.register_hook(lambda gradient: -gradient)
        return quick_train(model, method="natural", device=gpu, engine={"graphs": graphs}).model[0].weight

    torch.testing.assert_close(train(graphs=True), train(graphs=False))


def test_dropout_on_feature_maps_keeps_the_fast_path(gpu, notices):
    model = tiny_net()
    model.insert(3, nn.Dropout(0.3))
    quick_train(model, method="fast", device=gpu)
    assert not notices()


def wide_net():
    """cuDNN takes TF32 only for enough channels."""
    layers = [nn.Conv2d(3, 64, 3), nn.SiLU(), nn.Conv2d(64, 64, 3), nn.SiLU(), nn.Flatten(), nn.Linear(1024, 3)]
    return nn.Sequential(*layers)


@pytest.mark.parametrize("fast", [True, False])
def test_a_search_in_float32_gets_no_tf32(fast, gpu):
    with torch.backends.flags(fp32_precision="tf32"):
        _, errors = replayed_gradient(wide_net(), gpu, fast=fast, precision="float32")
        assert torch.backends.fp32_precision == "tf32"
    assert errors.max() < 2e-5  # TF32 gives 3e-4


def test_a_model_may_use_the_older_tf32_switches(gpu):
    def with_flags(x):
        assert not torch.backends.cuda.matmul.allow_tf32
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            return 2 * x

    torch.set_float32_matmul_precision("high")
    try:
        model = nn.Sequential(Preprocessing(with_flags), wide_net()).to(gpu)
        x = blobs(4)[0]
        scores = Engine(model, x.to(gpu)).scores(x.to(gpu))
        assert torch.get_float32_matmul_precision() == "high"
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")
    assert relative_errors(scores, model[1].cpu().double()(2 * x.double())).max() < 2e-5


def test_the_general_tf32_switch_still_reaches_convolutions_afterwards():
    """It needs a process in which nothing has set the convolutions' own switch."""
    program = """
import torch
from toughen.utils.modules import full_precision
convolutions = torch.backends.cudnn.conv
with full_precision(torch.device("cuda")):
    print(convolutions.fp32_precision)
print(convolutions.fp32_precision)
torch.backends.fp32_precision = "ieee"
print(convolutions.fp32_precision)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["ieee", "tf32", "ieee"]


def test_faint_gradients_do_not_underflow_in_float16(gpu):
    def faint(logits, y):
        return cross_entropy(logits, y) * 10.0 ** (-6.0 * y)

    description, errors = replayed_gradient(wide_net(), gpu, faint, precision="float16")
    assert description.startswith("float16")
    assert errors.max() < 0.01


def test_compiled_passes_are_replayed_and_learn_as_eager_ones_do(gpu, notices):
    def train(compile):
        return quick_train(method="nfgsm", epochs=3, device=gpu, engine={"compile": compile}).history[-1]["loss"]

    assert train(compile=True) == pytest.approx(train(compile=False), rel=0.05)
    description, errors = replayed_gradient(tiny_net(), gpu, compile=True)
    assert description.endswith("compiled, CUDA graphs")
    assert errors.median() < 0.3
    assert not notices()
