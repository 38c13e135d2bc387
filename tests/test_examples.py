"""The files in examples/ run, and do what they say."""

import re
import runpy
import shlex
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import blobs, quick_train, same_weights, shorten_cascade, tiny_net, use_few_digits, write_images
from linear_rule import ROBUST, evaluate, linear_model

from toughen.cli import app

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    use_few_digits(monkeypatch)


def run_as_script(name):
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def run_its_command(name, *more):
    """Run the command line that the example's docstring shows."""
    line = re.search(r"^toughen (.*)", (EXAMPLES / name).read_text(), re.MULTILINE)[1]
    arguments = [argument.replace("examples/", f"{EXAMPLES}/") for argument in shlex.split(line)]
    app([*arguments, *more], standalone_mode=False)


def test_a_defence_that_fools_pgd_is_broken_by_the_adaptive_attack():
    example = run_as_script("adaptive_attack.py")
    defended = example["Defended"](linear_model())
    result = evaluate(defended, attacks=["pgd-20", example["past_the_defence"]])
    assert result.attacks["pgd-20"].robust_accuracy > result.robust_accuracy + 0.2
    assert (result.robust >= ROBUST).all()
    assert result.robust.sum() <= ROBUST.sum() + 2
    assert result.attacks["past_the_defence"].backward_passes == 20 * result.n


def test_the_adversary_is_pgd_without_its_momentum():
    example = run_as_script("adversary.py")
    run_its_command("adversary.py", "--epochs", "1")
    assert [line["backward_passes"] for line in example["run"].history] == [5, 5, 5]
    pgd = quick_train(method="pgd", pgd={"steps": 5, "step": 2.5 * 0.05 / 5}, engine={"fast": False})
    for decay, is_same in [(0, True), (0.9, False)]:
        run = quick_train(method=example["Momentum"], momentum={"decay": decay}, engine={"fast": False})
        assert same_weights(run.model, pgd.model) == is_same


def test_the_objective_is_the_cross_entropy_at_gamma_zero():
    focal = run_as_script("objective.py")["Focal"]
    run_its_command("objective.py", "--epochs", "1")
    plain = quick_train(method="fast").history[0]["loss"]
    losses = [quick_train(method=["fast", focal], focal={"gamma": gamma}).history[0]["loss"] for gamma in (0, 2)]
    assert losses[0] == pytest.approx(plain, rel=1e-4)
    assert losses[1] < 0.9 * plain


def test_a_stand_in_for_robustbench_is_evaluated(monkeypatch, capsys):
    """The stand-in has the signatures of robustbench's two functions. No model of the zoo is downloaded."""

    def load_model(model_name, model_dir="./models", dataset="cifar10", threat_model="Linf"):
        return tiny_net(classes=10).eval()

    def load_cifar10(n_examples=None, data_dir="./data"):
        return blobs(20, classes=10, shape=(3, 32, 32))

    monkeypatch.setitem(sys.modules, "robustbench", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "robustbench.utils", SimpleNamespace(load_model=load_model))
    monkeypatch.setitem(sys.modules, "robustbench.data", SimpleNamespace(load_cifar10=load_cifar10))
    shorten_cascade(monkeypatch)
    example = run_as_script("robustbench_model.py")
    x, y = load_cifar10()
    assert torch.equal(example["result"].clean, load_model("")(x).argmax(1) == y)

    write_images(Path("data"), [f"test/{label}" for label in range(10)], 2)
    run_its_command("robustbench_model.py", "--data", "data", "--attacks", "fgsm")
    assert "against linf 8/255, on 20 images" in capsys.readouterr().out
