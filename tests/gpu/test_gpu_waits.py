"""A weight update must not make the host wait for the GPU, which would then stand idle."""

import warnings

import pytest
import torch
from helpers import THREATS, quick_train

from toughen import Callback
from toughen.training.trainer import Trainer

LINF, L2, L1 = THREATS
SHORTER = {"pgd": {"steps": 2}, "free": {"replays": 2}, "cat": {"levels": 2}}


def waits_of_each_update(monkeypatch, **settings):
    """Train, and return how often torch says that the host has waited in each update."""
    counts = []
    update = Trainer.update

    def counted(trainer, batch):
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                update(trainer, batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("called a synchronizing" in str(warning.message) for warning in caught))

    monkeypatch.setattr(Trainer, "update", counted)
    quick_train(epochs=2, average=0.9, augment={"crop": 1, "flip": True}, **settings)
    return counts


@pytest.mark.parametrize(
    ("method", "threat", "most"),
    [
        ("pgd+trades+faat", LINF, 0),
        ("atta+ikl+awp+ccg", L1, 0),
        ("free+lbgat+dial", L2, 0),
        ("cat+mart+afd", L2, 0),
        ("nfgsm+alp", L1, 0),
        ("nuat", LINF, 0),
        ("pgi+awp", L2, 0),
        ("fat", LINF, 10),
        ("dat", LINF, 10),
    ],
    ids=str,
)
def test_the_host_never_waits_in_an_update_except_to_size_a_batch(method, threat, most, gpu, monkeypatch):
    shorter = {name: table for name, table in SHORTER.items() if name in method.split("+")}
    counts = waits_of_each_update(monkeypatch, method=method, threat=threat, device=gpu, **shorter)
    assert max(counts[4:-1]) <= most  # the first updates record graphs, and the last one checks for NaN
    assert counts[-1] > 0


def test_a_callback_makes_the_host_wait_only_when_it_reads_a_value(gpu, monkeypatch):
    class Keeps(Callback):
        def on_update(self, training, metrics):
            kept.append(metrics)
            assert "loss" in metrics
            assert metrics["lr"] > 0
            if training.updates == 6:
                losses.append(metrics["loss"])

    kept, losses = [], []
    counts = waits_of_each_update(monkeypatch, method="fast", device=gpu, batch_size=12, callbacks=Keeps)
    assert counts[4:7] == [0, 1, 0]
    assert kept[5]["loss"] == losses[0] != kept[6]["loss"]  # later replays have not overwritten it
