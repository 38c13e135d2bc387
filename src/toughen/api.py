"""Every public function. Pixels are (n, channels, height, width) in [0, 1], and radii are in those units."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack, cast

import torch
from torch import Tensor, nn

from toughen import deploy, studies, training
from toughen.analysis import Analysis
from toughen.attacks import AttackSpec, AttackSpecs, parse_attack, parse_attacks, quick_attack
from toughen.audit import BaselineSource, Gate, PerImageFile
from toughen.config import make_request, resolve_threat
from toughen.data import Classes, Data, TableChoices, from_arrays, parse_classes, source_name, with_choices
from toughen.deploy import Prediction
from toughen.engine import resolve_device
from toughen.evaluation import (
    EvaluationOptions,
    Evaluator,
    ModelOptions,
    Result,
    build_engine,
    open_evaluator,
    open_model,
    require_known_keywords,
)
from toughen.methods import MethodSpec
from toughen.models import LoadedModel, Model, StoredRun, load_model, run_folder
from toughen.reports import Measurement, Plottable, Runs, TestProtocol, chart_of, write_report
from toughen.runs import CHECKPOINT_FILES
from toughen.threats import Threat, ThreatChoice, parse_threats
from toughen.training import Attacker, Callback, CallbackSpec, Run, TrainingState
from toughen.utils.compiler import never_traced
from toughen.utils.distributed import is_leader, joining, own_device, under_torchrun
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.modules import own_autograd
from toughen.utils.random import fresh_seed
from toughen.utils.settings import flatten

if TYPE_CHECKING:
    from matplotlib.figure import Figure

__all__ = [
    "Attacker",
    "Callback",
    "Prediction",
    "Result",
    "Run",
    "Threat",
    "ToughenError",
    "TrainingState",
    "analyze",
    "attack",
    "evaluate",
    "export",
    "load",
    "plot",
    "predict",
    "report",
    "study",
    "sweep",
    "train",
]

log = logging.getLogger("toughen")

type Location = str | PathLike[str]


def train(
    model: Model | None = None,
    data: Data | None = None,
    *,
    method: MethodSpec | None = None,
    threat: Threat | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    validation: float | None = None,
    seed: int | None = None,
    device: str | torch.device | None = None,
    out: Location | None = None,
    weights: Run | Location | None = None,
    classes: Classes | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    image_folder: str | None = None,
    extra: Data | Mapping[str, Any] | None = None,
    recipe: Location | None = None,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    callbacks: CallbackSpec | Sequence[CallbackSpec] | None = None,
    progress: bool = True,
    distributed: bool = True,
    started: float | None = None,
    **more: Any,
) -> Run:
    """Train a robust model. Whatever is left out comes from the recipe, or else from a preset that suits the data.

    Args:
        model: A module, of which a copy is trained. Or a name such as "wrn-34-10", "timm:resnet18" or
            "hf:OWNER/NAME", a saved folder, "file.py:factory" or an earlier run. By default toughen chooses one.
        data: A folder of class folders, a CSV, Parquet or NumPy file, a named set such as "cifar10", a pair
            (images, labels), a `Dataset` or a `DataLoader`.
        method: Parts joined by "+", such as "fat+trades+faat", or a list of names and of your own parts' classes.
            By default toughen chooses one to suit the job.
            An attack function `f(model, x, y, threat)` in that list is the adversary.
        threat: The norm and radius to train against. The keywords `norm` and `eps` set them one by one.
        epochs: The length of the run.
        minutes: In place of `epochs`: end after this long, with a network that suits the time.
        batch_size: The images in one update, over all processes.
        lr: The highest learning rate.
        validation: The share of the training images that choose the best epoch. 0 keeps the last one.
        seed: Fixes every random draw.
        device: "cpu", "cuda", "cuda:N" or "mps". By default a GPU, if there is one.
        out: A folder to store the run in. The same call resumes it.
        weights: A run or a weight file to start from.
        classes: The name of each output, in order, as in `evaluate`. A named network gets a head for those.
        image_column: If `data` is a table: its column of images, where that is ambiguous.
        label_column: Likewise, its column of labels.
        image_folder: Likewise, the folder that holds its images.
        extra: More images to mix into each batch, or a mapping with their `data` and `share`.
        recipe: A built-in recipe's name, or a TOML file of settings.
        preset: "photos", "handwriting" or "finetune", or two joined by "+", in place of toughen's own choice.
        settings: Any settings by dotted name, as with `--set`. They win over the other arguments.
        callbacks: Instances or subclasses of `Callback`, or "file.py:Class". They watch the run, and may stop it.
        progress: Whether to print.
        distributed: Whether the processes of torchrun train one model together.
        started: The `time.monotonic()` from which `minutes` count. By default they count from this call.
        **more: Any other setting, such as `limit=1000` or `faat={"weight": 0.003}`.

    Returns:
        The finished run. `run.model` is the chosen checkpoint, in eval mode.
    """
    if isinstance(extra, Mapping):
        more["extra"] = {key: value for key, value in extra.items() if key != "data"}
        extra = extra.get("data")
    if isinstance(model, Run):
        model = run_folder(model).path
    if isinstance(weights, Run) and weights.path is not None:
        weights = weights.path
    if not (model is None or isinstance(model, str | PathLike | nn.Module)):
        raise ToughenError(f"The model is a {type(model).__name__}; pass a name or a torch.nn.Module.")
    data = with_choices(data, TableChoices(image_column, label_column, image_folder))
    names = {
        "model": None if isinstance(model, nn.Module) else _as_text(model),
        "data": source_name(data),
        "extra.data": source_name(extra),
        "weights": None if isinstance(weights, Run) else _as_text(weights),
    }
    objects = training.Objects(
        module=model if isinstance(model, nn.Module) else None,
        data=data if names["data"] is None else None,
        extra=extra if names["extra.data"] is None else None,
        weights=weights if isinstance(weights, Run) else None,
    )
    arguments = {
        "method": method,
        "epochs": epochs,
        "minutes": minutes,
        "batch_size": batch_size,
        "lr": lr,
        "validation": validation,
        "seed": seed,
        "device": _as_text(device),
        "preset": preset,
        "classes": None if classes is None else parse_classes(classes),
    }
    keywords = {key: value for key, value in flatten(more).items() if value is not None}
    # A norm and a radius that come together are one value, so a later norm must not take that radius.
    whole_threat = vars(ThreatChoice.from_arguments(threat))
    if {"norm", "eps"} <= keywords.keys():
        whole_threat = {"norm": keywords.pop("norm"), "eps": keywords.pop("eps")}
    request = make_request(recipe, [whole_threat, names | arguments | keywords | flatten(settings or {})])
    return training.train(
        request,
        objects,
        out=out,
        callbacks=training.read_callbacks(callbacks or []),
        progress=progress,
        distributed=distributed,
        started=started,
    )


def load(
    run: Run | Location, model: nn.Module | str | None = None, *, checkpoint: str = "best", device: str = "cpu"
) -> nn.Module:
    """Return a stored run's model in eval mode: pixels in, logits out.

    Args:
        run: A `Run` or its folder.
        model: For a run of your own module: that module, which is copied, or "file.py:factory".
        checkpoint: "best" or "last".
        device: Where to put the model.
    """
    with own_autograd():
        loaded = _open_run(run_folder(run).path, model, checkpoint)
        info = loaded.info
        assert info.image_format is not None, "every run has one"
        module = loaded.module(info.image_format.shape)
        if not info.finished:
            log.warning("Warning: %s has not finished training, so this is not the final model.", info.path)
        return module.to(resolve_device(device))


def predict(
    run: Model,
    images: Location | Sequence[Location],
    *,
    model: nn.Module | str | None = None,
    checkpoint: str = "best",
    device: str = "auto",
    progress: bool = True,
    **options: Unpack[ModelOptions],
) -> list[Prediction]:
    """Return a class and its confidence for each image, which gets the model's own preprocessing.

    Args:
        run: A `Run`, its folder, or any other model that `evaluate` takes.
        images: Image files, and folders that are searched for them.
        model: As in `load`.
        checkpoint: "best" or "last".
        device: By default a GPU, if there is one.
        progress: Whether to show a progress bar.
        **options: For a model that is not a run: its `weights`, `classes` and preprocessing, as in `evaluate`.
    """
    require_known_keywords(options, ModelOptions.__optional_keys__)
    paths = [images] if isinstance(images, str | PathLike) else images
    place = resolve_device(device)
    with own_autograd():
        loaded, sizing = open_model(run, _completed(options, model=model, checkpoint=checkpoint))
        return deploy.predict(loaded, sizing, paths, place, progress, options.get("classes") is not None)


def export(
    run: Run | Location, out: Location, *, model: nn.Module | str | None = None, checkpoint: str = "best"
) -> float:
    """Write a run's model for use without toughen, once the file has given the model's own answers.

    Args:
        run: A `Run` or its folder.
        out: A file whose name ends in .onnx, .pt2, .safetensors or .pth, or a folder for transformers or timm.
        model: As in `load`.
        checkpoint: "best" or "last".

    Returns:
        The largest difference between the file's scores and the model's.
    """
    with own_autograd():
        return deploy.export(_open_run(run, model, checkpoint), Path(out).expanduser())


@never_traced
def evaluate(
    subject: Model,
    data: Data | None = None,
    *,
    attacks: AttackSpecs = "cascade",
    threat: Threat | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    seed: int = 0,
    save: Location | None = None,
    per_image: Location | None = None,
    min_robust: float | str | None = None,
    min_clean: float | str | None = None,
    baseline: BaselineSource | None = None,
    progress: bool = True,
    **options: Unpack[EvaluationOptions],
) -> Result:
    """Measure clean and robust accuracy on images that the model was not trained on.

    Args:
        subject: A module, a `Run`, a run's folder, a model's name, folder or file, or "file.py:factory".
        data: Anything that `train` takes. Its test split is used, or all of it if it has none. A run brings its
            own.
        attacks: Their names, in a list or joined by commas. An image is robust if it withstands them all. One of
            your own is a function `f(model, x, y, threat)` that returns images, or "file.py:name".
        threat: By default the one that the model was trained for, or else a preset's.
        norm: Changes only the threat's norm.
        eps: Changes only the threat's radius.
        seed: Fixes the attacks' random draws.
        save: A folder for the adversarial images, as PNG files.
        per_image: A CSV file for each image's source, label and answers, weakest image first.
        min_robust: The least robust accuracy that passes the gate, such as 0.4 or "40%". See `Result.gate`.
        min_clean: The least clean accuracy that passes the gate.
        baseline: An earlier result on the same images, or its JSON file. Being clearly worse fails the gate.
        progress: Whether to print.

    Keyword Args:
        classes: The name of each output, in order, in place of the model's own: a list, a mapping, text such as
            "dog,cat", or a file.
        image_column: For a table whose columns are ambiguous: the one that names the images.
        label_column: Likewise, the one with the labels.
        image_folder: For a table of bare file names that several folders have: the one that is meant.
        limit: The most images to test.
        image_size: The side to resize the images to. Like the next three, it overrides a model's own
            preprocessing, and is not for a run.
        crop_pct: The share of the resized image that the center crop keeps, such as 0.875.
        crop_mode: "center" fits the shorter side, "squash" both sides, and "border" the longer one.
        interpolation: "bilinear", "bicubic", "lanczos" or "nearest".
        device: By default a module stays where it is, and anything else goes to a GPU if there is one.
        model: For a run of your own module, as in `load`.
        checkpoint: "best" or "last", for a run.
        weights: A file to load into a module or a named network.
        mean: The mean that the model expects subtracted: one value, or one for each channel.
        std: The standard deviation that the pixels are then divided by.
        sources: For a transfer attack: one model or a list, on which the images are crafted.
        engine: The `engine.*` settings, without that prefix.
        distributed: Whether the processes of torchrun share the images. Each must then make the same call.
    """
    chosen = parse_attacks(attacks, allow_code=True)
    choice = ThreatChoice.from_arguments(threat, norm, eps)
    gate = Gate.parse(min_robust, min_clean, baseline)
    rows_file = None if per_image is None else PerImageFile(per_image)
    with _evaluator(subject, data, options, seed, progress) as evaluator:
        if save is not None:
            evaluator.save = Path(save).expanduser().resolve()
        resolved = resolve_threat(choice, evaluator.info.threat, evaluator.images, evaluator.progress)
        if gate is not None:
            gate.require_fit(evaluator, chosen, resolved)
        result = evaluator.evaluate(chosen, resolved)
    if rows_file is not None and evaluator.ranks.leads:
        rows_file.write(result)
    return result if gate is None else result.model_copy(update={"gate": gate.judge(result)})


def sweep(
    subject: Model,
    data: Data | None = None,
    *,
    threats: str | Sequence[Threat] | None = None,
    attacks: AttackSpecs = "cascade",
    seed: int = 0,
    progress: bool = True,
    **options: Unpack[EvaluationOptions],
) -> list[Result]:
    """Run `evaluate` for each threat. An image that is broken at one radius is not attacked at larger ones.

    Args:
        subject: The model, as in `evaluate`.
        data: The test images, as in `evaluate`.
        threats: A list, or text such as "linf:4/255,16/255,l2:0.5". By default, eight radii up to twice its own.
        attacks: As in `evaluate`.
        seed: Fixes the attacks' random draws.
        progress: Whether to print.
        **options: The further keywords of `evaluate`, such as `limit` and `weights`.

    Returns:
        A result for each threat, in the order given.
    """
    chosen = parse_attacks(attacks, allow_code=True)
    listed = parse_threats(threats) if isinstance(threats, str) else list(threats or ())
    for threat in listed:
        ThreatChoice.from_arguments(threat)
        for chosen_attack in chosen:
            chosen_attack.require_fit(threat)
    with _evaluator(subject, data, options, seed, progress) as evaluator:
        if not listed:
            usual = resolve_threat(ThreatChoice(), evaluator.info.threat, evaluator.images)
            listed = usual.curve(evaluator.images.shape)
        return evaluator.sweep(chosen, listed)


@never_traced
def attack(
    model: nn.Module,
    x: Any,
    y: Any,
    name: AttackSpec | None = None,
    *,
    threat: Threat | None = None,
    target: Any = None,
    seed: int | None = None,
    device: str | None = None,
    engine: Mapping[str, Any] | None = None,
) -> Tensor:
    """Return adversarial versions of images, as floats in the shape and on the device of `x`.

    Each call inspects the model anew. In a training loop, build an `Attacker` once instead.

    Args:
        model: The module to attack. It is left as it was.
        x: The images, or one without a batch axis, as a tensor or an array.
        y: Their true classes.
        name: The attack, such as "apgd-ce", or one of your own as in `evaluate`. By default it is "pgd-20", or the
            whole grid of a threat that has one.
        threat: By default the one that the model was trained for, or else a preset's.
        target: One class, or one for each image. Only that class then counts as success.
        seed: Fixes the attack's random draws. Without it, each call has its own.
        device: Where to attack. By default, where the model is.
        engine: The `engine.*` settings, without that prefix.
    """
    choice = ThreatChoice.from_arguments(threat)
    with own_autograd():
        images = from_arrays(x[None] if _is_one_image(x, y) else x, y)
        loaded = load_model(model)
        threat = resolve_threat(choice, loaded.info.threat, images)
        chosen = parse_attack(quick_attack(threat, steps=20) if name is None else name, allow_code=True)
        built = build_engine(loaded.module(images.shape), images, device, engine)
        built.reader.choice.require_no_rivals()
        if target is not None:
            targeted = from_arrays(images.images, [target] * len(images) if isinstance(target, int) else target)
            targeted.require_labels_below(built.classes)
            target = targeted.labels
        seed = fresh_seed() if seed is None else seed
        found = Evaluator.of_images(built, images, seed).adversarial_images(chosen, threat, target)
    return found.reshape(getattr(x, "shape", found.shape))


def analyze(
    subject: Model,
    data: Data | None = None,
    *,
    threat: Threat | None = None,
    seed: int = 0,
    progress: bool = True,
    **options: Unpack[EvaluationOptions],
) -> Analysis:
    """Open a model and its test images, and return an object whose methods are the analyses.

    Args:
        subject: The model, as in `evaluate`.
        data: The test images, as in `evaluate`.
        threat: By default the one that the model was trained for, or else a preset's.
        seed: Fixes the attacks' random draws.
        progress: Whether to print.
        **options: The further keywords of `evaluate`, except `sources`.
    """
    if options.get("sources"):
        raise ToughenError("The analyses attack the model itself; drop sources.")
    choice = ThreatChoice.from_arguments(threat)
    with own_autograd():
        evaluator = open_evaluator(subject, data, options, seed, progress)
    return Analysis(evaluator, resolve_threat(choice, evaluator.info.threat, evaluator.images, progress))


def plot(data: Plottable, figure: str | None = None) -> Figure:
    """Return a matplotlib figure of a result's classes, an analysis, a run's training or a study's table.

    Args:
        data: One of those. A mapping from names to results or runs draws several side by side.
        figure: "backward-passes" or "discriminator" for runs, and "radar" or "lines" for a table.
    """
    return chart_of(data, figure).figure()


def report(
    runs: Runs,
    out: Location = "report.html",
    *,
    data: Data | None = None,
    image_column: str | None = None,
    label_column: str | None = None,
    image_folder: str | None = None,
    attacks: AttackSpecs = "cascade",
    threat: Threat | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    limit: int | None = None,
    minutes: float | None = None,
    seed: int = 0,
    device: str | None = None,
    model: nn.Module | str | None = None,
    checkpoint: str = "best",
    title: str = "Robustness report",
    progress: bool = True,
    **options: Unpack[ModelOptions],
) -> Path:
    """Write one HTML page on runs and other models. What is measured for it is kept, and used again.

    Args:
        runs: A `Run`, its folder or any other model, a list of those, or a mapping that gives each a name. A model
            that is not a run is tested on the first run's images, and under its threat.
        out: The HTML file.
        data: The test images. By default, each run's own.
        image_column: If `data` is a table: its column of images, where that is ambiguous.
        label_column: Likewise, its column of labels.
        image_folder: Likewise, the folder that holds its images.
        attacks: Those behind the robust accuracy, as in `evaluate`.
        threat: By default, the one that each run was trained for, or that one of two models was hardened against.
        norm: Changes only the threat's norm.
        eps: Changes only the threat's radius.
        limit: The most images to test.
        minutes: Roughly the most time for each model, 10 by default. Fewer images are used to meet it, and the page
            says how many.
        seed: Fixes the attacks' random draws.
        device: By default a GPU, if there is one.
        model: For the runs of your own module, as in `load`.
        checkpoint: "best" or "last".
        title: The page's heading.
        progress: Whether to print.
        **options: For the models that are not runs: `weights`, `classes` and their preprocessing, as in `evaluate`.

    Returns:
        The path of the page.
    """
    require_known_keywords(options, ModelOptions.__optional_keys__)
    if checkpoint not in CHECKPOINT_FILES:
        raise unknown("checkpoint", checkpoint, CHECKPOINT_FILES)
    resolve_device(device or "auto")  # a wrong device must not pass for a run that cannot be opened
    chosen = parse_attacks(attacks, allow_code=True)
    headline = Measurement.of_attacks(chosen, ThreatChoice.from_arguments(threat, norm, eps))
    data = with_choices(data, TableChoices(image_column, label_column, image_folder))
    protocol = TestProtocol(data, limit, seed, checkpoint)
    path = Path(out).expanduser()
    write_report(
        runs,
        path,
        title,
        headline,
        protocol,
        _completed(options, device=device, model=model),
        minutes,
        progress,
    )
    return path


def study(
    name: Location,
    out: Location,
    *,
    data: Location | Mapping[str, str] | None = None,
    scale: str = "full",
    seeds: int | Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    devices: str | Sequence[str] = "auto",
    report: bool = True,
    estimate: bool = True,
    dry_run: bool = False,
    rebuild: bool = False,
    allow_code: bool = False,
    progress: bool = True,
) -> studies.StudyResult:
    """Train and score a grid of runs, and write its tables, figures and report. The same call resumes it.

    Args:
        name: A built-in study's name, or a TOML file.
        out: The study's folder. Studies in one folder share their runs.
        data: Other data for every row, or where each of the study's named sets is.
        scale: "full", "small" or "tiny".
        seeds: A count, or a list.
        settings: Training settings, or those of `evaluation`, for every row.
        devices: With several, each entry gets a process, so a script needs `if __name__ == "__main__":`.
        report: Whether the figures and the report follow the tables.
        estimate: Whether to say first roughly how long it will take.
        dry_run: Only count the runs and estimate the time.
        rebuild: Train and measure nothing, and write the files again from what is kept.
        allow_code: Whether the study may name your own model, part or attack as "file.py:name".
        progress: Whether to print.

    Returns:
        The study's `tables`, the `files` that were written, and the `failures` of any runs.
    """
    overrides = studies.Overrides(
        scale=studies.scale_named(scale),
        data=str(data) if isinstance(data, PathLike) else data,
        seeds=studies.parse_seeds(seeds),
        settings=settings or {},
        allow_code=allow_code,
    )
    plan = studies.plan_study(studies.read_study(name, allow_code), overrides)
    listed = devices.split(",") if isinstance(devices, str) else devices
    places = [resolve_device(str(device).strip()) for device in listed or ["auto"]]
    runner = studies.StudyRunner(plan, out, places, report, progress)
    if dry_run:
        return runner.dry_run(estimate)
    if rebuild:
        return runner.rebuild()
    return runner.run(estimate)


def _as_text(value: object) -> str | None:
    return None if value is None else str(value)


def _is_one_image(x: Any, y: Any) -> bool:
    """Return whether `x` has no batch axis. With several labels, three axes are a batch of grey images."""
    is_one_label = isinstance(y, int) or getattr(y, "ndim", None) == 0
    return is_one_label and getattr(x, "ndim", None) in (2, 3)


def _open_run(run: Run | Location, model: nn.Module | str | None, checkpoint: str) -> LoadedModel:
    spec = run if isinstance(run, Run) else StoredRun(run_folder(run))
    return load_model(spec, own_module=model, checkpoint=checkpoint)


@contextmanager
def _evaluator(
    subject: Model, data: Data | None, options: EvaluationOptions, seed: int, progress: bool
) -> Iterator[Evaluator]:
    """Open a model and its test images. Under torchrun and with `distributed`, the processes share the images."""
    is_shared = options.get("distributed", False) and under_torchrun()
    if is_shared:
        progress = progress and is_leader()
        if options.get("device") or not isinstance(subject, nn.Module | Run):
            options = options | {"device": own_device(options.get("device") or "auto")}
    with own_autograd():
        evaluator = open_evaluator(subject, data, options, seed, progress)
        with joining(evaluator.engine.device, is_shared) as ranks:
            yield replace(evaluator, ranks=ranks)


def _completed(options: ModelOptions, **others: Unpack[EvaluationOptions]) -> EvaluationOptions:
    """Return a model's options together with further ones of an evaluation."""
    return cast(EvaluationOptions, {**options, **others})
