"""A user's own attack in commands, studies and reports, whose figures are kept."""

import json
import sys
from pathlib import Path

import pytest
from helpers import use_few_digits

import toughen
from toughen import ToughenError
from toughen.attacks import parse_attack
from toughen.cli import app

ATTACKS = """
from pathlib import Path
import torch

Path("imported").touch()

def step(model, x, y, threat, size=0):
    Path("attacked").touch()
    loss = torch.nn.functional.cross_entropy(model(x.requires_grad_()), y)
    return (x + size * threat.eps * torch.autograd.grad(loss, x)[0].sign()).clamp(0, 1)

def doubt(logits, y):
    return -logits.gather(1, y[:, None])[:, 0]
"""
STUDY = 'data = "digits"\nmodel = "smallcnn"\nepochs = 4\nbatch_size = 16\neps = 0.2\nmethods = "natural"\n'
COLUMNS = 'columns = ["clean", "fgsm", "Mine.py:step"]'


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_few_digits(monkeypatch)
    Path("Mine.py").write_text(ATTACKS)


@pytest.fixture
def run():
    return toughen.train("smallcnn", "digits", method="natural", epochs=4, batch_size=16, out="run", progress=False)


def study(**options):
    result = toughen.study("study.toml", "out", report=False, estimate=False, devices="cpu", **options)
    assert result.failures == {}
    return [value.samples for value in result.tables["study"].rows[0].values]


def has_attacked():
    attacked = Path("attacked").exists()
    Path("attacked").unlink(missing_ok=True)
    return attacked


def test_the_command_line_takes_a_file_and_says_what_did_not_count(run, capsys):
    command = ["evaluate", "run", "--attacks", "Mine.py:step:size=2,fgsm:loss=Mine.py:doubt"]
    app([*command, "--json"], standalone_mode=False)
    result = json.loads(capsys.readouterr().out)
    outside = result["attacks"]["Mine.py:step:size=2"]["outside_threat"]
    assert outside == round(result["n"] * result["clean_accuracy"]) > 0
    app(command, standalone_mode=False)
    assert f"did not count: {outside} of Mine.py:step:size=2" in capsys.readouterr().out


@pytest.mark.parametrize(
    "line",
    [COLUMNS, 'columns = "pgd-2:loss=Mine.py:doubt"', 'evaluation.attacks = "fgsm, Mine.py:step"'],
    ids=["column", "loss", "headline"],
)
def test_a_study_runs_no_attack_file_unasked(line):
    Path("study.toml").write_text(STUDY + line)
    with pytest.raises(ToughenError, match="add --allow-code"):
        study()
    assert not Path("imported").exists()


def test_a_column_is_measured_again_only_after_an_edit():
    Path("study.toml").write_text(STUDY + COLUMNS)
    clean, fgsm, own = study(allow_code=True)
    assert has_attacked()
    assert own == clean != fgsm
    assert study(allow_code=True) == [clean, fgsm, own]
    assert not has_attacked()

    Path("Mine.py").write_text(ATTACKS.replace("size=0", "size=1"))
    assert not study(allow_code=True, rebuild=True)[2]
    assert study(allow_code=True) == [clean, fgsm, fgsm]


@pytest.mark.parametrize(
    ("imports", "use"),
    [
        ("from knobs.values import STEPS", "STEPS"),
        ("from knobs.values import STEPS as COUNT", "COUNT"),
        ("from knobs import *", "STEPS"),
        ("import knobs.values", "knobs.values.STEPS"),
    ],
)
def test_a_constant_in_another_file_is_part_of_the_attack(imports, use):
    def version(values):
        Path("knobs/values.py").write_text(values)
        attack = parse_attack("Mine.py:attack", allow_code=True)
        del sys.modules["knobs"], sys.modules["knobs.values"]
        return attack.own_version

    Path("knobs").mkdir()
    Path("knobs/__init__.py").write_text("from .values import STEPS")
    Path("Mine.py").write_text(f"{imports}\ndef attack(model, x, y, threat):\n    return x * {use}")
    assert version("STEPS = 1") == version("STEPS = 1\nUNUSED = 2") != version("STEPS = 10")


def test_a_report_never_shows_a_figure_of_other_code(run, monkeypatch):
    def attack(model, x, y, threat):
        calls.append(len(x))
        return x

    def report(attacks):
        return toughen.report("run", attacks=attacks, limit=8, progress=False).read_text()

    monkeypatch.setattr("toughen.reports.page.Page.measurements", lambda page, entry: [entry.headline])
    calls = []
    assert "fgsm and attack" in report(["fgsm", attack])
    once = len(calls)
    report(["fgsm", attack])  # it may depend on anything in the process
    assert len(calls) == 2 * once > 0

    for edit, is_measured in [("", True), ("", False), ("LIMIT = 1", True)]:
        Path("Mine.py").write_text(ATTACKS + edit)
        report("Mine.py:step")
        assert has_attacked() == is_measured

    Path("imported").unlink()
    report("fgsm")
    assert not Path("imported").exists()
