"""Runs that are stopped, damaged, or short of disk or memory."""

import errno
import json
import random
import runpy
import shutil
import signal
from pathlib import Path

import kills
import pytest
import torch
from helpers import THREAT, blobs, quick_train, same_weights, tiny_net
from torch import nn

import toughen
from toughen import ToughenError
from toughen.methods import Addon
from toughen.training.trainer import Trainer

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture
def updates(monkeypatch):
    """The numbers of the updates that have run. `updates.signal` comes during those in `updates.stops`."""

    class Updates(list):
        stops = ()
        signal = signal.SIGINT

    done = Updates()
    update = Trainer.update

    def watched(trainer, batch):
        update(trainer, batch)
        done.append(trainer.schedule.updates_done)
        if trainer.schedule.updates_done in done.stops:
            signal.raise_signal(done.signal)

    monkeypatch.setattr(Trainer, "update", watched)
    return done


def stopped_run(updates, out, *stops, **settings):
    updates.stops = stops
    for _ in stops:
        with pytest.raises(KeyboardInterrupt):
            quick_train(out=out, **settings)
    updates.stops = ()


def test_ctrl_c_loses_no_update(updates, tmp_path):
    settings = {"method": "atta+trades+faat+awp", "epochs": 3, "batch_size": 12, "validation": 0.25, "average": 0.9}
    stopped_run(updates, tmp_path, 1, 3, 5, 9, **settings)
    resumed = quick_train(out=tmp_path, **settings)
    assert updates == list(range(1, 10))
    unbroken = quick_train(**settings)
    assert same_weights(resumed.model, unbroken.model)
    assert [line | {"seconds": 0} for line in resumed.history] == [
        line | {"seconds": 0} for line in unbroken.history
    ]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_the_callers_own_handler_gets_the_signal_once_the_run_is_stored(updates, tmp_path):
    seen = []
    updates.stops = [2]
    updates.signal = signal.SIGTERM
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append((tmp_path / "resume.pt").exists()))
    try:
        with pytest.raises(SystemExit, match="143"):
            quick_train(out=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == [True]


def test_a_run_resumes_with_its_own_threads_and_split(updates, tmp_path):
    stopped_run(updates, tmp_path, 2, engine={"split": 2})
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        resumed = quick_train(out=tmp_path)
    finally:
        torch.set_num_threads(threads)
    metadata = json.loads((tmp_path / "run.json").read_text())
    assert (metadata["threads"], metadata["split"]) == (threads, 2)
    assert same_weights(resumed.model, quick_train(engine={"split": 2}).model)


def test_a_run_resumes_on_another_device(updates, tmp_path, device):
    stopped_run(updates, tmp_path, 2, device=device, method="free+faat", optimizer="muon")
    assert len(quick_train(out=tmp_path, method="free+faat", optimizer="muon").history) == 2


@pytest.mark.slow
def test_real_kills(tmp_path):
    assert kills.survives(kills.MIXES[0], 3, 3, tmp_path, random.Random(0)).total() >= 1


@pytest.mark.parametrize("damage", ["cut", "flipped", "gone"])
def test_a_damaged_checkpoint_costs_only_the_work_since_the_one_before(damage, updates, tmp_path):
    stopped_run(updates, tmp_path, 1, 2)
    latest = tmp_path / "resume.pt"
    content = bytearray(latest.read_bytes())
    weight = torch.load(latest)["model"]["3.weight"].numpy().tobytes()
    content[content.index(weight) + 3] ^= 1
    if damage == "gone":
        latest.unlink()
    else:
        latest.write_bytes(content[:999] if damage == "cut" else content)
    resumed = quick_train(out=tmp_path)
    assert updates == [1, 2, 2, 3, 4, 5, 6]
    assert same_weights(resumed.model, quick_train().model)


def test_without_a_whole_checkpoint_nothing_is_overwritten(updates, tmp_path):
    stopped_run(updates, tmp_path, 1)
    (tmp_path / "resume.pt").write_bytes(b"")
    with pytest.raises(ToughenError, match="no earlier checkpoint is whole"):
        quick_train(out=tmp_path)


def test_a_full_disk_loses_no_checkpoint(updates, tmp_path, monkeypatch, notices):
    stopped_run(updates, tmp_path, 2)

    def full(descriptor):
        if updates[-1] > 2:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("os.fsync", full)
        assert "No space left" in quick_train(out=tmp_path).warnings[0]
    assert "last checkpoint stands" in notices()[0]
    resumed = quick_train(out=tmp_path)
    assert updates == [1, 2, 3, 4, 5, 6, 3, 4, 5, 6]
    assert same_weights(resumed.model, quick_train().model)


@pytest.mark.parametrize("folder", sorted(STORED.glob("format-*")), ids=lambda path: path.name)
def test_stored_runs_open_and_resume(folder, updates, tmp_path):
    made = runpy.run_path(str(STORED / "make.py"))
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    finished = made["train"](tmp_path / "finished")
    assert not updates
    assert same_weights(finished.model, toughen.load(tmp_path / "finished"))
    resumed = made["train"](tmp_path / "unfinished")
    assert updates == [5, 6, 7, 8, 9]
    assert resumed.history[-1]["loss"] == pytest.approx(finished.history[-1]["loss"], rel=0.05)
    assert toughen.evaluate(tmp_path / "unfinished", made["DATA"], attacks="fgsm", progress=False).n == 24


def test_a_setting_that_is_newer_than_the_run_counts_as_its_default(tmp_path):
    quick_train(out=tmp_path)
    config = tmp_path / "config.toml"
    config.write_text(config.read_text().replace("smoothing = 0.0\n", ""))
    assert quick_train(out=tmp_path).best_epoch == 2
    with pytest.raises(ToughenError, match=r"ce.smoothing is 0.0 there and 0.1 here"):
        quick_train(out=tmp_path, ce={"smoothing": 0.1})


def test_tensorboard_has_each_epoch_once(updates, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    stopped_run(updates, tmp_path, 4, tensorboard=True, epochs=3)
    run = quick_train(out=tmp_path, tensorboard=True, epochs=3)
    logged = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in logged] == [1, 2, 3]
    assert [event.value for event in logged] == pytest.approx([line["loss"] for line in run.history])


class Small(nn.Module):
    """As on a device that holds this many images."""

    def __init__(self, room):
        super().__init__()
        self.room = room

    def forward(self, x):
        if len(x) > self.room:
            raise torch.OutOfMemoryError("out of memory")
        return x


def without_norms():
    return nn.Sequential(*(layer for layer in tiny_net() if not isinstance(layer, nn.BatchNorm2d))).double()


@pytest.mark.parametrize("method", ["trades+faat+awp", "free+alp+dial", "nfgsm+lbgat"])
def test_a_batch_that_does_not_fit_is_split_to_the_same_weights(method, notices):
    whole, split = (quick_train(nn.Sequential(Small(room), without_norms()), method=method) for room in (99, 5))
    assert "pieces" in notices()[-1]
    torch.testing.assert_close(whole.model.state_dict(), split.model.state_dict(), atol=1e-9, rtol=0)


def test_a_split_batch_moves_the_statistics_once_for_each_piece(device):
    run = quick_train(engine={"split": 2}, device=device)
    assert device.type == "cuda" or run.model[1].num_batches_tracked == 2 * 6
    assert run.history[-1]["loss"] == pytest.approx(quick_train(device=device).history[-1]["loss"], rel=0.15)


def test_an_evaluation_finds_a_batch_that_fits():
    results = [
        toughen.evaluate(nn.Sequential(Small(room), without_norms()), blobs(), threat=THREAT, progress=False)
        for room in (999, 5)
    ]
    assert results[0].broken_by == results[1].broken_by


def test_an_update_that_ran_out_of_memory_counts_once():
    prepared = []
    failures = [torch.OutOfMemoryError("out of memory")]

    class Hungry(Addon):
        def prepare(self, step):
            prepared.append(step.batch.progress)
            step.batch.log("progress", step.batch.progress)

        def loss(self, step):
            loss = 0 * step.adversarial.logits.sum()
            if failures:
                raise failures.pop()
            return loss

    run = quick_train(method=["fast", Hungry], epochs=1)
    assert prepared == [0, 1 / 3, 2 / 3]
    assert run.history[0]["progress"] == pytest.approx(1 / 3)
    assert run.model[1].num_batches_tracked == 3 * 2  # three updates of two pieces
