"""Make every choice for a run: open the model and the data, and resolve the config."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from toughen.config import (
    ComputeBudget,
    Config,
    DataSummary,
    ModelSummary,
    Request,
    Resolution,
    choose_model,
    resolve_config,
    resuming,
    starting_from,
)
from toughen.data import (
    SPLIT_VERSION,
    ClassMap,
    Data,
    ImageSet,
    Levels,
    Sizing,
    SplitRecord,
    Splits,
    dataset_classes,
    open_source,
    open_training,
    require_learnable,
)
from toughen.engine import Engine, device_for, forward_operations, peak_operations
from toughen.evaluation import run_warnings
from toughen.methods import Method
from toughen.models import (
    MOST_CLASSES,
    BuiltInNetwork,
    LibraryNetwork,
    LoadedModel,
    ModelInfo,
    ModelPath,
    Normalize,
    StoredRun,
    WeightSource,
    load_model,
    parse_model,
    parse_model_name,
    stored_network,
)
from toughen.runs import RunFolder, RunMetadata
from toughen.training.classes import ClassChoice
from toughen.training.identity import RequestedRun, initial_metadata, own_module_fingerprint, starting_weights
from toughen.training.tensorboard import require_tensorboard
from toughen.utils.distributed import Ranks
from toughen.utils.errors import ToughenError
from toughen.utils.progress import say
from toughen.utils.random import seeded

log = logging.getLogger("toughen")


@dataclass(frozen=True)
class Objects:
    """What a caller has passed as Python objects, where the settings could only hold a name."""

    module: nn.Module | None = None
    data: Data | None = None
    extra: Data | None = None
    weights: WeightSource | None = None


@dataclass(frozen=True)
class PreparedRun:
    """A run whose every choice is made."""

    module: nn.Module
    device: torch.device
    method: Method
    splits: Splits
    resolution: Resolution
    requested: RequestedRun
    original: nn.Module | None  # the caller's, of which `module` is a copy


def without_replaced_names(request: Request, objects: Objects) -> Request:
    """Drop the names that a recipe gives for what the caller has passed as an object."""
    replaced = {
        "model": objects.module,
        "data": objects.data,
        "extra.data": objects.extra,
        "weights": objects.weights,
    }
    chosen = {key: value for key, value in request.chosen.items() if replaced.get(key) is None}
    return replace(request, chosen=chosen)


def require_inputs(request: Request, objects: Objects, folder: RunFolder | None) -> None:
    """Refuse whatever can be refused before the data is read."""
    if request.recipe_needs_module and objects.module is None:
        raise ToughenError("The recipe is from a run of your own module; pass that model too.")
    if objects.data is None and "data" not in request.chosen:
        raise ToughenError("There is no data to train on; name it with --data.")
    if "extra.share" in request.overridden and objects.extra is None and "extra.data" not in request.chosen:
        raise ToughenError("extra.share has no effect without extra images; name them with --extra.")
    if request.config.tensorboard:
        require_tensorboard()
        if folder is None:
            raise ToughenError("TensorBoard's files go in the run's folder; give an `out`.")


def prepare_run(
    request: Request,
    objects: Objects,
    folder: RunFolder | None,
    device: torch.device,
    ranks: Ranks,
    started: float,
    progress: bool,
) -> PreparedRun:
    """Open all that the request names, and resolve its config. The arguments are those of `train`."""
    is_default_device = request.config.device == "auto"
    request = _with_run_as_weights(request, objects)
    split_version = SPLIT_VERSION
    has_begun = False
    if folder is not None:
        request, split_version, has_begun = _with_stored_run(request, folder, ranks)
    with seeded(device, request.config.seed, "model"):
        loaded = _open_model(request, objects)
    earlier = _earlier_run(loaded, split_version)
    if ranks.leads:
        for warning in run_warnings(earlier):
            log.warning("Warning for the run that this one starts from: %s", warning)
    if earlier.threat is not None:  # an export has no config, but names its threat
        request = starting_from(request, {"norm": earlier.threat.norm, "eps": earlier.threat.eps, **earlier.config})

    stored = ranks.on_leader(folder.metadata) if folder and has_begun else None
    sizing = training_sizing(request.config, loaded, earlier, stored)
    splits = _open_data(request, objects, sizing, earlier.record, split_version, stored, device, progress)
    data = DataSummary.of(splits)
    budget = None
    minutes = None if has_begun else request.config.minutes  # a second timing might choose otherwise
    if minutes:
        budget = _measure_budget(minutes, started, device, ranks)
    if loaded is None:
        name = choose_model(request, data, budget)
        loaded = LoadedModel(BuiltInNetwork(name), mean=request.config.mean, std=request.config.std)
        request = request.inheriting({"model": name})
    if not has_begun:
        _require_named_variant(loaded, splits.train, ranks)

    pretrained = request.config.pretrained
    chosen_classes = request.config.classes
    classes = ClassChoice(tuple(chosen_classes) if chosen_classes else None, dataset_classes(objects.data), stored)
    loaded = classes.named(loaded)
    if loaded.name is not None:
        splits = _relabelled(splits, classes.for_network(splits, loaded, pretrained), progress)
    with seeded(device, request.config.seed, "model"):
        normalize = Normalize(data.statistics.mean, data.statistics.std)
        module = loaded.module_to_train(splits.train, normalize, pretrained)
    planned_device = device
    device = device_for(module, splits.train.shape, device, is_default_device, to_train=True)
    if minutes and device != planned_device:
        budget = _measure_budget(minutes, started, device, ranks)
    module = module.to(device)
    # An engine names the cause if the module cannot run on these images.
    needs_probe = budget is not None or loaded.name is None
    probe = None
    if needs_probe:
        expected = splits.train.classes if loaded.name else classes.expected_outputs(splits, loaded)
        engine = Engine(module, splits.train[:2].to(device).pixels(), expected_classes=expected)
        probe = engine.probe
        if not has_begun:
            engine.reader.choice.require_no_rivals()
        if loaded.name is None:
            splits = _relabelled(splits, classes.for_module(splits, loaded, engine.classes), progress)
    operations = forward_operations(module, probe) if probe is not None and budget is not None else 0.0
    model = ModelSummary.of(module, loaded.learned_from(pretrained), operations)

    resolution = resolve_config(request, data, model, budget)
    config = resolution.config
    method = Method.build(config.method, config.parts, config.threat, request.registry)
    if method.adversary.attacks and config.threat.is_norm and "eps" not in request.chosen and not has_begun:
        require_learnable(splits.train, config.eps, config.threat.geometry.order)
    metadata = initial_metadata(splits, config.data, loaded, module)
    shared = config.model_dump(exclude={"data": True, "weights": True, "device": True, "extra": {"data"}})
    ranks.require_same("settings, data or models", (shared, metadata.data_fingerprint, metadata.model_fingerprint))
    fingerprint = own_module_fingerprint(loaded, module, splits.train.shape) if folder else None
    start = starting_weights(loaded, module) if folder else None
    requested = RequestedRun.of(request, config, method, metadata, fingerprint, start, split_version)
    return PreparedRun(module, device, method, splits, resolution, requested, objects.module)


def _with_run_as_weights(request: Request, objects: Objects) -> Request:
    """Turn a run that is named as the model into the weights to start from, with that run's network."""
    chosen = dict(request.chosen)
    if "model" in chosen:
        spec = parse_model(chosen["model"], prefer_run=False)
        if isinstance(spec, LibraryNetwork):  # a folder's name holds its library and its absolute path
            return replace(request, chosen=chosen | {"model": spec.name})
        if isinstance(spec, ModelPath):
            raise ToughenError(
                f"{spec.path} cannot be trained, as its graph is fixed for inference; name the model that it was "
                "exported from, with its --weights."
            )
        if not isinstance(spec, StoredRun):
            return request
        if "weights" in chosen or objects.weights is not None:
            raise ToughenError(f"The run {chosen['model']} has its own weights; drop --weights.")
        del chosen["model"]
        chosen["weights"] = str(spec.folder.path.resolve())
    if objects.module is not None or ("weights" not in chosen and objects.weights is None):
        return request
    path = Path(chosen.get("weights", "the run"))
    network = stored_network(RunFolder.existing(path)) if "weights" in chosen and path.is_dir() else None
    if network is None:
        raise ToughenError(f"{path} does not bring its architecture; pass it as --weights, and name a --model.")
    return replace(request, chosen=chosen).inheriting({"model": network.name})


def _with_stored_run(request: Request, folder: RunFolder, ranks: Ranks) -> tuple[Request, int, bool]:
    """Return the request with the defaults of the run in `folder`, its split version, and whether it exists."""
    ranks.on_leader(folder.require_usable)
    if not ranks.on_leader(folder.has_config):
        return request, SPLIT_VERSION, False
    identity = ranks.on_leader(folder.identity)
    request = resuming(request, ranks.on_leader(folder.config), identity.chosen if identity else None)
    return request, ranks.on_leader(folder.split_version), True


def _open_model(request: Request, objects: Objects) -> LoadedModel | None:
    """Return the model that training starts from, or None if that depends on the data."""
    weights = objects.weights or request.settings.get("weights")
    config = request.config
    if objects.module is not None:
        return load_model(objects.module, weights=weights, mean=config.mean, std=config.std)
    if "model" not in request.settings:
        return None
    name = request.settings["model"]
    spec = parse_model_name(name) or parse_model(name, prefer_run=False)
    return load_model(spec, weights=weights, mean=config.mean, std=config.std)


def _require_named_variant(loaded: LoadedModel, images: ImageSet, ranks: Ranks) -> None:
    """Refuse weights that are of another network than the run would record, and say what was chosen of them."""
    variant = loaded.as_variant_for(images)
    if variant.name != loaded.name:
        raise ToughenError(
            f"The statistics in {loaded.weights_origin} are those of {variant.name}; pass that as --model, or "
            f"{loaded.name}-relu for the plain network."
        )
    if ranks.leads:
        for note in variant.info.notes.values():
            log.warning("Warning: %s", note)


def _earlier_run(loaded: LoadedModel | None, split_version: int) -> ModelInfo:
    """Return what the run that the model is from passes on to this one."""
    if loaded is None:
        return ModelInfo()
    if not loaded.is_recognised:
        return loaded.info
    # The user did not name that run, so it sets nothing. But what it has seen still cannot test this one.
    return ModelInfo(record=loaded.info.record) if split_version > 1 else ModelInfo()


def training_sizing(
    config: Config, loaded: LoadedModel | None, earlier: ModelInfo, stored: RunMetadata | None = None
) -> Sizing:
    """Return how to size a run's images.

    Args:
        config: The run's settings.
        loaded: The model that it starts from, or None if that depends on the data.
        earlier: What that model passes on.
        stored: The run's metadata, if it has begun. It then resizes as it did, whatever the model says today.
    """
    image_format = earlier.image_format
    if loaded is not None and loaded.is_backbone:
        image_format = None
    if image_format is not None and image_format.levels.is_legacy:
        image_format = image_format._replace(levels=Levels())
    if loaded is None:
        sizing = Sizing(config.image_size, BuiltInNetwork.usual_image_size, chosen=config.resize)
    else:
        sizing = loaded.sizing(config.image_size, config.resize)._replace(image_format=image_format, levels=None)
    if stored is None:
        return sizing
    if image_format is None:
        return sizing._replace(usual_resize=stored.image_format.resize)
    return sizing._replace(image_format=stored.image_format)


def _open_data(
    request: Request,
    objects: Objects,
    sizing: Sizing,
    earlier: SplitRecord,
    split_version: int,
    stored: RunMetadata | None,
    device: torch.device,
    progress: bool,
) -> Splits:
    asked = request.config
    extra_data = asked.extra.data if objects.extra is None else objects.extra
    known_classes = asked.classes or (stored.class_names if stored else None) or ()
    commit = stored.commits.get(str(asked.data)) if stored and stored.commits else None
    with seeded(device, asked.seed, "data"):
        data = request.chosen["data"] if objects.data is None else objects.data
        source = open_source(data, progress, known_classes, commit)
        extra = None if extra_data is None else open_source(extra_data, progress, known_classes)
    splits = open_training(source, sizing, asked.holdout, asked.limit, extra, earlier, progress, split_version)
    _require_trainable(splits.train)
    return splits


def _relabelled(splits: Splits, class_map: ClassMap, progress: bool) -> Splits:
    """Return the splits with the model's outputs as their labels, and say which those are."""
    if description := class_map.describe():
        say(description, progress)
    return splits.relabelled(class_map)


def _require_trainable(images: ImageSet) -> None:
    present = len(images.labels.unique())
    if present < 2:
        raise ToughenError("The limit leaves images of one class only; raise it.")
    plausible_classes = max(1000, 2 * present, len(images.class_names or ()))
    if images.classes > min(MOST_CLASSES, plausible_classes):
        raise ToughenError(
            f"The label {images.classes - 1} is out of range, as only {present} classes occur and the limit is "
            f"{MOST_CLASSES:,}; number the classes from 0 without gaps."
        )


def _measure_budget(minutes: float, started: float, device: torch.device, ranks: Ranks) -> ComputeBudget:
    seconds_left = max(60 * minutes - (time.monotonic() - started), 1)  # decoding may have taken much
    slowest_rank = min(ranks.gathered(seconds_left * peak_operations(device)))
    return ComputeBudget(ranks.count * slowest_rank, device.type)
