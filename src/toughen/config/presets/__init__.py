"""Presets: the defaults for a kind of images and for fine-tuning, in the TOML files beside this one."""

import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from toughen.config.summaries import ModelSummary
from toughen.data import ImageStatistics
from toughen.threats import NORMS
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import flatten, parse_number

PHOTOS = "photos"
HANDWRITING = "handwriting"
FINETUNE = "finetune"
PRESET_SUMMARIES = {
    PHOTOS: "photos, scans and all other images that are not handwriting",
    HANDWRITING: "grey strokes on a plain ground, such as MNIST",
    FINETUNE: "a model that has already learned something; it adds to one of the others",
}

_LEAST_RELATIVE_LR = 1e-4
_MOST_RELATIVE_LR = 3e-3


@dataclass(frozen=True)
class _Situation:
    images: ImageStatistics
    model: ModelSummary | None  # before the model is chosen
    settings: Mapping[str, Any]  # so far

    @property
    def shorter_side(self) -> int:
        return min(self.images.shape[1:])

    @property
    def longer_side(self) -> int:
        return max(self.images.shape[1:])

    @property
    def channels(self) -> int:
        return self.images.shape[0]


_CONDITIONS: dict[str, Callable[[_Situation], bool]] = {
    "tiny_images": lambda now: now.longer_side < 16,
    "small_images": lambda now: now.longer_side < 24 or (now.channels == 1 and now.longer_side <= 32),
    "large_images": lambda now: now.shorter_side > 64,
    "colour_photos": lambda now: now.channels == 3 and now.shorter_side >= 32,
    "mirrorable_classes": lambda now: now.images.has_mirrorable_classes,
    "batch_norm": lambda now: now.model is not None and now.model.has_batch_norm,
    "no_batch_norm": lambda now: now.model is not None and not now.model.has_batch_norm,
    "large_radius": lambda now: now.settings.get("norm") == "linf" and now.settings.get("eps", 0) > 16 / 255,
    "sgd": lambda now: now.settings["optimizer.name"] == "sgd",
    "adamw": lambda now: now.settings["optimizer.name"] == "adamw",
    "muon": lambda now: now.settings["optimizer.name"] == "muon",
}


class PresetChoice(NamedTuple):
    """A preset, and why it applies."""

    name: str
    reason: str


def parse_presets(text: str) -> str:
    """Return presets that are joined by "+", checked and in their usual spelling and order."""
    names = {name.strip().lower().replace("-", "") for name in text.replace(",", "+").split("+")}
    for name in sorted(names):
        if name not in PRESET_SUMMARIES:
            raise unknown("preset", name, PRESET_SUMMARIES)
    if {PHOTOS, HANDWRITING} <= names:
        raise ToughenError(f"The presets {PHOTOS} and {HANDWRITING} exclude each other; keep one.")
    return "+".join(name for name in PRESET_SUMMARIES if name in names)


def choose_presets(asked: str | None, images: ImageStatistics, model: ModelSummary | None) -> list[PresetChoice]:
    """Return the preset for the images, then the one for fine-tuning if it applies. `asked` overrides both."""
    names = parse_presets(asked).split("+") if asked else []
    presets = [PresetChoice(name, "you asked for it") for name in names]
    if PHOTOS not in names and HANDWRITING not in names:
        presets.insert(0, _guess_from_images(images))
    if not asked and model is not None and model.learned_from:
        presets.append(PresetChoice(FINETUNE, model.learned_from))
    return presets


def _guess_from_images(images: ImageStatistics) -> PresetChoice:
    if images.looks_like_handwriting:
        return PresetChoice(HANDWRITING, "the images are grey, and nearly all black or white")
    return PresetChoice(PHOTOS, "the images do not look like handwriting")


def default_radius(presets: Sequence[PresetChoice], images: ImageStatistics, norm: str) -> float:
    """Return the radius that the presets give for a norm, or else that norm's usual one."""
    radius = _merged_tables(presets, images, None, {}).get(f"radius.{norm}", NORMS[norm].usual_radius)
    return float(parse_number(radius))


def preset_settings(
    presets: Sequence[PresetChoice],
    images: ImageStatistics,
    model: ModelSummary | None = None,
    chosen: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Return the presets' defaults by dotted name. Conditions see the `chosen` settings, which will win."""
    settings = _merged_tables(presets, images, model, chosen or {})
    return {key: value for key, value in settings.items() if not key.startswith("radius.")}


def _merged_tables(
    presets: Sequence[PresetChoice], images: ImageStatistics, model: ModelSummary | None, chosen: Mapping[str, Any]
) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for name in ["common", *(preset.name for preset in presets)]:
        for conditions, table in _tables(name):
            situation = _Situation(images, model, {**settings, **chosen})
            if all(_CONDITIONS[condition](situation) for condition in conditions):
                settings |= _in_absolute_terms(table, situation)
    return settings


def _tables(name: str) -> Iterator[tuple[list[str], dict[str, Any]]]:
    """Yield each of a preset's tables with its conditions."""
    preset = _read_preset(name)
    yield [], flatten({key: value for key, value in preset.items() if key != "when"})
    for conditions, table in preset["when"].items():
        yield conditions.split(" and "), flatten(table)


@cache
def _read_preset(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text("utf-8"))


def _in_absolute_terms(table: Mapping[str, Any], situation: _Situation) -> dict[str, Any]:
    """Turn the two keys that are relative to the images or the model into settings."""
    settings = dict(table)
    if "crop_share" in settings:
        settings["augment.crop"] = int(settings.pop("crop_share") * situation.shorter_side)
    if "relative_lr" in settings and situation.model is not None:
        lr = settings.pop("relative_lr") * situation.model.typical_weight
        lr = min(max(lr, _LEAST_RELATIVE_LR), _MOST_RELATIVE_LR)
        settings["lr"] = float(f"{lr:.0e}")
    return settings
