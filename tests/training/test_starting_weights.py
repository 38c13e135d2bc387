"""A stored run is returned for a module that was drawn anew, but not for one that has learned something else."""

from functools import partial

import pytest
import torch
from helpers import blobs, quick_train, same_weights, tiny_net
from safetensors.torch import save_file
from torch import nn
from torch.nn.functional import cross_entropy

from toughen import ToughenError
from toughen.models import StartingWeights


def perceptron():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.ReLU(), nn.Linear(16, 3))


def pretrained(make, seed):
    """Train a few steps with torch alone."""
    model = make()
    torch.manual_seed(seed)
    for layer in model.modules():
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    x, y = blobs()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        optimizer.step()
    return model


def with_fresh_head(model, seed):
    torch.manual_seed(seed)
    model[-1].reset_parameters()
    return model


def train(model, out, **settings):
    return quick_train(model, out=out, epochs=1, method="natural", **settings)


@pytest.mark.parametrize("make", [tiny_net, perceptron])
def test_other_pretrained_weights_are_another_run(make, tmp_path):
    first = train(with_fresh_head(pretrained(make, 1), 10), tmp_path)
    again = train(with_fresh_head(pretrained(make, 1), 11), tmp_path)
    assert same_weights(first.model, again.model)
    for other in (with_fresh_head(pretrained(make, 2), 10), make()):
        with pytest.raises(ToughenError, match="other pretrained weights"):
            train(other, tmp_path)


def test_a_weight_file_that_has_changed_is_another_run(tmp_path):
    file = tmp_path / "weights.safetensors"
    save_file(perceptron().state_dict(), file)
    train(perceptron(), tmp_path / "run", weights=file)
    train(perceptron(), tmp_path / "run", weights=file)
    save_file(perceptron().state_dict(), file)
    with pytest.raises(ToughenError, match="other pretrained weights"):
        train(perceptron(), tmp_path / "run", weights=file)


@pytest.mark.parametrize(
    "initialise",
    [
        lambda weight: weight,
        nn.init.kaiming_normal_,
        nn.init.xavier_uniform_,
        nn.init.orthogonal_,
        nn.init.uniform_,
        partial(nn.init.uniform_, a=-0.08, b=0.08),
        partial(nn.init.trunc_normal_, std=0.05, a=-0.1, b=0.1),
    ],
)
def test_fresh_layers_do_not_count_as_learned(initialise):
    layers = nn.ModuleList([nn.Linear(192, 3), nn.Linear(192, 900), nn.Linear(3, 70), nn.Conv2d(16, 32, 3)])
    for layer in layers:
        initialise(layer.weight)
    assert StartingWeights.of_module(layers, holds_a_run=False).learned == []
