"""Each format's writer. It returns a file's content, and that content as a function from pixels to scores."""

import io
import json
import mmap
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load
from torch import Tensor, nn

from toughen.models import METADATA_KEY, Normalize, OutputChoice, load_weights, require_onnx
from toughen.utils.errors import ToughenError
from toughen.utils.modules import copy_module, set_mode
from toughen.utils.weight_files import add_to_torch_file, read_from_torch_file, to_safetensors

Scorer = Callable[[Tensor], Tensor]

_ONNX_OPSET = 18
_MOST_ONNX_BYTES = 2**31 - (16 << 20)  # of weights, in one protobuf message with the graph
_ONNX_METADATA_ENTRY = b"\x0a%c%b\x12" % (len(METADATA_KEY), METADATA_KEY.encode())  # as protobuf writes our key


class Scores(nn.Module):
    """One tensor out, whatever the model wraps it in."""

    def __init__(self, model: nn.Module, choice: OutputChoice) -> None:
        super().__init__()
        self.model = model
        self.choice = choice

    def forward(self, pixels: Tensor) -> Tensor:
        return self.choice.pick(self.model(pixels.clone()))  # cloned, as some modules normalise in place


def split_normalisation(module: nn.Module) -> tuple[nn.Module, Normalize | None]:
    """Return the network as it came, and the normalisation that toughen has put in front of it, if any."""
    children = dict(module.named_children())
    normalize = children.get("normalize")
    if isinstance(normalize, Normalize) and "network" in children:
        return children["network"], normalize
    return module, None


def _program(scores: Scores, example: Tensor) -> torch.export.ExportedProgram:
    dynamic_batch = ({0: torch.export.Dim.DYNAMIC},)
    program = torch.export.export(set_mode(scores, training=False), (example,), dynamic_shapes=dynamic_batch)
    for graph_module in program.graph_module.modules():
        if isinstance(graph_module, torch.fx.GraphModule):
            for node in graph_module.graph.nodes:
                node.meta.pop("stack_trace", None)  # it holds the paths of this machine
    return program


def _write_onnx(scores: Scores, example: Tensor, metadata: dict[str, Any]) -> tuple[bytes, Scorer]:
    require_onnx()
    if sum(tensor.nbytes for tensor in scores.state_dict().values()) > _MOST_ONNX_BYTES:
        raise ToughenError("The model is past the limit of 2 GiB for an ONNX file; export it as .pt2.")
    import onnxruntime

    exported = torch.onnx.export(
        _program(scores, example),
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
    content = exported.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda x: torch.from_numpy(session.run(None, {"pixels": x.numpy()})[0])


def _write_program(scores: Scores, example: Tensor, metadata: dict[str, Any]) -> tuple[bytes, Scorer]:
    file = io.BytesIO()
    torch.export.save(_program(scores, example), file, extra_files={METADATA_KEY: json.dumps(metadata)})
    content = file.getvalue()
    return content, torch.export.load(io.BytesIO(content)).module()


def _write_weights(scores: Scores, example: Tensor, metadata: dict[str, Any]) -> tuple[bytes, Scorer]:
    weights = {name: tensor.clone().contiguous() for name, tensor in scores.model.state_dict().items()}
    content = to_safetensors(weights, {METADATA_KEY: json.dumps(metadata)})
    reloaded = copy_module(scores.model)
    load_weights(_blanked(reloaded), load(content), "The exported file")
    return content, Scores(reloaded, scores.choice)


def _write_state_dict(scores: Scores, example: Tensor, metadata: dict[str, Any]) -> tuple[bytes, Scorer]:
    network, normalize = split_normalisation(scores.model)
    if normalize is not None:
        statistics = {name: tensor.flatten().tolist() for name, tensor in normalize.named_buffers()}
        metadata = metadata | {"normalization": statistics}
    file = io.BytesIO()
    torch.save(network.state_dict(), file)
    add_to_torch_file(file, METADATA_KEY, json.dumps(metadata))
    content = file.getvalue()
    reloaded = copy_module(scores.model)
    reloaded_network, _ = split_normalisation(reloaded)
    _blanked(reloaded_network).load_state_dict(torch.load(io.BytesIO(content), weights_only=True))
    return content, Scores(reloaded, scores.choice)


def _blanked(module: nn.Module) -> nn.Module:
    """Set all weights to zero, so that any which a file lacks will show."""
    for tensor in module.state_dict().values():
        tensor.zero_()
    return module


STATE_DICT_SUFFIXES = (".pth", ".pt")
WRITERS = {
    ".onnx": _write_onnx,
    ".pt2": _write_program,
    ".safetensors": _write_weights,
    **dict.fromkeys(STATE_DICT_SUFFIXES, _write_state_dict),
}


def is_our_export(path: Path) -> bool:
    """Return whether a file that is not empty holds the metadata that each of the writers adds."""
    suffix = path.suffix.lower()
    try:
        if suffix == ".onnx":
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                return content.rfind(_ONNX_METADATA_ENTRY) >= 0
        if suffix == ".pt2":
            with zipfile.ZipFile(path) as archive:
                return any(name.endswith(f"/extra/{METADATA_KEY}") for name in archive.namelist())
        if suffix in STATE_DICT_SUFFIXES:
            return read_from_torch_file(path, METADATA_KEY) is not None
        with safe_open(path, "pt") as weights:
            return METADATA_KEY in (weights.metadata() or {})
    except OSError, zipfile.BadZipFile, SafetensorError:
        return False
