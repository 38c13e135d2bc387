"""Each format's writer, which returns the written file as a function from pixels to scores."""

import json
import sys
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from toughen.models import load_weights, scores_of
from toughen.utils.errors import ToughenError
from toughen.utils.modules import copy_module

Scorer = Callable[[Tensor], Tensor]

METADATA_KEY = "toughen"
_ONNX_PACKAGES = ("onnx", "onnxscript", "onnxruntime")
_ONNX_OPSET = 18
_MOST_ONNX_BYTES = 2**31 - (16 << 20)  # of weights, in one protobuf message with the graph


class Scores(nn.Module):
    """One tensor out, whatever the model wraps it in."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        return scores_of(self.model(pixels.clone()))  # cloned, as some modules normalise in place


def _program(module: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    return torch.export.export(Scores(module).eval(), (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def _require_onnx() -> None:
    if all(find_spec(package) for package in _ONNX_PACKAGES):
        return
    if sys.version_info >= (3, 15):
        raise ToughenError("ONNX needs Python 3.14, as onnxruntime has no build for newer ones; or export as .pt2.")
    raise ToughenError(f"ONNX needs three more packages; add them with `pip install {' '.join(_ONNX_PACKAGES)}`.")


def _write_onnx(module: nn.Module, example: Tensor, metadata: dict[str, Any], path: Path) -> Scorer:
    _require_onnx()
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > _MOST_ONNX_BYTES:
        raise ToughenError("The model is past the limit of 2 GiB for an ONNX file; export it as .pt2.")
    import onnxruntime

    exported = torch.onnx.export(
        _program(module, example),
        dynamo=True,
        input_names=["pixels"],
        output_names=["logits"],
        dynamic_shapes=({0: "batch"},),
        opset_version=_ONNX_OPSET,
        verbose=False,
    )
    assert exported is not None
    for node in exported.model.graph:
        node.metadata_props.clear()  # stack traces, with the paths of this machine
    exported.model.metadata_props[METADATA_KEY] = json.dumps(metadata)
    path.write_bytes(exported.model_proto.SerializeToString())
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    return lambda x: torch.from_numpy(session.run(None, {"pixels": x.numpy()})[0])


def _write_program(module: nn.Module, example: Tensor, metadata: dict[str, Any], path: Path) -> Scorer:
    with path.open("wb") as file:
        torch.export.save(_program(module, example), file, extra_files={METADATA_KEY: json.dumps(metadata)})
    with path.open("rb") as file:
        return torch.export.load(file).module()


def _write_weights(module: nn.Module, example: Tensor, metadata: dict[str, Any], path: Path) -> Scorer:
    weights = {name: tensor.clone().contiguous() for name, tensor in module.state_dict().items()}
    path.touch()
    mode = path.stat().st_mode
    save_file(weights, path, {"format": "pt", METADATA_KEY: json.dumps(metadata)})
    path.chmod(mode)  # safetensors may ignore the umask
    blank = copy_module(module)
    for tensor in blank.state_dict().values():
        tensor.zero_()
    load_weights(blank, load_file(path), str(path))
    return Scores(blank)


WRITERS = {".onnx": _write_onnx, ".pt2": _write_program, ".safetensors": _write_weights}
