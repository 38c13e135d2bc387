"""Training from end to end, and the folder that it leaves."""

import copy
import json
import tomllib

import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net, write_folder
from safetensors.torch import load_file

import toughen
from toughen import ToughenError
from toughen.training.validation import Validator


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_trains_a_copy_and_a_seed_fixes_the_result():
    model = tiny_net(dropout=0.3)
    before = copy.deepcopy(model)
    state = torch.get_rng_state()
    first = quick_train(model, method="fat+faat").model
    assert same_weights(model, before)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    with torch.inference_mode():
        assert same_weights(first, quick_train(model, method="fat+faat").model)
    assert not same_weights(first, quick_train(model, method="fat+faat", seed=1).model)
    assert not first.training


def test_adversarial_training_beats_natural_on_digits():
    settings = {"epochs": 5, "batch_size": 64, "eps": 0.15, "progress": False}
    natural, robust = (
        toughen.evaluate(toughen.train("compact-0-8", "digits", method=method, **settings), attacks="pgd-20")
        for method in ("natural", "faat")
    )
    assert min(natural.clean_accuracy, robust.clean_accuracy) > 0.9
    assert robust.robust_accuracy > natural.robust_accuracy + 0.15


def test_run_folder_and_its_config_as_a_recipe(tmp_path):
    write_folder(tmp_path / "data")
    run = quick_train("wrn-10-1", tmp_path / "data", method="fat+faat", validation=0.2, out=tmp_path / "a")
    config = tomllib.loads((tmp_path / "a/config.toml").read_text())
    assert (config["format"], config["method"], config["fat"]["step"]) == (1, "fat+ce+faat", 0.0125)
    lines = [json.loads(line) for line in (tmp_path / "a/metrics.jsonl").read_text().splitlines()]
    assert [line["epoch"] for line in lines] == [1, 2]
    assert all(line["seconds"] > 0 and 0 < line["backward_passes"] <= 10 for line in lines)
    assert same_weights(toughen.load(tmp_path / "a"), run.model)
    assert same_weights(toughen.train(recipe=tmp_path / "a/config.toml", progress=False).model, run.model)


def test_best_and_last_checkpoints(tmp_path, monkeypatch):
    figures = iter([0.2, 0.6, 0.4])
    seen = []

    def validate(validator, engine):
        assert len(validator.images) == 12
        seen.append(copy.deepcopy(engine.module))
        return {"validation_robust": next(figures)}

    monkeypatch.setattr(Validator, "figures", validate)
    run = quick_train(epochs=3, validation=0.25, average=0.9, out=tmp_path)
    assert run.best_epoch == 2
    assert same_weights(run.model, seen[1])
    assert same_weights(toughen.load(tmp_path, tiny_net()), seen[1])
    assert same_weights(toughen.load(tmp_path, tiny_net(), checkpoint="last"), seen[2])
    toughen.export(run, tmp_path / "exported.safetensors", checkpoint="last")
    exported = load_file(tmp_path / "exported.safetensors")
    assert all(torch.equal(exported[name], tensor) for name, tensor in seen[2].state_dict().items())


def test_a_finished_run_is_left_alone_and_another_is_refused(tmp_path):
    first = quick_train(out=tmp_path)
    before = contents(tmp_path)
    assert same_weights(quick_train(out=tmp_path).model, first.model)
    others = {
        "epochs is 2 there and 3 here": {"epochs": 3},
        "data differs": {"data": blobs(45)},
        "model differs": {"model": tiny_net(classes=4)},
    }
    for message, change in others.items():
        with pytest.raises(ToughenError, match=message):
            quick_train(out=tmp_path, **change)
    assert contents(tmp_path) == before


def test_other_files_are_never_overwritten(tmp_path):
    (tmp_path / "config.toml").write_text("mine")
    before = contents(tmp_path)
    for out in (tmp_path, tmp_path / "config.toml", tmp_path / "config.toml/below"):
        with pytest.raises(ToughenError, match="--out"):
            quick_train(out=out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("tensorboard", [False, True])
def test_a_nan_loss_is_named_and_the_folder_is_free_again(tensorboard, tmp_path):
    with pytest.raises(ToughenError, match=r"NaN .* learning rate"):
        quick_train(lr=1e30, tensorboard=tensorboard, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_stored_run_never_runs_code(tmp_path):
    marker = tmp_path / "ran"
    source = tmp_path / "net.py"
    source.write_text(f"from helpers import tiny_net\nopen({str(marker)!r}, 'w').close()")
    run = quick_train(f"{source}:tiny_net", out=tmp_path / "run")
    marker.unlink()
    with pytest.raises(ToughenError, match="--model"):
        toughen.load(tmp_path / "run")
    with pytest.raises(ToughenError, match="--model"):
        toughen.train(data=blobs(), recipe=tmp_path / "run/config.toml")
    assert not marker.exists()
    assert same_weights(toughen.load(tmp_path / "run", f"{source}:tiny_net"), run.model)
    with pytest.raises(ToughenError, match="does not fit"):
        toughen.load(tmp_path / "run", tiny_net(classes=5))


def test_newer_and_damaged_runs_are_named(tmp_path):
    quick_train("smallcnn", out=tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"<html>")
    with pytest.raises(ToughenError, match=r"model\.safetensors is damaged"):
        toughen.load(tmp_path)
    (tmp_path / "config.toml").write_text("format = 99")
    with pytest.raises(ToughenError, match="upgrade toughen"):
        toughen.load(tmp_path)
