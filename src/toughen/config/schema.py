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
    """The optimiser. Muon orthogonalises the step of each weight matrix, and leaves vectors to AdamW."""
    momentum: BelowOne = 0.9
    """The momentum, or AdamW's first beta."""
    nesterov: bool = False
    """Whether SGD uses Nesterov momentum."""
    weight_decay: NonNegative = 5e-4
    """The weight decay."""


class ScheduleSettings(Settings):
    name: Literal["cosine", "linear", "step"] = "cosine"
    """How the learning rate falls. `cosine` and `linear` end at 0."""
    warmup: BelowOne = 0.05
    """The share of the run over which the learning rate rises to `lr`."""
    drops: list[Share] = Field(default=[0.5, 0.75])
    """For `step`: the shares of the run at which the learning rate drops."""
    factors: list[Positive] = Field(default=[0.1])
    """For `step`: the factor of each drop. The last one repeats."""


class CheckpointSettings(Settings):
    seconds: NonNegative = 60.0
    """The time between checkpoints. It grows if writing would take over 1% of the time."""


class Config(Settings):
    """Every setting of a run. The presets override the defaults that depend on the data or the model."""

    data: str | None = None
    """The images: a folder, a table, a NumPy file or a named set."""
    model: str | None = None
    """The network to train: a name, a folder, an earlier run or `file.py:factory`."""
    weights: str | None = None
    """A run or a weight file to start from."""
    classes: Annotated[list[str], BeforeValidator(parse_classes)] | None = None
    """The name of each output, in order. A named network gets a head for these classes."""
    pretrained: bool = True
    """Whether a model of timm, torchvision or transformers starts from its published weights."""
    preset: str | None = None
    """The set of defaults: `photos`, `handwriting`, `finetune`, or two joined by `+`."""
    method: str = "pgd"
    """The parts of the training method, joined by `+`. Left out, they are chosen to suit the job."""
    norm: Annotated[str, AfterValidator(norm_name)] = "linf"
    """The threat to train against: `linf`, `l2`, `l1`, `patch` or `rotation`."""
    eps: NonNegative = 8 / 255
    """The threat's radius (epsilon) in pixel units of [0, 1], or the size of a patch or a rotation."""
    eps_warmup: Share = 0.0
    """The share of the run over which the radius grows from 0."""
    epochs: PositiveInt | None = None
    """The length of the run. Set this or `minutes`."""
    minutes: Annotated[Number, Field(gt=0, le=1e6)] | None = None
    """A time budget in place of `epochs`. toughen then chooses a model and a method that suit it."""
    batch_size: PositiveInt = 128
    """The images in one update, over all processes. A very small last batch is evened out with the one before."""
    lr: Positive = 0.1
    """The highest learning rate."""
    average: BelowOne = 0.0
    """The decay per update of an exponential moving average (EMA) of the weights, which becomes the model. 0
    turns it off. After n updates the decay is at most (1 + n) / (10 + n).
    """
    validation: BelowOne = 0.0
    """The share of the training images that is held out to choose the best epoch. 0 keeps the last epoch."""
    balance: bool = False
    """Whether each class counts equally, in training and in choosing the best epoch."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """Fixes every random draw. On one machine's CPU, it fixes the result."""
    device: str = "auto"
    """`cpu`, `cuda`, `cuda:N` or `mps`. `auto` takes a GPU if there is one."""
    limit: PositiveInt | None = None
    """The most images to take from each split."""
    image_size: Annotated[int, Field(ge=1, le=4096)] | None = None
    """The side of the square that images are resized to."""
    crop_pct: Number | None = None
    """The share of the resized image that the center crop keeps, in place of the model's own."""
    crop_mode: str | None = None
    """What is fitted to the size: the shorter side (`center`), both (`squash`) or the longer one (`border`)."""
    interpolation: str | None = None
    """The filter for resizing: `bilinear`, `bicubic`, `lanczos` or `nearest`."""
    mean: ChannelValues | None = None
    """The mean that is subtracted from the pixels: one value, or one for each channel."""
    std: ChannelValues | None = None
    """The standard deviation that the pixels are then divided by."""
    optimizer: OptimizerSettings = OptimizerSettings()
    schedule: ScheduleSettings = ScheduleSettings()
    augment: AugmentSettings = AugmentSettings()
    holdout: HoldOutSettings = HoldOutSettings()
    extra: ExtraSettings = ExtraSettings()
    engine: EngineSettings = EngineSettings()
    checkpoint: CheckpointSettings = CheckpointSettings()
    tensorboard: bool = False
    """Whether to write each epoch's metrics for TensorBoard, into the run's folder."""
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
