import copy
import json
import tomllib

import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net, write_folder
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import toughen
from toughen import ToughenError
from toughen.config.recipes import read_recipe
from toughen.config.schema import ScheduleSettings, merge, parse
from toughen.methods import Method
from toughen.training import fit, recipe_names
from toughen.training.optimizers import WeightAverage, rate_factor
from toughen.training.trainer import batch_sizes


def contents(folder):
    return {path.name: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.iterdir()}


def test_trains_a_copy_and_a_seed_fixes_the_result():
    model = tiny_net(dropout=0.3)
    before, state = copy.deepcopy(model), torch.get_rng_state()
    first = quick_train(model, method="fat+faat").model
    assert same_weights(model, before)
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(99)
    with torch.inference_mode():
        assert same_weights(first, quick_train(model, method="fat+faat").model)
    assert not same_weights(first, quick_train(model, method="fat+faat", seed=1).model)
    assert not first.training


def test_adversarial_training_beats_natural_on_digits():
    settings = {"epochs": 5, "batch_size": 64, "lr": 0.004, "eps": 0.15, "progress": False}
    natural, robust = (
        toughen.evaluate(toughen.train("smallcnn", "digits", method=method, **settings), attacks="pgd-20")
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
    figures, seen = iter([0.2, 0.6, 0.4]), []

    def validate(trainer, engine, held_out):
        assert (len(trainer.data), len(held_out)) == (36, 12)
        seen.append(copy.deepcopy(engine.module))
        return {"validation_robust": next(figures)}

    monkeypatch.setattr(fit, "_validate", validate)
    run = quick_train(epochs=3, validation=0.25, average=0.9, out=tmp_path)
    assert run.best_epoch == 2
    assert same_weights(run.model, seen[1])
    assert same_weights(toughen.load(tmp_path, tiny_net()), seen[1])
    assert same_weights(toughen.load(tmp_path, tiny_net(), checkpoint="last"), seen[2])
    toughen.export(run, tmp_path / "exported.safetensors", checkpoint="last")
    exported = load_file(tmp_path / "exported.safetensors")
    assert all(torch.equal(exported[name], it) for name, it in seen[2].state_dict().items())


def test_a_finished_run_is_left_alone_and_another_is_refused(tmp_path):
    first, before = quick_train(out=tmp_path), contents(tmp_path)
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


def test_a_nan_loss_is_named_and_the_folder_is_free_again(tmp_path):
    with pytest.raises(ToughenError, match=r"NaN .* learning rate"):
        quick_train(lr=1e30, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_stored_run_never_runs_code(tmp_path):
    marker, source = tmp_path / "ran", tmp_path / "net.py"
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


X, Y = blobs()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "faat", "faat": {"wieght": 1}}, "faat.weight"),
        ({"weight_decay": 0}, "optimizer.weight_decay"),
        ({"epoch": 1}, "epochs"),
        ({"faat": {"weight": 1}}, "no part faat"),
        ({"epochs": 0}, "epochs cannot be 0"),
        ({"lr": float("nan")}, "lr cannot be"),
        ({"optimizer": "adam"}, "adamw"),
        ({"pgd": {"step": 2}}, "2/255"),
        ({"device": "cuda:63"}, "absent"),
        ({"recipe": "mnist"}, "mnist-quick"),
        ({"data": (X, Y + 1)}, "label 3 is out of range"),
        ({"model": "smallcnn", "data": (X, Y * 10**6)}, "out of range"),
        ({"data": (X, Y * 0)}, "same label"),
        ({"threat": 0.03}, "Threat"),
        ({"method": "faat", "faat": {"layer": "33"}}, "Unknown layer"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(ToughenError, match=message):
        quick_train(**settings)


def test_settings_resolve_in_order():
    run = quick_train(recipe="mnist-quick", method="fat", epochs=5, settings={"epochs": 1})
    assert (run.config.epochs, run.config.lr, run.config.method, run.config.model) == (1, 0.002, "fat+ce", None)


@pytest.mark.parametrize("name", recipe_names())
def test_recipes_are_valid(name):
    config = parse(merge(read_recipe(name), {}))
    assert Method.build(config.method, config.parts, config.threat).adversary.attacks != ("natural" in name)


def test_schedules_match_torchs():
    references = {
        "cosine": lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100),
        "linear": lambda optimizer: torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 100),
        "step": lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [50, 75]),
    }
    for name, make in references.items():
        reference = make(optimizer := torch.optim.SGD(tiny_net().parameters(), 1.0))
        for update in range(100):
            ours = rate_factor(ScheduleSettings(name=name, warmup=0), update, 100)
            assert ours == pytest.approx(reference.get_last_lr()[0])
            optimizer.step()
            reference.step()


def test_weight_average_by_hand():
    model = torch.nn.BatchNorm1d(1)
    average = WeightAverage(model, 0.5)
    for update, value in [(0, 11.0), (100, 20.0)]:
        model.weight.data.fill_(value)
        model.running_var.fill_(value)
        average.update(update)
    assert average.model.weight.item() == average.model.running_var.item() == pytest.approx((0.1 + 9.9 + 20) / 2)


@given(st.integers(1, 2000), st.integers(1, 300))
def test_batches_cover_the_set_without_a_tiny_one(count, size):
    sizes = batch_sizes(count, size)
    assert sum(sizes) == count
    assert min(count, size // 2) <= min(sizes) <= max(sizes) <= max(size, 3)
