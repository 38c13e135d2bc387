"""The public functions. Pixels are (n, channels, height, width) in [0, 1], and radii are in those units."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, product
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict, Unpack

import torch
from torch import Tensor, nn

from toughen import deploy, training
from toughen.attacks import parse_attack, parse_attacks
from toughen.data import Data, Form, ImageSet, Profile, from_arrays
from toughen.deploy import Prediction
from toughen.distributed import is_leader, joining, own_device, under_torchrun
from toughen.engine import (
    Engine,
    EngineSettings,
    Ensemble,
    copy_module,
    own_autograd,
    resolve_device,
    reusing_memory,
)
from toughen.errors import ToughenError, unknown
from toughen.evaluation import Channels, Result, Subject, Trial, block_size, craft
from toughen.methods import Spec
from toughen.runs import RunFolder, restore
from toughen.settings import flatten
from toughen.threats import Threat, parse_threats
from toughen.training import Run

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

Location = str | PathLike[str]
Model = nn.Module | Run | Location


class Options(TypedDict, total=False):
    """What `evaluate` and `sweep` share."""

    limit: int | None
    image_size: int | None  # for a model that is not a run
    device: str | None  # by default a module stays where it is, and anything else goes to a GPU if there is one
    model: nn.Module | str | None  # as in `load`
    checkpoint: str
    weights: Location | None  # a file to load into the architecture or module
    mean: Channels  # of the normalisation that the model expects
    std: Channels
    sources: Any  # one model or a list: craft on those, and only score on the subject
    engine: Mapping[str, Any] | None
    distributed: bool  # under torchrun, share the images out. Every rank must then make the same call


def train(
    model: Model | None = None,
    data: Data | None = None,
    *,
    method: Spec | None = None,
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
        model = _stored(model)
    if isinstance(extra, Mapping):
        more["extra"] = dict(extra)
        extra = more["extra"].pop("data", None)
    if threat is not None:
        if more.get("norm") is not None or more.get("eps") is not None:
            raise ToughenError("A threat already has a norm and a radius; pass either it, or norm and eps.")
        flags |= {"norm": _checked(threat).norm, "eps": threat.eps}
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
        return restore(RunFolder.existing(_stored(run)), model, checkpoint).to(resolve_device(device))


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
        module = _on(place, subject.module(form.shape))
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
        norm, eps = norm or _checked(threat).norm, threat.eps if eps is None else eps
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
    listed = parse_threats(threats) if isinstance(threats, str) else list(map(_checked, threats or ()))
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
        threat = Profile.of(images).threat("linf") if threat is None else _checked(threat)
        built = _engine(_subject(model).module(images.shape), images, device, engine)
        if target is not None:
            aimed = from_arrays(x, [target] * len(images) if isinstance(target, int) else target)
            aimed.require_labels_below(built.classes)
            target = aimed.labels
        found = craft(built, images, chosen, threat, seed, target)
    return found.reshape(getattr(x, "shape", found.shape))


def _checked(threat: object) -> Threat:
    if not isinstance(threat, Threat):
        raise ToughenError(f"The threat is {threat!r}; write it like toughen.Threat('linf', 8 / 255).")
    return threat


def _stored(run: Run | Location) -> Location:
    if (path := run.path if isinstance(run, Run) else run) is None:
        raise ToughenError("That run was not stored, as it had no `out`; its model is run.model.")
    return path


def _trained(run: Run | Location, model: nn.Module | str | None, checkpoint: str) -> tuple[Subject, Form]:
    subject = _subject(run if isinstance(run, Run) else RunFolder.existing(run).path, model, checkpoint)
    assert subject.form is not None
    return subject, subject.form


def _subject(named: Model, model: nn.Module | str | None = None, checkpoint: str = "best") -> Subject:
    if isinstance(named, Run):
        return Subject(named.model, named.config.tables(), named.class_names, named.form, named.membership)
    return Subject.named(named, model, checkpoint)


@contextmanager
def _trial(
    named: Model, data: Data | None, seed: int, save: Location | None, options: Options, progress: bool
) -> Iterator[Trial]:
    if shared := options.get("distributed", False) and under_torchrun():
        if not isinstance(named, nn.Module | Run) or options.get("device"):
            options = options | {"device": own_device(options.get("device") or "auto")}
        progress = progress and is_leader()
    with own_autograd(), reusing_memory():
        subject, images, engine, source = _open(named, data, options, progress)
        with joining(engine.device, shared) as ranks:
            trial = Trial(subject, images, engine, source, seed, save, ranks, progress)
            yield trial
            trial.end()


def _open(
    named: Model, data: Data | None, options: Options, progress: bool
) -> tuple[Subject, ImageSet, Engine, Engine | None]:
    for key in options.keys() - Options.__optional_keys__:
        raise unknown("argument", key, sorted(Options.__optional_keys__ | {"attacks", "threat", "seed"}))
    subject = _subject(named, options.get("model"), options.get("checkpoint", "best"))
    images = subject.test_images(data, options.get("limit"), options.get("image_size"), progress)
    module = subject.module(images.shape, options.get("weights"), options.get("mean"), options.get("std"))
    device = options.get("device") or (None if isinstance(named, nn.Module | Run) else "auto")
    engine, source = _engine(module, images, device, options.get("engine")), None
    images.require_outputs(engine.classes)
    given = options.get("sources") or []
    sources = [_subject(it) for it in (given if isinstance(given, list | tuple) else [given])]
    if any(it.class_names and subject.class_names and it.class_names != subject.class_names for it in sources):
        raise ToughenError("A source was trained on other classes than the model; use sources of the same task.")
    if members := [_on(engine.device, it.module(images.shape)) for it in sources]:
        joined = Ensemble(members, engine.probe) if members[1:] else members[0]
        source = _engine(joined, images, engine.device, options.get("engine"))
    return subject, images, engine, source


def _home(module: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), default)


def _on(device: torch.device, module: nn.Module) -> nn.Module:
    """The caller's module is never moved."""
    return module if _home(module, device) == device else copy_module(module).to(device)


def _engine(
    module: nn.Module, images: ImageSet, device: str | torch.device | None, settings: Mapping[str, Any] | None
) -> Engine:
    place = resolve_device(device or _home(module, images.device))
    example = images[: block_size(images, place)].to(place).pixels()
    return Engine(_on(place, module), example, EngineSettings.parse(settings or {}, "engine."), 200 * len(images))
