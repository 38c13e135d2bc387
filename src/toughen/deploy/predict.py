"""Classes for image files, which are read exactly as for an evaluation."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike

import torch
from torch import Tensor, nn

from toughen.data import ImageSet, Sizing, format_for, image_batches, image_files, names_of_outputs
from toughen.engine import Engine, EngineSettings, device_for
from toughen.evaluation import loading_warnings, on_device, run_warnings
from toughen.models import LoadedModel, ModelInfo
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar

log = logging.getLogger("toughen")


@dataclass(frozen=True)
class Prediction:
    """The model's answer for one image file.

    Attributes:
        path: The file.
        class_name: The class, or its number as text if the classes have no names.
        label: The number of the model's output.
        confidence: The class's softmax probability. It does not tell whether the image was attacked.
    """

    path: str
    class_name: str
    label: int
    confidence: float


def predict(
    loaded: LoadedModel,
    sizing: Sizing,
    paths: Sequence[str | PathLike[str]],
    device: torch.device,
    progress: bool,
    are_names_chosen: bool,
) -> list[Prediction]:
    """Return a prediction for each image file, and for each one under a folder."""
    files = image_files(paths)
    if not files:
        return []
    image_format = format_for(files, sizing)
    if image_format.channels not in (1, 3):
        raise ToughenError(
            f"An image file cannot hold the model's {image_format.channels} channels; call the model itself."
        )
    first = next(image_batches(files, image_format))
    loaded = loaded.as_variant_for(ImageSet(first, torch.zeros(len(first), dtype=torch.long)))
    info = loaded.info
    module = loaded.module(image_format.shape)
    device = device_for(module, image_format.shape, device, is_default=True)
    module = on_device(module, device)
    engine = None
    predictions: list[Prediction] = []
    with progress_bar("Predicting", len(files), progress) as advance:
        for batch in image_batches(files, image_format):
            x = batch.to(device)
            if engine is None:
                engine = _engine_for(module, x, info)
                names = names_of_outputs(info.class_names, engine.classes, are_names_chosen)
            confidences, labels = _chances(engine, x).max(1)
            for label, confidence in zip(labels.tolist(), confidences.tolist(), strict=True):
                name = names[label] if names else str(label)
                predictions.append(Prediction(files[len(predictions)], name, label, confidence))
            advance(len(x))
    for warning in run_warnings(info) + loading_warnings(info):
        log.warning("Warning: %s", warning)
    return predictions


def _engine_for(module: nn.Module, x: Tensor, info: ModelInfo) -> Engine:
    classes = len(info.class_names) if info.class_names else info.classes
    engine = Engine(module, x, EngineSettings(fast=False), expected_classes=classes)
    if not info.config:  # a run was trained on the output that is taken
        engine.reader.choice.require_no_rivals()
    return engine


def _chances(engine: Engine, x: Tensor) -> Tensor:
    """Return the probability of each class."""
    if engine.reader.probabilities:
        return engine.scores(x)
    logits = engine.logits(x) if engine.reader.reads_early else engine.scores(x).float()
    return logits.softmax(1)
