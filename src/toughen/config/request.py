"""What a user has asked for: the settings of every layer, merged by one set of rules and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from toughen.config.presets import parse_presets
from toughen.config.recipes import DESCRIBING_KEYS, read_recipe_by_author
from toughen.config.recipes.attack_steps import adapted_step
from toughen.config.schema import Config, parse_config, setting_names
from toughen.data import parse_classes, source_name
from toughen.methods import PARTS, Adversary, PartRegistry, part_names, with_own_parts
from toughen.threats import ThreatChoice
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.plugins import names_a_file
from toughen.utils.settings import flatten

LENGTH_SETTINGS = {"epochs", "minutes"}
UNSTATED_SETTINGS: dict[str, Any] = {"balance": False}  # what a stored config means by lacking them


@dataclass(frozen=True)
class Request:
    """Settings by dotted name, without any default. Whatever can be refused without the data has been."""

    chosen: Mapping[str, Any]  # by the user or their recipe
    registry: PartRegistry = field(default_factory=lambda: PARTS)  # with the user's own parts
    inherited: Mapping[str, Any] = field(default_factory=dict)  # from a run that this one starts from or resumes
    overridden: frozenset[str] = frozenset()  # those of `chosen` that are not from the recipe
    # Those of `chosen` that were fitted to another radius or adversary, each with the recipe's own value or None.
    adapted: Mapping[str, Any] = field(default_factory=dict)
    recipe_needs_module: bool = False  # it is the config.toml of a run of the user's own module

    @property
    def settings(self) -> dict[str, Any]:
        """All that needs no default."""
        return {**self.inherited, **self.chosen}

    @property
    def threat(self) -> ThreatChoice:
        """The part of the threat that needs no default."""
        return ThreatChoice.parse(self.settings.get("norm"), self.settings.get("eps"))

    @property
    def leaves_method_open(self) -> bool:
        """Whether toughen chooses the method. A setting of an adversary, such as `pgd.steps`, names that one."""
        tuned_parts = self.registry.keys() & {key.split(".")[0] for key in self.settings}
        tunes_adversary = any(issubclass(self.registry[name], Adversary) for name in tuned_parts)
        return "method" not in self.settings and not tunes_adversary

    @cached_property
    def config(self) -> Config:
        """The settings as typed values. What is absent from `settings` is only a placeholder here."""
        return parse_config(self.settings, self.registry)

    def unadapted(self) -> Request:
        """Return the request as toughen 0.1 read it, with the recipe's step as it stands."""
        chosen = {key: value for key, value in {**self.chosen, **self.adapted}.items() if value is not None}
        return replace(self, chosen=chosen, adapted={})

    def inheriting(self, settings: Mapping[str, Any]) -> Request:
        """Return the request with these settings wherever it has none yet."""
        return replace(self, inherited={**settings, **self.inherited})


def make_request(
    recipe: str | PathLike[str] | None = None,
    overrides: Sequence[Mapping[str, Any]] = (),
    *,
    drop_unused: bool = False,
) -> Request:
    """Merge a recipe and the layers above it. Later layers win, and a value of None is no choice.

    Either of `epochs` and `minutes` replaces the other, and a radius never passes to another norm.

    Args:
        recipe: A built-in recipe's name or a TOML file. It never makes toughen run code.
        overrides: Nested or dotted settings. Their `method` may hold the user's own parts, whose files are run.
        drop_unused: Whether to drop, and not refuse, overrides for a part that the method lacks.
    """
    built_in_tables, own_table = read_recipe_by_author(recipe)
    built_in_layers = [_spelled_alike(layer) for layer in built_in_tables]
    own_layer = _spelled_alike(own_table)
    override_layers = [_spelled_alike(layer) for layer in overrides]
    overridden = {key for layer in override_layers for key in layer}
    chosen = _merged([*built_in_layers, own_layer, *override_layers])
    is_stored_config = chosen.pop("format", None) is not None

    registry = PARTS
    if "method" in overridden:
        reserved = [*Config.model_fields, "format", *DESCRIBING_KEYS]
        chosen["method"], registry = with_own_parts(chosen["method"], reserved)
    _require_known(chosen, registry)
    method = str(chosen.get("method", Config().method))
    absent_parts = registry.keys() - part_names(method, registry)
    for key in list(chosen):
        part = key.split(".")[0]
        if part in absent_parts and key in overridden and not drop_unused:
            if "method" not in chosen:
                raise ToughenError(f"{key} is for a method with the part {part}; name one, as in --method {part}.")
            raise ToughenError(
                f"{key} has no effect, as the method {method} has no part {part}; add it or drop it."
            )
        if part in absent_parts:
            del chosen[key]
    if "model" not in overridden and names_a_file(str(chosen.get("model"))):
        raise ToughenError(f"A recipe never makes toughen run code; to run it, add --model {chosen['model']}.")

    chosen |= _canonical_names(chosen)
    changes = {key: value for key, value in chosen.items() if key in overridden or key in own_layer}
    adapted = adapted_step(_merged(built_in_layers), changes, registry)
    before_adapting = {key: chosen.get(key) for key in adapted}
    chosen = {key: value for key, value in (chosen | adapted).items() if value is not None}
    parse_config(chosen, registry)
    return Request(
        chosen,
        registry,
        inherited=UNSTATED_SETTINGS if is_stored_config else {},
        overridden=frozenset(overridden),
        adapted=before_adapting,
        recipe_needs_module=is_stored_config and "model" not in chosen,
    )


def setting_key(key: str) -> str:
    """Return a setting's name in its one spelling."""
    key = key.lower().replace("-", "_")
    if key in ("optimizer", "schedule"):  # `optimizer = "adamw"` is short for `optimizer.name`
        return f"{key}.name"
    return key


def _spelled_alike(layer: Mapping[str, Any]) -> dict[str, Any]:
    return {setting_key(key): value for key, value in flatten(layer).items() if value is not None}


def _merged(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for layer in layers:
        lengths = LENGTH_SETTINGS & layer.keys()
        if len(lengths) > 1:
            raise ToughenError("Epochs and minutes both set a run's length; give one of them.")
        if lengths:
            settings = {key: value for key, value in settings.items() if key not in LENGTH_SETTINGS}
        settings |= layer
    threat = ThreatChoice.combine(ThreatChoice.parse(layer.get("norm"), layer.get("eps")) for layer in layers)
    return settings | {key: value for key, value in vars(threat).items() if value is not None}


def _require_known(settings: Mapping[str, Any], registry: PartRegistry) -> None:
    valid = setting_names(registry)
    for key in settings:
        if key not in valid:
            same_leaf = [name for name in valid if name.endswith(f".{key}")]
            if same_leaf:
                raise unknown("setting", key, same_leaf)
            raise unknown("setting", key, valid, listed_by="toughen list settings")


def _canonical_names(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings that name things, in a form that holds from any working folder."""
    names: dict[str, Any] = {
        key: source_name(str(settings[key])) for key in ("data", "extra.data") if key in settings
    }
    if "weights" in settings:
        names["weights"] = str(Path(str(settings["weights"])).expanduser().resolve())
    if "classes" in settings:
        names["classes"] = list(parse_classes(settings["classes"]))
    if "preset" in settings:
        names["preset"] = parse_presets(str(settings["preset"]))
    return names
