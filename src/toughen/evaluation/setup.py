"""From what a caller names to an `Evaluator`: the model, its test images and its engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypedDict

import torch
from torch import nn

from toughen.attacks import Ensemble
from toughen.data import (
    Classes,
    Data,
    ImageSet,
    ResizeChoice,
    Sizing,
    TableChoices,
    TestImages,
    dataset_classes,
    least_outputs,
    match_classes,
    open_source,
    open_test,
    parse_classes,
    source_name,
    with_choices,
    with_choices_of,
)
from toughen.engine import Engine, EngineSettings, device_for, resolve_device
from toughen.evaluation.block_attack import block_size
from toughen.evaluation.evaluator import Evaluator
from toughen.models import Channels, LoadedModel, Model, TrainedModel, WeightSource, load_model
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.modules import copy_module
from toughen.utils.progress import say

_MOST_IMAGE_SIZE = 4096


class ModelOptions(TypedDict, total=False):
    """The keywords that complete a model which is not a run. `toughen.evaluate` documents them."""

    weights: WeightSource | None
    classes: Classes | None
    image_size: int | None
    crop_pct: float | None
    crop_mode: str | None
    interpolation: str | None
    mean: Channels
    std: Channels


class EvaluationOptions(ModelOptions, total=False):
    """The keywords that `evaluate`, `sweep` and `analyze` share. `toughen.evaluate` documents them."""

    image_column: str | None
    label_column: str | None
    image_folder: str | None
    limit: int | None
    device: str | None
    model: nn.Module | str | None
    checkpoint: str
    sources: Model | Sequence[Model] | None
    engine: Mapping[str, Any] | None
    distributed: bool


def open_evaluator(
    subject: Model,
    data: Data | None,
    options: EvaluationOptions,
    seed: int = 0,
    progress: bool = False,
    held_out: Mapping[str, int] | None = None,
) -> Evaluator:
    """Load a model and its test images, and put them on the device. The evaluator resumes if it is interrupted.

    `held_out` are the test images of a run. A model without its own is tested on those, to compare the two.
    """
    require_known_keywords(options, EvaluationOptions.__optional_keys__ | {"attacks", "threat", "seed"})
    loaded, sizing = open_model(subject, options)
    record = loaded.info.record
    if held_out and not record.held_out:
        loaded = replace(loaded, info=replace(loaded.info, record=replace(record, held_out=dict(held_out))))
    choices = TableChoices(options.get("image_column"), options.get("label_column"), options.get("image_folder"))
    test = load_test_images(loaded, data, choices, options.get("limit"), sizing, progress)
    loaded = loaded.as_variant_for(test.images)
    device = options.get("device")
    if device is None and not isinstance(subject, nn.Module | TrainedModel):  # those stay where they are
        device = "auto"
    names = loaded.info.class_names
    classes = len(names) if names else least_outputs(test.images)
    engine = build_engine(loaded.module(test.images.shape), test.images, device, options.get("engine"), classes)
    if not loaded.info.config:  # a run was trained on the output that is taken
        engine.reader.choice.require_no_rivals()
    are_chosen = options.get("classes") is not None
    class_map = match_classes([test.images], engine.classes, names, dataset_classes(data), are_chosen)
    if description := class_map.describe():
        say(description, progress)
    test = replace(test, images=class_map.in_datas_words().applied_to(test.images), class_map=class_map)
    source = _source_engine(options.get("sources"), loaded, engine, test.images, options.get("engine"))
    return Evaluator(
        engine,
        test,
        loaded.info,
        seed,
        source,
        progress=progress,
        resumable=True,
        knows_normalisation=loaded.knows_normalisation,
    )


def require_known_keywords(options: Mapping[str, object], known: Collection[str]) -> None:
    """Refuse a keyword that a public function does not take."""
    unknown_keys = options.keys() - known
    if unknown_keys:
        raise unknown("argument", min(unknown_keys), sorted(known))


def open_model(subject: Model, options: EvaluationOptions) -> tuple[LoadedModel, Sizing]:
    """Return a model, and how images are sized for it: as it says itself, unless the options say otherwise."""
    image_size = options.get("image_size")
    chosen = ResizeChoice(options.get("crop_mode"), options.get("crop_pct"), options.get("interpolation"))
    chosen.require_valid()
    loaded = load_model(
        subject,
        own_module=options.get("model"),
        checkpoint=options.get("checkpoint", "best"),
        weights=options.get("weights"),
        mean=options.get("mean"),
        std=options.get("std"),
    )
    classes = options.get("classes")
    if classes is not None:
        loaded = loaded.with_class_names(parse_classes(classes))
    if image_size is not None and (loaded.is_run or not 1 <= image_size <= _MOST_IMAGE_SIZE):
        raise ToughenError(
            f"An image size runs from 1 to {_MOST_IMAGE_SIZE}, and a run has its own; drop or change --image-size."
        )
    if loaded.is_run and chosen != ResizeChoice():
        raise ToughenError("A run resizes images as in training; drop --crop-pct, --crop-mode and --interpolation.")
    return loaded, loaded.sizing(image_size, chosen)


def load_test_images(
    loaded: LoadedModel, data: Data | None, choices: TableChoices, limit: int | None, sizing: Sizing, progress: bool
) -> TestImages:
    """Return the images to test a model on: in its own format, and new to it."""
    info = loaded.info
    if limit is not None and limit < 1:
        raise ToughenError(f"A limit of {limit} leaves no image; use 1 or more.")
    own_data = info.config.get("data")
    commit = None
    if own_data is not None:
        commit = info.commits.get(own_data) if data is None else None
        data = own_data if data is None else with_choices_of(data, own_data)
    if data is None:
        raise ToughenError("The model does not know where its test images are; name them with --data.")
    data = with_choices(data, choices)
    source = open_source(data, progress, info.class_names or (), commit)
    is_own_source = own_data is not None and source_name(data) == own_data
    if is_own_source and info.commits:  # the set may have changed on the Hub since
        is_own_source = source.commit in info.commits.values()

    if source.in_memory and not loaded.resizes_arrays:
        sizing = sizing._replace(image_format=None)
    test = open_test(source, sizing, limit, info.record, is_own_source, progress)
    if loaded.is_run and info.image_format and test.images.shape != info.image_format.shape:
        trained = "x".join(map(str, info.image_format.shape))
        given = "x".join(map(str, test.images.shape))
        raise ToughenError(
            f"The run was trained on {trained} images, but these are {given}; pass data like its own."
        )
    return test


def build_engine(
    module: nn.Module,
    images: ImageSet,
    device: str | torch.device | None,
    settings: Mapping[str, Any] | None,
    classes: int | None = None,
) -> Engine:
    """Return an engine for attacking these images: on `device`, or else where the module is.

    `classes` are the outputs to expect of the module. By default they are the images' classes.
    """
    place = resolve_device(device or _device_of(module) or images.device)
    place = device_for(module, images.shape, place, is_default=device == "auto")
    example = images[: block_size(images, place)].to(place).pixels()
    parsed = EngineSettings.parse(settings or {}, "engine.")
    return Engine(on_device(module, place), example, parsed, classes or images.classes)


def on_device(module: nn.Module, device: torch.device) -> nn.Module:
    """Return the module if it is on the device, or else a copy there. The caller's module is never moved."""
    if _device_of(module) in (None, device):
        return module
    return copy_module(module).to(device)


def _device_of(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in chain(module.parameters(), module.buffers())), None)


def _source_engine(
    sources: Model | Sequence[Model] | None,
    target: LoadedModel,
    engine: Engine,
    images: ImageSet,
    settings: Mapping[str, Any] | None,
) -> Engine | None:
    """Return one engine for the models that a transfer attack is crafted on."""
    if sources is None:
        return None
    listed: Any = sources if isinstance(sources, list | tuple) else [sources]
    members = []
    for source in listed:
        loaded = load_model(source)
        names = loaded.info.class_names
        if names and target.info.class_names and names != target.info.class_names:
            raise ToughenError(
                "A source was trained on other classes than the model; use sources of the same task."
            )
        member = loaded.module(images.shape)
        members.append(on_device(member, device_for(member, images.shape, engine.device, is_default=False)))
    if not members:
        return None
    module = members[0] if len(members) == 1 else Ensemble(members, engine.probe)
    return build_engine(module, images, engine.device, settings)
