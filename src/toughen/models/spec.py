"""Which model: a model's name is parsed here, once, into one of a few kinds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

from torch import nn
from torch.export import ExportedProgram

from toughen.models.architectures import ARCHITECTURE_SUMMARIES, is_architecture, require_architecture
from toughen.models.files import ModelPath, parse_model_path
from toughen.models.hub_files import CONFIG_FILE, read_config
from toughen.models.info import ModelInfo
from toughen.models.named_network import BuiltInNetwork, LibraryNetwork, NamedNetwork
from toughen.models.preprocessing import Normalize
from toughen.models.timm_models import TIMM_FOLDER_PREFIX, TIMM_HUB_PREFIX, TIMM_PREFIX, TimmModel, is_timm_config
from toughen.models.torchvision_models import TORCHVISION_PREFIX, TorchvisionModel
from toughen.models.transformers_models import TRANSFORMERS_PREFIX, TransformersModel
from toughen.runs import RunFolder
from toughen.utils.errors import ToughenError
from toughen.utils.plugins import names_a_file

MODEL_SUMMARIES = {
    **ARCHITECTURE_SUMMARIES,
    "timm:NAME": "a pretrained network, such as timm:resnet18.a1_in1k or timm:hf-hub:OWNER/NAME",
    "torchvision:NAME": "a network of torchvision, such as torchvision:resnet50",
    "hf:OWNER/NAME": "an image classifier on the Hugging Face Hub, such as hf:microsoft/resnet-50",
    "FOLDER": "a model that transformers or timm has saved",
    "FILE.onnx": "an ONNX model, for all but training",
    "FILE.pt2": "a program of torch.export, for all but training",
    "file.py:factory": "a function or class that builds your own module",
    "RUN": "an earlier run's folder, to train on from its weights",
}
_LIBRARIES: dict[str, type[LibraryNetwork]] = {
    TIMM_PREFIX: TimmModel,
    TORCHVISION_PREFIX: TorchvisionModel,
    TRANSFORMERS_PREFIX: TransformersModel,
}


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


type ModelSpec = NamedNetwork | Factory | ModelPath | StoredRun | TrainedModel | nn.Module
type Model = nn.Module | ExportedProgram | TrainedModel | str | PathLike[str]
"""What a caller may pass as a model."""


def parse_model_name(name: str) -> NamedNetwork | Factory | None:
    """Return what the name stands for, or None if it can only be a path. Nothing is opened, imported or run."""
    if names_a_file(name):
        return Factory(name)
    for prefix, library in _LIBRARIES.items():
        if name.lower().startswith(prefix):
            return library(name)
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
    if isinstance(model, ExportedProgram):
        return model.module()
    if not isinstance(model, str | PathLike):
        raise ToughenError(f"The model is a {type(model).__name__}; pass a name, a run or a torch.nn.Module.")
    folder = RunFolder(model)
    if prefer_run and folder.is_run():
        return StoredRun(folder)
    named = parse_model_name(str(model))
    if isinstance(named, TransformersModel):
        return _saved_model(named.name[len(TRANSFORMERS_PREFIX) :])
    if named is not None:
        return named
    if not folder.is_run() and (folder.path / CONFIG_FILE).is_file():
        return _saved_model(str(folder.path))
    file = parse_model_path(str(model))
    if file is not None and not folder.is_run():
        return file
    if folder.path.is_file():
        raise ToughenError(f"{model} is a file; name its architecture, and pass the file as --weights.")
    if not folder.path.exists() and len(Path(model).parts) == 1:
        try:
            require_architecture(str(model))
        except ToughenError as error:
            raise ToughenError(f"A run called {model} does not exist. {error}") from None
    if len(Path(model).parts) == 2 and not Path(model).parent.exists():
        raise ToughenError(
            f"{model} does not exist; give the --out folder of a train command, or for a model on the Hugging Face "
            f"Hub write hf:{model}."
        )
    return StoredRun(RunFolder.existing(model))


def _saved_model(source: str) -> LibraryNetwork:
    """Return the model in a folder or on the Hub. Its config tells which library has saved it."""
    path = Path(source).expanduser()
    is_folder = bool(source) and path.is_dir()
    if is_folder:
        source = str(path.resolve())
    if is_timm_config(read_config(source)):
        return TimmModel((TIMM_FOLDER_PREFIX if is_folder else TIMM_HUB_PREFIX) + source)
    return TransformersModel(TRANSFORMERS_PREFIX + source)


def run_folder(run: TrainedModel | str | PathLike[str]) -> RunFolder:
    """Return the folder of a run that is given as a `Run` or as a path."""
    return run.folder() if isinstance(run, TrainedModel) else RunFolder.existing(run)


def build(name: str, shape: Sequence[int], classes: int, normalize: Normalize | None = None) -> nn.Module:
    """Return a named network with random weights, for images of `shape` (channels, height, width)."""
    network = parse_model_name(name)
    if not isinstance(network, NamedNetwork):
        network = BuiltInNetwork(name)  # whose refusal offers the nearest names
    return network.build(shape, classes, normalize)
