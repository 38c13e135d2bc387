"""The small convolutional networks of TRADES (for MNIST) and FAT (for CIFAR-10)."""

import math
from collections import OrderedDict
from collections.abc import Sequence

from torch import nn

from toughen.models.architectures.residual import Layers

_LARGEST_MAP = 8  # per side; pooling down to it keeps the first linear layer small on large images


def _flatten(width: int, sides: Sequence[int]) -> tuple[Layers, int]:
    kept = (min(sides[0], _LARGEST_MAP), min(sides[1], _LARGEST_MAP))
    layers: Layers = {} if list(kept) == list(sides) else {"pool": nn.AdaptiveAvgPool2d(kept)}
    return layers | {"flatten": nn.Flatten()}, width * math.prod(kept)


def smallcnn(shape: Sequence[int], classes: int) -> Layers:
    width, *sides = shape
    padded = min(sides) < 16  # unpadded convolutions would use up a smaller image
    features: Layers = {}
    for number, outputs in enumerate([32, 32, 64, 64], start=1):
        conv = nn.Conv2d(width, outputs, 3, padding=int(padded))
        nn.init.kaiming_normal_(conv.weight)
        assert conv.bias is not None
        nn.init.zeros_(conv.bias)
        features |= {f"conv{number}": conv, f"relu{number}": nn.ReLU(inplace=True)}
        width = outputs
        if number % 2 == 0:
            features[f"maxpool{number // 2}"] = nn.MaxPool2d(2, ceil_mode=padded)
            sides = [math.ceil(side / 2) if padded else (side - 4) // 2 for side in sides]
    flatten, inputs = _flatten(width, sides)
    last = nn.Linear(200, classes)
    nn.init.zeros_(last.weight)
    nn.init.zeros_(last.bias)
    classifier = OrderedDict(
        fc1=nn.Linear(inputs, 200),
        relu1=nn.ReLU(inplace=True),
        drop=nn.Dropout(0.5),
        fc2=nn.Linear(200, 200),
        relu2=nn.ReLU(inplace=True),
        fc3=last,
    )
    return {
        "feature_extractor": nn.Sequential(OrderedDict(features)),
        **flatten,
        "classifier": nn.Sequential(classifier),
    }


def smallcnn_cifar(shape: Sequence[int], classes: int) -> Layers:
    width, *sides = shape
    stages: Layers = {}
    for number, outputs in enumerate([64, 128, 196], start=1):
        stage = nn.Sequential()
        for inputs in (width, outputs):
            stage.append(nn.Conv2d(inputs, outputs, 3, padding=1))
            stage.append(nn.BatchNorm2d(outputs)).append(nn.ReLU(inplace=True))
        stages[f"stage{number}"] = stage.append(nn.MaxPool2d(2, ceil_mode=True))
        width, sides = outputs, [math.ceil(side / 2) for side in sides]
    flatten, inputs = _flatten(width, sides)
    return {
        **stages,
        **flatten,
        "fc1": nn.Linear(inputs, 256),
        "relu": nn.ReLU(inplace=True),
        "fc2": nn.Linear(256, classes),
    }
