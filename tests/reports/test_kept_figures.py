"""A page never shows a kept figure of a model or an attack that has changed since."""

import json
import re
import shutil

import pytest
import torch
from helpers import blobs, quick_train, write_folder
from torch import nn

import toughen

QUICK = {"attacks": "pgd-2", "progress": False, "device": "cpu"}
MODEL_FILE = """
from torch import nn

def finish(logits):
    return logits

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(192, 3)

    def forward(self, x):
        return finish(self.linear(x.flatten(1)))
"""


@pytest.fixture(autouse=True)
def _scores_only(monkeypatch):
    monkeypatch.setattr("toughen.reports.page.DETAILED_RUNS", 0)


def figures_on_page(run, **arguments):
    page = toughen.report(run, run.parent / "report.html", **QUICK, **arguments).read_text("utf-8")
    return re.search(r"gets (\S+) of \d+ clean test images right, and (\S+)", page).groups()


def evaluated_figures(run, **arguments):
    result = toughen.evaluate(run, **QUICK, **arguments)
    return f"{result.clean_accuracy:.1%}", f"{result.robust_accuracy:.1%}"


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def plant_figure(run, **changes):
    """Put a robust accuracy that no measurement gives into the kept score, to see whether that is used."""
    [file] = run.glob("measured/score-*")
    answer = json.loads(file.read_text())["answer"]
    edit_json(file, answer=answer | {"robust_accuracy": 0.123}, **changes)


def scaled_net(factor):
    class Scaled(nn.Linear):
        def forward(self, x):
            return factor * super().forward(x.flatten(1))

    return Scaled(192, 3)


@pytest.fixture
def named_run(tmp_path):
    write_folder(tmp_path / "data")
    quick_train("smallcnn", tmp_path / "data", method="natural", lr=0.003, out=tmp_path / "run")
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("old", "new"),
    [("return finish(", "return -finish("), ("return logits", "return -logits")],
    ids=["forward", "helper"],
)
def test_an_edited_model_file_is_measured_again(tmp_path, old, new):
    file = tmp_path / "net.py"
    file.write_text(MODEL_FILE)
    arguments = {"model": f"{file}:Net", "data": blobs()}
    run = tmp_path / "run"
    quick_train(arguments["model"], method="natural", lr=0.05, out=run)
    before = figures_on_page(run, **arguments)
    file.write_text(MODEL_FILE.replace(old, new))
    assert figures_on_page(run, **arguments) == evaluated_figures(run, **arguments) != before


def test_an_own_module_is_measured_again_only_once_its_closure_changes(tmp_path):
    run = tmp_path / "run"
    quick_train(scaled_net(1), method="natural", lr=0.05, out=run)
    figures_on_page(run, model=scaled_net(1), data=blobs())
    plant_figure(run)
    assert figures_on_page(run, model=scaled_net(1), data=blobs())[1] == "12.3%"
    changed = {"model": scaled_net(torch.tensor(-1)), "data": blobs()}
    assert figures_on_page(run, **changed) == evaluated_figures(run, **changed)


def test_a_figure_of_other_attack_code_is_measured_again(named_run):
    figures_on_page(named_run)
    plant_figure(named_run)
    assert figures_on_page(named_run)[1] == "12.3%"
    plant_figure(named_run, attack_code="weaker")
    assert figures_on_page(named_run) == evaluated_figures(named_run)


def test_without_its_data_a_figure_of_other_attack_code_is_shown_with_a_note(named_run, tmp_path):
    figures_on_page(named_run)
    plant_figure(named_run, attack_code="weaker")
    shutil.rmtree(tmp_path / "data")
    assert figures_on_page(named_run)[1] == "12.3%"
    assert "measured by another version" in (tmp_path / "report.html").read_text("utf-8")


def test_a_kept_score_has_the_present_warnings_of_its_run(named_run, tmp_path):
    edit_json(named_run / "run.json", finished=False)
    figures_on_page(named_run)
    assert (tmp_path / "report.html").read_text("utf-8").count("Training has not finished") == 1
    plant_figure(named_run)
    edit_json(named_run / "run.json", finished=True)
    assert figures_on_page(named_run)[1] == "12.3%"
    assert "Training has not finished" not in (tmp_path / "report.html").read_text("utf-8")


def test_another_norm_gets_the_radius_that_evaluate_gives_it(named_run, tmp_path):
    threat = toughen.evaluate(named_run, norm="l2", **QUICK).threat
    figures = figures_on_page(named_run, norm="l2")
    assert figures == evaluated_figures(named_run, threat=threat)
    shutil.rmtree(tmp_path / "data")
    assert figures_on_page(named_run, norm="l2") == figures
    assert f"pgd-2 at {threat}. " in (tmp_path / "report.html").read_text("utf-8")
