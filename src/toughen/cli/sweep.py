"""`toughen sweep`."""

from typing import Annotated

from typer import Option

import toughen
from toughen.cli import options


def sweep(
    subject: options.Subject,
    threats: Annotated[
        str | None,
        Option(
            metavar="KIND:SIZE,...",
            help="The threats. By default, eight radii up to twice the model's own or the usual one.",
        ),
    ] = None,
    data: options.Data = None,
    attacks: options.Attacks = "cascade",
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
    seed: options.Seed = 0,
    device: options.Device = None,
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
    assignments: options.EngineAssignments = None,
    as_json: options.Json = False,
) -> None:
    """Measure a model under several threats.

    It prints one robust accuracy for each threat.

    \b
    toughen sweep runs/hardened --threats linf:2/255,4/255,patch:0.03,jpeg:30
    """
    from toughen.cli import output

    results = toughen.sweep(
        subject,
        data,
        threats=threats,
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
    output.print_sweep(results, as_json)
