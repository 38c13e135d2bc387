"""One run of a study. Its name follows from its settings, so rows with equal settings share a run."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from toughen.config import Config, Request, make_request, read_recipe, setting_key
from toughen.methods import PARTS, part_names, with_own_parts
from toughen.models import BuiltInNetwork, model_label, parse_model_name, parse_model_path
from toughen.reports import data_label
from toughen.studies.spec import slug
from toughen.utils.errors import ToughenError
from toughen.utils.plugins import names_a_file
from toughen.utils.settings import flatten

MODEL_SETTINGS = (
    "model",
    "weights",
    "classes",
    "image_size",
    "crop_pct",
    "crop_mode",
    "interpolation",
    "mean",
    "std",
)
# In toughen 0.1 these left the optimiser's name to the defaults.
_RECIPES_THAT_GAINED_AN_OPTIMIZER = ("cifar10-quick", "long-resnet18", "long-wrn-extra")


@dataclass(frozen=True)
class RunSpec:
    """A run to train. Two are equal if their names are.

    Attributes:
        name: The name of its folder.
        request: Its settings.
        own_method: The method as it was written, if that names a file.
        former: The same run as toughen 0.1 named and trained it, if that was otherwise.
        is_given: Whether the model is tested as it is. Its folder then holds only measurements.
        peer: For a given model, the name of the run whose test images and threat it shares.
    """

    name: str
    request: Request = field(compare=False)
    own_method: str | None = field(default=None, compare=False)
    former: RunSpec | None = field(default=None, compare=False)
    is_given: bool = field(default=False, compare=False)
    peer: str | None = field(default=None, compare=False)

    @property
    def config(self) -> Config:
        """The settings as typed values, without the defaults that depend on the data."""
        return self.request.config

    @property
    def data(self) -> str:
        """The name or the absolute path of the training data."""
        return str(self.request.chosen["data"])

    @property
    def own_model(self) -> str | None:
        """The model's `file.py:factory`, if it is the user's own."""
        return self.config.model if names_a_file(str(self.config.model)) else None

    def uses(self, setting: str) -> bool:
        """Return False for a setting that was dropped, as the method lacks its part or nothing is trained."""
        if self.is_given:
            return setting == "epochs" or setting in self.request.chosen
        return "." not in setting or setting in self.request.chosen

    def without_code(self) -> Self:
        """Return a copy that can be sent to another process, as it holds no class from the user's files."""
        return replace(self, request=replace(self.request, registry=PARTS), former=None)

    def with_code(self) -> Self:
        """Undo `without_code`, by running the user's files again."""
        if self.own_method is None:
            return self
        _, registry = with_own_parts(self.own_method)
        return replace(self, request=replace(self.request, registry=registry))


def make_run_spec(recipe: str | None, layers: Sequence[Mapping[str, Any]], allow_code: bool) -> RunSpec:
    """Return the run with these settings. Those of a part that its method lacks are dropped.

    Args:
        recipe: What the settings start from.
        layers: Dotted settings, of which later ones win.
        allow_code: Whether the model or a part may be named as `file.py:name`.
    """
    recipe_layers = read_recipe(recipe)
    written = _as_written([*recipe_layers, *layers])
    code = {key: written[key] for key in ("method", "model") if names_a_file(str(written.get(key)))}
    require_code_allowed(map(str, code.values()), allow_code)
    if written.get("device", "auto") != "auto":
        raise ToughenError("A study's device is not a setting; choose it with --device.")
    request = make_request(recipe, [*layers, code], drop_unused=True)  # `code` may be from the recipe
    if "data" not in request.chosen:
        raise ToughenError('The study has no data; add a line like data = "cifar10", or name it with --data.')
    request = _without(request, "device")

    former_request = request.unadapted()
    if "optimizer.name" not in request.overridden and _optimizer_is_new(recipe_layers):
        former_request = _without(former_request, "optimizer.name")
    former_name = _run_name(former_request, written, count_defaults=False)
    former = RunSpec(former_name, former_request, code.get("method"))

    if isinstance(parse_model_name(request.config.model or ""), BuiltInNetwork):
        request = replace(request, chosen={**request.chosen, "model": request.chosen["model"].lower()})
    # Where no method is named, any setting of a part steers the choice of one.
    name = _run_name(request, written, count_defaults="method" not in request.chosen)
    return RunSpec(name, request, code.get("method"), former if former_name != name else None)


def require_code_allowed(names: Iterable[str], allow_code: bool) -> None:
    """Raise a `ToughenError` if one of the names points into a Python file, and that is not allowed."""
    named = " and ".join(filter(names_a_file, names))
    if named and not allow_code:
        raise ToughenError(f"A study never makes toughen run code unasked; to run {named}, add --allow-code.")


def is_given(layers: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether a row's model is tested as it is: with `epochs = 0`, or as a file that cannot be trained."""
    written = _as_written(layers)
    return written.get("epochs") == 0 or parse_model_path(str(written.get("model"))) is not None


def make_given_spec(
    shared: Mapping[str, Any], own: Mapping[str, Any], overrides: Mapping[str, Any], allow_code: bool
) -> RunSpec:
    """Return the spec of a model that is not trained.

    Args:
        shared: The table's settings. Those for training are dropped, and those for the model if `own` names one.
        own: The row's settings.
        overrides: The caller's settings, of which only those about testing count.
        allow_code: Whether the model may be named as `file.py:factory`.
    """
    own = {key: value for key, value in _as_written([own]).items() if key != "epochs"}
    for key in own:
        if not (key in MODEL_SETTINGS or _is_about_testing(key)):
            raise ToughenError(f"{key} has no effect in a row whose model is not trained; drop it.")

    def applicable(layer: Mapping[str, Any], takes_model: bool) -> dict[str, Any]:
        written = _as_written([layer])
        keys = [key for key in written if _is_about_testing(key) or (takes_model and key in MODEL_SETTINGS)]
        return {key: written[key] for key in keys}

    layers = [applicable(shared, takes_model="model" not in own), own, applicable(overrides, takes_model=False)]
    spec = make_run_spec(None, layers, allow_code)
    if spec.config.model is None:
        raise ToughenError('A row with epochs = 0 tests a model as it is; name one, as in model = "model.onnx".')
    label, _, ending = spec.name.rpartition("-default-")
    name = f"{label}-{slug(model_label(spec.config.model))}-untrained-{ending}"
    return RunSpec(name, spec.request, is_given=True)


def _is_about_testing(setting: str) -> bool:
    return setting in ("data", "norm", "eps") or setting.startswith("engine.")


def part_settings(request: Request) -> dict[str, Any]:
    """Return the chosen settings of the method's parts, by dotted name and in one spelling."""
    tables = {}
    for part, table in request.config.parts.items():
        tables[part] = request.registry[part].settings_type.parse(table).model_dump(exclude_unset=True)
    return {f"{part}.{key}": value for part, table in tables.items() for key, value in table.items()}


def _as_written(layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the last value that each setting is given, before any file is run or any path is resolved."""
    written: dict[str, Any] = {}
    for layer in layers:
        written |= {setting_key(key): value for key, value in flatten(layer).items() if value is not None}
    return written


def _without(request: Request, setting: str) -> Request:
    return replace(request, chosen={key: value for key, value in request.chosen.items() if key != setting})


def _optimizer_is_new(recipe_layers: Sequence[Mapping[str, Any]]) -> bool:
    """Return whether the recipe names an optimiser, but named none in toughen 0.1."""
    changed = [read_recipe(name)[-1] for name in _RECIPES_THAT_GAINED_AN_OPTIMIZER]
    unchanged = [layer for layer in recipe_layers if layer not in changed]
    return len(unchanged) < len(recipe_layers) and "optimizer.name" not in _as_written(unchanged)


def _run_name(request: Request, written: Mapping[str, Any], count_defaults: bool) -> str:
    """Return the run's data, method and seed, and a hash of its settings. Stored studies rely on this rule.

    Args:
        request: The run's settings.
        written: The same, as the study spells them.
        count_defaults: Whether a part's setting counts even if it only repeats its default.
    """
    config = request.config
    parsed = flatten(config.model_dump(exclude={"parts"}))
    identity = {key: value for key, value in parsed.items() if key in request.chosen or key == "seed"}
    # An absolute path would tie the name to one machine.
    for key in identity.keys() & {"data", "extra.data"}:
        identity[key] = data_label(identity[key])
    if "weights" in identity:
        identity["weights"] = str(written["weights"])
    for setting, value in part_settings(request).items():
        if count_defaults or not _repeats_default(request, setting, value):
            identity[setting] = value
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()

    parts = ["default"]
    if "method" in request.chosen:
        parts = [part for part in part_names(config.method, request.registry) if part != "ce"]
    label = slug("-".join([identity["data"][:20], *parts]))
    return f"{label}-seed{config.seed}-{digest[:8]}"


def _repeats_default(request: Request, setting: str, value: object) -> bool:
    """Return whether a part would be the same without this setting."""
    part, _, key = setting.partition(".")
    settings_type = request.registry[part].settings_type
    if value != settings_type().model_dump()[key]:
        return False
    threat = request.config.threat
    with_setting = settings_type.parse({key: value}).completed(threat)
    return bool(with_setting.model_dump() == settings_type().completed(threat).model_dump())
