import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from helpers import blobs, quick_train, read_split, write_images
from PIL import Image
from torch import nn

import toughen
from toughen import ToughenError

CLASSES = ["cat", "dog", "狐"]

# What a user writes who has the files, but not toughen.
WITHOUT_TOUGHEN = """
import json, sys
sys.modules["toughen"] = None
import numpy as np, onnxruntime, timm, torch
from PIL import Image
from safetensors import safe_open

session = onnxruntime.InferenceSession("model.onnx")
about = json.loads(session.get_modelmeta().custom_metadata_map["toughen"])
steps = {key: about["preprocessing"][key] for key in ("crop_pct", "crop_mode", "interpolation")}
prepare = timm.data.create_transform(about["preprocessing"]["height"], normalize=False, **steps)
x = np.stack([prepare(Image.open(file).convert("RGB")) for file in sys.argv[1:]]).astype(np.float32) / 255

extra = {"toughen": ""}
program = torch.export.load("model.pt2", extra_files=extra).module()
stored = safe_open("model.safetensors", "pt")
assert json.loads(extra["toughen"]) == json.loads(stored.metadata()["toughen"]) == about
network = timm.create_model(about["model"][5:], num_classes=len(about["class_names"]), img_size=32).eval()
network.load_state_dict({key: stored.get_tensor(f"network.{key}") for key in network.state_dict()})
normalized = (torch.tensor(x) - stored.get_tensor("normalize.mean")) / stored.get_tensor("normalize.std")
logits = [session.run(None, {"pixels": x})[0], program(torch.tensor(x)), network(normalized)]
batch = session.get_inputs()[0].shape[0]
print(json.dumps({"logits": [scores.tolist() for scores in logits], "about": about, "batch": batch}))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deploy")
    write_images(folder / "data", CLASSES, 5, (3, 40, 50))
    Image.fromarray(np.arange(900, dtype=np.uint8).reshape(20, 45)).save(folder / "data/cat/grey.JPG")
    quick_train(
        "timm:test_vit", folder / "data", pretrained=False, image_size=32, method="natural", out=folder / "run"
    )
    return folder


def timms_pixels(folder):
    prepare = timm.data.create_transform(32, crop_pct=0.95, interpolation="bicubic", normalize=False)
    return torch.stack([prepare(Image.open(file).convert("RGB")) for file in sorted(folder.glob("data/*/*"))]) / 255


def test_predict_sees_what_training_saw(folder):
    found = toughen.predict(folder / "run", folder / "data")
    confidences, labels = toughen.load(folder / "run")(timms_pixels(folder)).softmax(1).max(1)
    assert [prediction.path for prediction in found] == sorted(map(str, folder.glob("data/*/*")))
    assert [(prediction.label, prediction.class_name) for prediction in found] == [
        (label, CLASSES[label]) for label in labels.tolist()
    ]
    assert [prediction.confidence for prediction in found] == pytest.approx(confidences.tolist(), abs=1e-6)
    assert toughen.predict(folder / "run", [found[5].path])[0].confidence == pytest.approx(
        found[5].confidence, abs=1e-6
    )
    for path, message in [("run/run.json", r"run\.json cannot be read"), ("run", "no images"), ("x", "not exist")]:
        with pytest.raises(ToughenError, match=message):
            toughen.predict(folder / "run", folder / path)


def test_exports_work_without_toughen(folder, monkeypatch):
    pytest.importorskip("onnxruntime")
    for suffix in ("onnx", "pt2", "safetensors"):
        assert toughen.export(folder / "run", folder / f"model.{suffix}") < 1e-4
    files = sorted(folder.glob("data/*/*"))
    answer = json.loads(subprocess.check_output([sys.executable, "-c", WITHOUT_TOUGHEN, *files], cwd=folder))
    expected = toughen.load(folder / "run")(timms_pixels(folder))
    assert all(torch.allclose(torch.tensor(logits), expected, atol=1e-5) for logits in answer["logits"])
    assert (answer["about"]["class_names"], answer["about"]["threat"]["eps"], answer["batch"]) == (
        CLASSES,
        0.05,
        "batch",
    )

    monkeypatch.chdir(folder)
    turned = Image.Exif()
    turned[0x0112] = 8
    Image.fromarray(np.random.default_rng(0).integers(256, size=(50, 70, 4), dtype=np.uint8)).save(
        "one.jpg", "PNG", exif=turned
    )
    (example,) = re.findall(
        r"```python\n(.*?)```",
        (Path(__file__).parents[2] / "docs/guides/harden-and-ship.md").read_text(),
        re.DOTALL,
    )
    exec(example, names := {})
    confidence = torch.tensor(names["logits"]).softmax(1).max().item()
    assert toughen.predict("run", "one.jpg")[0].confidence == pytest.approx(confidence, abs=1e-6)


class Odd(nn.Module):
    def __init__(self, finish):
        super().__init__()
        self.linear, self.finish = nn.Linear(192, 3), finish

    def forward(self, x):
        return self.finish(self.linear(x.flatten(1)))


def test_a_model_that_returns_probabilities_in_an_object(folder, tmp_path):
    run = quick_train(Odd(lambda logits: {"logits": logits.softmax(1)}))
    (found,) = toughen.predict(run, folder / "data/cat/000.png")
    expected = run.model(read_split(folder / "data", "train", None, 8).pixels())["logits"][0]
    assert (found.class_name, found.confidence) == (
        str(int(expected.argmax())),
        pytest.approx(expected.max().item()),
    )
    toughen.export(run, tmp_path / "new/model.pt2")
    extra = {"toughen": ""}
    assert torch.export.load(tmp_path / "new/model.pt2", extra_files=extra).module()(blobs()[0]).shape == (48, 3)
    assert json.loads(extra["toughen"])["output"] == "probabilities"


@pytest.mark.parametrize(
    ("finish", "message"),
    [
        (lambda logits: logits + torch.rand_like(logits), "scores differ"),
        (lambda logits: logits if logits.sum() > 0 else 2 * logits, "cannot be exported"),
    ],
)
def test_a_failed_export_leaves_the_old_file(finish, message, tmp_path):
    toughen.export(quick_train(Odd(lambda logits: logits), method="natural"), tmp_path / "model.pt2")
    old = (tmp_path / "model.pt2").read_bytes()
    with pytest.raises(ToughenError, match=message):
        toughen.export(quick_train(Odd(finish), method="natural"), tmp_path / "model.pt2")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


@pytest.mark.parametrize(
    ("out", "message"),
    [("model.h5", r"\.onnx"), ("run/model.safetensors", "own file"), ("run/run.json/a.pt2", "Cannot write")],
)
def test_bad_export_names(folder, out, message):
    with pytest.raises(ToughenError, match=message):
        toughen.export(folder / "run", folder / out)
