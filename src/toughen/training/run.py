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

from torch import nn

from toughen.data import (
    Data,
    Feed,
    Form,
    ImageSet,
    Membership,
    Profile,
    Splits,
    open_source,
    open_training,
    source_name,
)
from toughen.engine import own_autograd, resolve_device, reusing_memory
from toughen.errors import ToughenError
from toughen.methods import PARTS, Catalog, Method, with_own_parts
from toughen.models import is_factory
from toughen.progress import say
from toughen.randomness import seeded
from toughen.runs import Facts, RunFolder, versions
from toughen.threats import Threat
from toughen.training.config import Config, merge, parse
from toughen.training.defaults import complete, default_model
from toughen.training.fit import fit
from toughen.training.loop import Trainer
from toughen.training.recipes import DESCRIBING_KEYS, read_recipe
from toughen.training.start import Start, with_earlier_run
from toughen.training.summary import describe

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
    form: Form = field(repr=False)  # what its images are brought to
    membership: Membership = field(repr=False)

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
        raise ToughenError("The limit leaves images of one class only; raise it.")
    if images.classes > min(_MOST_CLASSES, max(1000, 2 * present, len(images.class_names or ()))):
        raise ToughenError(
            f"The label {images.classes - 1} is out of range, as only {present} classes occur and the limit is "
            f"{_MOST_CLASSES:,}; number the classes from 0 without gaps."
        )


def _facts(splits: Splits, model: nn.Module) -> Facts:
    images = splits.train
    layout = [re.sub(r"0x\w+", "", f"{type(layer).__name__}({layer.extra_repr()})") for layer in model.modules()]
    layout += [f"{name} {tuple(tensor.shape)}" for name, tensor in model.state_dict().items()]
    names = list(images.class_names) if images.class_names else None
    fingerprint = hashlib.sha256("\n".join(layout).encode()).hexdigest()
    start = hashlib.sha256()
    for tensor in model.parameters():
        start.update(repr(tensor.detach().flatten()[:16].tolist()).encode())
    return Facts(
        list(images.shape),
        images.classes,
        names,
        splits.fingerprint(),
        fingerprint,
        start.hexdigest(),
        versions(),
        bits=splits.form.bits,
    )


def _validation(splits: Splits, config: Config) -> tuple[ImageSet, ImageSet]:
    """The images to train on, and those that choose the checkpoint."""
    images = splits.train
    if not config.validation or splits.validation:
        return images, splits.validation if config.validation and splits.validation else images[:0]
    count = max(1, round(config.validation * len(images)))
    if len(images) - count < 2:
        raise ToughenError(f"A validation share of {config.validation:g} leaves too few images; lower it.")
    return images.hold_out(count, config.seed)


def _choices(
    model: object,
    data: object,
    extra: object,
    recipe: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    catalog: Catalog,
) -> dict[str, Any]:
    if not (model is None or isinstance(model, str | nn.Module)):
        raise ToughenError(f"The model is a {type(model).__name__}; pass a name or a torch.nn.Module.")
    named = {"model": model if isinstance(model, str) else None, "data": source_name(data)}
    named["extra.data"] = source_name(extra)
    tables = read_recipe(recipe)
    if model is None and "model" not in overrides and is_factory(str(tables.get("model"))):
        raise ToughenError(f"A recipe never makes toughen run code; to run it, add --model {tables['model']}.")
    if tables.pop("format", None) and model is None and "model" not in tables | dict(overrides):
        raise ToughenError(f"{recipe} is from a run of your own module; pass that model too.")
    chosen = merge(tables, named | dict(overrides), catalog)
    for name, given in (("model", model), ("data", data), ("extra.data", extra)):
        if given is not None and named[name] is None:  # an object stands in for the recipe's name
            chosen.pop(name, None)
    if data is None and "data" not in chosen:
        raise ToughenError("There is no data to train on; name it with --data.")
    if "extra.share" in overrides and extra is None and "extra.data" not in chosen:
        raise ToughenError("extra.share has no effect without extra images; name them with --extra.")
    chosen |= {key: source_name(str(chosen[key])) for key in ("data", "extra.data") if key in chosen}
    return with_earlier_run(chosen, isinstance(model, nn.Module))


def train(
    model: nn.Module | str | None,
    data: Data | None,
    overrides: Mapping[str, Any],
    recipe: str | PathLike[str] | None = None,
    out: str | PathLike[str] | None = None,
    progress: bool = True,
    extra: Data | None = None,
) -> Run:
    # Whatever can be refused without the data is refused before the data is read.
    catalog = PARTS
    if overrides.get("method") is not None:
        spec, catalog = with_own_parts(overrides["method"], [*Config.model_fields, "format", *DESCRIBING_KEYS])
        overrides = {**overrides, "method": spec}
    chosen = _choices(model, data, extra, recipe, overrides, catalog)
    asked, folder = parse(chosen, catalog), None if out is None else RunFolder(out)
    device = resolve_device(asked.device)
    start = Start.of(asked)
    sizing = start.sizing(isinstance(model, nn.Module))
    if folder:
        folder.require_usable()

    with own_autograd(), reusing_memory():
        with seeded(device, asked.seed, "data"):
            source = open_source(chosen["data"] if data is None else data, progress)
            extra = asked.extra.data if extra is None else extra
            more = None if extra is None else open_source(extra, progress)
        splits = open_training(source, sizing, asked.holdout, asked.limit, more, start.membership, progress)
        _require_trainable(images := splits.train)
        profile = Profile.of(images)
        if not isinstance(model, nn.Module):
            model = chosen.setdefault("model", default_model(profile))
        with seeded(device, asked.seed, "model"):
            module = start.model(model, images, profile).to(device)
        fine_tuning = start.has_learned(module)
        config = complete(chosen, profile, splits, module, fine_tuning, catalog)
        config.threat.require_smaller_than(images.shape)
        method = Method.build(config.method, config.parts, config.threat, catalog)
        if method.needs.validation and not config.validation:
            raise ToughenError(f"As it is set, {config.method} needs held-out images; set validation=0.02.")
        parts = {part.name: part.settings.model_dump(exclude_none=True) for part in method.parts}
        config = config.model_copy(update={"parts": parts})
        facts = _facts(splits, module)

        finished = folder is not None and folder.has_finished(config.tables(), facts)
        # Not refused, or a script that builds its module without a seed could never resume.
        if folder and folder.is_run() and folder.facts().start_fingerprint != facts.start_fingerprint:
            log.warning("%s began from other weights than this module's; the stored run is used.", folder.path)
            facts.start_fingerprint = folder.facts().start_fingerprint
        if folder and finished:
            say(f"{folder.path} is already finished; nothing was changed.", progress)
            weights, history, best_epoch = folder.weights(), folder.metrics(), folder.facts().best_epoch or 0
        else:
            train_set, held_out = _validation(splits, config)
            trainer = Trainer(module, method, Feed(train_set, device, splits.extra, config.extra.share), config)
            facts.classes = trainer.engine.classes
            facts.paths = {"update": trainer.update_pass.describe()}
            if method.adversary.attacks:
                facts.paths["attack"] = trainer.engine.describe()
            with folder.claimed(config.tables(), facts) if folder else nullcontext():
                if folder:
                    folder.write_membership(splits.membership)
                say(describe(trainer, splits, len(held_out), fine_tuning), progress)
                record = fit(trainer, held_out.to(device), folder, facts, progress)
                if folder:
                    folder.finish(facts)
            weights, history, best_epoch = record.best_weights, record.history, record.best_epoch
        module.load_state_dict(weights)
    path = folder.path if folder else None
    run = Run(module.eval(), config, history, best_epoch, images.class_names, path, splits.form, splits.membership)
    for warning in run.warnings:
        log.warning("Warning: %s", warning)
    return run
