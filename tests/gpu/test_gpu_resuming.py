"""Runs and evaluations that are stopped on one device, and go on there or on another."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
from helpers import blobs, quick_train, same_weights, tiny_net

import toughen
from toughen.evaluation import BlockAttacker
from toughen.training.trainer import Trainer

# Between them they have every part and optimiser that has a state to store.
STATEFUL = [
    {"method": "atta+ikl+faat", "optimizer": "muon", "average": 0.9, "validation": 0.25},
    {"method": "free+lbgat+dial", "optimizer": "adamw", "free": {"replays": 2}},
    {"method": "cat+afd", "optimizer": "sgd", "cat": {"levels": 2}},
]


def by_method(settings):
    return settings["method"]


@pytest.mark.parametrize("settings", STATEFUL, ids=by_method)
def test_a_resumed_run_ends_where_an_unbroken_one_does(settings, gpu, interrupt, tmp_path):
    def train(out):
        return quick_train(tiny_net(dropout=0.2), device=gpu, out=out, **settings)

    interrupt(partial(train, tmp_path), after=4)
    assert same_weights(train(tmp_path).model, train(None).model)


@pytest.mark.parametrize("settings", STATEFUL, ids=by_method)
def test_a_run_moves_to_the_cpu_and_back(settings, gpu, interrupt, tmp_path):
    train = partial(quick_train, epochs=3, out=tmp_path, **settings)
    interrupt(partial(train, device=gpu), after=1)
    interrupt(partial(train, device="cpu"), after=4)
    run = train(device=gpu)
    assert next(run.model.parameters()).device == gpu
    assert same_weights(toughen.load(tmp_path, tiny_net()), run.model.cpu())


def test_a_run_with_a_time_budget_is_planned_resumed_and_ended_on_time(gpu, interrupt, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    update = Trainer.update

    def update_in_a_second(trainer, batch):
        update(trainer, batch)
        clock.now += 1

    monkeypatch.setattr(Trainer, "update", update_in_a_second)
    for module in ("schedule", "setup", "preparation", "trainer", "validation", "collapse"):
        monkeypatch.setattr(f"toughen.training.{module}.time", clock)
    monkeypatch.setattr("toughen.engine.throughput._CHANNELS", 2)  # the device is timed on a smaller convolution
    monkeypatch.setattr("toughen.engine.throughput._SIDE", 2)
    train = partial(toughen.train, data=blobs(), minutes=0.1, device=gpu, out=tmp_path, progress=False)
    interrupt(train, after=2)
    run = train()
    assert 4 <= clock.now <= 6
    assert run.config.model.startswith("compact")
    assert next(run.model.parameters()).device == gpu


def test_an_evaluation_resumes(trained, gpu, monkeypatch):
    model = copy.deepcopy(trained).to(gpu)
    evaluate = partial(toughen.evaluate, model, blobs(), attacks="pgd-5,mi-5", eps=0.02, progress=False)
    searches = []
    search = BlockAttacker.run

    def stop_at_the_second(*args, **kwargs):
        searches.append(args[1].name)
        if len(searches) == 2:
            raise KeyboardInterrupt
        return search(*args, **kwargs)

    monkeypatch.setattr(BlockAttacker, "run", stop_at_the_second)
    with pytest.raises(KeyboardInterrupt):
        evaluate()
    resumed = evaluate()
    assert searches == ["pgd-5", "mi-5", "mi-5"]
    assert resumed.broken_by == evaluate().broken_by
