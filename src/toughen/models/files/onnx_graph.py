"""An ONNX file: onnxruntime runs it, and onnx2pytorch makes the copy that gives gradients."""

import sys
import warnings
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from toughen.models.files.batches import for_any_batch
from toughen.models.files.graph import Graph, GraphInput
from toughen.models.info import METADATA_KEY
from toughen.utils.errors import ToughenError, brief

_PACKAGES = ("onnx", "onnx2pytorch", "onnxruntime", "onnxscript")
_DTYPES = {
    "tensor(float)": torch.float32,
    "tensor(float16)": torch.float16,
    "tensor(double)": torch.float64,
    "tensor(uint8)": torch.uint8,
}
_FATAL_ERRORS_ONLY = 4  # the others are raised too


def require_onnx() -> None:
    """Raise unless the packages of the extra `onnx` are there."""
    missing = [package for package in _PACKAGES if find_spec(package) is None]
    if missing and sys.version_info >= (3, 15):
        raise ToughenError("ONNX needs Python 3.14, as onnxruntime has no build for newer ones; or export as .pt2.")
    if missing:
        raise ToughenError(f"ONNX needs more packages; add them with `pip install {' '.join(missing)}`.")


class _Session:
    """An onnxruntime session. It never changes, so the copies of a module share it."""

    def __init__(self, path: Path) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ERRORS_ONLY
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores in between
        try:
            self.runtime = onnxruntime.InferenceSession(
                path, options, providers=["CPUExecutionProvider"], read_config_from_model=False
            )
        except Exception as error:  # its errors have no base class of their own
            raise ToughenError(
                f"onnxruntime cannot load {path} ({brief(error).rpartition(' : ')[2]}); export or download it "
                "again, with any file of external data beside it."
            ) from None

    def __deepcopy__(self, memo: object) -> _Session:
        return self


class OnnxGraph(Graph):
    """The graph in onnxruntime, on the CPU."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        require_onnx()
        self._path = path
        self._session = _Session(path)
        runtime = self._session.runtime
        inputs = runtime.get_inputs()
        if len(inputs) != 1:
            names = ", ".join(entry.name for entry in inputs)
            raise ToughenError(f"{path} has {len(inputs)} inputs ({names}); export a model that takes only images.")
        (images,) = inputs
        sizes = [size if isinstance(size, int) and size > 0 else None for size in images.shape]
        self.input = GraphInput.checked(sizes, _DTYPES.get(images.type, images.type), path)
        self.metadata = runtime.get_modelmeta().custom_metadata_map.get(METADATA_KEY)
        self._input_name = images.name
        outputs = runtime.get_outputs()
        self._output_names = [entry.name for entry in outputs if entry.type in _DTYPES] or [outputs[0].name]

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        images = self.input.unbatched(x).detach().to("cpu", self.input.dtype).contiguous()
        outputs = self._session.runtime.run(self._output_names, {self._input_name: images.numpy()})
        tensors = (torch.from_numpy(output).to(x.device) for output in outputs)
        return dict(zip(self._output_names, tensors, strict=True))

    def copies(self) -> Iterator[tuple[nn.Module, bool]]:
        import onnx
        from onnx.inliner import inline_local_functions

        def load() -> Any:
            model = onnx.load(self._path, format="protobuf")
            return _for_converter(inline_local_functions(model) if model.functions else model, self._output_names)

        model = load()
        self.is_exact = not _computes_in_low_precision(model)
        batch = self.input.size("N")
        if batch is not None:
            _free_batch_size(model.graph, batch)
            yield _Converted(model, self.input), True
            model = load()
        yield _Converted(model, self.input), False


class _Converted(nn.Module):
    """The graph in torch."""

    def __init__(self, model: Any, graph_input: GraphInput) -> None:
        from onnx2pytorch import ConvertModel

        super().__init__()
        self.input = graph_input
        self.output_names = [output.name for output in model.graph.output]
        self.network = ConvertModel(model)
        del model.graph.initializer[:]  # the converter keeps the graph, and has copied the weights

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        with warnings.catch_warnings(action="ignore"):  # of how the converter indexes
            outputs = self.network(self.input.unbatched(x))
        return dict(zip(self.output_names, outputs if len(self.output_names) > 1 else [outputs], strict=True))


def _nodes(graph: Any) -> Iterator[Any]:
    """Yield the graph's nodes, also those in branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for inner in [attribute.g, *attribute.graphs]:
                yield from _nodes(inner)


def _for_converter(model: Any, output_names: Sequence[str]) -> Any:
    """Return the model with only what these outputs need, and without what the converter stumbles over."""
    import onnx
    import onnx_ir
    from onnx_ir.passes.common import LiftConstantsToInitializersPass, RemoveUnusedNodesPass

    editable = onnx_ir.from_proto(model)
    editable.graph.outputs[:] = [output for output in editable.graph.outputs if output.name in output_names]
    RemoveUnusedNodesPass()(editable)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editable)
    # The converter makes attributes of the names, in which "a.b" and "a_b" would collide.
    for number, value in enumerate(list(editable.graph.initializers.values())):
        value.name = f"initializer_{number}"
    model = onnx_ir.to_proto(editable)

    for node in _nodes(model.graph):
        # For any other name the converter would call torch's function of that name, such as `load`.
        if node.domain not in ("", "ai.onnx") or not onnx.defs.has(node.op_type):
            raise NotImplementedError(f"{node.op_type} is not a standard operator")
        for attribute in list(node.attribute):
            if attribute.name == "training_mode" and attribute.i == 0:
                node.attribute.remove(attribute)
    return model


def _computes_in_low_precision(model: Any) -> bool:
    import onnx

    narrow = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
    is_quantised = any("Quantize" in node.op_type for node in _nodes(model.graph))
    return is_quantised or any(tensor.data_type in narrow for tensor in model.graph.initializer)


def _free_batch_size(graph: Any, batch: int) -> None:
    """Take the batch size out of the constant targets of the graph's reshapes."""
    from onnx import numpy_helper

    constants = {tensor.name: tensor for tensor in graph.initializer}
    for number, node in enumerate(graph.node):
        if node.op_type != "Reshape" or len(node.input) < 2 or node.input[1] not in constants:
            continue
        shape = for_any_batch(numpy_helper.to_array(constants[node.input[1]]).tolist(), batch)
        node.input[1] = f"free_shape_{number}"
        graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), node.input[1]))
        del node.attribute[:]  # `allowzero`, with which 0 would not keep the axis
