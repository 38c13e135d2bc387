"""These tests run on a real GPU where there is one, and else on a simulated one."""

import signal

import pytest
import torch
from helpers import quick_train, shorten_everyday

from toughen.analysis import ANALYSES
from toughen.attacks import ATTACKS
from toughen.attacks.cascade.scheduler import Scheduler
from toughen.training.trainer import Trainer


@pytest.fixture(autouse=True)
def _deterministic_cudnn(monkeypatch):
    """Some of cuDNN's backward passes sum in a changing order, and an attack turns that into other signs."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


@pytest.fixture(autouse=True)
def _short_validation(monkeypatch):
    monkeypatch.setattr("toughen.training.validation._ATTACK_STEPS", 2)


@pytest.fixture
def interrupt(monkeypatch):
    """Return a function that calls `train`, and presses Ctrl-C after this many updates."""

    def interrupted(train, after):
        update = Trainer.update

        def update_then_signal(trainer, batch):
            update(trainer, batch)
            if trainer.schedule.updates_done == after:
                signal.raise_signal(signal.SIGINT)

        with monkeypatch.context() as patch:
            patch.setattr(Trainer, "update", update_then_signal)
            with pytest.raises(KeyboardInterrupt):
                train()

    return interrupted


@pytest.fixture(scope="session")
def trained():
    """A model on the CPU that is right on most images, and robust on some."""
    return quick_train(method="natural", epochs=10, lr=0.05).model


@pytest.fixture
def few_steps(monkeypatch):
    """Run every stage of the thorough attacks, but each for only a few steps."""
    run_round = Scheduler.run_round

    def run_short_round(scheduler, plan, *args):
        return run_round(scheduler, plan._replace(steps=min(plan.steps, 4)), *args)

    monkeypatch.setattr(Scheduler, "run_round", run_short_round)
    monkeypatch.setattr("toughen.attacks.cascade.attack._REFINING_STEPS", 2)
    monkeypatch.setattr("toughen.attacks.cascade.gradient_masking.SQUARE_ROUNDS", [range(3)] * 4)
    monkeypatch.setattr("toughen.attacks.cascade.attack._REFINING_QUERIES", range(5))
    monkeypatch.setattr("toughen.attacks.autoattack.SQUARE_QUERIES", 5)
    for name in ("apgd-ce", "apgd-t", "fab-t"):
        monkeypatch.setitem(ATTACKS[name].run.__kwdefaults__, "steps", 5)


@pytest.fixture
def short_analyses(monkeypatch):
    """Attack for a report's figures with two steps."""
    monkeypatch.setattr("toughen.analysis.model_under_test._STEPS", 2)
    monkeypatch.setattr(ANALYSES["radius"].compute, "__defaults__", ("apgd-ce-2", 6))
    monkeypatch.setattr("toughen.analysis.photo._THOROUGH_ATTACK", "apgd-ce-2")
    shorten_everyday(monkeypatch)
