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
        metavar="MODEL",
        help="The folder of a run, hf:OWNER/NAME, timm:NAME, torchvision:NAME, a save_pretrained folder, "
        "an .onnx or .pt2 file, or file.py:factory for a function that returns your module.",
    ),
]
Data = Annotated[
    str | None,
    Option(
        metavar="SOURCE",
        help="The images: a folder with a subfolder for each class, a CSV, Parquet or NumPy file, hf:OWNER/NAME, "
        "or a name such as cifar10.",
    ),
]
Classes = Annotated[
    str | None, Option(metavar="A,B,C|FILE", help="The class name of each of the model's outputs, in their order.")
]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="If --data is a table: its column of images.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="If --data is a table: its column of labels.")]
ImageFolder = Annotated[
    str | None, Option(metavar="FOLDER", help="If --data is a table: the folder that holds its images.")
]
Norm = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="The kind of threat: the norms linf, l2 and l1, or patch, rotation, blur, noise, jpeg or brightness.",
    ),
]
Eps = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="The size of the threat (epsilon). For a norm it is the radius, with pixels in [0, 1], such as 8/255.",
    ),
]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps. By default a GPU, if there is one.")
]
Limit = Annotated[int | None, Option(metavar="N", help="Take at most N images.")]
ImageSize = Annotated[int | None, Option(metavar="N", help="Resize the images to N x N pixels.")]
CropPct = Annotated[
    float | None, Option(metavar="SHARE", help="What the center crop keeps of the resized image, such as 0.875.")
]
CropMode = Annotated[
    str | None,
    Option(metavar="NAME", help="Resize by the shorter side (center), both (squash) or the longer one (border)."),
]
Interpolation = Annotated[
    str | None, Option(metavar="NAME", help="The filter for resizing: bilinear, bicubic, lanczos or nearest.")
]
Assignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Any setting that `toughen list settings` names. It may repeat."),
]
EngineAssignments = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="A setting of the engine, such as engine.fast=false. It may repeat."),
]
Attacks = Annotated[
    str,
    Option(
        metavar="NAMES",
        help="Attacks from `toughen list attacks`, joined by commas. One of your own is file.py:function.",
    ),
]
Weights = Annotated[
    Path | None,
    Option(metavar="FILE[:KEY]", help="A checkpoint to load into MODEL. KEY picks one of several, such as ema."),
]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="The mean that the model expects subtracted, such as 0.49,0.48,0.45.")
]
Std = Annotated[
    str | None, Option(metavar="R,G,B", help="The standard deviation that the pixels are then divided by.")
]
Sources = Annotated[
    list[str] | None,
    Option("--source", metavar="MODEL", help="For a transfer attack: craft on this model. It may repeat."),
]
OwnModel = Annotated[
    str | None,
    Option(metavar="FILE.py:FACTORY", help="For a run of your own module: the function that builds it."),
]
Checkpoint = Annotated[str, Option(metavar="NAME", help="Which epoch of a run to use: best or last.")]
Seed = Annotated[int, Option(metavar="N", help="Fixes the attacks' random draws.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object in place of the text.")]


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
