"""toughen's own networks, and the registry that names them."""

import math
from unittest.mock import patch

import pytest
import torch
from helpers import blobs
from torch import nn

import toughen
from toughen import ToughenError
from toughen.methods.addons.discriminator import Discriminator
from toughen.models import load_model
from toughen.models.architectures import (
    ARCHITECTURE_SUMMARIES,
    build_architecture,
    head_layer,
    is_architecture,
    require_architecture,
)
from toughen.models.architectures.base import Architecture
from toughen.models.architectures.registry import ARCHITECTURES, register

CIFAR = (3, 32, 32)


def count_parameters(module):
    return sum(parameter.numel() for parameter in module.parameters())


@pytest.mark.parametrize(
    ("name", "shape", "classes", "published"),
    [
        ("wrn-34-10", CIFAR, 10, 46_160_474),
        ("wrn-32-10", CIFAR, 10, 46_160_474),
        ("wrn-34-10", CIFAR, 100, 46_218_164),
        ("wrn-28-10", CIFAR, 10, 36_479_194),
        ("wrn-70-16", CIFAR, 10, 266_796_506),
        ("preactresnet18", CIFAR, 10, 11_172_170),
        ("preactresnet18", (3, 64, 64), 200, 11_269_640),
        ("resnet18", CIFAR, 10, 11_173_962),
        ("smallcnn", (1, 28, 28), 10, 312_202),
        ("smallcnn-cifar", CIFAR, 10, 1_639_282),
    ],
)
def test_parameter_counts(name, shape, classes, published):
    with torch.device("meta"):
        assert count_parameters(build_architecture(name, shape, classes)) == published


@pytest.mark.parametrize(("classes", "expected"), [(10, 1_772_436), (100, 1_795_656)])
def test_discriminator_has_fadas_size_on_wrn_34_10(classes, expected):
    assert count_parameters(Discriminator(torch.empty(1, 640, 8, 8), classes)) == expected


@pytest.mark.parametrize("name", ["wrn-10-2", "preactresnet18", "resnet18", "smallcnn", "smallcnn-cifar"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 19), (5, 16, 17), (3, 97, 64)])
def test_any_shape(name, shape):
    network = build_architecture(name, shape, 7).eval()
    assert network(torch.rand(2, *shape)).shape == (2, 7)
    assert network.get_submodule(head_layer(name, shape)).out_features == 7


@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 19), (5, 16, 17), (1, 28, 28), (3, 97, 64), (3, 40, 250)])
def test_the_fully_connected_layer_fits_the_last_map(shape):
    assert build_architecture("compactfc-1-4", shape, 7)(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize("method", ["pgd", "nfgsm"])
def test_a_batch_too_small_for_batch_norm_is_named(method):
    with pytest.raises(ToughenError, match="on a batch of 1"):
        toughen.train("compactfc-0-2", blobs(6), method=method, epochs=1, batch_size=1, progress=False)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("resnet-18", "resnet18"),
        ("smallcnn-silu", "did you mean smallcnn"),
        ("wrn-4-1", "wrn-10-1"),
        ("compact-1-0", "compact-0-1"),
        ("wrn-1000-1000", "limit"),
        ("compact-2001-1", "limit"),
    ],
)
def test_bad_names(name, message):
    with pytest.raises(ToughenError, match=message):
        build_architecture(name, CIFAR, 10)
    with pytest.raises(ToughenError, match=message):
        require_architecture(name)


def test_a_name_may_be_in_any_case_and_ask_for_silu():
    layer_types = {type(layer) for layer in build_architecture("WRN-10-1-SiLU", CIFAR, 10).modules()}
    assert nn.SiLU in layer_types
    assert nn.ReLU not in layer_types
    assert not is_architecture("timm:resnet18")


def mlp(shape, classes, width, activation):
    return {
        "flatten": nn.Flatten(),
        "hidden": nn.Linear(math.prod(shape), width),
        "activation": activation(),
        "logits": nn.Linear(width, classes, bias=False),
    }


def test_a_new_family_takes_one_registry_line(tmp_path):
    family = Architecture("mlp-W", "one hidden layer", mlp, takes_activation=True, examples=("mlp-100",))
    assert not is_architecture("mlp-24")
    with patch.dict(ARCHITECTURES), patch.dict(ARCHITECTURE_SUMMARIES):
        register(family)

        assert ARCHITECTURE_SUMMARIES["mlp-W"] == "one hidden layer"
        assert head_layer("mlp-24", CIFAR) == "logits"
        with pytest.raises(ToughenError, match="did you mean mlp-100"):
            require_architecture("mlp100")

        run = toughen.train(
            "mlp-24-silu", blobs(), method="fast", eps=0.01, epochs=10, out=tmp_path, progress=False
        )
        assert run.model.hidden.out_features == 24
        assert isinstance(run.model.activation, nn.SiLU)
        assert toughen.evaluate(tmp_path, blobs(), attacks="fgsm", progress=False).clean_accuracy > 0.9


def test_factory(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 5")
    (tmp_path / "net.py").write_text("import torch, sizes\ndef make(): return torch.nn.Linear(sizes.WIDTH, 2)")
    assert load_model(f"{tmp_path}/net.py:make").network.in_features == 5
    for name, message in [("net.py:mak", "make"), ("net.py", "Name the function"), ("no.py:make", "not exist")]:
        with pytest.raises(ToughenError, match=message):
            load_model(f"{tmp_path}/{name}")
