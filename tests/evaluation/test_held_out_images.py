"""A run's model is scored on its held-out images, however it was loaded."""

import copy
import json
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import write_images
from safetensors.torch import load_file
from torch import nn

import toughen

QUICK = {"attacks": "fgsm", "progress": False}


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 32), nn.ReLU(), nn.Linear(32, 3))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Noise, so a model gets its training images right and the others only by chance."""
    folder = tmp_path_factory.mktemp("held-out") / "photos"
    torch.manual_seed(5)
    write_images(folder, ["ant", "bee", "cow"], 20, (3, 12, 12))
    return folder


@pytest.fixture(scope="module")
def run(photos):
    settings = {"method": "natural", "eps": 0.001, "epochs": 150, "lr": 0.003, "image_size": 8}
    return toughen.train(network(), photos, out=photos.parent / "run", progress=False, **settings)


def with_state_dict(run):
    module = network()
    module.load_state_dict(load_file(run.path / "model.safetensors"))
    return module


def copied_file(run):
    return shutil.copy(run.path / "model.safetensors", run.path.parent / "copy.safetensors")


WAYS = {
    "run.model": lambda run: (run.model, {}),
    "load": lambda run: (toughen.load(run.path, network()), {}),
    "a deep copy": lambda run: (copy.deepcopy(run.model), {}),
    "in float64": lambda run: (copy.deepcopy(run.model).double(), {}),
    "DataParallel": lambda run: (nn.DataParallel(run.model), {"device": "cpu"}),
    "inside a wrapper": lambda run: (nn.Sequential(run.model, nn.BatchNorm1d(3)), {}),
    "load_state_dict": lambda run: (with_state_dict(run), {}),
    "its weight file": lambda run: (network(), {"weights": run.path / "model.safetensors"}),
    "a copy of that file": lambda run: (network(), {"weights": copied_file(run)}),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_load_a_model_gives_the_figure_of_its_run(way, run, photos):
    expected = toughen.evaluate(run, **QUICK)
    assert expected.n == 12
    assert expected.clean_accuracy < 0.7 < run.history[-1]["train_accuracy"]
    module, options = WAYS[way](run)
    result = toughen.evaluate(module, photos, **QUICK, **options)
    assert (result.threat, result.broken_by) == (expected.threat, expected.broken_by)


def test_a_copy_in_bfloat16_is_recognised(run, photos):
    assert toughen.evaluate(copy.deepcopy(run.model).bfloat16().float(), photos, **QUICK).n == 12


def test_a_model_that_differs_in_one_small_tensor_is_not_the_runs(run, photos):
    other = copy.deepcopy(run.model)
    other[-1].bias.data += 0.1
    assert toughen.evaluate(other, photos, image_size=8, **QUICK).n == 60


def test_another_process_recognises_the_weights_too(run, photos, tmp_path):
    (tmp_path / "net.py").write_text(f"from {__name__} import network")
    command = ["evaluate", f"{tmp_path}/net.py:network", "--weights", copied_file(run), "--data", photos]
    program = f"import sys; sys.path[:0] = {sys.path!r}; from toughen.cli import main; main()"
    printed = subprocess.check_output([sys.executable, "-c", program, *command, "--attacks", "fgsm", "--json"])
    assert json.loads(printed)["n"] == 12


def test_arrays_that_a_run_has_seen_are_left_out_or_named():
    x = torch.rand(60, 3, 8, 8)
    y = torch.arange(60) % 3
    run = toughen.train(network(), (x[:45], y[:45]), method="natural", epochs=1, progress=False)
    mixed = toughen.evaluate(run.model, (x, y), **QUICK)
    assert mixed.n == 15
    assert mixed.rows.tolist() == list(range(45, 60))
    assert "training-images-left-out" in mixed.warning_codes
    assert "tested-on-training-images" in toughen.evaluate(run, (x[:45], y[:45]), **QUICK).warning_codes


def test_a_folder_without_splits_is_named_if_the_model_is_a_strangers(photos):
    result = toughen.evaluate(network(), photos, image_size=8, **QUICK)
    assert result.n == 60
    assert any("no test split" in warning for warning in result.warnings)
