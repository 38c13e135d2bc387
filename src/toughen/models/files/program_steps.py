"""The graph of an exported program, as steps that call torch's tensor operations and nothing else."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from toughen.models.files.batches import for_any_batch
from toughen.models.files.program_archive import DTYPES

_ATEN = "torch.ops.aten."
_KEYWORD = 2  # of an argument's `kind`
_MEMORY_FORMATS = {
    1: torch.contiguous_format,
    2: torch.channels_last,
    3: torch.channels_last_3d,
    4: torch.preserve_format,
}
# Operations that reach files, the terminal or the process's state, or that skip torch's checks of memory.
_FORBIDDEN = {
    "from_file",
    "save",
    "warn",
    "backward",
    "seed",
    "manual_seed",
    "set_grad_enabled",
    "set_",
    "set_data",
}
# Of torch's internal operations, which may trust their arguments, only those that exports of classifiers hold.
_PRIVATE_OPERATIONS = {
    *("_adaptive_avg_pool2d", "_log_softmax", "_softmax", "_safe_softmax", "_to_copy", "_local_scalar_dense"),
    *("_native_batch_norm_legit_no_training", "_native_batch_norm_legit_functional", "_native_batch_norm_legit"),
    *("_upsample_bicubic2d_aa", "_upsample_bilinear2d_aa", "_upsample_nearest_exact2d", "_weight_norm"),
    *("_assert_scalar", "_assert_async", "_fft_r2c", "_fft_c2r", "_fft_c2c", "_convolution", "_cdist_forward"),
    *("__and__", "__or__", "__xor__", "__iand__", "__ior__", "__lshift__", "__rshift__"),
    "_scaled_dot_product_flash_attention_for_cpu",
}


class UnsupportedOperation(Exception):
    """An operation that is not one of torch's tensor operations. The message is its name."""


@dataclass(frozen=True)
class _Reference:
    """An argument that an earlier step has computed."""

    name: str


_DEVICE = _Reference("")  # wherever the program was exported, it runs where the images are


@dataclass(frozen=True)
class _Step:
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Any]  # references, and lists of those
    last_used: tuple[str, ...] = ()  # the values that no later step needs


@dataclass(frozen=True)
class Steps:
    """A graph that can be called with one value for each of its inputs, and returns a list of its outputs."""

    inputs: list[Any]
    steps: list[_Step]
    outputs: list[Any]

    @classmethod
    def parse(cls, graph: Mapping[str, Any]) -> Steps:
        """Read a graph's JSON. Nothing is called."""
        steps = [_parse_step(node) for node in graph["nodes"]]
        outputs = [_parse_argument(output) for output in graph["outputs"]]
        needed = {_DEVICE.name, *_names_in(outputs)}
        for position, step in reversed(list(enumerate(steps))):
            used = _names_in([*step.args, *step.kwargs.values(), *step.results])
            steps[position] = replace(step, last_used=tuple(used - needed))
            needed |= used
        return cls([_parse_argument(entry) for entry in graph["inputs"]], steps, outputs)

    def __call__(self, *inputs: Any) -> list[Any]:
        device = next((value.device for value in reversed(inputs) if isinstance(value, Tensor)), None)
        values = {_DEVICE.name: device}
        _assign(values, self.inputs, inputs)
        for step in self.steps:
            kwargs = {name: _resolve(value, values) for name, value in step.kwargs.items()}
            result = step.function(*_resolve(list(step.args), values), **kwargs)
            is_one = len(step.results) == 1 and isinstance(step.results[0], list) == isinstance(
                result, list | tuple
            )
            if step.results:
                _assign(values, step.results, [result] if is_one else result)
            for name in step.last_used:
                del values[name]
        outputs: list[Any] = _resolve(self.outputs, values)
        return outputs

    def __deepcopy__(self, memo: object) -> Steps:
        return self  # it never changes

    def for_any_batch(self, batch: int) -> Steps:
        """Return the graph with the batch size taken out of its reshapes."""
        steps = []
        for step in self.steps:
            if step.function is Tensor.reshape and all(isinstance(size, int) for size in step.args[1]):
                step = replace(
                    step, function=_reshape_keeping, args=(step.args[0], for_any_batch(step.args[1], batch))
                )
            steps.append(step)
        return replace(self, steps=steps)


def _resolve(argument: Any, values: Mapping[str, Any]) -> Any:
    if isinstance(argument, _Reference):
        return values[argument.name]
    if isinstance(argument, list):
        return [_resolve(item, values) for item in argument]
    return argument


def _assign(values: dict[str, Any], targets: Sequence[Any], results: Sequence[Any]) -> None:
    for target, result in zip(targets, results, strict=True):
        if isinstance(target, _Reference):
            values[target.name] = result
        elif isinstance(target, list):
            _assign(values, target, result)


def _names_in(arguments: Sequence[Any]) -> set[str]:
    names = {argument.name for argument in arguments if isinstance(argument, _Reference)}
    return names.union(*(_names_in(argument) for argument in arguments if isinstance(argument, list)))


def _parse_step(node: Mapping[str, Any]) -> _Step:
    function = _find_function(node["target"])
    args = []
    kwargs = {}
    for entry in node["inputs"]:
        if entry.get("kind") == _KEYWORD:
            kwargs[entry["name"]] = _parse_argument(entry["arg"])
        else:
            args.append(_parse_argument(entry["arg"]))
    return _Step(function, tuple(args), kwargs, [_parse_argument(output) for output in node["outputs"]])


def _parse_argument(argument: Mapping[str, Any]) -> Any:
    ((kind, value),) = argument.items()
    match kind:
        case "as_none":
            return None
        case "as_tensor":
            return _Reference(value["name"])
        case "as_tensors":
            return [_Reference(tensor["name"]) for tensor in value]
        case "as_name":
            return _Reference(value)
        case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
            return _parse_argument(value)
        case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
            return [_parse_argument(item) for item in value]
        case "as_int" | "as_ints" | "as_bool" | "as_bools" | "as_string" | "as_strings":
            return value
        case "as_float":
            return float(value)  # infinity is written as text
        case "as_floats":
            return [float(item) for item in value]
        case "as_scalar_type":
            return DTYPES[value]
        case "as_memory_format":
            return _MEMORY_FORMATS[value]
        case "as_layout":
            return torch.strided
        case "as_device":
            return _DEVICE
        case "as_graph":
            return Steps.parse(value["graph"])
    raise UnsupportedOperation(f"an argument {kind}")


def _find_function(target: str) -> Callable[..., Any]:
    if target in _FUNCTIONS:
        return _FUNCTIONS[target]
    name, _, overload = target.removeprefix(_ATEN).partition(".")
    is_allowed = name in _PRIVATE_OPERATIONS or not (name.startswith("_") or name in _FORBIDDEN)
    if not (target.startswith(_ATEN) and is_allowed):
        raise UnsupportedOperation(target)
    operation: Any = getattr(torch.ops.aten, name, None)
    if not hasattr(operation, "overloads") or overload not in operation.overloads():
        raise UnsupportedOperation(target)
    function: Callable[..., Any] = getattr(operation, overload)
    return function


def _reshape_keeping(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape as ONNX does, where 0 keeps the size of an axis."""
    return x.reshape([size or x.shape[axis] for axis, size in enumerate(shape)])


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, training: bool, *numbers: Any
) -> Tensor:
    momentum, eps, _uses_cudnn = numbers
    return functional.batch_norm(x, mean, variance, weight, bias, training, momentum, eps)


def _ignore(*args: Any, **kwargs: Any) -> None:
    """Stand in for a check of a tensor's device and precision, which the engine may change."""


def _with_gradients(_enabled: bool, graph: Steps, *inputs: Any) -> list[Any]:
    """Run a block that was under `no_grad`, which changes no value and would hide the gradient."""
    return graph(*inputs)


def _with_autocast(
    device: str, dtype: torch.dtype, enabled: bool, _caches: bool, graph: Steps, *inputs: Any
) -> Any:
    with torch.autocast(device, dtype, enabled):
        return graph(*inputs)


def _cond(condition: Tensor | bool, if_true: Steps, if_false: Steps, inputs: Sequence[Any]) -> list[Any]:
    return if_true(*inputs) if condition else if_false(*inputs)


_ARITHMETIC = "add sub mul truediv floordiv mod pow neg pos eq ne lt le gt ge and_ or_"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    # On sizes.
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"torch.sym_{name}": getattr(torch, f"sym_{name}") for name in ("int", "float", "max", "min", "not", "ite")},
    **{f"math.{name}": getattr(math, name) for name in ("trunc", "floor", "ceil")},
    # On other graphs.
    "torch.ops.higher_order.wrap_with_set_grad_enabled": _with_gradients,
    "torch.ops.higher_order.wrap_with_autocast": _with_autocast,
    "torch.ops.higher_order.cond": _cond,
    # The engine knows these by the functions that a module would call, and has faster forms of them.
    _ATEN + "conv2d.default": torch.conv2d,
    _ATEN + "conv2d.padding": torch.conv2d,
    _ATEN + "linear.default": functional.linear,
    _ATEN + "batch_norm.default": _batch_norm,
    _ATEN + "scaled_dot_product_attention.default": functional.scaled_dot_product_attention,
    _ATEN + "adaptive_avg_pool2d.default": functional.adaptive_avg_pool2d,
    _ATEN + "flatten.using_ints": torch.flatten,
    _ATEN + "mean.dim": torch.mean,
    _ATEN + "view.default": Tensor.reshape,
    _ATEN + "reshape.default": Tensor.reshape,
    _ATEN + "_unsafe_view.default": Tensor.reshape,
    _ATEN + "_unsafe_index.Tensor": torch.ops.aten.index.Tensor,
    _ATEN + "_assert_tensor_metadata.default": _ignore,
}
