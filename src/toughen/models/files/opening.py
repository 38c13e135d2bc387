"""From a model file's name to its module, and all that the file says of it."""

import re
from dataclasses import dataclass
from pathlib import Path

from toughen.data import ImageFormat
from toughen.models.files.graph import Graph
from toughen.models.files.model_file import ModelFile
from toughen.models.files.onnx_graph import OnnxGraph
from toughen.models.files.program_graph import ProgramGraph
from toughen.models.info import ModelInfo
from toughen.utils.errors import ToughenError

_NAME = re.compile(r"(?P<file>.+?\.(onnx|pt2))(:(?P<output>.+))?", re.IGNORECASE)


@dataclass(frozen=True)
class ModelPath:
    """An .onnx or .pt2 file, named as FILE or FILE:OUTPUT."""

    path: Path
    output: str | None = None


def parse_model_path(name: str) -> ModelPath | None:
    """Return the model file that a name stands for, or None if it is of another kind. Nothing is opened."""
    match = _NAME.fullmatch(name)
    return None if match is None else ModelPath(Path(match["file"]).expanduser(), match["output"])


def open_model_file(file: ModelPath) -> tuple[ModelFile, ModelInfo]:
    """Return the file's module, and its metadata if toughen exported it, or else the size of its input."""
    path = file.path
    if not path.is_file():
        raise ToughenError(f"The model file {path} does not exist; check the path.")
    with path.open("rb") as content:
        if content.read(23) == b"version https://git-lfs":
            raise ToughenError(f"{path} is a Git LFS pointer, not a model; fetch the model with `git lfs pull`.")
    graph: Graph = OnnxGraph(path) if path.suffix.lower() == ".onnx" else ProgramGraph(path)
    module = ModelFile(path, graph, file.output)
    if graph.metadata is not None:
        return module, ModelInfo.of_export(graph.metadata, path)
    channels, height, width = graph.input.shape
    if channels is None or height is None or width is None:
        return module, ModelInfo()
    return module, ModelInfo(ImageFormat(channels, height, width))
