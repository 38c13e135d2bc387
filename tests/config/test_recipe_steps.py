"""A built-in recipe's attack step follows the radius and the adversary."""

import pytest
from helpers import blobs, tiny_net

import toughen
from toughen.config import make_request, recipe_names


def steps(recipe, **overrides):
    chosen = make_request(recipe, [overrides]).chosen
    return {key: value for key, value in chosen.items() if key.endswith(".step")}


@pytest.mark.parametrize(
    ("recipe", "overrides", "expected"),
    [
        ("faat-cifar10", {"eps": "4/255"}, {"pgd.step": 0.8 / 255}),
        ("faat-cifar10", {"norm": "l2", "eps": 0.5}, {"pgd.step": 0.1}),
        ("faat-cifar10", {"eps": "4/255", "pgd": {"step": 0.01}}, {"pgd.step": 0.01}),
        ("faat-cifar10", {"method": "fat+faat"}, {"fat.step": 1.6 / 255}),
        ("faat-mnist", {"method": "dat", "eps": 0.1}, {"dat.step": 0.02}),
        ("fat-cifar10-wide", {"eps": 0.031}, {"fat.step": 0.0035}),
        ("faat-cifar10", {"method": "fast"}, {}),
        ("faat-cifar10", {"method": "atta"}, {}),
        ("faat-cifar10", {"method": "free"}, {}),
        ("trades-mnist", {"method": "fat"}, {}),  # ten of its 40 small steps would not cross the radius
    ],
)
def test_the_step_is_a_share_of_the_radius(recipe, overrides, expected):
    assert steps(recipe, **overrides) == pytest.approx(expected)


def test_a_recipe_as_it_is_keeps_its_step():
    assert not any(make_request(name).adapted for name in recipe_names())
    assert steps("faat-cifar10", eps=8 / 255) == steps("faat-cifar10")


def test_a_study_can_find_the_run_that_had_the_recipes_own_step():
    halved = make_request("faat-mnist", [{"eps": 0.15}])
    assert halved.unadapted().chosen == make_request("faat-mnist", [{"eps": 0.15, "pgd.step": 0.06}]).chosen
    assert "fat.step" not in make_request("faat-mnist", [{"method": "fat"}]).unadapted().chosen


def test_a_users_file_scales_only_the_built_in_step(tmp_path):
    file = tmp_path / "recipe.toml"
    file.write_text('extends = "faat-mnist"\neps = 0.15\n')
    assert steps(file) == pytest.approx({"pgd.step": 0.03})
    file.write_text('extends = "faat-mnist"\npgd.step = 0.05\n')
    assert steps(file, eps=0.15) == {"pgd.step": 0.05}


def test_a_run_from_before_steps_were_adapted_keeps_its_own(tmp_path):
    settings = {"method": "pgd", "epochs": 1, "out": tmp_path, "progress": False}
    settings |= {"recipe": "faat-cifar10", "eps": "4/255", "validation": 0}
    toughen.train(tiny_net(), blobs(), pgd={"step": "1.6/255"}, **settings)
    (tmp_path / "identity.json").unlink()
    assert toughen.train(tiny_net(), blobs(), **settings).config.parts["pgd"]["step"] == 1.6 / 255
