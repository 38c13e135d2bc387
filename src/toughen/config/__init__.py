"""The settings of a run: their schema, recipes and presets, and how a request becomes a complete config."""

from toughen.config.inheritance import differences, resuming, starting_from
from toughen.config.presets import FINETUNE, PHOTOS, PRESET_SUMMARIES, PresetChoice
from toughen.config.recipes import published_figures, read_recipe, recipe_names, recipe_summary
from toughen.config.request import Request, make_request, setting_key
from toughen.config.resolve import Resolution, choose_model, resolve_config, resolve_threat
from toughen.config.schema import Config, ScheduleSettings, parse_config, setting_names
from toughen.config.summaries import ComputeBudget, DataSummary, ModelSummary

__all__ = [
    "FINETUNE",
    "PHOTOS",
    "PRESET_SUMMARIES",
    "ComputeBudget",
    "Config",
    "DataSummary",
    "ModelSummary",
    "PresetChoice",
    "Request",
    "Resolution",
    "ScheduleSettings",
    "choose_model",
    "differences",
    "make_request",
    "parse_config",
    "published_figures",
    "read_recipe",
    "recipe_names",
    "recipe_summary",
    "resolve_config",
    "resolve_threat",
    "resuming",
    "setting_key",
    "setting_names",
    "starting_from",
]
