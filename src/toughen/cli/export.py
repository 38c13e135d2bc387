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
            help="A .onnx, .pt2, .safetensors or .pth file, or a folder for transformers or timm.",
        ),
    ],
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
) -> None:
    """Write the model for use without toughen: for another runtime, or for the library that it came from."""
    difference = toughen.export(run, out, model=model, checkpoint=checkpoint)
    print(f"Wrote {out}. Its scores are within {difference:.1g} of the model's.")
