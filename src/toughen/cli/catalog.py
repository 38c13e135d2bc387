"""Every name that the options take, by topic."""

from collections import defaultdict
from collections.abc import Callable, Mapping

from toughen.attacks import ATTACKS
from toughen.config import PRESET_SUMMARIES, recipe_names, recipe_summary, setting_names
from toughen.data import NAMED_SETS
from toughen.methods import KINDS, PARTS
from toughen.models import MODEL_SUMMARIES
from toughen.studies import built_in_studies
from toughen.threats import EVERYDAY, NORMS
from toughen.utils.errors import unknown

type Sections = dict[str, Mapping[str, str]]  # by title: a summary of each name


def _methods() -> Sections:
    sections: Sections = {}
    for kind, base in KINDS.items():
        parts = {name: part for name, part in PARTS.items() if issubclass(part, base)}
        summaries = {name: (part.__doc__ or "").partition("\n")[0] for name, part in parts.items()}
        sections[f"Method parts: {kind}"] = summaries
    return sections


def _attacks() -> Sections:
    names = {f"{name}-N" if attack.has_steps else name: attack.summary for name, attack in ATTACKS.items()}
    return {"Attacks": names}


def _threats() -> Sections:
    norms = {name: "may " + norm.sentence.format("the radius") for name, norm in NORMS.items()}
    everyday = {name: "may " + kind.sentence.format(kind.usual_radius) for name, kind in EVERYDAY.items()}
    return {"Norms": norms, "Threats that are no norm, at their default sizes": everyday}


def _settings() -> Sections:
    settings_by_prefix = defaultdict(list)
    for setting in setting_names():
        group, dot, name = setting.rpartition(".")
        settings_by_prefix[group + dot].append(name)
    return {
        "Settings, which docs/reference/settings.md explains": {
            prefix: ", ".join(names) for prefix, names in settings_by_prefix.items()
        }
    }


TOPICS: dict[str, Callable[[], Sections]] = {
    "methods": _methods,
    "models": lambda: {"Models": MODEL_SUMMARIES},
    "attacks": _attacks,
    "threats": _threats,
    "presets": lambda: {"Presets": PRESET_SUMMARIES},
    "recipes": lambda: {"Recipes": {name: recipe_summary(name) for name in recipe_names()}},
    "studies": lambda: {"Studies": {name: spec.title for name, spec in built_in_studies().items()}},
    "data": lambda: {"Data sets": NAMED_SETS},
    "settings": _settings,
}


def sections_of(topic: str) -> Sections:
    """Return the names of a topic, with their summaries."""
    if topic.lower() not in TOPICS:
        raise unknown("topic", topic, TOPICS)
    return TOPICS[topic.lower()]()


def names_by_topic() -> dict[str, str]:
    """Return each topic's names alone, joined by commas."""
    names = {topic: [name for section in sections_of(topic).values() for name in section] for topic in TOPICS}
    names["settings"] = setting_names()
    return {topic: ", ".join(listed) for topic, listed in names.items()}
