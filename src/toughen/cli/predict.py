"""`toughen predict`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

import toughen
from toughen.cli import options


def predict(
    run: options.Run,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    device: options.Device = None,
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
    as_json: options.Json = False,
) -> None:
    """Name the class of each image, which is prepared exactly as in training."""
    from toughen.cli import output

    predictions = toughen.predict(run, images, model=model, checkpoint=checkpoint, device=device or "auto")
    output.print_predictions(predictions, as_json)
