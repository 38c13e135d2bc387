"""The small convolutional networks of TRADES (for MNIST) and FAT (for CIFAR-10)."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from toughen.models.architectures.base import Architecture, Layers

_MAX_MAP_SIDE = 8  # pooling down to it keeps the first linear layer small on large images


def _flatten(channels: int, sides: list[int]) -> tuple[Layers, int]:
    """Return the layers that turn a map into a vector, and that vector's length."""
    pooled_sides = [min(side, _MAX_MAP_SIDE) for side in sides]
    layers: Layers = {}
    if pooled_sides != sides:
        height, width = pooled_sides
        layers["pool"] = nn.AdaptiveAvgPool2d((height, width))
    layers["flatten"] = nn.Flatten()
    return layers, channels * math.prod(pooled_sides)


def smallcnn(shape: Sequence[int], classes: int) -> Layers:
    """Return two pairs of convolutions and three linear layers."""
    channels, *sides = shape
    padded = min(sides) < 16  # unpadded convolutions would use up a smaller image
    features: Layers = {}
    for number, out_channels in enumerate([32, 32, 64, 64], start=1):
        conv = nn.Conv2d(channels, out_channels, 3, padding=1 if padded else 0)
        assert conv.bias is not None
        nn.init.kaiming_normal_(conv.weight)
        nn.init.zeros_(conv.bias)
        features[f"conv{number}"] = conv
        features[f"relu{number}"] = nn.ReLU(inplace=True)
        channels = out_channels
        if number % 2 == 0:
            features[f"maxpool{number // 2}"] = nn.MaxPool2d(2, ceil_mode=padded)
            if not padded:
                sides = [side - 4 for side in sides]
            sides = [math.ceil(side / 2) if padded else side // 2 for side in sides]

    flatten, in_features = _flatten(channels, sides)
    head = nn.Linear(200, classes)
    nn.init.zeros_(head.weight)
    nn.init.zeros_(head.bias)
    classifier = OrderedDict(
        fc1=nn.Linear(in_features, 200),
        relu1=nn.ReLU(inplace=True),
        drop=nn.Dropout(0.5),
        fc2=nn.Linear(200, 200),
        relu2=nn.ReLU(inplace=True),
        fc3=head,
    )
    return {
        "feature_extractor": nn.Sequential(OrderedDict(features)),
        **flatten,
        "classifier": nn.Sequential(classifier),
    }


def smallcnn_cifar(shape: Sequence[int], classes: int) -> Layers:
    """Return three pairs of convolutions with BatchNorm, and two linear layers."""
    channels, *sides = shape
    stages: Layers = {}
    for number, out_channels in enumerate([64, 128, 196], start=1):
        stages[f"stage{number}"] = nn.Sequential(
            nn.Conv2d(channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
            nn.BatchNorm2d(out_channels),
            nn.ReLU(inplace=True),
            nn.MaxPool2d(2, ceil_mode=True),
        )
        channels = out_channels
        sides = [math.ceil(side / 2) for side in sides]

    flatten, in_features = _flatten(channels, sides)
    return {
        **stages,
        **flatten,
        "fc1": nn.Linear(in_features, 256),
        "relu": nn.ReLU(inplace=True),
        "fc2": nn.Linear(256, classes),
    }


SMALL_CNN = Architecture("smallcnn", "the MNIST network of TRADES", smallcnn)
SMALL_CNN_CIFAR = Architecture("smallcnn-cifar", "the small CIFAR-10 network of FAT", smallcnn_cifar)
