"""From what the user asked for to a finished run."""

import hashlib
import logging
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toughen.data import Data, Feed, ImageSet, Profile, open_split, source_name
from toughen.engine import copy_module, own_autograd, resolve_device, reusing_memory
from toughen.errors import ToughenError, brief
from toughen.methods import PARTS, Catalog, Method, with_own_parts
from toughen.models import Normalize, build, builder, call_factory, is_factory
from toughen.progress import say
from toughen.randomness import seeded
from toughen.runs import Facts, RunFolder, versions
from toughen.threats import Threat
from toughen.training.config import Config, merge, parse
from toughen.training.defaults import complete, default_model
from toughen.training.fit import fit
from toughen.training.loop import Trainer
from toughen.training.recipes import DESCRIBING_KEYS, read_recipe

log = logging.getLogger("toughen")

_MOST_CLASSES = 100_000


@dataclass
class Run:
    model: nn.Module = field(repr=False)  # the chosen checkpoint, in eval mode, on the training device
    config: Config = field(repr=False)
    history: list[dict[str, Any]] = field(repr=False)  # the lines of metrics.jsonl
    best_epoch: int
    class_names: tuple[str, ...] | None = field(repr=False)
    path: Path | None

    @property
    def threat(self) -> Threat:
        return self.config.threat

    @property
    def warnings(self) -> list[str]:
        """How training failed, if it did."""
        return [line["warning"] for line in self.history if "warning" in line]


def _require_trainable(images: ImageSet) -> None:
    present = len(images.labels.unique())
    if present < 2:
        raise ToughenError("All training images have the same label; a classifier needs at least 2 classes.")
    if images.classes > min(_MOST_CLASSES, max(1000, 2 * present, len(images.class_names or ()))):
        raise ToughenError(
            f"The label {images.classes - 1} is out of range, as only {present} classes occur and the limit is "
            f"{_MOST_CLASSES:,}; number the classes from 0 without gaps."
        )


def _make_model(model: nn.Module | str, images: ImageSet, profile: Profile) -> nn.Module:
    if isinstance(model, str) and not is_factory(model):
        return build(model, images.shape, images.classes, Normalize(profile.mean, profile.std))
    try:
        module = call_factory(model) if isinstance(model, str) else copy_module(model)
    except (TypeError, RuntimeError) as error:
        raise ToughenError(
            f"Training works on a copy of the module, which cannot be made ({brief(error)}); "
            "remove what copy.deepcopy cannot copy, or pass a file.py:factory."
        ) from error
    if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
        with torch.no_grad():
            module.eval()(images[:2].pixels(torch.float32))
    if not all(isinstance(value, torch.Tensor) for value in module.state_dict().values()):
        raise ToughenError("The model's state_dict holds more than tensors, which a run cannot store; use buffers.")
    module.zero_grad()
    return module if any(p.dtype == torch.float64 for p in module.parameters()) else module.float()


def _facts(images: ImageSet, model: nn.Module) -> Facts:
    layout = [re.sub(r"0x\w+", "", f"{type(layer).__name__}({layer.extra_repr()})") for layer in model.modules()]
    layout += [f"{name} {tuple(tensor.shape)}" for name, tensor in model.state_dict().items()]
    names = list(images.class_names) if images.class_names else None
    fingerprint = hashlib.sha256("\n".join(layout).encode()).hexdigest()
    start = hashlib.sha256()
    for tensor in model.parameters():
        start.update(repr(tensor.detach().flatten()[:16].tolist()).encode())
    return Facts(
        list(images.shape), images.classes, names, images.fingerprint(), fingerprint, start.hexdigest(), versions()
    )


def _describe(trainer: Trainer, held_out: int) -> str:
    config, parameters = trainer.config, sum(parameter.numel() for parameter in trainer.model.parameters())
    shape = "x".join(map(str, trainer.engine.probe.shape[1:]))
    return (
        f"Training {config.model or type(trainer.model).__name__} ({parameters:,} parameters) with "
        f"{config.method} against {config.threat}.\n"
        f"{len(trainer.data):,} images of {shape}, {held_out:,} more held out; "
        f"crop {config.augment.crop}, {'mirrored' if config.augment.flip else 'not mirrored'}.\n"
        f"{config.epochs} epochs, batch {config.batch_size}, {config.optimizer.name} at {config.lr:g} "
        f"({config.schedule.name}), on {trainer.engine.device}."
    )


def _choices(
    model: object, data: object, recipe: str | PathLike[str] | None, overrides: Mapping[str, Any], catalog: Catalog
) -> dict[str, Any]:
    if not (model is None or isinstance(model, str | nn.Module)):
        raise ToughenError(f"The model is a {type(model).__name__}; pass a name or a torch.nn.Module.")
    named = {"model": model if isinstance(model, str) else None, "data": source_name(data)}
    tables = read_recipe(recipe)
    if model is None and "model" not in overrides and is_factory(str(tables.get("model"))):
        raise ToughenError(f"A recipe never makes toughen run code; to run it, add --model {tables['model']}.")
    if tables.pop("format", None) and model is None and "model" not in tables | dict(overrides):
        raise ToughenError(f"{recipe} is from a run of your own module; pass that model too.")
    chosen = merge(tables, named | dict(overrides), catalog)
    for name, given in (("model", model), ("data", data)):
        if given is not None and named[name] is None:  # an object stands in for the recipe's name
            chosen.pop(name, None)
    if data is None and "data" not in chosen:
        raise ToughenError("There is no data to train on; name it with --data.")
    return chosen | ({"data": source_name(str(chosen["data"]))} if "data" in chosen else {})


def train(
    model: nn.Module | str | None,
    data: Data | None,
    overrides: Mapping[str, Any],
    recipe: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
) -> Run:
    # Whatever can be refused without the data is refused before the data is read.
    catalog = PARTS
    if overrides.get("method") is not None:
        spec, catalog = with_own_parts(overrides["method"], [*Config.model_fields, "format", *DESCRIBING_KEYS])
        overrides = {**overrides, "method": spec}
    chosen = _choices(model, data, recipe, overrides, catalog)
    asked, folder = parse(chosen, catalog), None if out is None else RunFolder(out)
    device = resolve_device(asked.device)
    if asked.model and not is_factory(asked.model):
        builder(asked.model)
    if folder:
        folder.require_usable()

    with own_autograd(), reusing_memory():
        with seeded(device, asked.seed, "data"):
            images = open_split(chosen["data"] if data is None else data, "train", asked.limit, asked.image_size)
        _require_trainable(images)
        profile = Profile.of(images)
        if not isinstance(model, nn.Module):
            model = chosen.setdefault("model", default_model(profile))
        with seeded(device, asked.seed, "model"):
            module = _make_model(model, images, profile).to(device)
        config = complete(chosen, profile, len(images), module, catalog)
        config.threat.require_smaller_than(images.shape)
        method = Method.build(config.method, config.parts, config.threat, catalog)
        if method.needs.validation and not config.validation:
            raise ToughenError(f"As it is set, {config.method} needs held-out images; set validation=0.02.")
        parts = {part.name: part.settings.model_dump(exclude_none=True) for part in method.parts}
        config = config.model_copy(update={"parts": parts})
        facts = _facts(images, module)

        finished = folder is not None and folder.has_finished(config.tables(), facts)
        # Not refused, or a script that builds its module without a seed could never resume.
        if folder and folder.is_run() and folder.facts().start_fingerprint != facts.start_fingerprint:
            log.warning("%s began from other weights than this module's; the stored run is used.", folder.path)
            facts.start_fingerprint = folder.facts().start_fingerprint
        if folder and finished:
            say(f"{folder.path} is already finished; nothing was changed.", progress)
            weights, history, best_epoch = folder.weights(), folder.metrics(), folder.facts().best_epoch or 0
        else:
            count = max(1, round(config.validation * len(images))) if config.validation else 0
            if len(images) - count < 2:
                raise ToughenError(f"A validation share of {config.validation:g} leaves too few images; lower it.")
            train_set, held_out = images.hold_out(count, config.seed) if count else (images, images[:0])
            trainer = Trainer(module, method, Feed(train_set, device), config)
            facts.classes = trainer.engine.classes
            facts.paths = {"update": trainer.update_pass.describe()}
            if method.adversary.attacks:
                facts.paths["attack"] = trainer.engine.describe()
            with folder.claimed(config.tables(), facts) if folder else nullcontext():
                say(_describe(trainer, count), progress)
                record = fit(trainer, held_out.to(device), folder, facts, progress)
                if folder:
                    folder.finish(facts)
            weights, history, best_epoch = record.best_weights, record.history, record.best_epoch
        module.load_state_dict(weights)
    run = Run(module.eval(), config, history, best_epoch, images.class_names, folder.path if folder else None)
    for warning in run.warnings:
        log.warning("Warning: %s", warning)
    return run
