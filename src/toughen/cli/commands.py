import json
import time
import tomllib
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import toughen
from toughen.utils.errors import ToughenError

app = typer.Typer(
    help="Train image classifiers that resist adversarial examples, and measure them honestly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Data = Annotated[
    str | None,
    Option(
        metavar="SOURCE", help="A folder for each class, a CSV, Parquet or .npz file, or a name such as cifar10."
    ),
]
Norm = Annotated[str | None, Option(help="linf, l2 or l1.")]
Eps = Annotated[str | None, Option(metavar="RADIUS", help="In pixel units of [0, 1], such as 8/255.")]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Limit = Annotated[int | None, Option(metavar="N", help="Take at most N images.")]
ImageSize = Annotated[int | None, Option(metavar="N", help="Resize the images to N x N.")]
Run = Annotated[str, Argument(metavar="RUN", help="The --out folder of a train command.")]
Assignments = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Any setting; `toughen list` names them.")
]
Subject = Annotated[str, Argument(metavar="RUN|MODEL", help="A run's folder, an architecture, or file.py:factory.")]
Attacks = Annotated[str, Option(help="Names joined by commas; `toughen list` has them.")]
Weights = Annotated[Path | None, Option(metavar="FILE", help="The weights of a MODEL.")]
Mean = Annotated[str | None, Option(help="The normalisation that a MODEL expects, such as 0.49,0.48,0.45.")]
Std = Annotated[str | None, Option(help="Like --mean.")]
Sources = Annotated[
    list[str] | None, Option("--source", metavar="RUN", help="Craft on this run or file.py:factory. May repeat.")
]
OwnModel = Annotated[str | None, Option(help="file.py:factory, for a run of your own module.")]
Checkpoint = Annotated[str, Option(help="best or last.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"toughen {toughen.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def parse_assignments(assignments: list[str] | None) -> dict[str, Any]:
    settings = {}
    for assignment in assignments or ():
        key, equals, text = (piece.strip() for piece in assignment.partition("="))
        if not equals:
            raise ToughenError(f"--set {assignment} has no value; write it like --set faat.weight=0.003.")
        # Single values stay text: each setting knows its own type. Only a list needs TOML to read it.
        try:
            settings[key] = tomllib.loads(f"value = {text}")["value"] if text.startswith("[") else text
        except tomllib.TOMLDecodeError:
            raise ToughenError(f"--set {assignment} is not a list; write it like [0.5, 0.75].") from None
    return settings


@app.command()
def demo(
    out: Annotated[Path | None, Option(metavar="DIR", help="Keep the three runs and the report here.")] = None,
) -> None:
    """Train natural, FAT and FAAT models on small digits, attack them and compare. Needs no network."""
    from toughen.cli.tables import print_demo
    from toughen.studies.demo import demo

    print_demo(demo(out))


@app.command()
def train(
    out: Annotated[Path, Option(metavar="RUN", help="The run's folder. The same command resumes it.")],
    data: Data = None,
    model: Annotated[
        str | None, Option(help="A name such as timm:resnet18.a1_in1k or wrn-34-10, file.py:factory, or a run.")
    ] = None,
    method: Annotated[
        str | None, Option(help="Parts joined by +, such as fat+trades+faat. Your own is file.py:Class.")
    ] = None,
    norm: Norm = None,
    eps: Eps = None,
    epochs: int | None = None,
    minutes: Annotated[
        float | None, Option(help="In place of epochs: end after this long, with a model and method to suit.")
    ] = None,
    batch_size: int | None = None,
    lr: Annotated[float | None, Option(help="The highest learning rate.")] = None,
    seed: int | None = None,
    device: Device = None,
    limit: Limit = None,
    image_size: ImageSize = None,
    weights: Annotated[Path | None, Option(metavar="RUN|FILE", help="Start from these weights.")] = None,
    extra: Annotated[str | None, Option(metavar="SOURCE", help="More images to mix into each batch.")] = None,
    recipe: Annotated[str | None, Option(help="A recipe's name, or a TOML file of settings.")] = None,
    assignments: Assignments = None,
) -> None:
    """Train a robust model. Whatever is left out comes from the recipe, or else suits the data."""
    started = time.monotonic()  # before torch is imported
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
        image_size=image_size,
        weights=weights,
        extra=extra,
        recipe=recipe,
        out=out,
        settings=parse_assignments(assignments),
        started=started,
    )
    if _speaks():
        print(f"{out} holds the model of epoch {run.best_epoch}. Measure it with: toughen evaluate {out}")


def _speaks() -> bool:
    from toughen.utils.distributed import is_leader

    return is_leader()


def _channels(text: str | None) -> list[float] | None:
    from toughen.utils.settings import parse_number

    return (
        None if text is None else [parse_number(value) for value in text.strip("[]() ").replace(",", " ").split()]
    )


def _options(given: dict[str, Any]) -> dict[str, Any]:
    """The arguments that `evaluate` and `sweep` share, as the Python functions take them."""
    plain = ("attacks", "seed", "limit", "image_size", "device", "model", "checkpoint", "weights", "sources")
    engine = {key.removeprefix("engine."): value for key, value in parse_assignments(given["assignments"]).items()}
    return {key: given[key] for key in plain} | {
        "mean": _channels(given["mean"]),
        "std": _channels(given["std"]),
        "engine": engine,
        "distributed": True,
    }


@app.command()
def evaluate(
    subject: Subject,
    data: Data = None,
    attacks: Attacks = "cascade",
    norm: Norm = None,
    eps: Eps = None,
    limit: Limit = None,
    image_size: ImageSize = None,
    weights: Weights = None,
    mean: Mean = None,
    std: Std = None,
    sources: Sources = None,
    save: Annotated[Path | None, Option(metavar="DIR", help="Write the adversarial images here, as PNG.")] = None,
    seed: int = 0,
    device: Device = None,
    model: OwnModel = None,
    checkpoint: Checkpoint = "best",
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Measure clean and robust accuracy on the test split. A run brings its own data and threat."""
    result = toughen.evaluate(subject, data, norm=norm, eps=eps, save=save, **_options(locals()))
    if not _speaks():
        return
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        from toughen.cli.tables import print_result

        print_result(result)


@app.command()
def sweep(
    subject: Subject,
    threats: Annotated[
        str | None, Option(help="Such as linf:4/255,16/255,l2:0.5. By default, eight radii up to twice the run's.")
    ] = None,
    data: Data = None,
    attacks: Attacks = "cascade",
    limit: Limit = None,
    image_size: ImageSize = None,
    weights: Weights = None,
    mean: Mean = None,
    std: Std = None,
    sources: Sources = None,
    seed: int = 0,
    device: Device = None,
    model: OwnModel = None,
    checkpoint: Checkpoint = "best",
    assignments: Assignments = None,
    as_json: Json = False,
) -> None:
    """Measure robust accuracy over several norms and radii."""
    results = toughen.sweep(subject, data, threats=threats, **_options(locals()))
    if not _speaks():
        return
    if as_json:
        print(json.dumps({"results": [result.to_dict() for result in results]}))
    else:
        from toughen.cli.tables import print_sweep

        print_sweep(results)


@app.command()
def predict(
    run: Run,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_FOLDER...")],
    device: Device = None,
    model: OwnModel = None,
    checkpoint: Checkpoint = "best",
    as_json: Json = False,
) -> None:
    """Name the class of each image, which is prepared exactly as in training."""
    found = toughen.predict(run, images, model=model, checkpoint=checkpoint, device=device or "auto")
    if as_json:
        print(json.dumps({"predictions": list(map(asdict, found))}))
    else:
        for it in found:
            print(typer.format_filename(it.path), it.class_name, f"{it.confidence:.1%}", sep="\t")


@app.command()
def export(
    run: Run,
    out: Annotated[Path, Option(metavar="FILE", help="model.onnx, model.pt2 or model.safetensors.")],
    model: OwnModel = None,
    checkpoint: Checkpoint = "best",
) -> None:
    """Write the model for use without toughen: pixels in [0, 1] in, logits out, at any batch size."""
    difference = toughen.export(run, out, model=model, checkpoint=checkpoint)
    print(f"Wrote {out}. Its scores are within {difference:.1g} of the model's.")


@app.command("list")
def list_names() -> None:
    """Name the methods, models, attacks, recipes, data sets and settings."""
    from toughen.cli.tables import print_catalog

    print_catalog()
