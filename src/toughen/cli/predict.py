"""`toughen predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import toughen
from toughen.cli import options


def predict(
    run: options.Subject,
    images: Annotated[list[Path], Argument(metavar="IMAGE", help="Image files, and folders to search for them.")],
    weights: options.Weights = None,
    classes: options.Classes = None,
    image_size: options.ImageSize = None,
    crop_pct: options.CropPct = None,
    crop_mode: options.CropMode = None,
    interpolation: options.Interpolation = None,
    mean: options.Mean = None,
    std: options.Std = None,
    device: options.Device = None,
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
    as_json: options.Json = False,
) -> None:
    """Classify image files.

    It prints each image's path, class and confidence. Images get the model's own preprocessing.

    \b
    toughen predict runs/hardened new-photos one.jpg
    """
    from toughen.cli import output

    predictions = toughen.predict(
        run,
        images,
        model=model,
        checkpoint=checkpoint,
        device=device or "auto",
        weights=weights,
        classes=classes,
        image_size=image_size,
        crop_pct=crop_pct,
        crop_mode=crop_mode,
        interpolation=interpolation,
        mean=options.parse_channels(mean),
        std=options.parse_channels(std),
    )
    output.print_predictions(predictions, as_json)
