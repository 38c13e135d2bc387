"""A run counts as finished only for its very model and parts, and stays so when the defaults change."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import pytest
import torch
from helpers import blobs, quick_train, same_weights
from torch import nn

import toughen
from toughen import ToughenError
from toughen.methods import Objective

STORED = Path(__file__).parents[1] / "stored"

MODEL = '''
import torch
from torch import nn
from {helper} import scale

RATE = 0.1

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(192, 3)

    def forward(self, x):
        """Return the logits."""
        x = nn.functional.dropout(x, RATE, self.training)  # a comment
        return self.linear(scale(x).flatten(1))

def unrelated():
    return 1
'''
PART = '''
from torch.nn.functional import cross_entropy
from toughen.methods import Objective
from {helper} import scale

RATE = 0.1

class Mine(Objective):
    """Return the logits."""

    def loss(self, step):  # a comment
        return +cross_entropy(scale(step.adversarial.logits), step.batch.y, label_smoothing=RATE)

def unrelated():
    return 1
'''
HELPER = "def scale(x):\n    return 2 * x\n"


@pytest.fixture(params=["model", "part"])
def train_with_edit(request, tmp_path, monkeypatch):
    """A function that trains into one folder from the user's files, after replacing some of their text."""
    monkeypatch.setattr("sys.dont_write_bytecode", True)

    def train(old="", new=""):
        source = MODEL if request.param == "model" else PART
        (tmp_path / "mine.py").write_text(source.format(helper="my_helper").replace(old, new))
        (tmp_path / "my_helper.py").write_text(HELPER.replace(old, new))
        try:
            if request.param == "model":
                return quick_train(f"{tmp_path}/mine.py:Net", method="fast", out=tmp_path / "run")
            return quick_train(method=f"fast+{tmp_path}/mine.py:Mine", out=tmp_path / "run")
        finally:
            sys.modules.pop("my_helper", None)  # as in a new process

    return train


@pytest.mark.parametrize(
    ("old", "new"), [("RATE = 0.1", "RATE = 0.2"), ("2 * x", "3 * x"), ("(scale(", "(scale(-")]
)
def test_an_edit_to_the_users_code_makes_it_another_run(old, new, train_with_edit):
    train_with_edit()
    with pytest.raises(ToughenError, match="differs"):
        train_with_edit(old, new)


@pytest.mark.parametrize(("old", "new"), [("a comment", "another"), ("the logits", "scores"), ("return 1", "pass")])
def test_comments_and_unrelated_code_do_not(old, new, train_with_edit):
    assert same_weights(train_with_edit().model, train_with_edit(old, new).model)


class Preprocessed(nn.Module):
    def __init__(self, preprocess):
        super().__init__()
        self.preprocess = preprocess
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(288, 3))

    def forward(self, x):
        return self.layers(self.preprocess(x))


def dividing_by(divisor):
    return lambda x: x / divisor


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (lambda x: x, lambda x: (x - 0.5) / 0.25),
        (dividing_by(2), dividing_by(4)),
        (dividing_by(torch.tensor(2.0)), dividing_by(torch.tensor(2.1))),
        (torch.sin, torch.cos),
    ],
)
def test_other_preprocessing_is_another_model_but_another_random_start_is_not(first, second, tmp_path):
    run = quick_train(Preprocessed(first), out=tmp_path)
    assert same_weights(quick_train(Preprocessed(first), out=tmp_path).model, run.model)
    with pytest.raises(ToughenError, match="model differs"):
        quick_train(Preprocessed(second), out=tmp_path)


class Shuffling(nn.Module):
    def __init__(self, dropout=0.1, frozen=False):
        super().__init__()
        self.dropout = dropout
        self.register_buffer("order", torch.randperm(192))
        self.register_buffer("gain", torch.rand(1))
        self.first = nn.Linear(192, 8).requires_grad_(not frozen)
        self.last = nn.Linear(8, 3)

    def forward(self, x):
        features = self.first(self.gain * x.flatten(1)[:, self.order])
        return self.last(nn.functional.dropout(features, self.dropout, self.training))


@pytest.mark.parametrize("change", [{"dropout": 0.7}, {"frozen": True}])
def test_what_only_training_sees_counts_but_random_buffers_do_not(change, tmp_path):
    run = quick_train(Shuffling(), epochs=1, out=tmp_path)
    assert same_weights(quick_train(Shuffling(), epochs=1, out=tmp_path).model, run.model)
    with pytest.raises(ToughenError, match="model differs"):
        quick_train(Shuffling(**change), epochs=1, out=tmp_path)


mean_loss = 0.0


def note_loss(loss):
    global mean_loss
    mean_loss = 0.9 * mean_loss + 0.1 * float(loss.detach())


def weighted_by(weight):
    class Weighted(Objective):
        def loss(self, step):
            loss = weight * nn.functional.cross_entropy(step.adversarial.logits, step.batch.y)
            note_loss(loss)
            return loss + 0 * mean_loss

    return Weighted


def test_a_parts_constants_count_but_its_state_does_not(tmp_path):
    run = quick_train(method=weighted_by(1), epochs=1, out=tmp_path)
    assert quick_train(method=weighted_by(1), epochs=1, out=tmp_path).history == run.history
    with pytest.raises(ToughenError, match="part weighted differs"):
        quick_train(method=weighted_by(2), epochs=1, out=tmp_path)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("model", ["wrn-10-1", None])
def test_an_upgrade_that_prints_layers_differently_leaves_a_run_finished(model, tmp_path):
    run = quick_train(model, epochs=1, out=tmp_path)
    edit_json(tmp_path / "run.json", model_fingerprint="other", versions={"toughen": "0.1.0", "torch": "2.11.0"})
    assert quick_train(model, epochs=1, out=tmp_path).history == run.history


def test_the_command_that_began_a_released_run_resumes_it_whatever_the_defaults_are_now(tmp_path):
    shutil.copytree(STORED / "format-1/unfinished", tmp_path, dirs_exist_ok=True)
    config = tmp_path / "config.toml"
    older_defaults = {
        "lr = 0.1": "lr = 0.07",
        "eps_warmup = 0.3": "eps_warmup = 0.2",
        "alpha = 20.0": "alpha = 9.0",
    }
    older_defaults["[engine]"] = "[engine]\nsetting_that_is_gone = true"
    for old, new in older_defaults.items():
        assert old in config.read_text()
        config.write_text(config.read_text().replace(old, new))
    train = runpy.run_path(str(STORED / "make.py"))["train"]
    for _ in ("resumed", "finished"):
        run = train(tmp_path)
        assert (run.config.lr, run.config.eps_warmup, run.config.parts["ikl"]["alpha"]) == (0.07, 0.2, 9)
        assert len(run.history) == 3


def test_a_released_run_whose_learning_rate_chose_sgd_resumes_with_sgd(tmp_path):
    shutil.copytree(STORED / "sgd-by-rate", tmp_path, dirs_exist_ok=True)
    made = runpy.run_path(str(STORED / "make.py"))
    settings = {"method": "natural", "epochs": 2, "batch_size": 8, "lr": 0.05, "progress": False}
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 3))
    assert toughen.train(model, made["DATA"], **settings).config.optimizer.name == "adamw"
    resumed = toughen.train(model, made["DATA"], out=tmp_path, **settings)
    assert (resumed.config.optimizer.name, len(resumed.history)) == ("sgd", 2)


@pytest.mark.parametrize("choice", [{"method": "fat"}, {"lr": 0.02}, {"preset": "handwriting"}, {"seed": 1}])
def test_a_command_that_leaves_out_a_choice_is_another_run(choice, tmp_path):
    quick_train(data=blobs(16), out=tmp_path, **choice)
    with pytest.raises(ToughenError, match=f"{next(iter(choice))} is .* there"):
        quick_train(data=blobs(16), out=tmp_path)
