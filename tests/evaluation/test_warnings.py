"""The warnings on a figure, and the figures of each class. A lookup table stands in for a model."""

import json
import pickle
import re
import shutil
from pathlib import Path

import torch
from helpers import blobs, quick_train
from torch import nn

import toughen

ROOT = Path(__file__).parents[2]


class Table(nn.Module):
    """Answers what the first pixel says, so that each test chooses the model's answers."""

    def __init__(self, classes):
        super().__init__()
        self.classes = classes

    def forward(self, x):
        return -(x[:, 0, 0, :1] * self.classes - 0.5 - torch.arange(self.classes)).square()


def evaluate(answers, labels, classes=2, attacks="pgd-2"):
    x = torch.zeros(len(labels), 1, 2, 2)
    x[:, 0, 0, 0] = (torch.tensor(answers) + 0.5) / classes
    data = (x, torch.tensor(labels))
    return toughen.evaluate(Table(classes), data, attacks=attacks, eps=0.01 / classes, progress=False)


def mentions(result, words):
    return any(words in warning for warning in result.warnings)


def test_a_nearly_constant_model_is_named_on_unbalanced_data():
    result = evaluate([0] * 199 + [1], [0] * 180 + [1] * 20)
    assert result.robust_accuracy == 0.905
    assert mentions(result, "constant")


def test_a_model_that_finds_the_rare_class_is_not_blamed_for_its_false_alarms():
    result = evaluate([0] * 150 + [1] * 50, [0] * 180 + [1] * 20)
    assert result.clean_accuracy == 0.85  # less than always naming the common class
    assert not mentions(result, "constant")
    assert not mentions(result, "chance")


def test_chance_follows_from_the_models_classes_and_not_from_the_datas():
    labels = [309] * 12 + [310] * 12
    assert not mentions(evaluate([309] * 7 + [5] * 11 + [310] * 6, labels, classes=1000), "chance")
    assert mentions(evaluate([309, 310] * 12, labels, classes=1000), "chance")


def test_weak_attacks_are_named_and_the_default_is_not():
    labels = [0, 1] * 2
    assert mentions(evaluate(labels, labels, attacks="fgsm"), "may be too high")
    assert evaluate(labels, labels, attacks="fgsm,cascade").warnings == []


def test_each_class_has_its_figures_in_python_and_in_json():
    result = evaluate([0, 0, 0, 2, 2, 1], [0, 0, 0, 0, 2, 2], classes=3)
    assert list(result.per_class) == ["0", "2"]
    assert (result.per_class["0"].n, result.per_class["0"].robust_accuracy) == (4, 0.75)
    as_json = json.loads(json.dumps(result.to_dict()))
    assert as_json["per_class"]["2"] == {"n": 2, "clean_accuracy": 0.5, "robust_accuracy": 0.5}
    assert as_json["warning_codes"] == ["weak-attacks"]


def test_a_warning_keeps_its_code_when_a_result_is_stored():
    result = evaluate([0, 1], [0, 1])
    for restored in (pickle.loads(pickle.dumps(result)), toughen.Result.model_validate(result.model_dump())):
        assert restored.warnings == result.warnings
        assert restored.warnings[0].code == "weak-attacks"


def test_an_unfinished_run_is_named_in_its_figures(tmp_path):
    shutil.copytree(ROOT / "tests/stored/format-1/unfinished", tmp_path / "run")
    result = toughen.evaluate(tmp_path / "run", blobs(shape=(1, 8, 8)), attacks="fgsm", progress=False)
    assert mentions(result, "not finished")


def test_an_export_carries_the_warnings_of_its_run(tmp_path, notices):
    run = quick_train(epochs=None, minutes=0.0001)
    toughen.export(run, tmp_path / "model.pt2")
    extra = {"toughen": ""}
    torch.export.load(tmp_path / "model.pt2", extra_files=extra)
    assert json.loads(extra["toughen"])["warning_codes"] == ["too-few-updates"]
    assert notices().count(f"Warning: {run.warnings[0]}") == 2


def test_the_manual_lists_every_code_and_no_other():
    files = ["evaluation/warnings.py", "models/weight_file.py", "models/loading.py"]
    source = "".join((ROOT / "src/toughen" / file).read_text("utf-8") for file in files)
    code = r'"([a-z]+(?:-[a-z]+)+)"'
    patterns = [rf"@_check\({code}", rf"ResultWarning\(.*{code}", rf"notes\[{code}", rf"notes, {code}:"]
    given = {found for pattern in patterns for found in re.findall(pattern, source)}
    manual = (ROOT / "docs/reference/warnings.md").read_text("utf-8")
    first_cells = " ".join(re.findall(r"^\| (.*?) \|", manual, re.MULTILINE))
    assert set(re.findall(r"`(.*?)`", first_cells)) == given
