"""The settings that a run takes from another run: the one that it starts from, or its own earlier self."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from toughen.config.request import LENGTH_SETTINGS, UNSTATED_SETTINGS, Request
from toughen.config.schema import Config, setting_names
from toughen.methods import part_names
from toughen.models import NamedNetwork, parse_model_name
from toughen.threats import DEFAULT_NORM
from toughen.utils.errors import ToughenError
from toughen.utils.settings import flatten

# These belong to a command and not to its run. The data is compared by its content, not by its path.
_PER_COMMAND = {"data", "extra.data", "device", "engine.split", "checkpoint.seconds", "tensorboard"}


def starting_from(request: Request, earlier: Mapping[str, Any]) -> Request:
    """Return the request with the image size and the threat of the run whose config is `earlier`."""
    if not earlier:
        return request
    asked = request.threat
    radius_is_from_recipe = "eps" in request.chosen.keys() - request.overridden
    if radius_is_from_recipe and asked.norm is None and earlier["norm"] != DEFAULT_NORM:
        raise ToughenError(
            f"The recipe's radius is for {DEFAULT_NORM} unless it says otherwise, but the earlier run is for "
            f"{earlier['norm']}; choose with --norm and --eps."
        )
    keys = ["image_size", "norm"]
    if asked.norm in (None, earlier["norm"]):
        keys.append("eps")
    return request.inheriting({key: earlier[key] for key in keys if key in earlier})


def resuming(request: Request, stored: Mapping[str, Any], chosen_then: Collection[str] | None) -> Request:
    """Return the request with a stored run's defaults in place of today's, so that its command still resumes it.

    Args:
        request: Of the present command.
        stored: The run's config.
        chosen_then: The settings that its user chose, or None if the run did not record them. A command that
            leaves one of those out means another run.
    """
    settings = UNSTATED_SETTINGS | flatten(stored)
    if chosen_then is None:
        chosen_then = _surely_chosen(settings)
    # toughen 0.1 did not adapt a recipe's step, so a run that it began keeps the one that it has.
    outdated = request.adapted.keys() - {*chosen_then}
    request = replace(request, chosen={key: value for key, value in request.chosen.items() if key not in outdated})
    left_out = {*chosen_then, *_PER_COMMAND}
    if LENGTH_SETTINGS & request.chosen.keys():
        left_out |= LENGTH_SETTINGS
    if request.threat.norm not in (None, settings["norm"]):
        left_out.add("eps")
    if not isinstance(parse_model_name(settings.get("model", "")), NamedNetwork):
        left_out.add("model")  # a stored run never makes us run code
    if not request.registry.keys() >= set(settings["method"].split("+")):
        left_out.add("method")
    inherited = {key: settings[key] for key in setting_names(request.registry) if key in settings.keys() - left_out}

    method = request.chosen.get("method", inherited.get("method", Config().method))
    absent_parts = request.registry.keys() - part_names(method, request.registry)
    return request.inheriting(
        {key: value for key, value in inherited.items() if key.split(".")[0] not in absent_parts}
    )


def _surely_chosen(stored: Mapping[str, Any]) -> set[str]:
    """Return those settings of a run of toughen 0.1 that cannot have been its defaults."""
    chosen = stored.keys() & {"limit", "weights", "minutes"}
    if stored["seed"] != 0:
        chosen.add("seed")
    if stored["method"] != "pgd+ce" and "minutes" not in stored:
        chosen.add("method")
    return chosen


def differences(stored: Mapping[str, Any], config: Config, request: Request) -> list[str]:
    """Return a phrase for each setting in which a stored run's config differs from the present one.

    A setting that is newer than the stored run counts as its default there, and one that is gone is ignored.
    """
    ours = flatten(config.tables())
    theirs = {key: value for key, value in _plain_defaults(request).items() if key in ours} | flatten(stored)
    ignored = set(_PER_COMMAND)
    if "preset" not in theirs and "preset" not in request.chosen:
        ignored.add("preset")
    return [
        f"{key} is {theirs.get(key, 'unset')} there and {ours.get(key, 'unset')} here"
        for key in setting_names(request.registry)
        if key not in ignored and theirs.get(key) != ours.get(key)
    ]


def _plain_defaults(request: Request) -> dict[str, Any]:
    """Return the defaults that depend on nothing."""
    defaults = flatten(Config().tables())
    for part_name, part in request.registry.items():
        for name, field in part.settings_type.model_fields.items():
            if not field.is_required() and field.default is not None:
                defaults[f"{part_name}.{name}"] = field.default
    return defaults
