"""Models that toughen has not trained, in a report and as rows of a study."""

import pytest
from helpers import THREAT, quick_train
from safetensors.torch import load_file, save_file
from saved_models import save_timm, write_photos

import toughen
from toughen import ToughenError

STUDY = """
data = "photos"
model = "production"
epochs = 1
eps = 0.05
pgd.steps = 1
columns = ["clean", "fgsm", "epochs"]
evaluation.attacks = "fgsm"
rows = [{ name = "hardened", method = "pgd" }, { epochs = 0 }]
"""


@pytest.fixture(autouse=True)
def _production(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos(tmp_path / "photos", ("ant", "bee"), 10)
    save_timm(tmp_path / "production", ("ant", "bee"))


def change_the_model():
    weights = load_file("production/model.safetensors")
    save_file(
        weights | {"fc.weight": -weights["fc.weight"], "fc.bias": -weights["fc.bias"]},
        "production/model.safetensors",
    )


def clean_on(rows):
    found = toughen.predict("production", "photos", progress=False)
    return sum(found[row].class_name in found[row].path for row in rows) / len(rows)


def test_a_report_compares_a_model_with_its_hardened_run_on_the_same_photos(monkeypatch, capsys):
    monkeypatch.setattr("toughen.reports.page.DETAILED_RUNS", 0)
    run = quick_train("production", "photos", out="hardened", epochs=1, pgd={"steps": 1})
    rows = toughen.evaluate(run, attacks="fgsm", progress=False).rows

    def report():
        page = toughen.report(["production", "hardened"], attacks="fgsm").read_text()
        assert "groups" not in page
        assert f"4 test images of 32x32, fgsm at {THREAT}" in page
        assert f"{clean_on(rows):.1%} clean" in page.partition("<li><b>production</b>")[2].partition("</li>")[0]
        return "Measuring production" in capsys.readouterr().err

    assert [report(), report()] == [True, False]
    change_the_model()
    assert report()
    with pytest.raises(ToughenError, match="drop --mean"):
        toughen.report("hardened", mean=0.5)


def test_a_study_row_with_no_epochs_is_tested_as_it_is(tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)

    def figures(**options):
        result = toughen.study("study.toml", "out", report=False, progress=False, **options)
        assert not result.failures
        hardened, production = result.tables["study"].rows
        assert (production.name, production.about) == ("production", hardened.about)
        return [value.samples for value in production.values]

    clean, _, epochs = figures()
    (run,) = (path.parent for path in tmp_path.glob("out/runs/*/run.json"))
    rows = toughen.evaluate(run, attacks="fgsm", progress=False).rows
    assert (clean, epochs) == ((100 * clean_on(rows),), ())
    assert figures(rebuild=True)[0] == clean
    kept = {file: file.read_bytes() for file in tmp_path.glob("out/runs/*untrained*/measured/*")}
    change_the_model()
    assert figures()[0] == (100 - clean[0],)
    assert all(file.read_bytes() != content for file, content in kept.items())

    (tmp_path / "production/model.safetensors").unlink()
    (tmp_path / "study.toml").write_text(
        STUDY.replace('{ name = "hardened", method = "pgd" }, ', "").replace("pgd.steps = 1", "figures = []")
    )
    broken = toughen.study("study.toml", "out", progress=False)
    assert (len(broken.failures), broken.tables["study"].rows[0].values[0].samples) == (1, ())


@pytest.mark.parametrize(
    ("row", "message"),
    [("{ epochs = 0, lr = 0.1 }", "lr has no effect"), ('{ epochs = 0, model = "net.py:make" }', "--allow-code")],
)
def test_mistakes_in_such_a_row(row, message, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY.replace("{ epochs = 0 }", row))
    with pytest.raises(ToughenError, match=message):
        toughen.study("study.toml", "out")


def test_a_model_file_is_a_row_without_saying_so(tmp_path):
    run = quick_train("production", "photos", out="hardened", epochs=1, pgd={"steps": 1})
    toughen.export(run, "model.pt2")
    (tmp_path / "study.toml").write_text(
        'data = "photos"\ncolumns = ["clean", "fgsm"]\nrows = [{ model = "model.pt2" }]'
    )
    (row,) = toughen.study("study.toml", "out", report=False, progress=False).tables["study"].rows
    expected = toughen.evaluate(run, attacks="fgsm", progress=False)
    assert [value.samples for value in row.values] == [
        (100 * expected.clean_accuracy,),
        (100 * expected.robust_accuracy,),
    ]
    assert (row.name, row.about["Threat"]) == ("model.pt2", str(THREAT))
