"""From what a caller names (a module, a run, a folder, a file) to a model, its test images and its engine."""

from collections.abc import Mapping
from itertools import chain
from os import PathLike
from typing import Any, TypedDict

import torch
from torch import nn

from toughen.attacks import Ensemble
from toughen.data import Data, ImageSet
from toughen.engine import Engine, EngineSettings, resolve_device
from toughen.evaluation import Channels, Subject, block_size
from toughen.threats import Threat
from toughen.training import Run
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.modules import copy_module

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


def checked_threat(threat: object) -> Threat:
    if not isinstance(threat, Threat):
        raise ToughenError(f"The threat is {threat!r}; write it like toughen.Threat('linf', 8 / 255).")
    return threat


def stored_path(run: Run | Location) -> Location:
    if (path := run.path if isinstance(run, Run) else run) is None:
        raise ToughenError("That run was not stored, as it had no `out`; it has only run.model, the best epoch.")
    return path


def open_subject(named: Model, model: nn.Module | str | None = None, checkpoint: str = "best") -> Subject:
    if isinstance(named, Run):
        if checkpoint != "best":
            return Subject.named(stored_path(named), named.model, checkpoint)
        return Subject(named.model, named.config.tables(), named.class_names, named.form, named.membership)
    return Subject.named(named, model, checkpoint)


def open_for_attack(
    named: Model, data: Data | None, options: Options, progress: bool
) -> tuple[Subject, ImageSet, Engine, Engine | None]:
    for key in options.keys() - Options.__optional_keys__:
        raise unknown("argument", key, sorted(Options.__optional_keys__ | {"attacks", "threat", "seed"}))
    subject = open_subject(named, options.get("model"), options.get("checkpoint", "best"))
    images = subject.test_images(data, options.get("limit"), options.get("image_size"), progress)
    module = subject.module(images.shape, options.get("weights"), options.get("mean"), options.get("std"))
    device = options.get("device") or (None if isinstance(named, nn.Module | Run) else "auto")
    engine, source = build_engine(module, images, device, options.get("engine")), None
    images.require_outputs(engine.classes)
    given = options.get("sources") or []
    sources = [open_subject(it) for it in (given if isinstance(given, list | tuple) else [given])]
    if any(it.class_names and subject.class_names and it.class_names != subject.class_names for it in sources):
        raise ToughenError("A source was trained on other classes than the model; use sources of the same task.")
    if members := [on_device(engine.device, it.module(images.shape)) for it in sources]:
        joined = Ensemble(members, engine.probe) if members[1:] else members[0]
        source = build_engine(joined, images, engine.device, options.get("engine"))
    return subject, images, engine, source


def _home(module: nn.Module, default: torch.device) -> torch.device:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), default)


def on_device(device: torch.device, module: nn.Module) -> nn.Module:
    """The caller's module is never moved."""
    return module if _home(module, device) == device else copy_module(module).to(device)


def build_engine(
    module: nn.Module, images: ImageSet, device: str | torch.device | None, settings: Mapping[str, Any] | None
) -> Engine:
    place = resolve_device(device or _home(module, images.device))
    example = images[: block_size(images, place)].to(place).pixels()
    return Engine(
        on_device(place, module), example, EngineSettings.parse(settings or {}, "engine."), 200 * len(images)
    )
