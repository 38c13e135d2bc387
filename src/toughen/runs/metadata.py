"""What a run knows beyond its settings. The fields are the keys of run.json and identity.json."""

from dataclasses import dataclass, field
from typing import Any

from toughen.data import ImageFormat, Levels, Resize


@dataclass(frozen=True)
class RunMetadata:
    """The content of run.json."""

    shape: list[int]  # of an image
    classes: int
    class_names: list[str] | None
    data_fingerprint: str
    model_fingerprint: str  # of the layers as torch prints them, so it holds for one version of torch only
    start_fingerprint: str  # of the initial weights
    versions: dict[str, str]
    paths: dict[str, str] = field(default_factory=dict)  # the engine's backends for the attack and the update
    best_epoch: int | None = None
    finished: bool = False
    bits: int = 8  # of the images
    # These five are written only if they are set.
    depth: int | None = None  # with `background`, the images' `Levels`
    background: str | None = None
    resize: dict[str, Any] | None = None  # the images' `Resize`, unless they are simply stretched
    network: dict[str, Any] | None = None  # the config files of a model from the Hub or from a folder
    commits: dict[str, str] | None = None  # of the training data, by its name, if that is a set on the Hub
    # The rest describes the latest command that trained the run.
    machine: str = ""
    threads: int = 0
    ranks: int = 1
    split: int = 1  # micro-batches in each batch
    checkpoint_seconds: float = 0.0

    @property
    def image_format(self) -> ImageFormat:
        """What the run's images are brought to."""
        channels, height, width = self.shape
        levels = Levels(self.depth, self.background)
        return ImageFormat(channels, height, width, self.bits, levels, Resize.from_dict(self.resize or {}))


@dataclass(frozen=True)
class RunIdentity:
    """The content of identity.json, which tells whether a later command means the same run.

    Runs of toughen 0.1 have no such file.
    """

    chosen: list[str]  # the settings that the user gave; all others were defaults
    split_version: int  # of the rules that divided the data
    model: dict[str, Any] | None  # the fingerprint of the user's own module
    parts: dict[str, str]  # a hash of the code of each of the user's own parts
    start: dict[str, Any] | None = None  # the initial weights, unless they follow from the settings
