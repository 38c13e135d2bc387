"""Studies: their tables against direct evaluations, what they share and resume, and the papers' own."""

import csv
import logging
import os
import re
import shutil
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import write_folder, write_parquet

import toughen
from toughen.cli import main
from toughen.reports import MeasuredRun, Measurement, Page
from toughen.runs import RunFolder
from toughen.studies import Overrides, StudyRunner, built_in_studies, plan_study, read_study, scale_named

SHARED = 'data = "data"\neps = 0.12\nepochs = 3\nbatch_size = 6\nlr = 0.003\n'
GRID = """
seeds = 2
columns = ["clean", "fgsm", "backward-passes"]
[grid]
method = ["natural", "pgd"]
pgd.steps = [2, 3]
"""
CENTER = """from toughen.methods import Addon


class Center(Addon):
    def loss(self, step):
        return 0.01 * step.adversarial.logits.square().mean()
"""
QUIET = {"devices": "cpu", "report": False, "progress": False}
TINY = {"scale": "tiny", "settings": {"epochs": 1}, "devices": "cpu", "progress": False}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "data")

    def write_file(text, name="grid.toml"):
        (tmp_path / name).write_bytes(text.encode())
        return name

    return write_file


@pytest.fixture
def command(monkeypatch, capsys):
    def call(line):
        monkeypatch.setattr(sys, "argv", ["toughen", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


def rows_of(path):
    with path.open(encoding="utf-8") as file:
        return {row["Method"]: row for row in csv.DictReader(file)}


def modification_times(folder):
    return {path: path.stat().st_mtime_ns for path in folder.glob("runs/**/*.*")}


def test_a_table_holds_what_direct_runs_give_and_is_rebuilt_without_weights(write, tmp_path):
    toughen.study(write(SHARED + GRID), "out", **QUIET)
    rows = rows_of(tmp_path / "out/grid.csv")
    assert list(rows) == ["natural", "pgd, pgd.steps=2", "pgd, pgd.steps=3"]
    assert [row["Backward passes mean"] for row in rows.values()] == ["0", "2", "3"]
    settings = {"eps": 0.12, "epochs": 3, "batch_size": 6, "lr": 0.003, "pgd.steps": 2, "device": "cpu"}
    runs = [toughen.train(data="data", method="pgd", seed=seed, settings=settings) for seed in (0, 1)]
    direct = [100 * toughen.evaluate(run, attacks="fgsm").robust_accuracy for run in runs]
    assert len(set(direct)) == 2
    assert float(rows["pgd, pgd.steps=2"]["fgsm mean"]) == pytest.approx(statistics.mean(direct), abs=1e-3)
    assert float(rows["pgd, pgd.steps=2"]["fgsm deviation"]) == pytest.approx(statistics.stdev(direct), abs=1e-3)

    before = modification_times(tmp_path / "out")
    toughen.study("grid.toml", "out", **QUIET)
    same_runs = 'columns = "fgsm"\nmethods = ["PGD+ce"]\npgd = { steps = "2", climb = "objective" }\nseeds = [1]'
    table = toughen.study(write(SHARED + same_runs, "second.toml"), "out", **QUIET).tables["second"]
    assert table.rows[0].values[0].samples == (direct[1],)
    assert modification_times(tmp_path / "out") == before

    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns("*.safetensors", "grid.*"))
    shutil.rmtree("data")
    toughen.study("grid.toml", "copy", rebuild=True)
    assert (tmp_path / "copy/grid.csv").read_text() == (tmp_path / "out/grid.csv").read_text()
    assert (tmp_path / "copy/grid-bars.pdf").read_bytes().startswith(b"%PDF")
    assert "are missing, so they are not shown" in (tmp_path / "copy/report.html").read_text("utf-8")


@pytest.mark.slow
def test_workers_carry_on_past_a_failed_run_and_say_so(write, command, tmp_path):
    write(CENTER, "own.py")
    rows = 'rows = [{ name = "wild", method = "natural", lr = 1e30 }, "natural", "fast+own.py:Center"]'
    name = write(f'{SHARED}columns = ["clean"]\n{rows}')
    status, out, _ = command(f"study {name} --out out --devices cpu,cpu --allow-code --no-report --no-estimate")
    assert status == 1
    assert "1 run failed" in out
    assert re.search(r"Failed: wild \(seed 0\). .*NaN", (tmp_path / "out/grid.md").read_text("utf-8"))
    assert [row["Clean seeds"] for row in rows_of(tmp_path / "out/grid.csv").values()] == ["0", "1", "1"]
    assert not (tmp_path / "out/report.html").exists()


def test_other_images_under_the_same_name_are_not_taken_for_the_old(write, tmp_path):
    name = write(SHARED + 'columns = ["clean"]\nmethods = ["natural"]')
    first = toughen.study(name, "out", **QUIET).tables["grid"]
    shutil.copytree("data", "moved/data")
    assert toughen.study(name, "out", data="moved/data", **QUIET).tables["grid"].rows == first.rows
    write_folder(tmp_path / "other/data", ("ant", "bee", "cow"))
    with pytest.raises(toughen.ToughenError, match="its data differs"):
        toughen.study(name, "out", data="other/data", **QUIET)
    x, y = write_folder(tmp_path / "data")
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", x[39:], y[39:].tolist(), ["cat", "dog", "fox"])
    with pytest.raises(toughen.ToughenError, match="test images of data differ"):
        toughen.study(name, "out", **QUIET)


def test_a_dry_run_estimates_the_time_and_writes_nothing(write, command, tmp_path):
    status, _, err = command(f"study {write(SHARED + GRID)} --out out --dry-run --set minutes=100")
    assert status == 0
    assert "6 runs, of which 6 are still to train" in err
    assert "Roughly 10 hours" in err
    assert not (tmp_path / "out").exists()


def test_the_estimate_counts_passes_and_leaves_logging_as_it_was(write, capsys):
    def estimated_days(method):
        name = write(f'data = "data"\nepochs = 10_000_000_000\nmethods = "{method}"')
        toughen.study(name, "out", dry_run=True, **QUIET)
        return int(re.search(r"Roughly ([\d,]+) days", capsys.readouterr().err)[1].replace(",", ""))

    logging.disable(logging.INFO)
    try:
        assert estimated_days("pgd") > 2 * estimated_days("natural")  # ten attack steps make 23 passes of 3
        assert logging.root.manager.disable == logging.INFO
    finally:
        logging.disable(logging.NOTSET)


def test_a_transfer_source_is_another_run_and_a_finished_one(write, tmp_path):
    write("import torch\nnet = lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))", "own.py")
    text = 'model = "own.py:net"\nmethods = "pgd"\nsource = "pgd"\ncolumns = { show = "fgsm", transfer = true }'
    result = toughen.study(write(SHARED + text), "out", allow_code=True, **QUIET)
    assert result.tables["grid"].rows[0].values[0].samples
    (row,) = tmp_path.glob("out/runs/*-seed0-*")
    (source,) = map(RunFolder, tmp_path.glob("out/runs/*-seed1000-*"))
    source.write_metadata(replace(source.metadata(), finished=False))
    transfer = Measurement("score", "pgd-2", source=source.path.name)
    with pytest.raises(toughen.ToughenError, match="not finished"):
        MeasuredRun(row, options={"model": "own.py:net"}).measure(transfer)


@pytest.mark.parametrize("change", ["", 'method = "pgd"', "evaluation = { eps = 0.01 }"])
def test_published_figures_stand_only_beside_their_own_experiment(change, write):
    (table,) = plan_study(read_study(write(f'recipe = "faat-cifar10"\n{change}')), Overrides()).tables
    assert table.rows[0].published.get("clean") == (None if change else 86.74)


def test_a_table_names_what_the_clock_chose(write):
    text = 'data = "data"\nminutes = 0.001\ncolumns = "clean"\nrows = [{ name = "default" }, "natural"]'
    rows = toughen.study(write(text), "out", **QUIET).tables["grid"].rows
    assert re.fullmatch(r"compactfc-.*, nfgsm(\+awp)?", rows[0].about["Trained"])
    assert rows[1].about["Trained"].endswith(", natural")


def test_a_part_whose_name_starts_like_the_default_objective_keeps_it(write):
    write(CENTER, "own.py")
    text = 'data = "data"\nmodel = "smallcnn"\nminutes = 0.001\ncolumns = "clean"\nmethods = "pgd+own.py:Center"'
    (row,) = toughen.study(write(text), "out", allow_code=True, **QUIET).tables["grid"].rows
    assert row.about["Trained"] == "smallcnn, pgd+center"


def test_a_bug_in_a_users_part_shows_its_traceback_and_the_study_goes_on(write, command):
    write(CENTER.replace("0.01 *", "undefined *"), "own.py")
    name = write(SHARED + 'columns = "clean"\nmethods = ["fast+own.py:Center", "natural"]')
    status, _, err = command(f"study {name} --out out --allow-code --no-report --no-estimate --devices cpu")
    assert status == 1
    assert re.search(r'own.py", line 6, in loss\n +return undefined', err)
    assert [row["Clean seeds"] for row in rows_of(Path("out/grid.csv")).values()] == ["0", "1"]


def test_the_console_shows_names_as_they_are_written(write, command, monkeypatch):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 1)
    name = write(SHARED + 'columns = "seconds"\nrows = [{ name = "PGD_AT & co", method = "natural" }]')
    _, out, _ = command(f"study {name} --out out --no-report --no-estimate --devices cpu")
    assert re.search(r"^PGD_AT & co +\d+\.\d$", out, re.MULTILINE)
    assert "\\" not in out
    assert ", 1 core." in out
    assert r"PGD\_AT \& co" in Path("out/grid.md").read_text("utf-8")


def test_a_warning_about_one_attack_names_its_column(write):
    text = 'data = "data"\neps = 0.001\nepochs = 3\ncolumns = ["fgsm", "cascade"]\nmethods = "natural"'
    notes = toughen.study(write(text), "out", **QUIET).tables["grid"].notes
    assert any(note.startswith("Warning for natural, under fgsm: Neither cascade") for note in notes)


def test_a_file_as_people_save_it(write):
    tidy = read_study(write('data = "data"\nbatch_size = 8\ncolumns = ["clean", "pgd-20"]\nmethods = ["fat"]'))
    text = '\ufeffData = "data"\r\nBatch-Size = 8\r\nCOLUMNS = ["Clean", " PGD-20"]\r\nMethods = "fat"\r\n'
    assert read_study(write(text)) == tidy


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ('methods = ["pgd"]\ncolums = ["clean"]', "", "did you mean columns"),
        ('methods = ["pgd"]\ncolumns = ["cdd"]', "", "did you mean ccd"),
        ('methods = ["pgd"]\nfigures = ["t-sne"]', "", "did you mean tsne"),
        ('methods = ["pgd", "fatt"]', "", "did you mean fat"),
        ('methods = ["pgd"', "", "not TOML"),
        ("seeds = 2", "", "nothing to compare"),
        ('[[rows]]\nmethod = "pgd"\nseeds = 3', "", "move it above"),
        ('rows = [{ method = "pgd", faat.weight = 1 }]', "", "no effect"),
        ('rows = [{ name = "a", method = "pgd" }, { name = "a", method = "fat" }]', "", "Two rows"),
        ('methods = ["pgd"]', "--set faat.weight=1", "no effect"),
        ("grid = { lr = [0.1, 0.2] }", "--set lr=1", "sets the rows"),
        ('methods = ["pgd"]\nseeds = 1000000000', "", "past the limit"),
        ('methods = ["pgd"]', "--seeds x", "names no seeds"),
        ('methods = ["pgd"]', "--data mnist=data2", "data set of this study"),
        ('methods = ["pgd"]\ncolumns = [{ show = "fgsm", transfer = true }]', "", "no source"),
        ('methods = ["pgd"]\ncolumns = [{ show = "fgsm", eps = 8 }]', "", "8/255"),
        ('methods = ["pgd"]\ncolumns = ["cw-l2"]', "", "defined for l2 only"),
        ('methods = ["pgd"]', "--set norm=l2", "set for linf"),
        ('methods = ["pgd"]\nsource = { method = "pgd", seed = 0 }', "", "one of its own runs"),
        ('methods = ["pgd"]\n[tables.grid]\nmethods = ["fat"]', "", "one file"),
        ('methods = ["own.py:Part"]', "", "--allow-code"),
        ('methods = ["pgd"]\nmodel = "own.py:net"', "", "--allow-code"),
        ('methods = ["pgd"]', "--out data", "other files"),
    ],
)
def test_a_mistake_is_one_sentence_before_anything_runs(write, command, tmp_path, text, options, message):
    write("raise SystemExit('ran')", "own.py")
    status, out, err = command(f"study {write(SHARED + text)} --out out {options}")
    assert (status, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "out").exists()


def test_each_table_and_figure_of_the_papers_has_its_study(command):
    listed = command("study")[1]
    tables = [f"Table {number}" for number in ("I", "II", "III", "IV", "V", "VI")]
    items = {
        "faat": tables + [f"Fig. {number}" for number in range(4, 9)],
        "fat": ["Table 1", "Table 2", "Theorem 1", "benefit (a)", "benefit (b)", "benefit (c)"],
    }
    for paper, titles in items.items():
        for title in titles:
            assert re.search(rf"{paper}-\w+ +{paper.upper()},? {re.escape(title)}:", listed)


def test_the_papers_studies_are_at_their_scale_and_share_runs():
    plan = plan_study(built_in_studies()["papers"], Overrides())
    tables = {table.name: table for table in plan.tables}
    assert plan.scale == "The paper's scale."
    faat = tables["faat-table2"].rows[7]
    assert (faat.name, faat.runs[0].config.model, faat.runs[0].config.epochs) == ("FAAT", "wrn-34-10", 100)
    assert faat.runs[0] in tables["faat-fig8"].runs
    assert tables["faat-table1"].rows[4].published["clean"] == 84.01
    assert faat.published["clean"] == 86.74
    for name, table in tables.items():
        if "table" in name:
            for row in table.rows:
                assert any(column.published_as in row.published for column in table.columns), (name, row.name)
    assert not any(row.published for row in tables["faat-fig8"].rows)


@pytest.mark.slow
def test_a_built_in_study_runs_whole_with_its_report(tmp_path):
    result = toughen.study("fat-bound", tmp_path, **TINY)
    assert result.failures == {}
    assert [row.name for row in result.tables["fat-bound"].rows] == ["Madry", "FAT"]
    for row in result.tables["fat-bound"].rows:
        risk, bound = row.values
        assert 0 <= risk.mean <= bound.mean
    assert (tmp_path / "fat-bound-bound.png").read_bytes().startswith(b"\x89PNG")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "digits stands in for cifar10" in page
    assert "are missing" not in page


@pytest.mark.slow
def test_the_last_rows_of_every_built_in_table_run_at_a_tiny_scale(tmp_path, monkeypatch):
    # The page is left to the test above, as it would take most of the time.
    monkeypatch.setattr(Page, "measurements", lambda page, entry: [])
    monkeypatch.setattr(Page, "write", lambda page, path: None)
    # Two updates teach nothing, and attacks skip the images that are wrong. So each run starts from a good model.
    start = toughen.train(
        "compact-1-2", "digits", method="natural", epochs=2, out=tmp_path / "start", progress=False
    )
    out = tmp_path / "study"
    settings = {"model": "compact-1-2", "weights": str(start.path), "epochs": 1, "lr": 1e-4}
    overrides = Overrides(scale_named("tiny"), settings=settings)
    plan = plan_study(built_in_studies()["papers"], overrides)
    for table in plan.tables:
        table.rows = table.rows[-2:]
    result = StudyRunner(plan, out, [torch.device("cpu")], report=True, progress=False).run(estimate=False)
    assert result.failures == {}
    assert set(result.tables) == set(built_in_studies()) - {"faat", "fat", "papers"}
    for name, table in result.tables.items():
        assert all(value.samples for row in table.rows for value in row.values), name
        assert "Tiny scale" in (out / f"{name}.md").read_text("utf-8")
        assert min(out.glob(f"{name}-*.png")).read_bytes().startswith(b"\x89PNG")
    for name in ("faat-table1", "faat-table2", "faat-table4", "fat-table1", "fat-table2", "fat-radius"):
        for row in result.tables[name].rows:
            clean, *attacked = (value.mean for value in row.values)
            assert 0 < min(attacked) < clean, name
            assert max(attacked) <= clean, name
    assert rows_of(out / "faat-table4.csv")["FAAT"]["PGD-50 published"] == "44.65"
    assert "digits stands in for cifar100." in result.tables["faat-table4"].notes
