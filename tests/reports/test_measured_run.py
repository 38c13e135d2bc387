"""What a run keeps, as a study sees it: checked without data, and shown even where it cannot be measured again."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import blobs, quick_train, tiny_net, write_folder
from torch import nn

from toughen.analysis import ANALYSES, AnalysisKind, AnalysisResult
from toughen.reports import MeasuredRun, Measurement, TestProtocol

STORED = Path(__file__).parents[1] / "stored"
SCORE = Measurement("score", "pgd-2")
TRANSFER = Measurement("score", "pgd-2", source="source")
ON_BLOBS = TestProtocol(blobs())


@pytest.fixture
def run(tmp_path):
    write_folder(tmp_path / "data")
    quick_train("smallcnn", tmp_path / "data", method="natural", out=tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def old_run(tmp_path):
    """A run with a score and a bound that toughen 0.1 measured on `blobs(shape=(1, 8, 8))`."""
    shutil.copytree(STORED / "format-1" / "finished", tmp_path / "old")
    shutil.copytree(STORED / "measured-by-0.1", tmp_path / "old" / "measured")
    return tmp_path / "old"


def test_a_named_network_is_checked_without_its_data(run, tmp_path):
    measured = MeasuredRun(run).measure(SCORE)
    shutil.rmtree(tmp_path / "data")
    again = MeasuredRun(run)
    assert again.kept(SCORE).model_dump() == measured.model_dump()
    assert again.caveats == []


def test_a_transfer_score_is_dropped_once_its_source_changes(run, tmp_path):
    source = tmp_path / "source"
    quick_train("smallcnn", tmp_path / "data", method="natural", seed=1, out=source)
    assert "transfer-attack" in MeasuredRun(run).measure(TRANSFER).warning_codes
    assert MeasuredRun(run).kept(TRANSFER) is not None
    shutil.copy(run / "model.safetensors", source)
    assert MeasuredRun(run).kept(TRANSFER) is None
    assert MeasuredRun(run, display_only=True).kept(TRANSFER) is None

    shutil.rmtree(source)
    without_source = MeasuredRun(run)
    assert without_source.kept(TRANSFER) is not None
    assert "could not be checked" in without_source.caveats[0]


def test_an_own_module_may_round_differently_but_not_answer_differently(tmp_path):
    path = tmp_path / "run"
    quick_train(method="natural", out=path)
    MeasuredRun(path, ON_BLOBS, {"model": tiny_net()}).measure(SCORE)
    [file] = path.glob("measured/score-*")
    content = json.loads(file.read_text())
    content["module"]["outputs"] = [value * (1 + 1e-6) for value in content["module"]["outputs"]]
    file.write_text(json.dumps(content))
    assert MeasuredRun(path, ON_BLOBS, {"model": tiny_net()}).kept(SCORE) is not None

    changed = tiny_net()
    changed[2] = nn.Tanh()
    assert MeasuredRun(path, ON_BLOBS, {"model": changed}, display_only=True).kept(SCORE) is None
    assert MeasuredRun(path, ON_BLOBS).kept(SCORE) is None
    without_module = MeasuredRun(path, ON_BLOBS, display_only=True)
    assert without_module.kept(SCORE) is not None
    assert "could not be checked" in without_module.caveats[0]


def test_measurements_of_the_first_release_open_for_display(old_run):
    [file] = old_run.glob("measured/score-*")
    stored = json.loads(file.read_text())["answer"]
    run = MeasuredRun(old_run, ON_BLOBS, display_only=True)
    score = run.kept(SCORE)
    assert (score.clean_accuracy, score.robust_accuracy) == (stored["clean_accuracy"], stored["robust_accuracy"])
    assert score.attacks["pgd-2"].robust_accuracy == stored["attacks"]["pgd-2"]
    assert [{"name": name, **row.model_dump()} for name, row in score.per_class.items()] == stored["classes"]
    assert score.warning_codes[-2:] == ["constant-model", "weak-attacks"]
    assert run.kept(Measurement("bound")).n == stored["n"]
    [caveat] = run.caveats
    assert "another version" in caveat


def test_measurements_of_the_first_release_are_used_only_if_nothing_can_be_measured(old_run):
    assert MeasuredRun(old_run, ON_BLOBS).kept(SCORE) is None
    (old_run / "model.safetensors").unlink()
    run = MeasuredRun(old_run, ON_BLOBS)
    assert run.kept(SCORE) is not None
    assert len(run.caveats) == 2


def test_a_new_analysis_needs_only_its_line_in_the_registry(run, monkeypatch):
    class Brightness(AnalysisResult):
        mean: float

    def brightness(model):
        return Brightness(n=len(model.images), threat=model.threat, mean=float(model.images.pixels().mean()))

    monkeypatch.setitem(ANALYSES, "brightness", AnalysisKind(Brightness, brightness, passes_per_image=0))
    measured = MeasuredRun(run).measure(Measurement("brightness"))
    assert 0.4 < measured.mean < 0.6
    assert MeasuredRun(run).kept(Measurement("brightness")) == measured
