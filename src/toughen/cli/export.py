"""`toughen export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import toughen
from toughen.cli import options


def export(
    run: options.Run,
    out: Annotated[
        Path,
        Option(
            metavar="FILE|FOLDER",
            help="An .onnx, .pt2, .safetensors or .pth file, or a folder for transformers or timm.",
        ),
    ],
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
) -> None:
    """Write a trained model for use without toughen.

    The name of --out sets the format. The file is written only once it has given the model's own answers.

    \b
    toughen export runs/hardened --out model.onnx
    """
    difference = toughen.export(run, out, model=model, checkpoint=checkpoint)
    print(f"Wrote {out}. Its scores are within {difference:.1g} of the model's.")
