"""Classes for image files, which are read exactly as in training."""

from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

import torch
from torch import nn

from toughen.data import ImageFormat, image_batches, image_files
from toughen.engine import Engine, EngineSettings
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar


@dataclass(frozen=True)
class Prediction:
    path: str
    class_name: str  # the label as text, if the classes have no names
    label: int
    confidence: float  # the class's softmax probability


def predict(
    module: nn.Module,
    device: torch.device,
    form: ImageFormat,
    class_names: Sequence[str] | None,
    paths: Sequence[str | PathLike[str]],
    progress: bool,
) -> list[Prediction]:
    if form.channels not in (1, 3):
        raise ToughenError(
            f"An image file cannot hold the model's {form.channels} channels; call the model itself."
        )
    files, engine = image_files(paths), None
    found: list[Prediction] = []
    with progress_bar("Predicting", len(files), progress) as advance:
        for batch in image_batches(files, form):
            x = batch.to(device)
            engine = engine or Engine(module, x, EngineSettings(fast=False))
            confidences, labels = engine.logits(x).softmax(1).max(1)
            for label, confidence in zip(labels.tolist(), confidences.tolist(), strict=True):
                name = class_names[label] if class_names else str(label)
                found.append(Prediction(files[len(found)], name, label, confidence))
            advance(len(x))
    return found
