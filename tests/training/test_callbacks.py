"""Callbacks: their events, stopping, failing and resuming, and that they leave a run as it is."""

import random
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net, write_folder
from saved_models import write_photos

import toughen
from toughen import Callback, ToughenError
from toughen.cli import app
from toughen.methods import Addon
from toughen.training import collapse
from toughen.training.checkpointer import Checkpointer

EXAMPLE = Path(__file__).parents[2] / "examples/wandb_logging.py"


class Recorder(Callback):
    """Notes each event as (name, epoch, updates), and calls `act(training)` at the event and update in `at`."""

    def __init__(self, at=None, act=None):
        self.at = at
        self.act = act
        self.events = []
        self.updates = []
        self.epochs = []

    def note(self, name, training):
        self.events.append((name, training.epoch, training.updates))
        if (name, training.updates) == self.at:
            self.act(training)

    def on_start(self, training):
        self.note("start", training)

    def on_update(self, training, metrics):
        self.updates.append(metrics)
        self.note("update", training)

    def on_epoch(self, training, metrics):
        self.epochs.append(metrics)
        self.note("epoch", training)

    def on_checkpoint(self, training):
        self.note("checkpoint", training)

    def on_end(self, training):
        self.last = training
        self.note("end", training)

    def of_training(self):
        return [event for event in self.events if event[0] in ("update", "epoch")]


@pytest.fixture(autouse=True)
def _checkpoint_after_each_epoch(monkeypatch):
    monkeypatch.setattr(Checkpointer, "is_due", lambda checkpointer, epoch_ended: epoch_ended)


def fail(training):
    raise RuntimeError("the logger is down")


def stop(training):
    training.stop()


def test_the_events_and_their_metrics(tmp_path):
    seen = Recorder()
    run = quick_train(batch_size=24, out=tmp_path, callbacks=[seen])
    first_epoch = [("update", 1, 1), ("update", 1, 2), ("epoch", 1, 2), ("checkpoint", 1, 2)]
    second_epoch = [("update", 2, 3), ("update", 2, 4), ("epoch", 2, 4), ("checkpoint", 2, 4)]
    assert seen.events == [("start", 0, 0), *first_epoch, *second_epoch, ("end", 2, 4)]
    assert seen.epochs == seen.last.history == run.history
    for name in ("loss", "train_accuracy", "backward_passes"):
        assert (seen.updates[2][name] + seen.updates[3][name]) / 2 == pytest.approx(run.history[1][name])
    assert (seen.updates[3]["lr"], seen.updates[3]["eps"]) == (run.history[1]["lr"], 0.05)
    assert (seen.last.finished, seen.last.path, seen.last.progress) == (True, tmp_path, 1)
    assert same_weights(seen.last.model, run.model)

    again = Recorder()
    quick_train(batch_size=24, out=tmp_path, callbacks=[again])
    assert again.events == []


@pytest.mark.parametrize("method", ["fast+faat", "free"])
def test_a_meddling_callback_changes_nothing(method):
    class GlobalDraws(Addon):
        def augment(self, batch):
            return batch.clean * (1 - 0.1 * (random.random() + np.random.rand() + torch.rand(())))

    class Meddler(Callback):
        def on_update(self, training, metrics):
            draws.append((random.random(), np.random.rand(), torch.rand(()).item()))
            training.model.train()(torch.rand(4, 3, 8, 8)).sum().backward()
            torch.nn.init.zeros_(training.model[0].weight)
            torch.set_grad_enabled(False)

        def on_epoch(self, training, metrics):
            toughen.evaluate(training.model, blobs(6), attacks="fgsm", threat=training.threat, progress=False)
            metrics.clear()
            training.history[0].clear()

    def train(callbacks):
        random.seed(0)
        np.random.seed(0)
        return quick_train(tiny_net(dropout=0.2), method=[method, GlobalDraws], callbacks=callbacks)

    draws = []
    watched, plain = train([Meddler]), train([])
    assert same_weights(watched.model, plain.model)
    assert [line["loss"] for line in watched.history] == [line["loss"] for line in plain.history]
    assert all(len(set(stream)) == len(draws) for stream in zip(*draws, strict=True))


@pytest.mark.parametrize(
    ("at", "updates", "epochs"),
    [(("update", 4), 4, 2), (("update", 3), 3, 1), (("epoch", 3), 3, 1), (("checkpoint", 3), 4, 2)],
)
def test_a_stopped_run_is_finished_stored_and_says_so(at, updates, epochs, tmp_path):
    seen = Recorder(at, stop)
    run = quick_train(epochs=4, out=tmp_path, callbacks=[seen])
    assert seen.events[-3:] == [(name, epochs, updates) for name in ("epoch", "checkpoint", "end")]
    assert [warning.code for warning in run.warnings] == ["stopped-early"]
    assert f"epoch {epochs}, after {updates / 12:.0%}" in run.warnings[0]
    assert not (tmp_path / "resume.pt").exists()
    assert same_weights(toughen.load(tmp_path, tiny_net()), seen.last.model)
    assert quick_train(epochs=4, out=tmp_path).warnings == run.warnings


def test_a_stop_in_the_last_epoch_is_no_early_one():
    assert quick_train(callbacks=[Recorder(("epoch", 6), stop)]).warnings == []


def test_a_stop_outlives_a_signal_in_the_same_batch(tmp_path):
    def stop_and_interrupt(training):
        training.stop()
        signal.raise_signal(signal.SIGINT)

    seen = Recorder(("update", 2), stop_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        quick_train(out=tmp_path, callbacks=[seen])
    assert (seen.events[-2:], seen.last.finished) == ([("checkpoint", 1, 2), ("end", 1, 2)], False)
    run = quick_train(out=tmp_path)
    assert (len(run.history), run.warnings[0].code) == (1, "stopped-early")


@pytest.mark.parametrize("event", ["update", "epoch"])
def test_a_stopped_run_that_has_collapsed_gets_its_last_good_weights(event, monkeypatch):
    verdicts = iter([False, True])  # at update 4, and at the stop
    monkeypatch.setattr(collapse, "CHECK_INTERVAL", 4)
    monkeypatch.setattr(collapse, "is_constant", lambda *_: next(verdicts))
    good = []
    keeps = Recorder(("update", 4), lambda training: good.append(training.model))
    run = quick_train(epochs=3, validation=0, callbacks=[keeps, Recorder((event, 6), stop)])
    assert [warning.code for warning in run.warnings] == ["training-collapsed", "stopped-early"]
    assert same_weights(run.model, good[0])


def test_a_run_with_a_time_budget_can_be_stopped():
    run = quick_train(
        epochs=None, minutes=5, engine={"compile": False}, method="fast", callbacks=Recorder(("update", 4), stop)
    )
    assert (len(run.history), [warning.code for warning in run.warnings]) == (2, ["stopped-early"])


def test_the_model_of_an_event_is_not_tested_on_its_training_images(tmp_path):
    def evaluate(model):
        results.append(toughen.evaluate(model, tmp_path / "photos", attacks="fgsm", progress=False))

    results = []
    write_photos(tmp_path / "photos", ("ant", "bee"), 10)
    watcher = Recorder(("update", 1), lambda training: evaluate(training.model))
    evaluate(quick_train("smallcnn", tmp_path / "photos", method="fast", callbacks=watcher))
    during, after = results
    assert (during.rows.tolist(), during.threat) == (after.rows.tolist(), after.threat)
    assert during.n == 4
    assert "unfinished-run" in during.warning_codes
    assert "unfinished-run" not in after.warning_codes


def test_a_callback_that_exits_loses_nothing(tmp_path):
    with pytest.raises(SystemExit):
        quick_train(out=tmp_path, callbacks=Recorder(("update", 2), lambda training: sys.exit()))
    resumed = Recorder()
    quick_train(out=tmp_path, callbacks=resumed)
    assert resumed.events[0] == ("start", 1, 2)


@pytest.mark.parametrize(
    "at", [("update", 2), ("update", 6), ("epoch", 3), ("checkpoint", 3), ("epoch", 6), ("end", 6)], ids=str
)
def test_a_callback_that_raises_loses_nothing_and_repeats_nothing(at, tmp_path):
    unbroken, before, after = Recorder(), Recorder(), Recorder()
    expected = quick_train(method="fast", callbacks=[unbroken])
    with pytest.raises(RuntimeError, match="logger is down") as caught:
        quick_train(method="fast", out=tmp_path, callbacks=[Recorder(at, fail), before])
    assert str(tmp_path) in caught.value.__notes__[0]
    assert before.events[-1][0] == "end"
    resumed = quick_train(method="fast", out=tmp_path, callbacks=[after])
    assert before.of_training() + after.of_training() == unbroken.of_training()
    assert same_weights(resumed.model, expected.model)


def test_a_failure_at_the_start_leaves_no_folder_and_a_second_one_is_logged(tmp_path, caplog):
    second = Recorder(("end", 0), lambda training: 1 / 0)
    with pytest.raises(RuntimeError, match="logger is down"):
        quick_train(out=tmp_path / "run", callbacks=[Recorder(("start", 0), fail), second])
    assert second.events == [("start", 0, 0), ("end", 0, 0)]
    assert "ZeroDivisionError" in caplog.text
    assert not (tmp_path / "run").exists()


class ForLightning(Callback):
    def on_train_epoch_end(self, trainer, module):
        pass


class WithoutMetrics(Callback):
    def on_epoch(self, training):
        pass


class WithArguments(Callback):
    def __init__(self, patience):
        pass


@pytest.mark.parametrize(
    ("callback", "words"),
    [
        (WithoutMetrics, r"on_epoch has the wrong arguments; give it \(self, training, metrics\)"),
        (WithArguments, "needs arguments"),
        (print, "print is not a callback"),
        ("wandb", "wandb is not a"),
        (ForLightning(), "'on_train_epoch_end'"),
    ],
)
def test_what_would_never_be_called_is_refused(callback, words):
    with pytest.raises(ToughenError, match=words):
        quick_train(callbacks=[callback])


def test_the_example_logs_one_run_to_weights_and_biases(tmp_path, monkeypatch):
    run = mock.Mock(["define_metric", "log", "finish"], id="abc123")
    wandb = SimpleNamespace(init=mock.Mock(return_value=run))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.chdir(tmp_path)
    write_folder(tmp_path / "data")
    command = [
        "train",
        "--data",
        "data",
        "--method",
        "natural",
        "--epochs",
        "3",
        "--batch-size",
        "2",
        "--out",
        "run",
        "--callback",
    ]
    run.log.side_effect = ConnectionError
    with pytest.raises(ConnectionError):
        app([*command, f"{EXAMPLE}:WandB"], standalone_mode=False)
    run.log.side_effect = None
    app([*command, f"{EXAMPLE}:WandB"], standalone_mode=False)

    assert [call.kwargs["id"] for call in wandb.init.call_args_list] == [None, "abc123"]
    assert wandb.init.call_args.kwargs["config"]["epochs"] == 3
    logged = [call.args[0] for call in run.log.call_args_list]
    assert [line["epoch"] for line in logged if "loss" in line] == [1, 2, 3]
    assert [line["update"] for line in logged if "batch_loss" in line] == [50]
    assert [call.kwargs["exit_code"] for call in run.finish.call_args_list] == [1, 0]
