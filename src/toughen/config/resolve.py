"""From a request to every setting of a run. These functions are pure: they read no file and run no model."""

from dataclasses import dataclass
from statistics import harmonic_mean
from typing import Any

from toughen.config.planner import Planner
from toughen.config.presets import PresetChoice, choose_presets, default_radius, preset_settings
from toughen.config.request import Request
from toughen.config.schema import Config, parse_config
from toughen.config.summaries import ComputeBudget, DataSummary, ModelSummary
from toughen.data import ImageSet, ImageStatistics
from toughen.methods import Method
from toughen.threats import Threat, ThreatChoice
from toughen.utils.errors import ToughenError
from toughen.utils.progress import say

_VALIDATION_SHARE = 0.02
_MOST_VALIDATION_SHARE = 0.1
_LEAST_VALIDATION_IMAGES = 250
_MOST_VALIDATION_IMAGES = 5000
_LEAST_BALANCED_VALIDATION_IMAGES = 40  # the worth of ten images of a rare class beside a common one


@dataclass(frozen=True)
class Resolution:
    """Every setting, and the presets behind those that the user left open."""

    config: Config
    presets: list[PresetChoice]
    is_mirrorable: bool = False  # the data is known to keep its classes in a mirror


def choose_model(request: Request, data: DataSummary, budget: ComputeBudget | None = None) -> str:
    """Return the name of the network for a request that names none."""
    presets = _presets(request, data, None)
    if budget is not None:
        return Planner(request, data, presets, _threat(request, data, presets), budget).model()
    return str(preset_settings(presets, data.statistics)["model"])


def resolve_config(
    request: Request, data: DataSummary, model: ModelSummary, budget: ComputeBudget | None = None
) -> Resolution:
    """Fill in whatever the request leaves open: from the planner, or else from the presets.

    Args:
        request: Its settings always win.
        data: The training data.
        model: The model as training starts.
        budget: For a run with `minutes` that has not begun yet.
    """
    presets = _presets(request, data, model)
    threat = _threat(request, data, presets)
    threat.require_smaller_than(data.statistics.shape)
    settings = request.settings | {"norm": threat.norm, "eps": threat.eps}
    settings = Planner(request, data, presets, threat, budget).settings(model) | settings

    defaults = preset_settings(presets, data.statistics, model, settings)
    del defaults["model"]  # it has been built already
    if "minutes" in settings:
        del defaults["epochs"]
    defaults |= _data_defaults(data, request)
    settings["preset"] = "+".join(preset.name for preset in presets)
    config = parse_config(defaults | settings, request.registry)

    method = Method.build(config.method, config.parts, threat, request.registry)
    if method.needs.validation and not config.validation:
        raise ToughenError(f"As it is set, {config.method} needs held-out images; set validation=0.02.")
    parts = {part.name: part.settings.model_dump(exclude_none=True) for part in method.parts}
    return Resolution(config.model_copy(update={"parts": parts}), presets, data.statistics.has_mirrorable_classes)


def _presets(request: Request, data: DataSummary, model: ModelSummary | None) -> list[PresetChoice]:
    presets = choose_presets(request.settings.get("preset"), data.statistics, model)
    if "preset" in request.inherited and "preset" not in request.chosen:
        return [preset._replace(reason="the run began with it") for preset in presets]
    return presets


def _threat(request: Request, data: DataSummary, presets: list[PresetChoice]) -> Threat:
    return request.threat.resolve(None, lambda norm: default_radius(presets, data.statistics, norm))


def _data_defaults(data: DataSummary, request: Request) -> dict[str, Any]:
    balance = request.config.balance if "balance" in request.settings else data.is_uneven
    return {"balance": balance, "validation": _validation_share(data, balance), "image_size": data.image_size}


def _validation_share(data: DataSummary, balance: bool) -> float:
    if data.validation_images:
        return data.validation_images / (data.training_images + data.validation_images)
    share = max(_VALIDATION_SHARE, round(_LEAST_VALIDATION_IMAGES / data.training_images, 3))
    if share > _MOST_VALIDATION_SHARE:
        return 0.0  # a choice made on fewer images is noise, so a small set keeps its last epoch
    if balance:
        # Balanced accuracy on these classes is as precise as plain accuracy on so many images.
        worth = len(data.class_sizes) * harmonic_mean(data.class_sizes)
        if _MOST_VALIDATION_SHARE * worth < _LEAST_BALANCED_VALIDATION_IMAGES:
            return 0.0
        share = max(share, min(round(_LEAST_VALIDATION_IMAGES / worth, 3), _MOST_VALIDATION_SHARE))
    return min(share, _MOST_VALIDATION_IMAGES / data.training_images)


def resolve_threat(
    choice: ThreatChoice, trained: Threat | None, images: ImageSet, progress: bool = False
) -> Threat:
    """Return the threat to test a model under: what was chosen, then what it was trained for, then a preset's.

    With `progress`, a radius from a preset is printed with its reason.
    """

    def radius_of_preset(norm: str) -> float:
        statistics = ImageStatistics.of(images)
        presets = choose_presets(None, statistics, None)
        radius = default_radius(presets, statistics, norm)
        name, reason = presets[0]
        say(
            f"Testing at {Threat(norm, radius)}, from the preset {name}, as {reason}; --eps overrides it.", progress
        )
        return radius

    threat = choice.resolve(trained, radius_of_preset)
    if choice.eps is None and not threat.is_norm and threat != trained:
        say(f"Testing at {threat}, its default size; --eps overrides it.", progress)
    return threat
