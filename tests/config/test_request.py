"""How the layers of settings are merged and checked."""

import pytest
from helpers import blobs, quick_train

from toughen import ToughenError
from toughen.config import make_request, recipe_names
from toughen.methods import Method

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
    config = make_request(name).config
    assert Method.build(config.method, config.parts, config.threat).adversary.attacks != ("natural" in name)


@pytest.mark.parametrize("name", recipe_names())
def test_a_recipe_with_the_learning_rate_of_sgd_says_so(name):
    chosen = make_request(name).chosen
    assert chosen["lr"] < 0.01 or chosen["optimizer.name"] == "sgd"
