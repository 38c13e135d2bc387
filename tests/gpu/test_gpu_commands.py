"""Every command on a GPU, which is also the default device."""

import json
import sys

import pytest
import torch
from helpers import write_folder, write_images

import toughen
from toughen.analysis import ANALYSES
from toughen.cli import main
from toughen.cli.program import app
from toughen.runs import RunFolder

STUDY = """
data = "data"
epochs = 1
columns = ["clean", "fgsm"]
[grid]
method = ["natural", "fast"]
"""


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """A folder with `data`, and with a `run` that a CPU has trained."""
    folder = tmp_path_factory.mktemp("stored")
    write_folder(folder / "data")
    settings = {"method": "natural", "epochs": 8, "batch_size": 12, "device": "cpu", "progress": False}
    toughen.train("compact-0-8", folder / "data", out=folder / "run", **settings)
    return folder


@pytest.fixture
def command(gpu, stored, monkeypatch, capsys):
    """Return a function that runs a command, checks that it has used the GPU, and returns what it printed."""
    monkeypatch.chdir(stored)

    def run(line, uses_gpu=True):
        monkeypatch.setattr(sys, "argv", ["toughen", *line.split()])
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        assert stop.value.code == 0, err
        assert (torch.cuda.max_memory_allocated() > before) == uses_gpu
        return out

    return run


def test_every_command_has_its_test():
    names = [info.name or info.callback.__name__ for info in app.registered_commands]
    assert [name for name in names if f"test_{name}" not in globals()] == ["list"]


def test_a_gpu_that_cannot_hold_the_model_is_one_sentence(simulator, stored, monkeypatch, capsys):
    simulator.memory.used_by_others = simulator.total_memory - 100
    monkeypatch.setattr(sys, "argv", ["toughen", "evaluate", str(stored / "run")])
    with pytest.raises(SystemExit, match="2"):
        main()
    assert "too little free memory" in capsys.readouterr().err


def test_train(command, tmp_path):
    command(f"train --data data --model run --method fast --epochs 1 --out {tmp_path}")
    assert "CUDA graphs" in (tmp_path / "run.json").read_text()


def test_evaluate(command, tmp_path):
    line = "evaluate run --attacks fgsm --eps 0.2 --json"
    on_gpu = json.loads(command(f"{line} --save {tmp_path}"))
    on_cpu = json.loads(command(f"{line} --device cpu", uses_gpu=False))
    assert on_gpu["clean_accuracy"] == on_cpu["clean_accuracy"] > on_gpu["robust_accuracy"]
    assert list(tmp_path.glob("*.png"))


def test_sweep(command):
    results = json.loads(command("sweep run --attacks fgsm --threats linf:0.01,0.3,l2:0.1 --json"))["results"]
    assert results[0]["robust_accuracy"] > results[1]["robust_accuracy"]


def test_predict(command, tmp_path):
    write_images(tmp_path, ["cat"], 3)
    on_gpu = json.loads(command(f"predict run {tmp_path} --json"))["predictions"]
    on_cpu = json.loads(command(f"predict run {tmp_path} --json --device cpu", uses_gpu=False))["predictions"]
    assert on_gpu == [pytest.approx(prediction, abs=1e-5) for prediction in on_cpu]


def test_export(gpu, stored, tmp_path):
    run = toughen.train("compact-0-8", stored / "data", method="natural", epochs=1, device=gpu, progress=False)
    assert toughen.export(run, tmp_path / "model.safetensors") < 1e-5


@pytest.mark.usefixtures("short_analyses")
def test_report(command, tmp_path):
    command(f"report run --attacks fgsm --eps 0.3 --out {tmp_path}/report.html")
    kept = " ".join(path.name for path in RunFolder("run").path.rglob("*.json"))
    assert [name for name in ANALYSES if name not in kept] == []
    assert "% robust" in (tmp_path / "report.html").read_text("utf-8")


def test_study(command, tmp_path):
    (tmp_path / "grid.toml").write_text(STUDY)
    table = command(f"study {tmp_path}/grid.toml --out {tmp_path}/out --no-report")
    assert "natural" in table
    assert "fast" in table


def test_demo(command, tmp_path, monkeypatch):
    demo = sys.modules["toughen.cli.demo"]
    monkeypatch.setattr(demo, "_SETTINGS", demo._SETTINGS | {"epochs": 1, "limit": 64})
    monkeypatch.setattr(demo, "_ATTACKS", "fgsm")
    monkeypatch.setattr(toughen, "report", lambda *_, **__: None)  # it has its own test
    assert "faat" in command(f"demo --out {tmp_path}")
