import json
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import write_folder, write_images

from toughen.cli import main


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "data")

    def call(line):
        monkeypatch.setattr(sys, "argv", ["toughen", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def test_train_then_evaluate_from_anywhere(run, tmp_path, monkeypatch):
    command = "train --data data --out a --method fat+faat --eps 4/255 --epochs 2 --image-size 12"
    command += " --set fat.tau_rises=[0.5]"
    assert run(command)[0] == 0
    assert "already finished" in run(command)[2]
    monkeypatch.chdir(tmp_path / "a")
    status, out, _ = run("evaluate . --attacks fgsm,pgd-5 --limit 9 --json")
    result = json.loads(out)
    assert (status, result["n"], list(result["attacks"])) == (0, 9, ["fgsm", "pgd-5"])
    assert result["threat"] == {"norm": "linf", "eps": 4 / 255}
    assert result["robust_accuracy"] <= result["clean_accuracy"]
    assert "against l2 0.25, on 12 images" in run("evaluate . --norm l2 --eps 0.25")[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --data data --out a --eps 8", "8/255"),
        ("train --data data --out a --method fatt", "fat"),
        ("train --data data --out a --model preactresnet", "preactresnet18"),
        ("train --data data --out a --set fat.tua=1", "fat.tau"),
        ("train --data data --out a --set wandb=true", "`toughen list settings`"),
        ("train --data data --out a --recipe xyz", "`toughen list recipes`"),
        ("train --data data --out a --set lr", "no value"),
        ("train --data data --out a --device cuda:63", "absent"),
        ("train --data data --out a --lr 1e30 --batch-size 4", "NaN"),
        ("train --data nowhere --out a", "does not exist"),
        ("train --out a", "--data"),
        ("train --data data --out data", "other files"),
        ("demo --out data", "other files"),
        ("evaluate data", "not a run"),
        ("predict data data", "not a run"),
        ("export nowhere --out a/model.onnx", "does not exist"),
        ("train --data data --model data --out a", "not a run"),
    ],
)
def test_a_mistake_is_one_sentence_and_status_2(run, line, message, tmp_path):
    status, out, err = run(line)
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "a").exists()


def test_from_a_folder_to_predictions_and_an_export(run, tmp_path):
    write_images(tmp_path / "photos", ["cat", "[b]dog"], 10)
    write_images(tmp_path / "more", ["cat"], 3)
    assert "16 to train, 4 held out to test" in run("train --data photos --out a --epochs 1")[2]
    assert (
        "Fine-tuning"
        in run("train --data photos --model a --extra more --out b --epochs 1 --set extra.share=0.5")[2]
    )
    assert json.loads(run("evaluate b --attacks fgsm --json")[1])["n"] == 4
    found = json.loads(run("predict b photos/cat more/cat/000.png --json")[1])["predictions"]
    assert len(found) == 11
    assert run("predict b more")[1].splitlines()[0] == "{path}\t{class_name}\t{confidence:.1%}".format(**found[-1])
    assert run("export b --out b/model.pt2")[::2] == (0, "")
    assert (tmp_path / "b/model.pt2").exists()


def test_an_onnx_export_names_the_python_that_it_needs(run, monkeypatch):
    run("train --data data --out a --epochs 1")
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with monkeypatch.context() as patch:
        patch.setattr("toughen.models.files.onnx_graph.sys", SimpleNamespace(version_info=(3, 15, 1)))
        status, _, error = run("export a --out model.onnx")
    assert status == 2
    assert error.startswith("ONNX needs Python 3.14")
    assert error.count("\n") == 1


def test_version(run):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert run("--version") == (0, f"toughen {project['version']}\n", "")


NOISY_MODEL = """
import warnings
from torch import nn

def build():
    import timm.models.layers  # timm warns that this module is deprecated
    import huggingface_hub.utils
    huggingface_hub.utils.logging.get_logger("huggingface_hub.noise").handle(library_record(huggingface_hub))
    warnings.warn("from the user's own code")
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 3))

def library_record(library):
    import logging
    return logging.LogRecord("noise", logging.WARNING, library.__file__, 1, "from a library", (), None)
"""


def test_a_command_ends_with_its_result_and_shows_no_library_warning(tmp_path):
    write_folder(tmp_path / "data")
    (tmp_path / "net.py").write_text(NOISY_MODEL)
    command = "-m toughen train --data data --model net.py:build --epochs 1 --out run"
    done = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, capture_output=True, text=True)
    assert "from the user's own code" in done.stderr
    assert "from a library" not in done.stderr
    assert "deprecated" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Epoch 1/1")


def test_list(run):
    out = run("list")[1]
    assert all(
        name in out for name in ("faat", "wrn-D-K", "pgd-N", "mnist-quick", "digits", "tau_rises", "eps_warmup")
    )


def test_demo_shows_that_adversarial_training_helps(run, tmp_path):
    out = run("demo --out kept")[1]
    robust = {name: float(value) for name, value in re.findall(r"(\w+) +[\d.]+% +([\d.]+)%", out)}
    assert min(robust["fat"], robust["faat"]) > robust["natural"] + 25
    assert (tmp_path / "kept/faat/model.safetensors").exists()
    assert "kept/report.html" in out.replace("\\", "/")
    sentence, advice = out.splitlines()[-2:]
    assert sentence.endswith(f"to {robust['natural']:.0f}%, and the hardened model keeps {robust['faat']:.0f}%.")
    assert "toughen evaluate" in advice
    assert f"<b>{robust['faat']:.1f}% robust</b>" in (tmp_path / "kept/report.html").read_text("utf-8")


def test_help_does_not_import_torch():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "toughen", "--help"], capture_output=True, text=True
    )
    assert "evaluate" in done.stdout
    assert "torch" not in done.stderr


def test_transfer_sweep_and_a_foreign_model(run):
    run("train --data data --out a --epochs 1")
    assert "other models" in run("evaluate a --source a --source a --attacks mi-3:ila")[1]
    results = json.loads(run("sweep a --attacks fgsm --json")[1])["results"]
    assert [round(255 * result["threat"]["eps"]) for result in results] == list(range(2, 17, 2))
    assert "l2 0.5" in run("sweep a --attacks fgsm --threats linf:4/255,l2:0.5")[1]
    foreign = "evaluate smallcnn --weights a/model.safetensors --data data --attacks fgsm --json"
    assert (
        json.loads(run(foreign)[1])["broken_by"]
        == json.loads(run("evaluate a --attacks fgsm --json")[1])["broken_by"]
    )
    assert "twice" in run(foreign + " --mean 0.5,0.5,0.5 --std 0.2")[2]


def test_the_command_that_train_suggests_works_for_an_own_module(run, tmp_path):
    source = "from helpers import tiny_net\n\ndef build():\n    return tiny_net()\n"
    (tmp_path / "net.py").write_text(source)
    _, out, progress = run("train --data data --model net.py:build --method fast --epochs 1 --out a")
    assert "under attack" in progress
    suggested = out.split("Measure it with: toughen ")[1]
    assert run(f"{suggested} --attacks fgsm")[0] == 0


def test_a_bug_in_the_users_file_keeps_its_traceback(run, tmp_path):
    (tmp_path / "net.py").write_text("def build():\n    return Nett()\n")
    with pytest.raises(NameError, match="Nett") as raised:
        run("train --data data --model net.py:build --out a")
    assert (raised.traceback[-1].path.name, raised.traceback[-1].lineno + 1) == ("net.py", 2)


def test_debug_shows_where_a_refusal_comes_from(run, tmp_path):
    (tmp_path / "recipe.toml").write_text("epochs == 3")
    command = "train --data data --recipe recipe.toml --out a"
    assert "Traceback" not in run(command)[2]
    status, _, error = run(f"--debug {command}")
    assert status == 2
    assert "TOMLDecodeError" in error
    assert error.endswith("correct it.\n")


def test_the_preset_is_printed_with_its_reason_and_can_be_overridden(run):
    command = "train --data digits --limit 40 --epochs 1 --method natural"
    guessed = run(f"{command} --out a")[2]
    assert "Preset handwriting, as the images are grey" in guessed
    assert "linf 0.1" in guessed
    asked = run(f"{command} --out b --preset photos")[2]
    assert "Preset photos, as you asked" in asked
    assert "linf 8/255" in asked
