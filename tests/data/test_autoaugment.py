"""Batched augmentations, against torchvision's for single images."""

import pytest
import torch
from torchvision.transforms import AutoAugment, AutoAugmentPolicy, InterpolationMode, autoaugment, functional

from toughen.data import AugmentSettings, CropAndFlip
from toughen.data import autoaugment as policies

REFERENCE = AutoAugment(AutoAugmentPolicy.CIFAR10)


def source():
    return torch.Generator().manual_seed(0)


def test_the_policy_is_the_published_one():
    expected = [
        [[policies.OPERATIONS.index(name.lower()), round(10 * chance), level or 0] for name, chance, level in pair]
        for pair in REFERENCE.policies
    ]
    assert policies.policy_table(torch.device("cpu")).tolist() == expected


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 24, 37)])
@pytest.mark.parametrize("name", sorted({name for pair in REFERENCE.policies for name, _, _ in pair}))
def test_each_operation(name, shape):
    images = (20 + 200 * torch.rand(4, *shape) ** 2).byte()
    levels = [2, -7, 9, 5]
    chosen = torch.tensor([policies.OPERATIONS.index(name.lower())] * 3 + [-1])
    ours = policies.operate(images / 255, chosen, torch.tensor(levels) / 9)
    magnitudes, signed = REFERENCE._augmentation_space(10, shape[1:])[name]
    for image, level, mine in zip(images[:3], levels, ours, strict=False):
        size = float(magnitudes[abs(level)]) * (-1 if signed and level < 0 else 1) if magnitudes.dim() else 0.0
        theirs = autoaugment._apply_op(image, name, size, InterpolationMode.NEAREST, [128.0] * shape[0])
        assert ((255 * mine - theirs).abs() < 2).float().mean() > 0.99
    assert torch.equal(ours[3], images[3] / 255)


def test_hue():
    x = torch.rand(3, 3, 5, 5)
    turns = torch.tensor([-0.1, 0.0, 0.07])
    x[:, :, 0, 0] = 0.5
    expected = torch.stack(
        [functional.adjust_hue(image, float(turn)) for image, turn in zip(x, turns, strict=True)]
    )
    torch.testing.assert_close(policies.turn_hue(x, turns), expected)


@pytest.mark.parametrize("shape", [(3, 16, 12), (1, 2, 9), (5, 8, 8)])
@pytest.mark.parametrize("policy", [policies.auto_augment, policies.colour_jitter, policies.cutout])
def test_each_image_has_its_own_draw(policy, shape):
    x = torch.rand(1, *shape).repeat(60, 1, 1, 1)
    changed = policy(x, source())
    assert changed.shape == x.shape
    assert 0 <= changed.min() <= changed.max() <= 1
    assert len(changed.unique(dim=0)) > 10


def test_cutout_removes_a_quarter_unless_it_meets_the_edge():
    removed = (policies.cutout(torch.ones(500, 1, 32, 32), source()) == 0).sum((1, 2, 3))
    assert (removed.max(), removed.min() >= 64) == (256, True)


def test_writing_a_view_undoes_reading_it():
    view = CropAndFlip.draw(AugmentSettings(crop=2, flip=True), 9, source())
    canvases = torch.zeros(9, 2, 10, 11)
    images = 1 + torch.rand(9, 2, 6, 7)
    view.write(canvases, images)
    assert torch.equal(view.read(canvases), images)
    assert (canvases != 0).sum() == images.numel()
