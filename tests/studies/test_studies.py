"""Studies: their tables against direct evaluations, what they share and resume, and the papers' own."""

import csv
import re
import shutil
import statistics
import sys

import pytest
from helpers import write_folder, write_parquet

import toughen
from toughen.cli import main
from toughen.reports.measuring import Measured, Question
from toughen.reports.page import Page
from toughen.runs import RunFolder
from toughen.studies import built_in_studies
from toughen.studies.plan import Changes, plan_study
from toughen.studies.spec import read_study

SHARED = 'data = "data"\neps = 0.12\nepochs = 3\nbatch_size = 6\nlr = 0.003\n'
GRID = """
seeds = 2
columns = ["clean", "fgsm", "backward-passes"]
[grid]
method = ["natural", "pgd"]
pgd.steps = [2, 3]
"""
QUIET = {"devices": "cpu", "report": False, "progress": False}


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "data")

    def written(text, name="grid.toml"):
        (tmp_path / name).write_bytes(text.encode())
        return name

    return written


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


def stamps(folder):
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

    before = stamps(tmp_path / "out")
    toughen.study("grid.toml", "out", **QUIET)
    same_runs = 'columns = "fgsm"\nmethods = ["PGD+ce"]\npgd = { steps = "2", climb = "objective" }\nseeds = [1]'
    table = toughen.study(write(SHARED + same_runs, "second.toml"), "out", **QUIET).tables["second"]
    assert table.rows[0].values[0].samples == (direct[1],)
    assert stamps(tmp_path / "out") == before

    shutil.copytree("out", "copy", ignore=shutil.ignore_patterns("*.safetensors", "grid.*"))
    shutil.rmtree("data")
    toughen.study("grid.toml", "copy", rebuild=True)
    assert (tmp_path / "copy/grid.csv").read_text() == (tmp_path / "out/grid.csv").read_text()
    assert (tmp_path / "copy/grid-bars.pdf").read_bytes().startswith(b"%PDF")
    assert "are missing, so they are not shown" in (tmp_path / "copy/report.html").read_text("utf-8")


def test_workers_carry_on_past_a_failed_run_and_say_so(write, command, tmp_path):
    rows = 'columns = ["clean"]\nrows = [{ name = "wild", method = "natural", lr = 1e30 }, "natural", "fast"]'
    status, out, _ = command(f"study {write(SHARED + rows)} --out out --devices cpu,cpu --no-report --no-estimate")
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


def test_a_transfer_source_is_another_run_and_a_finished_one(write, tmp_path):
    write("import torch\nnet = lambda: torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))", "own.py")
    text = 'model = "own.py:net"\nmethods = "pgd"\nsource = "pgd"\ncolumns = { show = "fgsm", transfer = true }'
    outcome = toughen.study(write(SHARED + text), "out", allow_code=True, **QUIET)
    assert outcome.tables["grid"].rows[0].values[0].samples
    (row,), (source,) = (tmp_path.glob(f"out/runs/*-seed{seed}-*") for seed in (0, 1000))
    facts = RunFolder(source).facts()
    facts.finished = False
    RunFolder(source).write_facts(facts)
    with pytest.raises(toughen.ToughenError, match="not finished"):
        Measured(row, options={"model": "own.py:net"}).answer(Question("score", "pgd-2", source=source.name))


@pytest.mark.parametrize("change", ["", 'method = "pgd"', "evaluation = { eps = 0.01 }"])
def test_published_figures_stand_only_beside_their_own_experiment(change, write):
    (table,) = plan_study(read_study(write(f'recipe = "faat-cifar10"\n{change}')), Changes()).tables
    assert table.lines[0].published.get("clean") == (None if change else 86.74)


def test_a_table_names_what_the_clock_chose(write):
    text = 'data = "data"\nminutes = 0.001\ncolumns = "clean"\nrows = [{ name = "default" }, "natural"]'
    rows = toughen.study(write(text), "out", **QUIET).tables["grid"].rows
    assert re.fullmatch(r"compact-.*, (nfgsm|pgd\+trades\+awp)", rows[0].about["Trained"])
    assert rows[1].about["Trained"].endswith(", natural")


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
    faat = [*(f"Table {it}:" for it in ("I", "II", "III", "IV", "V", "VI")), *(f"Fig. {it}:" for it in range(4, 9))]
    fat = ["Table 1:", "Table 2:", "Theorem 1:", *(f"benefit ({it}):" for it in "abc")]
    for paper, item in [*(("faat", it) for it in faat), *(("fat", it) for it in fat)]:
        assert re.search(rf"{paper}-\w+ +{paper.upper()},? {re.escape(item)}", listed)


def test_the_papers_studies_are_at_their_scale_and_share_runs():
    plan = plan_study(built_in_studies()["papers"], Changes())
    tables = {table.name: table for table in plan.tables}
    assert plan.scale == "The paper's scale."
    faat = tables["faat-table2"].lines[7]
    assert (faat.name, faat.cells[0].config.model, faat.cells[0].config.epochs) == ("FAAT", "wrn-34-10", 100)
    assert faat.cells[0] in tables["faat-fig8"].cells
    assert [line.published["clean"] for line in (tables["faat-table1"].lines[4], faat)] == [84.01, 86.74]
    for table in (it for name, it in tables.items() if "table" in name):
        for line in table.lines:
            assert any(column.published_as in line.published for column in table.columns), (table.name, line.name)
    assert not any(line.published for line in tables["faat-fig8"].lines)


def test_built_in_studies_run_to_their_end_at_a_tiny_scale(tmp_path, monkeypatch):
    def last_rows(*given):
        plan = plan_study(*given)
        for table in plan.tables:
            table.lines = table.lines[-2:]
        return plan

    monkeypatch.setattr("toughen.studies.runner.plan_study", last_rows)
    monkeypatch.setattr(Page, "_charts", lambda self, group: [])  # those of single runs have tests of their own
    monkeypatch.setattr(Page, "questions", lambda self, entry: [entry.headline])
    outcome = toughen.study("papers", tmp_path, scale="tiny", devices="cpu", settings={"epochs": 1}, progress=False)
    assert outcome.failures == {}
    assert set(outcome.tables) == set(built_in_studies()) - {"faat", "fat", "papers"}
    for name, table in outcome.tables.items():
        assert all(value.samples for row in table.rows for value in row.values), name
        assert "Tiny scale" in (tmp_path / f"{name}.md").read_text("utf-8")
        assert [path.read_bytes()[:4] for path in tmp_path.glob(f"{name}-*.png")][:1] == [b"\x89PNG"]
    assert rows_of(tmp_path / "faat-table4.csv")["FAAT"]["PGD-50 published"] == "44.65"
    assert "digits stands in for cifar100" in (tmp_path / "report.html").read_text("utf-8")
