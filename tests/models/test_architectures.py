import pytest
import torch

from toughen import ToughenError
from toughen.methods.addons.discriminator import Discriminator
from toughen.models import build, call_factory

CIFAR = (3, 32, 32)


def count(module):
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
        assert count(build(name, shape, classes)) == published


@pytest.mark.parametrize(("classes", "expected"), [(10, 1_772_436), (100, 1_795_656)])
def test_discriminator_has_fadas_size_on_wrn_34_10(classes, expected):
    assert count(Discriminator(torch.empty(1, 640, 8, 8), classes)) == expected


@pytest.mark.parametrize("name", ["wrn-10-2", "preactresnet18", "resnet18", "smallcnn", "smallcnn-cifar"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 7, 19), (5, 16, 17), (3, 97, 64)])
def test_any_shape(name, shape):
    assert build(name, shape, 7).eval()(torch.rand(2, *shape)).shape == (2, 7)


@pytest.mark.parametrize(
    ("name", "message"), [("resnet-18", "resnet18"), ("wrn-4-1", "wrn-10-1"), ("wrn-1000-1000", "limit")]
)
def test_bad_names(name, message):
    with pytest.raises(ToughenError, match=message):
        build(name, CIFAR, 10)


def test_factory(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 5")
    (tmp_path / "net.py").write_text("import torch, sizes\ndef make(): return torch.nn.Linear(sizes.WIDTH, 2)")
    assert call_factory(f"{tmp_path}/net.py:make").in_features == 5
    for name, message in [("net.py:mak", "make"), ("net.py", "Name the function"), ("no.py:make", "not exist")]:
        with pytest.raises(ToughenError, match=message):
            call_factory(f"{tmp_path}/{name}")
