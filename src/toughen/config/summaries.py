"""The facts about the data, the model and the machine that defaults depend on. They are plain values."""

import math
from dataclasses import dataclass
from statistics import median

import torch
from torch import nn

from toughen.data import ImageStatistics, Splits, class_sizes, is_uneven
from toughen.utils.modules import BATCH_NORMS


@dataclass(frozen=True)
class DataSummary:
    """The training data."""

    statistics: ImageStatistics
    classes: int
    training_images: int
    validation_images: int = 0  # in a split of the data's own
    extra_images: int = 0
    image_size: int | None = None  # if the images were resized
    class_sizes: tuple[int, ...] = ()  # of the classes that have training images

    @classmethod
    def of(cls, splits: Splits) -> DataSummary:
        """Summarise opened data."""
        return cls(
            statistics=ImageStatistics.of(splits.train, splits.mirrorable),
            classes=splits.train.classes,
            training_images=len(splits.train),
            validation_images=len(splits.validation or ()),
            extra_images=len(splits.extra or ()),
            image_size=splits.image_size,
            class_sizes=tuple(class_sizes(splits.train.labels).values()),
        )

    @property
    def is_uneven(self) -> bool:
        """Whether the classes' sizes are far apart."""
        return bool(self.class_sizes) and is_uneven(self.class_sizes)


@dataclass(frozen=True)
class ModelSummary:
    """The model as training starts."""

    has_batch_norm: bool
    learned_from: str | None = None  # why it counts as trained already, if it does
    typical_weight: float = 0.0  # the median root mean square of its weight matrices
    forward_operations: float = 0.0  # for one image; only a time budget needs them
    parameters: int = 0
    layers: int = 0  # that have a weight matrix

    @classmethod
    def of(cls, module: nn.Module, learned_from: str | None, forward_operations: float = 0.0) -> ModelSummary:
        """Summarise a module. If `learned_from` is not known, the module's normalisation layers decide."""
        if learned_from is None and _has_trained_normalisation(module):
            learned_from = "the module's normalisation layers have been trained"
        matrices = [parameter.detach() for parameter in module.parameters() if parameter.dim() > 1]
        sizes = [float(torch.linalg.vector_norm(matrix)) / math.sqrt(matrix.numel() or 1) for matrix in matrices]
        return cls(
            has_batch_norm=any(isinstance(layer, BATCH_NORMS) for layer in module.modules()),
            learned_from=learned_from,
            typical_weight=median(sizes or [0.0]),
            forward_operations=forward_operations,
            parameters=count_parameters(module),
            layers=len(matrices),
        )


@dataclass(frozen=True)
class ComputeBudget:
    """What the machine can do within a run's `minutes`."""

    peak_operations: float
    device_type: str


def count_parameters(module: nn.Module) -> int:
    """Return the number of values that training changes."""
    return sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad)


def _has_trained_normalisation(module: nn.Module) -> bool:
    """Return whether any such layer has unequal biases. They start equal, and only training moves them."""
    for layer in module.modules():
        if isinstance(layer, (*BATCH_NORMS, nn.LayerNorm, nn.GroupNorm)) and layer.bias is not None:
            bias = layer.bias.detach()
            if bias.min() < bias.max():
                return True
    return False
