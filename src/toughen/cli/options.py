"""The options that several commands share, and how their text becomes values."""

import tomllib
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from toughen.utils.errors import ToughenError

Run = Annotated[str, Argument(metavar="RUN", help="The --out folder of a train command.")]
Subject = Annotated[
    str,
    Argument(
        metavar="RUN|MODEL",
        help="A run, hf:OWNER/NAME, timm:NAME, torchvision:NAME, a saved model, .onnx, .pt2, or file.py:factory.",
    ),
]
Data = Annotated[
    str | None,
    Option(
        metavar="SOURCE", help="A folder for each class, a CSV, Parquet or .npz file, or a name such as cifar10."
    ),
]
Classes = Annotated[
    str | None, Option(metavar="A,B,C|FILE", help="The name of each of the model's outputs, in their order.")
]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="The column of a table that names the images.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="The column of a table that holds the labels.")]
ImageFolder = Annotated[str | None, Option(metavar="FOLDER", help="Where the images of a table are.")]
Norm = Annotated[str | None, Option(help="linf, l2, l1, or patch, rotation, blur, noise, jpeg or brightness.")]
Eps = Annotated[
    str | None,
    Option(metavar="RADIUS", help="In pixel units of [0, 1], such as 8/255, or the size of another threat."),
]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. By default a GPU, if there is one.")]
Limit = Annotated[int | None, Option(metavar="N", help="Take at most N images.")]
ImageSize = Annotated[int | None, Option(metavar="N", help="Resize the images to N x N.")]
CropPct = Annotated[
    float | None, Option(metavar="SHARE", help="What the center crop keeps of the resized image, such as 0.875.")
]
CropMode = Annotated[
    str | None, Option(help="Which side is fitted: center (shorter), squash (both) or border (longer).")
]
Interpolation = Annotated[str | None, Option(help="bilinear, bicubic, lanczos or nearest.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; `toughen list settings` names them.")
]
Attacks = Annotated[str, Option(help="Names from `toughen list`, or file.py:name, joined by commas.")]
Weights = Annotated[
    Path | None, Option(metavar="FILE[:KEY]", help="The weights of a MODEL. KEY chooses among several.")
]
Mean = Annotated[str | None, Option(help="The normalisation that a MODEL expects, such as 0.49,0.48,0.45.")]
Std = Annotated[str | None, Option(help="Like --mean.")]
Sources = Annotated[
    list[str] | None, Option("--source", metavar="RUN", help="Craft on this run or file.py:factory. May repeat.")
]
OwnModel = Annotated[str | None, Option(help="file.py:factory, for a run of your own module.")]
Checkpoint = Annotated[str, Option(help="best or last.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    """Return the settings of `--set KEY=VALUE`. Single values stay text, as each setting knows its own type."""
    settings: dict[str, Any] = {}
    for assignment in assignments or ():
        key, equals, text = assignment.partition("=")
        if not equals:
            raise ToughenError(f"--set {assignment} has no value; write it like --set faat.weight=0.003.")
        text = text.strip()
        try:
            settings[key.strip()] = tomllib.loads(f"value = {text}")["value"] if text.startswith("[") else text
        except tomllib.TOMLDecodeError:
            raise ToughenError(f"--set {assignment} is not a list; write it like [0.5, 0.75].") from None
    return settings


def parse_engine_settings(assignments: list[str] | None) -> dict[str, Any]:
    """Return the settings of `--set engine.KEY=VALUE`, without their prefix."""
    return {key.removeprefix("engine."): value for key, value in parse_assignments(assignments).items()}


def parse_channels(text: str | None) -> list[float] | None:
    """Return the numbers of `--mean` or `--std`."""
    from toughen.utils.settings import parse_numbers

    return None if text is None else parse_numbers(text)
