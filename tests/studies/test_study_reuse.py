"""Which stored runs a study takes for its own: after an edit to the user's code, and after an upgrade."""

import shutil
import sys
from pathlib import Path

import pytest
import torch

import toughen
from toughen.models import build
from toughen.runs import RunFolder
from toughen.studies import Overrides, built_in_studies, plan_study, read_study

STORED_STUDY = Path(__file__).parents[1] / "stored" / "study-0.1"
SHARED = 'data = "digits"\nlimit = 48\nbatch_size = 16\nlr = 0.05\neps = 0.1\ncolumns = ["clean", "bound"]\n'
HELPER = """
def scaled(x):
    return 1 * x
"""
OWN_CODE = """
from study_helper import scaled
from torch import nn

from toughen.methods import Addon


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = nn.Linear(64, 8)
        self.head = nn.Linear(8, 10)

    def forward(self, x):
        return self.head(self.hidden(scaled(x).flatten(1)).relu())


class Shrink(Addon):
    def loss(self, step):
        return scaled(step.adversarial.logits).square().mean()
"""
OWN_PART = 'model = "compact-1-2"\nepochs = 1\nmethods = "fast+own.py:Shrink"'
OWN_MODEL = 'model = "own.py:Net"\nepochs = 1\nmethods = "fast"'


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # its cache would miss an edit within the same second


def run_study(**options):
    """Run study.toml as a new command would, and return the figures of its rows."""
    result = toughen.study(
        "study.toml", "out", allow_code=True, report=False, estimate=False, devices="cpu", **options
    )
    sys.modules.pop("study_helper", None)
    assert result.failures == {}
    return [[value.samples for value in row.values] for row in result.tables["study"].rows]


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


def finished_weights():
    """Return when the weights of each finished run were written, by its name."""
    folders = [RunFolder(path) for path in Path("out/runs").iterdir()]
    finished = [folder for folder in folders if folder.metadata().finished]
    return {folder.path.name: folder.weights_path("best").stat().st_mtime_ns for folder in finished}


def planned_runs(text):
    Path("study.toml").write_text(SHARED + text)
    return [row.runs[0] for row in plan_study(read_study("study.toml"), Overrides()).tables[0].rows]


@pytest.mark.parametrize(
    ("rows", "file", "old", "new", "reason"),
    [
        (OWN_PART, "own.py", "return scaled(step", "return -scaled(step", "the code of its part shrink differs"),
        (OWN_PART, "study_helper.py", "1 * x", "9 * x", "the code of its part shrink differs"),
        (OWN_MODEL, "own.py", ".relu()", ".tanh()", "its model differs"),
        (OWN_MODEL, "study_helper.py", "1 * x", "9 * x", "its model differs"),
    ],
    ids=["part", "helper of a part", "model", "helper of a model"],
)
def test_an_edit_trains_afresh_and_undoing_it_finds_the_old_run(rows, file, old, new, reason, capsys):
    Path("own.py").write_text(OWN_CODE)
    Path("study_helper.py").write_text(HELPER)
    Path("study.toml").write_text(SHARED + rows)
    first_figures = run_study()
    first_weights = finished_weights()
    edit(file, "):\n", "):  # a comment\n\n")
    assert run_study() == first_figures
    assert finished_weights() == first_weights

    edit(file, old, new)
    assert run_study(rebuild=True) == [[(), ()]]
    capsys.readouterr()
    assert run_study() != first_figures
    assert reason in capsys.readouterr().err
    both_weights = finished_weights()
    assert len(both_weights) == 2
    assert first_weights.items() < both_weights.items()

    edit(file, new, old)
    assert run_study() == first_figures
    assert finished_weights() == both_weights


def test_other_starting_weights_under_the_same_name_are_refused_in_any_row():
    rows = 'rows = [{ name = "scratch" }, { name = "tuned", weights = "start.pth" }]'
    Path("study.toml").write_text(f'{SHARED}model = "compact-1-2"\nepochs = 1\nmethod = "fast"\n{rows}')
    torch.save(build("compact-1-2", (1, 8, 8), 10).state_dict(), "start.pth")
    assert run_study() == run_study()
    torch.save(build("compact-1-2", (1, 8, 8), 10).state_dict(), "start.pth")
    with pytest.raises(toughen.ToughenError, match="other pretrained weights"):
        run_study()


def test_a_study_of_the_first_release_keeps_its_runs_until_the_code_is_edited():
    shutil.copytree(STORED_STUDY, ".", dirs_exist_ok=True)
    names = {path.name for path in Path("out/runs").iterdir()}
    stored_weights = finished_weights()
    assert (len(stored_weights), len(names)) == (4, 5)
    figures = run_study()
    assert figures[:4] == [[(5,)], [(12.5,)], [(5,)], [(5,)]]  # as in the stored table
    assert run_study() == figures
    assert finished_weights().keys() == names
    assert stored_weights.items() < finished_weights().items()

    edit("own.py", "0.01", "0.02")
    run_study()
    assert finished_weights().keys() - names == {f"{name}-v2" for name in names if "shrink" in name}


def test_a_default_row_does_not_take_the_tuned_run_that_the_first_release_gave_its_name():
    shutil.copytree(STORED_STUDY, ".", dirs_exist_ok=True)
    edit("study.toml", "rows = [", 'rows = [{ name = "default", model = "own.py:net", minutes = 0.001 },')
    run_study()
    methods = [RunFolder(path).config()["method"] for path in sorted(Path("out/runs").glob("*-default-*"))]
    assert len(methods) == 2
    assert methods[0] == "pgd+ce" != methods[1]


def test_the_names_of_the_papers_runs_are_those_of_the_first_release():
    (table,) = plan_study(built_in_studies()["faat-fig4"], Overrides()).tables
    assert [run.name for run in table.runs] == [
        "cifar10-natural-seed0-0158dcac",
        "cifar10-pgd-seed0-2475d146",
        "cifar10-pgd-alp-seed0-679ffdcf",
        "cifar10-pgd-trades-seed0-97509e8d",
        "cifar10-pgd-faat-seed0-31a8ee02",
    ]


def test_without_a_method_a_parts_default_is_a_choice():
    rows = 'rows = [{ name = "default" }, { name = "tuned", pgd.steps = 10 }]'
    assert len(set(planned_runs(f"minutes = 1\n{rows}"))) == 2
    assert len(set(planned_runs(f"epochs = 1\n{rows}"))) == 2
    assert len(set(planned_runs(f'method = "pgd"\n{rows}'))) == 1


def test_the_case_of_a_networks_name_makes_no_other_run():
    capitals, lower_case = planned_runs('grid = { model = ["SmallCNN", "smallcnn"] }')
    assert capitals.name == lower_case.name
    assert capitals.config == lower_case.config
