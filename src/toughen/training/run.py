"""From what the user asked for to a finished run."""

import hashlib
import logging
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

from torch import nn

from toughen.config.recipes import DESCRIBING_KEYS, read_recipe
from toughen.config.schema import Config, merge, parse, plain_defaults
from toughen.data import (
    Data,
    ImageFormat,
    ImageSet,
    ImageStatistics,
    SplitRecord,
    Splits,
    open_source,
    open_training,
    source_name,
)
from toughen.engine import Engine, peak_operations, resolve_device
from toughen.methods import PARTS, Method, PartRegistry, with_own_parts
from toughen.models import is_factory
from toughen.runs import RunFolder, RunMetadata, require_tensorboard, versions
from toughen.threats import Threat
from toughen.training.defaults import complete, default_model
from toughen.training.job import Job
from toughen.training.plan import Planner, stored_plan
from toughen.training.start import Start, with_earlier_run
from toughen.utils.allocator import reusing_memory
from toughen.utils.distributed import joining, own_device
from toughen.utils.errors import ToughenError
from toughen.utils.modules import own_autograd
from toughen.utils.random import seeded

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
    form: ImageFormat = field(repr=False)  # what its images are brought to
    membership: SplitRecord = field(repr=False)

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


def _facts(splits: Splits, model: nn.Module) -> RunMetadata:
    images = splits.train
    layout = [re.sub(r"0x\w+", "", f"{type(layer).__name__}({layer.extra_repr()})") for layer in model.modules()]
    layout += [f"{name} {tuple(tensor.shape)}" for name, tensor in model.state_dict().items()]
    names = list(images.class_names) if images.class_names else None
    fingerprint = hashlib.sha256("\n".join(layout).encode()).hexdigest()
    start = hashlib.sha256()
    for tensor in model.parameters():
        start.update(repr(tensor.detach().flatten()[:16].tolist()).encode())
    return RunMetadata(
        list(images.shape),
        images.classes,
        names,
        splits.fingerprint(),
        fingerprint,
        start.hexdigest(),
        versions(),
        bits=splits.image_format.bits,
    )


def _choices(
    model: object,
    data: object,
    extra: object,
    recipe: str | PathLike[str] | None,
    overrides: Mapping[str, Any],
    catalog: PartRegistry,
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
    distributed: bool = True,
    started: float | None = None,
) -> Run:
    """`started` is when the command began, by `time.monotonic`."""
    started = time.monotonic() if started is None else started
    # Whatever can be refused without the data is refused before the data is read.
    catalog = PARTS
    if overrides.get("method") is not None:
        spec, catalog = with_own_parts(overrides["method"], [*Config.model_fields, "format", *DESCRIBING_KEYS])
        overrides = {**overrides, "method": spec}
    chosen = _choices(model, data, extra, recipe, overrides, catalog)
    asked, folder = parse(chosen, catalog), None if out is None else RunFolder(out)
    device = resolve_device(own_device(asked.device) if distributed else asked.device)
    start = Start.of(asked)
    sizing = start.sizing(isinstance(model, nn.Module))
    if asked.tensorboard:
        require_tensorboard()
        if folder is None:
            raise ToughenError("TensorBoard's files go in the run's folder; give an `out`.")

    with own_autograd(), reusing_memory(), joining(device, distributed) as ranks:
        progress = progress and ranks.leads
        if folder:
            ranks.on_leader(folder.require_usable)
        with seeded(device, asked.seed, "data"):
            source = open_source(chosen["data"] if data is None else data, progress)
            extra = asked.extra.data if extra is None else extra
            more = None if extra is None else open_source(extra, progress)
        splits = open_training(source, sizing, asked.holdout, asked.limit, more, start.membership, progress)
        _require_trainable(images := splits.train)
        profile = ImageStatistics.of(images)
        planner = None
        if asked.minutes and folder and "minutes" in (stored := ranks.on_leader(folder.stored_config)):
            chosen = stored_plan(stored, catalog) | chosen
        elif asked.minutes:
            seconds = max(60 * asked.minutes - (time.monotonic() - started), 1)  # decoding may have taken much
            operations = ranks.count * min(ranks.gathered(seconds * peak_operations(device)))
            planner = Planner(
                dict(chosen),
                profile,
                len(images),
                images.classes,
                device,
                operations,
                catalog,
                len(splits.extra or ()),
            )
        if not isinstance(model, nn.Module):
            model = chosen["model"] = chosen.get("model") or (
                planner.model() if planner else default_model(profile)
            )
        with seeded(device, asked.seed, "model"):
            module = start.model(model, images, profile).to(device)
        fine_tuning = start.has_learned(module)
        if planner:
            example = Engine(module, images[:2].to(device).pixels()).probe  # which names a model that cannot run
            chosen = planner.settings(module, example, fine_tuning) | chosen
        config = complete(chosen, profile, splits, module, fine_tuning, catalog)
        config.threat.require_smaller_than(images.shape)
        method = Method.build(config.method, config.parts, config.threat, catalog)
        if method.needs.validation and not config.validation:
            raise ToughenError(f"As it is set, {config.method} needs held-out images; set validation=0.02.")
        parts = {part.name: part.settings.model_dump(exclude_none=True) for part in method.parts}
        config = config.model_copy(update={"parts": parts})
        job = Job(module, method, splits, config, _facts(splits, module), plain_defaults(catalog), fine_tuning)
        record = job.carry_out(folder, device, ranks, started, progress)
        module.load_state_dict(record.best_weights)
    path, history, best_epoch = folder.path if folder else None, record.history, record.best_epoch
    run = Run(
        module.eval(), config, history, best_epoch, images.class_names, path, splits.image_format, splits.record
    )
    for warning in run.warnings if ranks.leads else ():
        log.warning("Warning: %s", warning)
    return run
