"""The settings of a run. The command line, Python, recipes and config.toml all share them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from toughen.data import AugmentSettings, ExtraSettings, HoldOutSettings, ResizeChoice, parse_classes
from toughen.engine import EngineSettings
from toughen.methods import PARTS, PartRegistry, part_names
from toughen.threats import EVERYDAY, Threat, norm_name
from toughen.utils.settings import NonNegative, Number, Positive, Settings, Share, nest, parse_numbers

BelowOne = Annotated[Number, Field(ge=0, lt=1)]
ChannelValues = Annotated[list[float], BeforeValidator(parse_numbers)]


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
    """Every setting of a run. The presets override the defaults that depend on the data or the model."""

    data: str | None = None
    model: str | None = None
    weights: str | None = None  # a run or a weight file to start from
    classes: Annotated[list[str], BeforeValidator(parse_classes)] | None = None  # the outputs' names, in order
    pretrained: bool = True  # for the models of timm, torchvision and transformers
    preset: str | None = None  # several are joined by "+"
    method: str = "pgd"
    norm: Annotated[str, AfterValidator(norm_name)] = "linf"
    eps: NonNegative = 8 / 255
    eps_warmup: Share = 0.0  # the share of the run over which the radius grows from 0
    epochs: PositiveInt | None = None  # one of these two is set
    minutes: Annotated[Number, Field(gt=0, le=1e6)] | None = None
    batch_size: PositiveInt = 128
    lr: Positive = 0.1
    average: BelowOne = 0.0  # the decay, per update, of an exponential moving average (EMA) of the weights
    validation: BelowOne = 0.0
    balance: bool = False  # each class counts equally, in training and in choosing the best epoch
    seed: int = Field(default=0, ge=0, lt=2**63)
    device: str = "auto"
    limit: PositiveInt | None = None
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    # These five override the model's own preprocessing.
    crop_pct: Number | None = None
    crop_mode: str | None = None
    interpolation: str | None = None
    mean: ChannelValues | None = None
    std: ChannelValues | None = None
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
        """The norm and the radius as one value."""
        return Threat(self.norm, self.eps)

    @property
    def resize(self) -> ResizeChoice:
        """The settings for resizing as one value."""
        return ResizeChoice(self.crop_mode, self.crop_pct, self.interpolation)

    def tables(self) -> dict[str, Any]:
        """Return the settings as plain data, as config.toml holds them."""
        tables = self.model_dump(exclude_none=True, exclude={"parts"})
        return tables | {name: table for name, table in self.parts.items() if table}


def setting_names(registry: PartRegistry = PARTS) -> list[str]:
    """Return the dotted name of every setting, with those of the parts."""
    names = [name for name in Config.names() if name != "parts"]
    for part_name, part in registry.items():
        names += part.settings_type.names(f"{part_name}.")
    return names


def parse_config(settings: Mapping[str, Any], registry: PartRegistry = PARTS) -> Config:
    """Check settings that are given by dotted name. Whatever is left out gets the default of `Config`."""
    tables = nest(settings)
    parts = {name: tables.pop(name) for name in registry if name in tables}
    for name, table in parts.items():
        registry[name].settings_type.parse(table, f"{name}.")
    config = Config.parse(tables | {"parts": parts})
    if "eps" not in tables and config.norm in EVERYDAY:
        config = config.model_copy(update={"eps": float(EVERYDAY[config.norm].usual_radius)})
    Threat(config.norm, config.eps)  # refuses a radius such as 8
    config.resize.require_valid()
    return config.model_copy(update={"method": "+".join(part_names(config.method, registry))})
