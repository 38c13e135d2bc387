"""The gate, on a model whose verdicts are known: an image breaks within the radius of its threshold."""

import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from helpers import blobs, quick_train, shorten_cascade
from safetensors.torch import save_file
from scipy import stats
from torch import nn

import toughen
from toughen import ToughenError
from toughen.audit.baseline import Baseline
from toughen.evaluation import Evaluator

TEST = "--data images/test --eps 6/255 --attacks fgsm"  # breaks 2 dark and 2 light images, which leaves 90%
EVALUATE = f"evaluate net.py:build {TEST}"


def evaluate(model="net.py:build", data="images/test", **options):
    return toughen.evaluate(model, data, **{"eps": "6/255", "attacks": "fgsm", "progress": False} | options)


@pytest.fixture
def baseline(run):
    path = Path("baseline.json")
    path.write_text(run(f"{EVALUATE} --json")[1])
    return path


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        ("--min-robust 0.9 --min-clean 1", 0, "90.00%, reaches the minimum of 90%"),
        ("--min-robust 90%", 0, "reaches the minimum of 90%"),
        ("--min-robust 90.1% --min-clean 0.5", 1, "90.00%, is below the minimum of 90.1%"),
    ],
)
def test_a_minimum_decides_the_exit_status(run, options, status, reason):
    found, out, _ = run(f"{EVALUATE} {options}")
    assert found == status
    assert reason in out
    assert "[weak-attacks]" in out


@pytest.mark.parametrize(
    ("text", "message"),
    [("40", "write 0.4 or 40%"), *((text, "is no accuracy") for text in ("0,4", "nan", "140%", "-0.1", "%"))],
)
def test_a_minimum_is_not_misread(run, text, message):
    status, out, err = run(f"{EVALUATE} --min-robust={text}")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_a_worse_model_fails_with_its_json_and_rows_written(run, baseline):
    assert run(f"{EVALUATE} --baseline {baseline} --seed 1")[0] == 0
    status, out, err = run(f"evaluate net.py:worse {TEST} --baseline {baseline} --json --per-image rows.csv")
    assert (status, json.loads(out)["gate"]["passed"]) == (1, False)
    # Its threshold is level 158.1. It makes the 11 light images up to 158 wrong, and the next two breakable.
    assert "Robust accuracy, 67.50%, has fallen below the baseline's 90.00%: 11 images lost and 2 gained" in err
    assert "Clean accuracy, 72.50%, has fallen below" in err
    assert len(Path("rows.csv").read_text().splitlines()) == 41


def test_images_are_paired_by_content(project, baseline):
    for number, file in enumerate(sorted(project.glob("images/test/*/*.png"), reverse=True)):
        file.rename(file.with_name(f"{number:03}.png"))
    (project / "images/test/light").rename(project / "images/test/pale")
    baseline.write_text(baseline.read_text(), encoding="utf-16")  # as PowerShell's > does
    gate = evaluate(baseline=baseline).gate
    assert gate
    assert all("0 images lost and 0 gained" in check.reason for check in gate.checks)


def with_verdicts(result, robust):
    verdicts = result.verdicts
    causes = [None if is_robust else "fgsm" for is_robust in robust]
    return result.model_copy(update={"verdicts": type(verdicts)(**vars(verdicts) | {"broken_by": causes})})


def test_the_decision_agrees_with_mcnemars_exact_test(project):
    result = evaluate()
    for lost in range(0, 21, 2):
        for gained in range(0, 9, 2):
            rest = [True] * (40 - lost - gained)
            old = with_verdicts(result, [True] * lost + [False] * gained + rest)
            new = with_verdicts(result, [False] * lost + [True] * gained + rest)
            passed = Baseline.of(old).compare(new)[0].passed
            chance = stats.binom.cdf(gained, lost + gained, 0.5)
            assert passed if chance > 0.05 else (not passed or chance > 0.02), (lost, gained)


def test_gains_on_a_common_class_do_not_hide_the_loss_of_a_rare_one(project, write_grey):
    write_grey(project / "uneven/test/dark", [100] * 30 + [140] * 12)
    write_grey(project / "uneven/test/light", [145] * 10 + [200] * 2)
    old = evaluate(data="uneven")
    new = evaluate("net.py:worse", "uneven", baseline=old)
    assert new.robust_accuracy > old.robust_accuracy
    assert [reason.split(",")[0] for reason in new.gate.failures] == ["Robust accuracy on the rare classes"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "4/255"}, "is for linf 6/255, but this test is for linf 4/255"),
        ({"attacks": "pgd-2"}, "attacked by fgsm, not by pgd-2"),
        ({"sources": "net.py:worse"}, "same --source"),
        ({"limit": 30}, "40 there and 30 here, of which 30 are the same"),
        ({"image_size": 6}, "other preprocessing"),
    ],
)
def test_a_baseline_of_another_test_is_refused_before_the_attack(baseline, monkeypatch, options, message):
    monkeypatch.delattr(Evaluator, "evaluate")
    with pytest.raises(ToughenError, match=message):
        evaluate(baseline=baseline, **options)


def test_changed_labels_and_changed_pixels_are_refused(project, baseline, write_grey):
    shutil.move("images/test/dark/70_0.png", "images/test/light")
    with pytest.raises(ToughenError, match="some in other classes"):
        evaluate(baseline=baseline)
    Path("images/test/light/70_0.png").unlink()
    write_grey(project / "images/test/dark", [70])
    with pytest.raises(ToughenError, match="of which 39 are the same"):
        evaluate(baseline=baseline)


def test_a_file_that_is_no_baseline_is_one_sentence(run, baseline):
    text = baseline.read_text()
    stored = json.loads(text)
    files = [
        ("is empty", ""),
        ("not JSON", text[:-50]),
        ("not JSON", "[" * 200_000),
        ("not the result of one evaluation", json.dumps({"results": [stored]})),
        ("toughen 0.1", json.dumps({key: stored[key] for key in ("n", "robust_accuracy", "broken_by", "rows")})),
        ("missing or wrong", json.dumps(stored | {"images": [{}]})),
        ("missing or wrong", json.dumps(stored | {"warnings": 3})),
        ("missing or wrong", json.dumps(stored | {"threat": {"norm": "linf", "eps": "x"}})),
        ("do not give its figures", json.dumps(stored | {"images": stored["images"][1:]})),
        ("do not give its figures", json.dumps(stored | {"robust_accuracy": 0.5})),
    ]
    for message, content in files:
        baseline.write_text(content)
        status, out, err = run(f"{EVALUATE} --baseline {baseline}")
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert message in err
    assert "cannot be read" in run(f"{EVALUATE} --baseline absent.json")[2]


def test_a_constant_model_fails_however_high_its_figure(run, project, write_grey):
    write_grey(project / "uneven/test/dark", [100] * 45)
    write_grey(project / "uneven/test/light", [160] * 3)
    command = "evaluate net.py:constant --data uneven --attacks fgsm"
    assert run(command)[0] == 0
    status, out, _ = run(f"{command} --min-robust 0.9")
    assert status == 1
    assert "93.75%, reaches" in out
    assert "Failed: The model is constant" in out


def test_a_model_without_gradients_fails(project):
    class Hidden(nn.Module):
        def forward(self, x):
            return torch.tensor([[0.0, 1.0] if image.mean() > 0.5 else [1.0, 0.0] for image in x])

    result = evaluate(Hidden(), attacks="square-5", min_robust=0.5)
    assert result.robust_accuracy > 0.5
    assert ["gradients are zero" in reason for reason in result.gate.failures] == [True]


def test_a_score_on_the_training_images_fails():
    run = quick_train(epochs=8)
    result = toughen.evaluate(run, blobs(), attacks="fgsm", min_clean=0, progress=False)
    assert not result.gate
    assert "trained on these very images" in str(result.gate)
    assert toughen.evaluate(run, blobs(), attacks="fgsm", progress=False).gate is None


def test_the_example_workflow_passes_the_same_model_and_stops_a_worse_one(run, monkeypatch):
    shorten_cascade(monkeypatch)
    text = (Path(__file__).parents[2] / "examples/ci_gate.yml").read_text()
    steps = yaml.safe_load(text)["jobs"]["gate"]["steps"]
    (gate,) = [shlex.split(step["run"])[1:] for step in steps if step.get("run", "").startswith("toughen")]
    command, file = re.search(r"^# +toughen (.*) > (.*)$", text, re.MULTILINE).groups()
    net = runpy.run_path("net.py")

    save_file(net["build"]().state_dict(), "model.safetensors")
    Path(file).write_text(run(command)[1])
    assert run(*gate)[0] == 0
    save_file(net["worse"]().state_dict(), "model.safetensors")
    assert run(*gate)[0] == 1
    assert Path(steps[-1]["with"]["path"]).exists()
