"""An attack function as the adversary of training."""

from functools import partial

import pytest
import torch
from helpers import THREAT, blobs, quick_train, same_weights
from torch.nn.functional import cross_entropy

import toughen
from toughen import ToughenError

SOURCE = """
def shift(model, x, y, threat, share=1.0):
    return threat.project(x, x + share * threat.eps)
"""


def one_step(model, x, y, threat, repeats=1):
    for _ in range(repeats):
        (gradient,) = torch.autograd.grad(cross_entropy(model(x.requires_grad_()), y), x)
    return (x + threat.eps * gradient.sign()).clamp(0, 1)


def test_it_trains_as_the_built_in_adversary_of_the_same_formula():
    plain = {"engine": {"fast": False}}
    built_in = quick_train(method="pgd", pgd={"steps": 1, "step": THREAT.eps, "start": "clean"}, **plain)
    assert same_weights(quick_train(method=one_step, **plain).model, built_in.model)


def test_it_mixes_with_an_objective_and_its_passes_are_logged():
    run = quick_train(method=[partial(one_step, repeats=3), "trades"])
    assert run.config.method == "one_step+trades"
    assert [line["backward_passes"] for line in run.history] == [3, 3]


def test_what_it_does_to_the_model_and_the_batch_is_undone():
    def careless(model, x, y, threat):
        images = one_step(model, x, y, threat).detach()
        model.train().requires_grad_()(images).sum().backward()
        model[0].weight.data.zero_()
        x.data.zero_()
        y.zero_()
        return images

    careful = quick_train(method=[one_step, "alp"])
    assert same_weights(quick_train(method=[careless, "alp"]).model, careful.model)


def test_images_outside_the_threat_are_projected_with_one_warning(notices):
    inside = quick_train(method=lambda model, x, y, threat: threat.project(x, x + 1))
    assert not notices()
    outside = quick_train(method=lambda model, x, y, threat: x + 1)
    assert same_weights(inside.model, outside.model)
    assert outside.history[0]["outside_threat"] == 1
    assert sum("outside the threat" in line for line in notices()) == 1


def test_a_stored_run_notices_an_edit_and_never_runs_the_file(tmp_path):
    file = tmp_path / "mine.py"
    file.write_text(SOURCE)
    train = partial(quick_train, "compact-1-2", out=tmp_path / "run", epochs=1)
    first = train(method=f"{file}:shift+trades")
    assert same_weights(train(method=f"{file}:shift+trades").model, first.model)
    with pytest.raises(ToughenError, match="the code of its part shift differs"):
        train(method=f"{file}:shift:share=0.5+trades")
    file.write_text(SOURCE.replace("x + share", "x - share"))
    with pytest.raises(ToughenError, match="the code of its part shift differs"):
        train(method=f"{file}:shift+trades")

    file.write_text("raise AssertionError")
    assert toughen.evaluate(tmp_path / "run", blobs(), attacks="fgsm", progress=False).n > 0
