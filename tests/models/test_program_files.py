"""The .pt2 files of torch.export, and toughen's own exports in both formats."""

import io
import json
import os
import zipfile
from importlib.util import find_spec

import pytest
import torch
from helpers import blobs, png, quick_train, tiny_net, write_images
from linear_rule import BIAS, WEIGHT, X, assert_exact, evaluate
from torch import nn
from torch.nn import functional

import toughen
from toughen import ToughenError
from toughen.models import load_model

ANY_BATCH = ({0: torch.export.Dim.DYNAMIC},)


class Rule(nn.Module):
    """The linear rule, between functions that change the form of its input and output."""

    def __init__(self, before=lambda x: x, after=lambda logits, flat: logits):
        super().__init__()
        self.weight = nn.Parameter(WEIGHT)
        self.bias = BIAS  # a constant, which is stored apart from the weights
        self.before = before
        self.after = after

    def forward(self, x):
        flat = self.before(x).reshape(x.shape[0], -1)
        return self.after(functional.linear(flat, self.weight, self.bias), flat)


def saved(model, example, shapes=None, decompose=False):
    program = torch.export.export(model, (example,), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions() if decompose else program, file := io.BytesIO())
    return file.getvalue()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.pt2"


@pytest.fixture(scope="module")
def plain():
    return saved(Rule(), X[:2].clone(), ANY_BATCH)


PROGRAMS = {
    "a batch of one": lambda: saved(Rule(), X[:1].clone()),
    "a batch of three, and probabilities": lambda: saved(
        Rule(after=lambda logits, _: (50 * logits).softmax(1)), X[:3].clone()
    ),
    "a batch of two that a constant fixes": lambda: saved(
        Rule(after=lambda logits, _: (logits + torch.zeros(2, 4)).softmax(1)), X[:2].clone()
    ),
    "NHWC and uint8": lambda: saved(
        Rule(lambda x: x.permute(0, 3, 1, 2).float() / 255), torch.zeros(2, 6, 5, 3).byte(), ANY_BATCH
    ),
    "a dict": lambda: saved(
        Rule(after=lambda logits, flat: {"flat": 2 * flat, "out": logits}), X[:2].clone(), ANY_BATCH
    ),
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_the_exact_figure(file, program):
    file.write_bytes(PROGRAMS[program]())
    assert_exact(evaluate(file))


class Assorted(nn.Module):
    """Many kinds of argument and result, sizes that are computed, and graphs inside the graph."""

    def __init__(self):
        super().__init__()
        self.net = tiny_net(classes=8)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        with torch.no_grad():
            x = functional.interpolate(x, scale_factor=1.5, mode="bilinear").clamp(max=torch.inf)
        x = functional.pad(x[:, torch.tensor([2, 1, 0])], (1, 1, 1, 1), mode="reflect")
        tokens = self.net(x).view(x.shape[0] * 2, 1, 4).reshape(-1, 2, 4)
        first, second = self.attention(tokens, tokens, tokens)[0].unbind(1)
        best, _ = torch.stack([first, second + torch.arange(4, device=x.device)]).max(0)
        with torch.autocast("cpu", enabled=False):
            best = functional.gelu(best.double(), approximate="tanh").float()
        return {"parts": [first, None], "best": torch.cond(best.sum() > 0, torch.sin, torch.cos, (best,))}


@pytest.mark.parametrize("decompose", [False, True])
def test_a_program_computes_what_its_module_does(file, decompose):
    model = Assorted().eval()
    file.write_bytes(saved(model, X[:2].clone(), ANY_BATCH, decompose))
    outputs = load_model(file).module(X.shape[1:])(X[:7])
    expected = model(X[:7])
    assert list(outputs) == ["parts.0", "best"]
    assert torch.allclose(outputs["best"], expected["best"], atol=1e-6)
    assert torch.allclose(outputs["parts.0"], expected["parts"][0], atol=1e-6)


def members(content):
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def write_members(file, contents, root="archive/"):
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in contents.items():
            archive.writestr(root + name, content)


def torch_saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def test_the_layouts_of_earlier_torch(file, plain):
    contents = members(plain)
    weights, constants = torch_saved({"weight": nn.Parameter(WEIGHT)}), torch_saved({"bias": BIAS})
    early = {
        "serialized_exported_program.json": contents["models/model.json"],
        "serialized_state_dict.pt": weights,
        "serialized_constants.pt": constants,
    }
    write_members(file, early, root="")
    assert_exact(evaluate(file))
    kept = {name: content for name, content in contents.items() if not name.startswith(("data/w", "data/c"))}
    write_members(file, kept | {"data/weights/model.pt": weights, "data/constants/model.pt": constants})
    assert_exact(evaluate(file))


def test_a_program_from_a_gpu_runs_on_the_cpu(file):
    contents = members(saved(Rule(after=lambda logits, _: logits + torch.zeros(4)), X[:2].clone(), ANY_BATCH))
    assert b'"cpu"' in contents["models/model.json"]
    write_members(file, {name: content.replace(b'"cpu"', b'"cuda"') for name, content in contents.items()})
    assert_exact(evaluate(file, device="cpu"))


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_nothing_in_a_file_is_run(file, plain, tmp_path):
    marker = tmp_path / "ran"
    source = f"__import__('os').mkdir({str(marker)!r})"
    contents = members(plain)
    program = json.loads(contents["models/model.json"])
    graph = program["graph_module"]["graph"]

    # What a program does not need is passed over.
    program["guards_code"] = [source]
    graph["tensor_values"]["x"]["sizes"][0]["as_expr"]["expr_str"] = source
    contents["data/sample_inputs/model.pt"] = torch_saved(MakesFolder(marker))
    write_members(file, contents | {"models/model.json": json.dumps(program)})
    assert_exact(evaluate(file))

    for target in (
        "torch.os.mkdir",
        "torch.ops.aten.from_file.default",
        "torch.ops.aten.add.__class__",
        "_operator.call",
    ):
        node = {"target": target, "inputs": [{"name": "a", "arg": {"as_string": str(marker)}}], "outputs": []}
        graph["nodes"].insert(0, node)
        write_members(file, contents | {"models/model.json": json.dumps(program)})
        with pytest.raises(ToughenError, match=f"uses {target}, and toughen runs only"):
            evaluate(file)

    config = "data/weights/model_weights_config.json"
    pickled = {config: contents[config].replace(b'"use_pickle": false', b'"use_pickle": true')}
    write_members(file, contents | pickled | {"data/weights/weight_0": torch_saved(MakesFolder(marker))})
    with pytest.raises(ToughenError, match="pickled object"):
        evaluate(file)
    assert not marker.exists()


def test_files_that_are_no_program(file, plain):
    contents = members(plain)
    faults = [
        ("does not exist", lambda: None),
        ("damaged", lambda: file.write_bytes(plain[:-200])),
        ("damaged", lambda: write_members(file, contents | {"data/weights/weight_0": bytes(8)})),
        ("damaged", lambda: write_members(file, contents | {"models/model.json": "[]"})),
        ("written by torch.save", lambda: torch.save(Rule().state_dict(), file)),
        ("AOTInductor", lambda: write_members(file, {"data/aotinductor/model/wrapper.so": ""})),
    ]
    for message, write in faults:
        write()
        with pytest.raises(ToughenError, match=message):
            evaluate(file)


@pytest.mark.parametrize("name", ["model.pt2", "MODEL.ONNX"])
def test_training_refuses_a_model_file(name):
    with pytest.raises(ToughenError, match=f"{name} cannot be trained"):
        quick_train(name)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    """A run on a folder without a test split, and its exports."""
    root = tmp_path_factory.mktemp("exports")
    x, y = blobs(150, shape=(3, 12, 12))
    for number, (image, label) in enumerate(zip(x, y, strict=True)):
        folder = root / "photos" / ("ant", "bee", "cat")[label]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}.png").write_bytes(png((255 * image).byte()))
    options = {"image_size": 8, "eps": 0.05, "method": "fast", "epochs": 4, "batch_size": 16, "progress": False}
    run = toughen.train("compact-0-8", root / "photos", out=root / "run", **options)
    files = [root / "model.pt2", *([root / "model.onnx"] if find_spec("onnxruntime") else [])]
    for file in files:
        toughen.export(run, file)
    return root, files


def test_a_run_and_its_exports_get_the_same_figures(exports):
    root, files = exports
    options = {"attacks": "pgd-20", "progress": False}
    expected = toughen.evaluate(root / "run", **options)
    assert 0.1 < expected.robust_accuracy < 0.9
    for file in files:
        result = toughen.evaluate(file, root / "photos", **options)
        assert (result.n, result.threat, result.clean_accuracy) == (30, expected.threat, expected.clean_accuracy)
        assert (result.robust != expected.robust).sum() <= 1


def test_an_export_brings_its_threat_size_and_classes_to_another_machine(exports, tmp_path, monkeypatch):
    root, files = exports
    write_images(tmp_path / "test", ["cat", "bee"], 3, shape=(3, 20, 30))
    expected = toughen.evaluate(root / "run", tmp_path / "test", attacks="fgsm", progress=False)
    names = [
        prediction.class_name for prediction in toughen.predict(root / "run", root / "photos/bee", progress=False)
    ]
    monkeypatch.setenv("TOUGHEN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("toughen.models.recognition._recent", [])
    for file in files:
        assert load_model(file).info.path is None
        result = toughen.evaluate(file, tmp_path / "test", attacks="fgsm", progress=False)
        assert (result.threat, result.per_class) == (expected.threat, expected.per_class)
        assert [it.class_name for it in toughen.predict(file, root / "photos/bee", progress=False)] == names
        with pytest.raises(ToughenError, match="drop --mean"):
            toughen.evaluate(file, tmp_path / "test", mean=0.5)
