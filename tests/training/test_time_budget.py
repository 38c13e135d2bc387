"""Training for a time. The clock is the test's own, so nothing here depends on the machine's speed."""

import signal
from itertools import count, pairwise
from types import SimpleNamespace

import pytest
from helpers import blobs, quick_train

import toughen
from toughen import ToughenError
from toughen.training.collapse import CollapseGuard
from toughen.training.trainer import Trainer
from toughen.training.validation import Validator


@pytest.fixture
def clock(monkeypatch):
    """An update takes `clock.step` seconds, and Ctrl-C comes at `clock.stop`."""
    monkeypatch.setattr("toughen.engine.runner.repays_compiling", lambda *_: False)  # these minutes are not real
    clock = SimpleNamespace(now=0.0, step=lambda: 0.5, stop=None, rates=[])
    update = Trainer.update

    def slow(trainer, batch):
        update(trainer, batch)
        clock.now += clock.step()
        clock.rates.append(trainer.updater.optimizer.param_groups[0]["lr"])
        if clock.now == clock.stop:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Trainer, "update", slow)
    monkeypatch.setattr("toughen.training.preparation.peak_operations", lambda device: 1e11)
    for module in ("schedule", "setup", "preparation", "trainer", "validation", "collapse"):
        own = SimpleNamespace(monotonic=lambda: clock.now, perf_counter=lambda: clock.now)
        monkeypatch.setattr(f"toughen.training.{module}.time", own)
    return clock


@pytest.mark.parametrize("slowing", [0, 0.01])
def test_a_run_ends_on_time_with_its_schedule_complete(slowing, clock):
    updates = count()
    clock.step = lambda: 0.5 + slowing * next(updates)
    run = quick_train(epochs=None, minutes=1, method="fast", started=-10)  # ten seconds went on starting
    assert 57 <= clock.now + 10 <= 60
    falling = clock.rates[len(clock.rates) // 10 :]
    assert all(later < earlier for earlier, later in pairwise(falling))
    assert clock.rates[-1] < 0.001 * run.config.lr


def slowed(clock, function, seconds):
    def slow(*arguments):
        clock.now += seconds
        return function(*arguments)

    return slow


@pytest.mark.parametrize("seconds", [66, 80, 105, 112, 120])
def test_time_is_kept_for_the_guards_last_check(seconds, clock, monkeypatch):
    monkeypatch.setattr(CollapseGuard, "_examine", slowed(clock, CollapseGuard._examine, 5))
    quick_train(epochs=None, minutes=seconds / 60, method="fast")
    assert 0.95 * seconds <= clock.now <= seconds


@pytest.mark.parametrize("seconds", [20, 33, 37, 60])
def test_time_is_kept_for_the_last_validation(seconds, clock, monkeypatch):
    monkeypatch.setattr(
        Validator, "_evaluate", slowed(clock, Validator._evaluate, 5)
    )  # 64 images, at 14 passes to 5
    run = quick_train(data=blobs(1024), epochs=None, minutes=seconds / 60, method="fast", validation=1 / 16)
    assert seconds - 6 <= clock.now <= seconds
    assert "validation_robust" in run.history[-1]


def test_the_plan_is_for_the_time_that_decoding_leaves(clock, monkeypatch):
    monkeypatch.setattr("toughen.training.preparation.peak_operations", lambda device: 2e9)
    clock.step = lambda: 60
    whole, late = (
        toughen.train(data=blobs(80), minutes=5, device="cpu", progress=False, started=clock.now - spent).config
        for spent in (0, 298)
    )
    assert (whole.model, late.model) == ("compactfc-1-24-silu", "compactfc-1-16-silu")


def test_a_resumed_run_keeps_its_choices_and_the_time_used(clock, tmp_path, monkeypatch):
    def train():
        return toughen.train(data=blobs(), minutes=0.5, device="cpu", out=tmp_path, progress=False)

    monkeypatch.setattr("toughen.training.preparation.peak_operations", lambda device: 1e3)
    clock.stop = 12
    with pytest.raises(KeyboardInterrupt):
        train()
    stored = (tmp_path / "config.toml").read_text()
    clock.now = 1000.0
    monkeypatch.setattr("toughen.training.preparation.peak_operations", lambda device: 1e15)
    assert train().config.model == "compactfc-1-16-silu"
    assert 28.5 <= 12 + clock.now - 1000 <= 30
    assert (tmp_path / "config.toml").read_text() == stored
    ended = clock.now
    train()
    assert clock.now == ended


def test_a_budget_that_start_up_uses_up_is_named(clock):
    assert "more minutes" in quick_train(epochs=None, minutes=1, started=-70).warnings[0]


def test_a_stored_plan_never_runs_code(clock, tmp_path):
    marker = tmp_path / "ran"
    source = tmp_path / "net.py"
    source.write_text(f"from helpers import tiny_net\nopen({str(marker)!r}, 'w').close()")
    settings = {"data": blobs(), "minutes": 0.05, "out": tmp_path / "run", "device": "cpu", "progress": False}
    toughen.train(f"{source}:tiny_net", **settings)
    marker.unlink()
    with pytest.raises(ToughenError, match="another run"):
        toughen.train(**settings)
    assert not marker.exists()


def test_minutes_replace_a_recipes_epochs_but_not_the_users(clock):
    assert quick_train(recipe="mnist-quick", method="fat", epochs=None, minutes=0.05).config.epochs is None
    with pytest.raises(ToughenError, match="give one"):
        quick_train(minutes=1)
