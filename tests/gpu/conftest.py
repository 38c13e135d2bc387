"""These tests run on a real GPU where there is one, and else on a simulated one."""

import signal

import pytest
import torch

from toughen.training.trainer import Trainer


@pytest.fixture(autouse=True)
def _deterministic_cudnn(monkeypatch):
    """Some of cuDNN's backward passes sum in a changing order, and an attack turns that into other signs."""
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)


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
