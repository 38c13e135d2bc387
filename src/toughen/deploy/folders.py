"""Write a model as the folder that transformers or timm loads."""

import json
from pathlib import Path
from typing import Any

from toughen.data import ImageFormat
from toughen.deploy.formats import Scorer, Scores, split_normalisation
from toughen.models import (
    METADATA_FILE,
    LibraryNetwork,
    ModelCard,
    ModelInfo,
    library_of,
    load_model,
    stored_network,
)
from toughen.runs import RunFolder
from toughen.utils.errors import ToughenError


def require_replaceable(out: Path) -> None:
    """Refuse a place that holds anything but an earlier export."""
    if out.is_file() or (out.is_dir() and any(out.iterdir()) and not (out / METADATA_FILE).is_file()):
        raise ToughenError(f"{out} exists and is not an export of toughen; choose another --out.")


def write_folder(
    info: ModelInfo, scores: Scores, image_format: ImageFormat, metadata: dict[str, Any], folder: Path
) -> Scorer:
    """Write the model into an empty folder, and return what its library loads from there.

    Args:
        info: What is known of the run.
        scores: Holds a copy of the run's module, whose config is changed.
        image_format: What the run's images were brought to.
        metadata: It is written beside the library's files.
        folder: Where to write.
    """
    network, normalize = split_normalisation(scores.model)
    stored = None if info.path is None else stored_network(RunFolder(info.path))
    library = stored if isinstance(stored, LibraryNetwork) else library_of(network)
    if library is None:
        raise ToughenError(
            "Only a model of transformers or timm can be exported as a folder; end --out in .pth, .onnx or .pt2."
        )
    if image_format.bits > 8:
        raise ToughenError(f"{library.library} reads 8-bit images, but the run's are deeper; export it as a file.")

    # A library's normalisation has a value for each channel of the network, even if the images were grey.
    channels = max(image_format.channels, 1 if normalize is None else len(normalize.mean))
    mean = (
        (0.0,) * channels if normalize is None else _for_each_channel(normalize.mean.flatten().tolist(), channels)
    )
    std = (1.0,) * channels if normalize is None else _for_each_channel(normalize.std.flatten().tolist(), channels)
    input_format = ImageFormat(channels, image_format.height, image_format.width, resize=image_format.resize)
    card = ModelCard(input_format, mean, std, len(metadata["class_names"]), info.class_names)
    library.save_folder(network, card, folder)

    written = load_model(folder)
    if written.info.image_format is None or not _resize_alike(written.info.image_format, input_format):
        how = image_format.resize.describe(image_format.shape[1:])
        raise ToughenError(f"{library.library} cannot prepare images as the run does ({how}); export it as a file.")
    scorer = Scores(written.module(image_format.shape).eval(), scores.choice)
    (folder / METADATA_FILE).write_text(json.dumps(metadata, indent=2) + "\n", encoding="utf-8")
    return scorer


def _for_each_channel(values: list[float], channels: int) -> tuple[float, ...]:
    """Return the values as they were written before they became float32, such as 0.485."""
    return tuple(float(f"{value:.7g}") for value in values * (channels // len(values)))


def _resize_alike(first: ImageFormat, second: ImageFormat) -> bool:
    """Return whether both give the same images, apart from rounding."""
    size = first.shape[1:]
    return first.shape == second.shape and first.resize.describe(size) == second.resize.describe(size)
