"""Columns of the best and the last checkpoint, bold figures, and differences from a baseline row."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

import toughen
from toughen.cli import output
from toughen.evaluation import paired_difference
from toughen.reports import Page
from toughen.runs import RunFolder
from toughen.studies import Overrides, plan_study, read_study

SHARED = 'data = "digits"\nmodel = "compact-1-2"\nlimit = 320\nbatch_size = 32\nepochs = 3\neps = 0.1\n'
STUDY = """
validation = 0.2
seeds = 2
figures = []
methods = ["natural", "fast"]
baseline = "Natural"
evaluation.attacks = "fgsm"
columns = ["fgsm", { show = "fgsm", checkpoint = "Last" }, { show = "fgsm", checkpoint = "gap" }, "clean"]
"""


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_study(text, **options):
    Path("study.toml").write_text(SHARED + text)
    result = toughen.study("study.toml", "out", **{"report": False, "progress": False, "devices": "cpu"} | options)
    assert result.failures == {}
    return result


def plan(text):
    Path("study.toml").write_text(SHARED + text)
    return plan_study(read_study("study.toml"), Overrides()).tables


def test_checkpoints_and_differences_are_those_of_direct_evaluations(monkeypatch):
    def verdicts(method, checkpoint, kind="robust"):
        runs = sorted(Path("out/runs").glob(f"*-{method}-seed*"))
        results = [toughen.evaluate(run, attacks="fgsm", checkpoint=checkpoint, progress=False) for run in runs]
        return np.array([getattr(result, kind).tolist() for result in results], int)

    run_study(STUDY)
    for folder in map(RunFolder, Path("out/runs").glob("*-fast-*")):  # so that the last epoch is not the best
        rounded = {name: (8 * value).round().div(8).to(value.dtype) for name, value in folder.weights().items()}
        folder.write_weights("last", rounded)
    table = run_study(STUDY).tables["study"]
    columns = {}
    for row in table.rows:
        best, last = verdicts(row.name, "best"), verdicts(row.name, "last")
        columns[row.name] = [best, last, best - last, verdicts(row.name, "best", "clean")]
        for value, expected in zip(row.values, columns[row.name], strict=True):
            assert value.samples == pytest.approx(100 * expected.mean(axis=1))
    natural, fast = table.rows
    assert any(fast.values[2].samples)
    for value, own, other in zip(fast.values, columns["fast"], columns["natural"], strict=True):
        assert value.difference == pytest.approx(paired_difference(own, other))
    assert table.best_rows(2) == {int(fast.values[2].mean < natural.values[2].mean)}

    monkeypatch.setattr(Page, "measurements", lambda page, entry: [])
    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    assert toughen.study("study.toml", "copy", rebuild=True).tables["study"].rows == table.rows
    bold = max(natural.values[0], fast.values[0], key=lambda value: value.mean).text(2, seeds=2)
    assert f"<b>{bold}</b>" in Path("copy/report.html").read_text("utf-8")
    terminal = io.StringIO()
    monkeypatch.setattr(output, "_console", Console(file=terminal, force_terminal=True, color_system="standard"))
    output._print_study_table(table)
    assert f"{bold}\x1b[0m" in terminal.getvalue()


def test_what_cannot_be_compared_is_not_and_says_why():
    rows = 'rows = [{ name = "a", method = "natural" }, { name = "b", method = "natural", eps = 0.01 }]'
    columns = 'columns = ["clean", "fgsm", { show = "fgsm", checkpoint = "gap" }]'
    text = f'validation = 0\nbaseline = "a"\n{columns}\n{rows}'
    table = run_study(text).tables["study"]
    clean, attacked, gap = table.rows[1].values
    assert (clean.difference.seeds, attacked.difference, gap.samples) == (1, None, ())
    assert table.best_rows(1) == set()
    notes = " ".join(table.footnotes())
    assert all(words in notes for words in ("the threats differ", "set validation", "not other seeds"))

    for file in Path("out/runs").glob("*/measured/score-*.json"):  # as toughen 0.1 kept them
        content = json.loads(file.read_text())
        del content["verdicts"]
        file.write_text(json.dumps(content))
    rebuilt = run_study(text, rebuild=True).tables["study"]
    assert (rebuilt.rows[1].values[0].samples, rebuilt.rows[1].values[0].difference) == (clean.samples, None)
    assert "were not kept" in " ".join(rebuilt.notes)


def test_a_weight_file_is_compared_with_every_seed():
    run = toughen.train("compact-1-2", "digits", method="natural", epochs=1, progress=False, out="theirs")
    toughen.export(run, "theirs.pth")
    rows = 'rows = ["natural", { name = "theirs", weights = "theirs.pth", epochs = 0 }]'
    columns = 'columns = [{ show = "clean", checkpoint = "last" }, { show = "clean", checkpoint = "gap" }]'
    ours, theirs = run_study(f'seeds = 2\nbaseline = "theirs"\n{columns}\n{rows}').tables["study"].rows
    assert theirs.values[0].mean == pytest.approx(100 * toughen.evaluate(run, attacks="fgsm").clean_accuracy)
    assert theirs.values[1].samples == ()
    assert ours.values[0].difference.seeds == 2
    assert 100 * ours.values[0].difference.mean == pytest.approx(ours.values[0].mean - theirs.values[0].mean)


def test_in_a_grid_each_row_gets_the_baseline_at_its_own_point():
    text = 'methods = ["pgd", "fat"]\ngrid = { lr = [0.1, 0.2] }\nbaseline = "pgd"\n[tables.other]\nmethods = "fat"'
    first, other = plan(text)
    assert [row.baseline.name for row in first.rows] == ["pgd, lr=0.1", "pgd, lr=0.2"] * 2
    assert other.rows[0].baseline is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('methods = ["pgd", "fat"]\nbaseline = "pdg"', "did you mean pgd"),
        ('baseline = "pgd"\nrows = ["fat", { method = "pgd", grid = { lr = [1, 2] } }]', "no single row"),
        ('methods = "pgd"\ncolumns = { show = "seconds", checkpoint = "last" }', "drop its checkpoint"),
        ('methods = "pgd"\ncolumns = { show = "ccd", checkpoint = "gap" }', "has no gap"),
        ('methods = "pgd"\ncolumns = { show = "clean", checkpoint = "diff" }', "gap"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(text, message):
    with pytest.raises(toughen.ToughenError, match=message):
        plan(text)
