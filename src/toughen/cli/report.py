"""`toughen report`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import toughen
from toughen.cli import options


def report(
    runs: Annotated[list[str], Argument(metavar="MODEL", help="Runs, and any models that evaluate takes.")],
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    data: options.Data = None,
    attacks: options.Attacks = "cascade",
    norm: options.Norm = None,
    eps: options.Eps = None,
    limit: options.Limit = None,
    minutes: Annotated[
        float | None,
        Option(metavar="N", help="Roughly the most time for each model: 10 by default, or inf for no limit."),
    ] = None,
    weights: options.Weights = None,
    classes: options.Classes = None,
    image_column: options.ImageColumn = None,
    label_column: options.LabelColumn = None,
    image_folder: options.ImageFolder = None,
    image_size: options.ImageSize = None,
    crop_pct: options.CropPct = None,
    crop_mode: options.CropMode = None,
    interpolation: options.Interpolation = None,
    mean: options.Mean = None,
    std: options.Std = None,
    seed: options.Seed = 0,
    device: options.Device = None,
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
    title: Annotated[str, Option(metavar="TEXT", help="The page's heading.")] = "Robustness report",
) -> None:
    """Write an HTML report on one model or several.

    The page has a plain verdict, attacked pictures, the weakest classes and what to do next. Given a production
    model and a hardened one, it shows before and after.

    \b
    toughen report hf:microsoft/resnet-50 runs/hardened --out report.html
    """
    page = toughen.report(
        runs,
        out,
        data=data,
        attacks=attacks,
        norm=norm,
        eps=eps,
        limit=limit,
        minutes=minutes,
        weights=weights,
        classes=classes,
        image_column=image_column,
        label_column=label_column,
        image_folder=image_folder,
        image_size=image_size,
        crop_pct=crop_pct,
        crop_mode=crop_mode,
        interpolation=interpolation,
        mean=options.parse_channels(mean),
        std=options.parse_channels(std),
        seed=seed,
        device=device,
        model=model,
        checkpoint=checkpoint,
        title=title,
    )
    print(f"Wrote {typer.format_filename(page)}.")
