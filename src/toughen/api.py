"""The public functions. Pixels are (n, channels, height, width) in [0, 1], and radii are in those units."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any, Unpack

import torch
from torch import Tensor, nn

from toughen import deploy, training
from toughen.attacks import parse_attack, parse_attacks
from toughen.data import Data, ImageFormat, ImageStatistics, from_arrays
from toughen.deploy import Prediction
from toughen.engine import resolve_device
from toughen.evaluation import Result, Subject, Trial, craft
from toughen.methods import MethodSpec
from toughen.opening import (
    Location,
    Model,
    Options,
    build_engine,
    checked_threat,
    on_device,
    open_for_attack,
    open_subject,
    stored_path,
)
from toughen.runs import RunFolder, restore
from toughen.threats import Threat, parse_threats
from toughen.training import Run
from toughen.utils.allocator import reusing_memory
from toughen.utils.distributed import is_leader, joining, own_device, under_torchrun
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd
from toughen.utils.settings import flatten

__all__ = [
    "Prediction",
    "Result",
    "Run",
    "Threat",
    "ToughenError",
    "attack",
    "evaluate",
    "export",
    "load",
    "predict",
    "sweep",
    "train",
]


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
    weights: Location | None = None,
    extra: Data | Mapping[str, Any] | None = None,
    recipe: Location | None = None,
    settings: Mapping[str, Any] | None = None,
    progress: bool = True,
    distributed: bool = True,
    started: float | None = None,
    **more: Any,
) -> Run:
    """Train a named model, or a copy of a module, and return it as `run.model`.

    `model` may be an earlier run, and `weights` a run or a file to start from. `extra` is mixed into each batch.
    Whatever is left out comes from the recipe, or else suits the data. Any other setting is a keyword
    (`limit=1000`, `faat={"weight": 0.003}`) or goes in `settings` under its dotted name, as with `--set`.
    `method` may be a list of names and of your own parts' classes.
    With `out`, the run is stored there, and the same call resumes it. Under torchrun, all ranks train one model,
    unless `distributed` is false. `minutes` count from the call, or from `started`, a `time.monotonic()`.
    """
    flags: dict[str, Any] = {"method": method, "epochs": epochs, "batch_size": batch_size, "lr": lr, "seed": seed}
    flags |= {"minutes": minutes, "validation": validation, "device": None if device is None else str(device)}
    flags["weights"] = None if weights is None else str(weights)
    if isinstance(model, Run):
        model = stored_path(model)
    if isinstance(extra, Mapping):
        more["extra"] = dict(extra)
        extra = more["extra"].pop("data", None)
    if threat is not None:
        if more.get("norm") is not None or more.get("eps") is not None:
            raise ToughenError("A threat already has a norm and a radius; pass either it, or norm and eps.")
        flags |= {"norm": checked_threat(threat).norm, "eps": threat.eps}
    overrides = (
        flags | {key: value for key, value in flatten(more).items() if value is not None} | flatten(settings or {})
    )
    named = str(model) if isinstance(model, PathLike) else model
    return training.train(named, data, overrides, recipe, out, progress, extra, distributed, started)


def load(
    run: Run | Location, model: nn.Module | str | None = None, *, checkpoint: str = "best", device: str = "cpu"
) -> nn.Module:
    """A run's model, in eval mode: pixels in, logits out.

    A run of the user's own module needs `model`: that module, which is copied, or "file.py:factory".
    """
    with own_autograd():
        return restore(RunFolder.existing(stored_path(run)), model, checkpoint).to(resolve_device(device))


def predict(
    run: Run | Location,
    images: Location | Sequence[Location],
    *,
    model: nn.Module | str | None = None,
    checkpoint: str = "best",
    device: str = "auto",
    progress: bool = True,
) -> list[Prediction]:
    """A class and its confidence for each image file, and for each one under a folder."""
    paths, place = [images] if isinstance(images, str | PathLike) else images, resolve_device(device)
    with own_autograd():
        subject, form = _trained(run, model, checkpoint)
        module = on_device(place, subject.module(form.shape))
        return deploy.predict(module, place, form, subject.class_names, paths, progress)


def export(
    run: Run | Location, out: Location, *, model: nn.Module | str | None = None, checkpoint: str = "best"
) -> float:
    """Write a run's model as .onnx, .pt2 or .safetensors, once the file has given the model's own answers.

    Returns the largest difference between their scores.
    """
    with own_autograd():
        subject, form = _trained(run, model, checkpoint)
        module = subject.module(form.shape)
        return deploy.export(module, form, subject.class_names, subject.config, Path(out).expanduser())


def evaluate(
    subject: Model,
    data: Data | None = None,
    *,
    attacks: str | Sequence[str] = "cascade",
    threat: Threat | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    seed: int = 0,
    save: Location | None = None,
    progress: bool = True,
    **options: Unpack[Options],
) -> Result:
    """Attack a model on the test split of `data`, or on all of given arrays.

    `subject` is a module, a `Run`, a run's folder, an architecture's name or "file.py:factory". A run
    supplies its own data, threat and image size; `norm` and `eps` change one half of the threat.
    With `save`, the adversarial images are written to that folder as PNG files.
    """
    chosen = parse_attacks(attacks)
    if threat is not None:
        norm, eps = norm or checked_threat(threat).norm, threat.eps if eps is None else eps
    with _trial(subject, data, seed, save, options, progress) as trial:
        return trial.assess(chosen, trial.subject.threat(norm, eps, trial.images))


def sweep(
    subject: Model,
    data: Data | None = None,
    *,
    threats: str | Sequence[Threat] | None = None,
    attacks: str | Sequence[str] = "cascade",
    seed: int = 0,
    progress: bool = True,
    **options: Unpack[Options],
) -> list[Result]:
    """`evaluate` for each threat, in the order given. An image broken at one radius is not attacked at larger ones.

    `threats` may be text such as "linf:4/255,16/255,l2:0.5". By default it is the curve up to twice the radius.
    """
    chosen = parse_attacks(attacks)
    listed = parse_threats(threats) if isinstance(threats, str) else list(map(checked_threat, threats or ()))
    for threat, attack in product(listed, chosen):
        attack.require_fit(threat)
    results: dict[Threat, Result] = {}
    with _trial(subject, data, seed, None, options, progress) as trial:
        listed = listed or trial.subject.threat(None, None, trial.images).curve(trial.images.shape)
        latest: dict[str, Result] = {}
        for threat in sorted(set(listed), key=lambda threat: (threat.norm, threat.eps)):
            results[threat] = latest[threat.norm] = trial.assess(chosen, threat, latest.get(threat.norm))
    return [results[threat] for threat in listed]


def attack(
    model: nn.Module,
    x: Any,
    y: Any,
    name: str = "pgd-20",
    *,
    threat: Threat | None = None,
    target: Any = None,
    seed: int = 0,
    device: str | None = None,
    engine: Mapping[str, Any] | None = None,
) -> Tensor:
    """Adversarial versions of the images `x` with labels `y`: floats, in the shape and on the device of `x`.

    With `target`, one class or one for each image, only that class counts as success.
    """
    chosen = parse_attack(name)
    with own_autograd(), reusing_memory():
        images = from_arrays(x, y)
        threat = ImageStatistics.of(images).threat("linf") if threat is None else checked_threat(threat)
        built = build_engine(open_subject(model).module(images.shape), images, device, engine)
        if target is not None:
            aimed = from_arrays(x, [target] * len(images) if isinstance(target, int) else target)
            aimed.require_labels_below(built.classes)
            target = aimed.labels
        found = craft(built, images, chosen, threat, seed, target)
    return found.reshape(getattr(x, "shape", found.shape))


def _trained(run: Run | Location, model: nn.Module | str | None, checkpoint: str) -> tuple[Subject, ImageFormat]:
    subject = open_subject(run if isinstance(run, Run) else RunFolder.existing(run).path, model, checkpoint)
    assert subject.form is not None
    return subject, subject.form


@contextmanager
def _trial(
    named: Model, data: Data | None, seed: int, save: Location | None, options: Options, progress: bool
) -> Iterator[Trial]:
    if shared := options.get("distributed", False) and under_torchrun():
        if not isinstance(named, nn.Module | Run) or options.get("device"):
            options = options | {"device": own_device(options.get("device") or "auto")}
        progress = progress and is_leader()
    with own_autograd(), reusing_memory():
        subject, images, engine, source = open_for_attack(named, data, options, progress)
        with joining(engine.device, shared) as ranks:
            trial = Trial(subject, images, engine, source, seed, save, ranks, progress)
            yield trial
            trial.end()
