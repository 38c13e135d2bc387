"""The torch copy of an ONNX graph, which gives the gradients. This module needs the extra `onnx`."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir
import torch
from onnx import numpy_helper, version_converter
from onnx2pytorch import ConvertModel
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.models.files.batches import for_any_batch
from toughen.models.files.graph import GraphInput

_MOST_FOLDED_VALUES = 1 << 28
_STANDARD_DOMAINS = ("", "ai.onnx")
_OPSET_THAT_FOLDS_QUANTISATION = 19  # onnx cannot compute the DequantizeLinear of earlier ones
_HALF_PRECISION = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)


class ConvertedGraph(nn.Module):
    """The graph as onnx2pytorch converts it. It takes `model` apart."""

    def __init__(self, model: Any, graph_input: GraphInput) -> None:
        super().__init__()
        self.input = graph_input
        self.output_names = [output.name for output in model.graph.output]
        self.is_quantised = _is_quantised(model)
        has_half_weights = any(tensor.data_type in _HALF_PRECISION for tensor in model.graph.initializer)
        self.is_rounded = self.is_quantised or has_half_weights
        self.network = ConvertModel(_without_casts_to_half(model))
        if has_half_weights:  # the engine lowers the precision itself, where that pays
            self.network.float()
        del model.graph.initializer[:]  # the converter keeps the graph, and has copied the weights

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        if self.input.dtype == torch.float16:
            x = x.float()
        with (
            warnings.catch_warnings(action="ignore"),  # of how the converter indexes
            _ThroughQuantisation() if self.is_quantised else nullcontext(),
        ):
            outputs = self.network(self.input.unbatched(x))
        return dict(zip(self.output_names, outputs if len(self.output_names) > 1 else [outputs], strict=True))


class _ThroughQuantisation(TorchFunctionMode):
    """Keeps quantised activations as floats, with a gradient that goes straight through their rounding."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not (args and isinstance(args[0], Tensor) and args[0].requires_grad):
            return func(*args, **kwargs)
        x, *rest = args
        if func is torch.round:
            return x.detach().round() + (x - x.detach())
        if func is Tensor.to and rest and isinstance(rest[0], torch.dtype) and not rest[0].is_floating_point:
            return x.detach().to(rest[0]).to(x.dtype) + (x - x.detach())
        if func is torch.matmul:  # with integer weights
            return func(x, rest[0].to(x.dtype))
        return func(*args, **kwargs)


def load_for_converter(path: Path, output_names: Sequence[str]) -> Any:
    """Return the file's model with only what these outputs need, in the plain form that the converter expects."""
    model = onnx.load(path, format="protobuf")
    opset = max(entry.version for entry in model.opset_import if entry.domain in _STANDARD_DOMAINS)
    if _is_quantised(model) and opset < _OPSET_THAT_FOLDS_QUANTISATION:
        model = version_converter.convert_version(model, _OPSET_THAT_FOLDS_QUANTISATION)
    editable = onnx_ir.from_proto(model)
    editable.graph.outputs[:] = [output for output in editable.graph.outputs if output.name in output_names]
    passes.InlinePass()(editable)
    passes.TopologicalSortPass()(editable)
    passes.RemoveInitializersFromInputsPass()(editable)
    # Weights must be stored ones, not the result of a cast or of DequantizeLinear.
    fold_constants(editable, output_size_limit=_MOST_FOLDED_VALUES, should_fold=lambda _: True)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(editable)
    passes.RemoveUnusedNodesPass()(editable)
    # The converter makes attributes of the names, in which "a.b" and "a_b" would collide.
    for number, value in enumerate(list(editable.graph.initializers.values())):
        value.name = f"stored_tensor_{number}"
    model = onnx_ir.to_proto(editable)

    for node in _nodes(model.graph):
        # For any other name the converter would call torch's function of that name, such as `load`.
        if node.domain not in _STANDARD_DOMAINS or not onnx.defs.has(node.op_type):
            raise NotImplementedError(f"{node.op_type} is not a standard operator")
        for attribute in list(node.attribute):
            if attribute.name == "training_mode" and attribute.i == 0:
                node.attribute.remove(attribute)
    return model


def free_batch_size(model: Any, batch: int) -> Any:
    """Return a copy of the model with the batch size taken out of the constant targets of its reshapes."""
    model = copy.deepcopy(model)
    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for number, node in enumerate(model.graph.node):
        if node.op_type != "Reshape" or len(node.input) < 2 or node.input[1] not in constants:
            continue
        shape = for_any_batch(numpy_helper.to_array(constants[node.input[1]]).tolist(), batch)
        node.input[1] = f"free_shape_{number}"
        model.graph.initializer.append(numpy_helper.from_array(np.array(shape, np.int64), node.input[1]))
        del node.attribute[:]  # `allowzero`, with which 0 would not keep the axis
    return model


def _is_quantised(model: Any) -> bool:
    return any("quantize" in node.op_type.lower() for node in _nodes(model.graph))


def _without_casts_to_half(model: Any) -> Any:
    """Turn the model's casts to 16 bits into casts to float32, and return it."""
    for node in _nodes(model.graph):
        for attribute in node.attribute:
            if node.op_type == "Cast" and attribute.name == "to" and attribute.i in _HALF_PRECISION:
                attribute.i = onnx.TensorProto.FLOAT
    return model


def _nodes(graph: Any) -> Iterator[Any]:
    """Yield the graph's nodes, also those in branches and loops."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            for inner in [attribute.g, *attribute.graphs]:
                yield from _nodes(inner)
