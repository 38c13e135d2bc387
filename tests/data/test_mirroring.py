"""Only sets that are known to keep their classes in a mirror are mirrored by default."""

from dataclasses import replace

import pytest
import torch
from helpers import png, quick_train, read_split

from toughen.data import ImageStatistics, from_arrays


@pytest.mark.parametrize("names", [("west", "east"), ("bee", "dove")])
def test_mirror_images_stay_two_classes(tmp_path, capsys, names):
    west = torch.randint(100, (4, 3, 32, 32), dtype=torch.uint8)
    west[..., :8] += 150
    for name, images in zip(names, (west, west.flip(3)), strict=True):
        (tmp_path / name).mkdir()
        for number, image in enumerate(images):
            (tmp_path / name / f"{number}.png").write_bytes(png(image))
    run = quick_train("smallcnn", tmp_path, method="natural", epochs=1, progress=True)
    assert not run.config.augment.flip
    printed = capsys.readouterr()
    assert "not mirrored, as that can merge classes" in printed.out + printed.err


def test_cifar10_is_told_by_its_classes_and_its_pixels(real_data):
    cifar = read_split(real_data / "cifar10", "train", 20)
    assert ImageStatistics.of(cifar).has_mirrorable_classes

    other_classes = replace(cifar, class_names=tuple("abcdefghij"))
    other_pixels = from_arrays(cifar.images.flip(2), cifar.labels, cifar.class_names)
    assert not ImageStatistics.of(other_classes).has_mirrorable_classes
    assert not ImageStatistics.of(other_pixels).has_mirrorable_classes
