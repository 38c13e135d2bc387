"""From what a caller names to an `Evaluator`: the model, its test images and its engine."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, TypedDict

import torch
from torch import nn

from toughen.attacks import Ensemble
from toughen.data import Data, ImageSet, ResizeChoice, Sizing, TestImages, open_source, open_test, source_name
from toughen.engine import Engine, EngineSettings, device_for, resolve_device
from toughen.evaluation.block_attack import block_size
from toughen.evaluation.evaluator import Evaluator
from toughen.models import Channels, LoadedModel, Model, TrainedModel, WeightSource, load_model
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.modules import copy_module

_MOST_IMAGE_SIZE = 4096
_EXPECTED_PASSES_AN_IMAGE = 200


class ModelOptions(TypedDict, total=False):
    """The keywords that complete a model which is not a run. `toughen.evaluate` documents them."""

    weights: WeightSource | None
    image_size: int | None
    crop_pct: float | None
    crop_mode: str | None
    interpolation: str | None
    mean: Channels
    std: Channels


class EvaluationOptions(ModelOptions, total=False):
    """The keywords that `evaluate`, `sweep` and `analyze` share. `toughen.evaluate` documents them."""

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
    test = load_test_images(loaded, data, options.get("limit"), sizing, progress)
    loaded = loaded.as_variant_for(test.images)
    device = options.get("device")
    if device is None and not isinstance(subject, nn.Module | TrainedModel):  # those stay where they are
        device = "auto"
    engine = build_engine(loaded.module(test.images.shape), test.images, device, options.get("engine"))
    if not loaded.info.config:  # a run was trained on the output that is taken
        engine.reader.choice.require_no_rivals()
    test.images.require_outputs(engine.classes)
    source = _source_engine(options.get("sources"), loaded, engine, test.images, options.get("engine"))
    return Evaluator(engine, test, loaded.info, seed, source, progress=progress, resumable=True)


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
    if image_size is not None and (loaded.is_run or not 1 <= image_size <= _MOST_IMAGE_SIZE):
        raise ToughenError(
            f"An image size runs from 1 to {_MOST_IMAGE_SIZE}, and a run has its own; drop or change --image-size."
        )
    if loaded.is_run and chosen != ResizeChoice():
        raise ToughenError("A run resizes images as in training; drop --crop-pct, --crop-mode and --interpolation.")
    return loaded, loaded.sizing(image_size, chosen)


def load_test_images(
    loaded: LoadedModel, data: Data | None, limit: int | None, sizing: Sizing, progress: bool
) -> TestImages:
    """Return the images to test a model on: in its own format, with its own labels, and new to it."""
    info = loaded.info
    if limit is not None and limit < 1:
        raise ToughenError(f"A limit of {limit} leaves no image; use 1 or more.")
    own_data = info.config.get("data")
    if data is None and own_data is None:
        raise ToughenError("The model does not know where its test images are; name them with --data.")
    source = open_source(str(own_data) if data is None else data, progress, info.class_names or ())
    is_own_source = data is None or (own_data is not None and source_name(data) == own_data)

    if source.in_memory and not loaded.resizes_arrays:
        sizing = sizing._replace(image_format=None)
    test = open_test(source, sizing, limit, info.record, is_own_source, progress)
    if loaded.is_run and info.image_format and test.images.shape != info.image_format.shape:
        trained = "x".join(map(str, info.image_format.shape))
        given = "x".join(map(str, test.images.shape))
        raise ToughenError(
            f"The run was trained on {trained} images, but these are {given}; pass data like its own."
        )
    return replace(test, images=test.images.relabelled(info.class_names))


def build_engine(
    module: nn.Module, images: ImageSet, device: str | torch.device | None, settings: Mapping[str, Any] | None
) -> Engine:
    """Return an engine for attacking these images: on `device`, or else where the module is."""
    place = resolve_device(device or _device_of(module) or images.device)
    place = device_for(module, images.shape, place, is_default=device == "auto")
    example = images[: block_size(images, place)].to(place).pixels()
    parsed = EngineSettings.parse(settings or {}, "engine.")
    return Engine(
        on_device(module, place), example, parsed, _EXPECTED_PASSES_AN_IMAGE * len(images), images.classes
    )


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
