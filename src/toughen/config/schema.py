"""The settings of a run. The command line, Python, recipes and config.toml all share them."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, PositiveInt

from toughen.data import AugmentSettings, ExtraSettings, HoldOutSettings
from toughen.engine import EngineSettings
from toughen.methods import PARTS, PartRegistry, part_names
from toughen.threats import Threat, norm_name
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import NonNegative, Number, Positive, Settings, Share, flatten, nest

BelowOne = Annotated[Number, Field(ge=0, lt=1)]
_LENGTHS = {"epochs", "minutes"}
_USUAL_EPOCHS = 30


class OptimizerSettings(Settings):
    name: Literal["sgd", "adamw", "muon"] = "sgd"
    momentum: BelowOne = 0.9  # AdamW's first beta
    nesterov: bool = False
    weight_decay: NonNegative = 5e-4


class ScheduleSettings(Settings):
    name: Literal["cosine", "linear", "step"] = "cosine"
    warmup: BelowOne = 0.05  # like `drops`, a share of the run
    drops: list[Share] = Field(default=[0.5, 0.75])
    factors: list[Positive] = Field(default=[0.1])  # one for each drop; the last one repeats


class CheckpointSettings(Settings):
    seconds: NonNegative = 60.0  # between checkpoints, or more if writing would take over 1% of the time


class Config(Settings):
    """Defaults that depend on the data or the model are in `defaults.py`."""

    data: str | None = None
    model: str | None = None
    weights: str | None = None  # a run or a weight file to start from
    pretrained: bool = True  # for timm's models
    method: str = "pgd"
    norm: Annotated[str, AfterValidator(norm_name)] = "linf"
    eps: NonNegative = 8 / 255
    eps_warmup: Share = 0.0  # the share of the run over which the radius grows from 0
    epochs: PositiveInt | None = None  # one of these two is set
    minutes: Annotated[Number, Field(gt=0, le=1e6)] | None = None
    batch_size: PositiveInt = 128
    lr: Positive = 0.1
    average: BelowOne = 0.0  # the decay, per update, of a moving average of the weights
    validation: BelowOne = 0.0
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: str = "auto"
    limit: PositiveInt | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    augment: AugmentSettings = AugmentSettings()
    holdout: HoldOutSettings = HoldOutSettings()
    extra: ExtraSettings = ExtraSettings()
    engine: EngineSettings = EngineSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    tensorboard: bool = False
    parts: dict[str, dict[str, Any]] = Field(default={})  # written as one table for each part

    @property
    def threat(self) -> Threat:
        return Threat(self.norm, self.eps)

    def tables(self) -> dict[str, Any]:
        """Plain data, as config.toml holds it."""
        tables = self.model_dump(exclude_none=True, exclude={"parts"})
        return tables | {name: table for name, table in self.parts.items() if table}


def setting_names(catalog: PartRegistry = PARTS) -> list[str]:
    of_parts = (key for name, part in catalog.items() for key in part.settings_type.names(f"{name}."))
    return [*(name for name in Config.names() if name != "parts"), *of_parts]


def plain_defaults(catalog: PartRegistry = PARTS) -> dict[str, Any]:
    """By dotted name: the defaults that depend on nothing."""
    fields = (
        (f"{name}.{key}", it)
        for name, part in catalog.items()
        for key, it in part.settings_type.model_fields.items()
    )
    return flatten(Config().tables()) | {
        key: it.default for key, it in fields if it.default is not None and not it.is_required()
    }


def layered(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Later settings win. Either length replaces the other, and a radius never passes to another norm."""
    chosen: dict[str, Any] = {}
    radius_for = None
    for layer in layers:
        if layer.keys() >= _LENGTHS:
            raise ToughenError("Epochs and minutes both set a run's length; give one of them.")
        replaced = _LENGTHS if _LENGTHS & layer.keys() else set()
        chosen = {key: value for key, value in chosen.items() if key not in replaced} | dict(layer)
        radius_for = norm_name(chosen.get("norm", "linf")) if "eps" in layer else radius_for
    if radius_for and radius_for != (norm := norm_name(chosen.get("norm", "linf"))):
        raise ToughenError(f"The radius {chosen['eps']} was set for {radius_for}; give one together with {norm}.")
    return chosen


def merge(recipe: Mapping[str, Any], overrides: Mapping[str, Any], catalog: PartRegistry = PARTS) -> dict[str, Any]:
    """The settings that the user chose, by dotted name. Overrides win; None means not chosen."""
    valid, layers = setting_names(catalog), []
    for layer in (recipe, overrides):
        flat = {key.lower().replace("-", "_"): value for key, value in flatten(layer).items() if value is not None}
        # `optimizer = "adamw"` is short for `optimizer.name`.
        layers.append({f"{key}.name" if f"{key}.name" in valid else key: value for key, value in flat.items()})
    chosen = layered(layers)
    method = str(chosen.get("method", Config().method))
    absent = catalog.keys() - part_names(method, catalog)
    for key in chosen:
        if key not in valid:
            same_leaf = [name for name in valid if name.endswith(f".{key}")]
            raise unknown("setting", key, same_leaf or valid)
    for key in layers[1]:
        if (part := key.split(".")[0]) in absent:
            raise ToughenError(
                f"{key} has no effect, as the method {method} has no part {part}; add it or drop it."
            )
    return {key: value for key, value in chosen.items() if key.split(".")[0] not in absent}


def parse(settings: Mapping[str, Any], catalog: PartRegistry = PARTS) -> Config:
    """From dotted names. The parts' tables are checked here, and completed when the method is built."""
    tables = nest(settings)
    parts = {name: tables.pop(name) for name in catalog if name in tables}
    for name, table in parts.items():
        catalog[name].settings_type.parse(table, f"{name}.")
    if "minutes" not in tables:
        tables.setdefault("epochs", _USUAL_EPOCHS)
    config = Config.parse(tables | {"parts": parts})
    _ = config.threat
    return config.model_copy(update={"method": "+".join(part_names(config.method, catalog))})
