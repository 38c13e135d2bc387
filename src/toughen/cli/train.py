"""`toughen train`."""

import time
from pathlib import Path
from typing import Annotated

from typer import Option

import toughen
from toughen.cli import options


def train(
    out: Annotated[Path, Option(metavar="RUN", help="The folder to store the run in.")],
    data: options.Data = None,
    model: Annotated[
        str | None,
        Option(
            metavar="NAME",
            help="A network such as wrn-34-10, timm:NAME, torchvision:NAME, hf:OWNER/NAME, a save_pretrained "
            "folder, an earlier run, or file.py:factory.",
        ),
    ] = None,
    method: Annotated[
        str | None,
        Option(
            metavar="PARTS",
            help="Parts from `toughen list methods`, joined by +, such as trades+awp. One of your own is "
            "file.py:Class. By default toughen chooses one to suit the job.",
        ),
    ] = None,
    norm: Annotated[
        str | None, Option(metavar="NAME", help="The kind of threat: linf, l2, l1, patch or rotation.")
    ] = None,
    eps: options.Eps = None,
    epochs: Annotated[int | None, Option(metavar="N", help="The passes over the training images.")] = None,
    minutes: Annotated[
        float | None,
        Option(metavar="N", help="In place of --epochs: end after this long, with a network to suit."),
    ] = None,
    batch_size: Annotated[
        int | None, Option(metavar="N", help="The images in one update, over all processes.")
    ] = None,
    lr: Annotated[float | None, Option(metavar="RATE", help="The highest learning rate.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Fixes every random draw. By default 0.")] = None,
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
    recipe: Annotated[
        str | None,
        Option(metavar="NAME|FILE", help="A name from `toughen list recipes`, or a TOML file of settings."),
    ] = None,
    preset: Annotated[
        str | None,
        Option(metavar="NAME", help="The defaults to use: photos, handwriting, finetune, or two joined by +."),
    ] = None,
    callback: Annotated[
        list[str] | None, Option(metavar="FILE.py:CLASS", help="A callback that watches the run. It may repeat.")
    ] = None,
    assignments: options.Assignments = None,
) -> None:
    """Train or fine-tune a model that resists attacks.

    toughen chooses whatever you leave out, and prints its choices. If the run is interrupted, the same command
    resumes it.

    \b
    toughen train --data cifar10 --minutes 10 --out runs/ten
    toughen train --data photos --model timm:resnet18 --eps 2/255 --out runs/a
    """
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
    output.print_run(run, out, model)
