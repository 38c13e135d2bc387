"""`toughen evaluate`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import toughen
from toughen.cli import options


def evaluate(
    subject: options.Subject,
    data: options.Data = None,
    attacks: options.Attacks = "cascade",
    norm: options.Norm = None,
    eps: options.Eps = None,
    limit: options.Limit = None,
    classes: options.Classes = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    image_folder: options.ImageFolder = None,
    image_size: options.ImageSize = None,
    crop_pct: options.CropPct = None,
    crop_mode: options.CropMode = None,
    interpolation: options.Interpolation = None,
    weights: options.Weights = None,
    mean: options.Mean = None,
    std: options.Std = None,
    sources: options.Sources = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write the adversarial images here, as PNG.")] = None,
    seed: int = 0,
    device: options.Device = None,
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
    assignments: options.Assignments = None,
    as_json: options.Json = False,
) -> None:
    """Measure clean and robust accuracy on the test split. A run brings its own data and threat."""
    from toughen.cli import output

    result = toughen.evaluate(
        subject,
        data,
        norm=norm,
        eps=eps,
        save=save,
        attacks=attacks,
        seed=seed,
        limit=limit,
        classes=classes,
        image_column=image_column,
        label_column=label_column,
        image_folder=image_folder,
        image_size=image_size,
        crop_pct=crop_pct,
        crop_mode=crop_mode,
        interpolation=interpolation,
        weights=weights,
        mean=options.parse_channels(mean),
        std=options.parse_channels(std),
        sources=sources,
        device=device,
        model=model,
        checkpoint=checkpoint,
        engine=options.parse_engine_settings(assignments),
        distributed=True,
    )
    output.print_result(result, as_json)
