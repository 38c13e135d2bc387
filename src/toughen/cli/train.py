"""`toughen train`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

import toughen
from toughen.cli import options


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")],
    data: options.Data = None,
    model: Annotated[
        str | None,
        Option(help="Such as wrn-34-10, timm:NAME, hf:OWNER/NAME, a saved model, file.py:factory, or a run."),
    ] = None,
    method: Annotated[
        str | None, Option(help="Parts joined by +, such as fat+trades+faat. Your own is file.py:Class.")
    ] = None,
    norm: options.Norm = None,
    eps: options.Eps = None,
    epochs: int | None = None,
    minutes: Annotated[
        float | None, Option(help="In place of epochs: end after this long, with a model and method to suit.")
    ] = None,
    batch_size: int | None = None,
    lr: Annotated[float | None, Option(help="The highest learning rate.")] = None,
    seed: int | None = None,
    device: options.Device = None,
    limit: options.Limit = None,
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
    weights: Annotated[Path | None, Option(metavar="RUN|FILE", help="Start from these weights.")] = None,
    extra: Annotated[str | None, Option(metavar="SOURCE", help="More images to mix into each batch.")] = None,
    recipe: Annotated[str | None, Option(help="A recipe's name, or a TOML file of settings.")] = None,
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help="The defaults to use: photos, handwriting, finetune, or two joined by +."),
    ] = None,
    callback: Annotated[
        list[str] | None, Option(metavar="FILE.py:CLASS", help="A callback that watches the run. It may repeat.")
    ] = None,
    assignments: options.Assignments = None,
) -> None:
    """Train a robust model. Whatever is left out comes from the recipe, or else from a preset."""
    started = time.monotonic()  # before torch is imported
    from toughen.cli import output

    run = toughen.train(
        model,
        data,
        method=method,
        norm=norm,
        eps=eps,
        epochs=epochs,
        minutes=minutes,
        batch_size=batch_size,
        lr=lr,
        seed=seed,
        device=device,
        limit=limit,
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
        weights=weights,
        extra=extra,
        recipe=recipe,
        preset=preset,
        out=out,
        settings=options.parse_assignments(assignments),
        callbacks=callback,
        started=started,
    )
    if run.not_stored is not None:
        raise toughen.ToughenError(f"{out} does not hold the finished run; see the warning above.")
    output.print_run(run, out)
