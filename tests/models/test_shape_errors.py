"""Images that do not fit a model get one sentence, and a bug in the model keeps its traceback."""

import pytest
import timm
import torch
import torchvision
from helpers import blobs, tiny_net
from torch import nn

from toughen import ToughenError
from toughen.engine import Engine, EngineSettings, TrainingForward


class Faulty(nn.Module):
    """A network that first calls `fault` on its images, in train mode or in eval mode."""

    def __init__(self, fault, in_training):
        super().__init__()
        self.net = tiny_net()
        self.fault = fault
        self.in_training = in_training

    def forward(self, x):
        if self.training == self.in_training:
            self.fault(x)
        return self.net(x)


def run_in_both_modes(model):
    x, _ = blobs(8)
    engine = Engine(model, x, EngineSettings(fast=False))
    model.train()
    TrainingForward(engine, None)(x)


def misspelt_name(x):
    return shape  # noqa: F821


def misspelt_attribute(x):
    return x.sizes


def wrong_argument(x):
    return x.view("size")


def own_raise(x):
    raise ValueError("The input size must be 32, with 3 channels")


def own_assert(x):
    assert x.shape[2] == 32, "wrong image height"


def out_of_gpu_memory(x):
    raise torch.OutOfMemoryError("CUDA out of memory")


def mixed_dtypes(x):
    return x @ x.double()


def wrong_view(x):
    return x.view(len(x), 7)


@pytest.mark.parametrize("in_training", [False, True])
@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        (misspelt_name, NameError),
        (misspelt_attribute, AttributeError),
        (wrong_argument, TypeError),
        (own_raise, ValueError),
        (own_assert, AssertionError),
        (out_of_gpu_memory, torch.OutOfMemoryError),
        (mixed_dtypes, RuntimeError),
    ],
)
def test_a_bug_keeps_its_type_and_traceback(fault, kind, in_training):
    with pytest.raises(kind) as raised:
        run_in_both_modes(Faulty(fault, in_training))
    assert raised.type is kind
    assert fault.__name__ in [entry.name for entry in raised.traceback]


@pytest.mark.parametrize(("in_training", "words"), [(False, "on 3x8x8 images"), (True, "in train mode")])
def test_a_shape_error_names_the_line_of_the_users_code(in_training, words):
    with pytest.raises(ToughenError, match=words) as raised:
        run_in_both_modes(Faulty(wrong_view, in_training))
    assert f"{__file__}:{wrong_view.__code__.co_firstlineno + 1}" in str(raised.value)
    assert isinstance(raised.value.__cause__, RuntimeError)


MISFITS = {
    "channels": lambda: tiny_net(channels=1),
    "batch norm": lambda: nn.BatchNorm2d(1),
    "linear": lambda: nn.Sequential(nn.Flatten(), nn.Linear(10, 3)),
    "kernel": lambda: nn.Conv2d(3, 3, 9),
    "pooling": lambda: nn.MaxPool2d(16),
    "timm": lambda: timm.create_model("test_vit"),
    "torchvision": lambda: torchvision.models.VisionTransformer(16, 4, 1, 2, 8, 8),
}


@pytest.mark.parametrize("name", MISFITS)
def test_images_that_do_not_fit_get_one_sentence(name):
    with pytest.raises(ToughenError, match="fails on 3x8x8 images") as raised:
        run_in_both_modes(MISFITS[name]())
    assert ".py:" not in str(raised.value)


def test_a_batch_that_is_too_small_for_batch_norm_gets_one_sentence():
    model = nn.Sequential(tiny_net(), nn.BatchNorm1d(3))
    x, _ = blobs(8)
    forward = TrainingForward(Engine(model, x), None)
    with pytest.raises(ToughenError, match="train mode on a batch of 1"):
        forward(x[:1])
