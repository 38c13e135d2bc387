"""A radius never passes to another norm, whichever layers of settings the two come from."""

import pytest
from helpers import blobs, quick_train, tiny_net

import toughen
from toughen import Threat, ToughenError

QUICK = {"method": "natural", "epochs": 1, "progress": False}


@pytest.fixture(scope="module")
def l2_run(tmp_path_factory):
    return quick_train("smallcnn", threat=Threat("l2", 0.4), method="natural", out=tmp_path_factory.mktemp("l2"))


def test_a_recipe_that_changes_the_norm_of_its_base_needs_a_radius(tmp_path):
    recipe = tmp_path / "l2.toml"
    recipe.write_text('extends = "faat-cifar10"\nnorm = "l2"')
    with pytest.raises(ToughenError, match="was set for linf"):
        toughen.train("smallcnn", blobs(), recipe=recipe, **QUICK)
    assert toughen.train("smallcnn", blobs(), recipe=recipe, eps=0.3, **QUICK).threat == Threat("l2", 0.3)


def test_a_recipes_radius_does_not_take_the_norm_of_an_earlier_run(l2_run):
    start = {"recipe": "cifar10-quick", "weights": l2_run.path} | QUICK
    with pytest.raises(ToughenError, match="--norm"):
        toughen.train("smallcnn", blobs(), **start)
    assert toughen.train("smallcnn", blobs(), norm="linf", **start).threat == Threat("linf", 8 / 255)
    assert toughen.train("smallcnn", blobs(), eps=0.2, **start).threat == Threat("l2", 0.2)


def test_a_norm_cannot_take_the_radius_of_a_threat():
    with pytest.raises(ToughenError, match="was set for linf"):
        toughen.evaluate(tiny_net(), blobs(), threat=Threat("linf", 8 / 255), norm="l2")
    with pytest.raises(ToughenError, match="was set for linf"):
        quick_train(settings={"norm": "l2"})


@pytest.mark.parametrize(
    ("change", "expected"),
    [({}, Threat("l2", 0.4)), ({"eps": 0.1}, Threat("l2", 0.1)), ({"norm": "linf"}, Threat("linf", 8 / 255))],
)
def test_training_and_evaluation_change_a_runs_threat_alike(change, expected, l2_run):
    assert toughen.evaluate(l2_run, blobs(), attacks="fgsm", progress=False, **change).threat == expected
    assert toughen.train(l2_run, blobs(), **QUICK | change).threat == expected


def test_minutes_replace_the_epochs_of_a_recipes_base(tmp_path):
    recipe = tmp_path / "short.toml"
    recipe.write_text('extends = "faat-cifar10"\nminutes = 0.001')
    config = toughen.train("smallcnn", blobs(), recipe=recipe, method="natural", progress=False).config
    assert (config.epochs, config.minutes) == (None, 0.001)


def test_one_radius_cannot_serve_runs_of_two_norms_in_a_report(l2_run, tmp_path):
    linf_run = quick_train("smallcnn", method="natural", out=tmp_path / "linf")
    with pytest.raises(ToughenError, match="differ in norm"):
        toughen.report([l2_run, linf_run], tmp_path / "page.html", data=blobs(), eps="8/255")
