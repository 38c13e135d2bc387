"""`toughen export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import toughen
from toughen.cli import options


def export(
    run: options.Run,
    out: Annotated[Path, Option(metavar="FILE", help="model.onnx, model.pt2 or model.safetensors.")],
    model: options.OwnModel = None,
    checkpoint: options.Checkpoint = "best",
) -> None:
    """Write the model for use without toughen: pixels in [0, 1] in, logits out, at any batch size."""
    difference = toughen.export(run, out, model=model, checkpoint=checkpoint)
    print(f"Wrote {out}. Its scores are within {difference:.1g} of the model's.")
