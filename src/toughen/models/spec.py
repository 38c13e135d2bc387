"""Which model: a model's name is parsed here, once, into one of a few kinds."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from torch import nn

from toughen.models.architectures import (
    ARCHITECTURE_SUMMARIES,
    build_architecture,
    head_layer,
    is_architecture,
    require_architecture,
)
from toughen.models.info import ModelInfo
from toughen.models.preprocessing import Normalize
from toughen.models.timm_models import TIMM_PREFIX, build_timm, timm_card, timm_head
from toughen.runs import RunFolder
from toughen.utils.errors import ToughenError
from toughen.utils.plugins import names_a_file

MODEL_SUMMARIES = {
    **ARCHITECTURE_SUMMARIES,
    "timm:NAME": "a pretrained network, such as timm:resnet18.a1_in1k",
    "file.py:factory": "a function or class that builds your own module",
    "RUN": "an earlier run's folder, to train on from its weights",
}


@dataclass(frozen=True)
class NamedNetwork(ABC):
    """A network that can be built from its name alone, so without running any code of the user's."""

    name: str

    @property
    @abstractmethod
    def usual_image_size(self) -> int:
        """The side that large images are resized to, unless the user sets one."""

    @abstractmethod
    def head_layers(self, shape: Sequence[int]) -> list[str]:
        """Return the names of the layers that have a row for each class."""

    @abstractmethod
    def build(self, shape: Sequence[int], classes: int, normalize: Normalize | None) -> nn.Module:
        """Return the network with random weights, for images of `shape` (channels, height, width)."""

    def build_pretrained(self, shape: Sequence[int], classes: int | None) -> nn.Module | None:
        """Return the network with its published weights, or None if there are none. `classes` gives a new head."""
        return None


class BuiltInNetwork(NamedNetwork):
    """One of toughen's own networks."""

    usual_image_size = 64  # they keep the full resolution through their first group of blocks

    def head_layers(self, shape: Sequence[int]) -> list[str]:
        return [head_layer(self.name, shape)]

    def build(self, shape: Sequence[int], classes: int, normalize: Normalize | None) -> nn.Module:
        return build_architecture(self.name, shape, classes, normalize)


class TimmModel(NamedNetwork):
    """A network of timm. It brings its own normalisation."""

    @property
    def usual_image_size(self) -> int:
        return int(timm_card(self.name).input_size[1])

    def head_layers(self, shape: Sequence[int]) -> list[str]:
        return timm_head(self.name)

    def build(self, shape: Sequence[int], classes: int, normalize: Normalize | None) -> nn.Module:
        return build_timm(self.name, shape, classes, pretrained=False)

    def build_pretrained(self, shape: Sequence[int], classes: int | None) -> nn.Module:
        return build_timm(self.name, shape, classes, pretrained=True)


@dataclass(frozen=True)
class Factory:
    """A function or class in the user's file, named as `file.py:factory`, that returns a module."""

    name: str


@dataclass(frozen=True)
class StoredRun:
    """The `--out` folder of a train command."""

    folder: RunFolder


@dataclass
class TrainedModel:
    """The model of a run in this process."""

    model: nn.Module = field(repr=False)
    info: ModelInfo = field(repr=False)

    def folder(self) -> RunFolder:
        """Return the folder that the run is stored in."""
        if self.info.path is None:
            raise ToughenError(
                "That run was not stored, as it had no `out`; it has only run.model, the best epoch."
            )
        return RunFolder.existing(self.info.path)


type ModelSpec = NamedNetwork | Factory | StoredRun | TrainedModel | nn.Module
type Model = nn.Module | TrainedModel | str | PathLike[str]
"""What a caller may pass as a model."""


def parse_model_name(name: str) -> NamedNetwork | Factory | None:
    """Return what the name stands for, or None if it can only be a path. Nothing is opened, imported or run."""
    if names_a_file(name):
        return Factory(name)
    if name.lower().startswith(TIMM_PREFIX):
        return TimmModel(name)
    if is_architecture(name):
        require_architecture(name)
        return BuiltInNetwork(name)
    return None


def parse_model(model: object, prefer_run: bool = True) -> ModelSpec:
    """Return the kind of model that a caller has passed.

    Args:
        model: A module, a run, or a name or path.
        prefer_run: What a name such as "smallcnn" means if a run's folder is called that too.
    """
    if isinstance(model, nn.Module | TrainedModel):
        return model
    if not isinstance(model, str | PathLike):
        raise ToughenError(f"The model is a {type(model).__name__}; pass a name, a run or a torch.nn.Module.")
    folder = RunFolder(model)
    if prefer_run and folder.is_run():
        return StoredRun(folder)
    named = parse_model_name(str(model))
    if named is not None:
        return named
    if folder.path.is_file():
        raise ToughenError(f"{model} is a file; name its architecture, and pass the file as --weights.")
    if not folder.path.exists() and len(Path(model).parts) == 1:
        try:
            require_architecture(str(model))
        except ToughenError as error:
            raise ToughenError(f"A run called {model} does not exist. {error}") from None
    return StoredRun(RunFolder.existing(model))


def run_folder(run: TrainedModel | str | PathLike[str]) -> RunFolder:
    """Return the folder of a run that is given as a `Run` or as a path."""
    return run.folder() if isinstance(run, TrainedModel) else RunFolder.existing(run)


def build(name: str, shape: Sequence[int], classes: int, normalize: Normalize | None = None) -> nn.Module:
    """Return a named network with random weights, for images of `shape` (channels, height, width)."""
    network = parse_model_name(name)
    if not isinstance(network, NamedNetwork):
        network = BuiltInNetwork(name)  # whose refusal offers the nearest names
    return network.build(shape, classes, normalize)
