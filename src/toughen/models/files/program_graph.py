"""The program in a .pt2 file of torch.export, as a module."""

import copy
import json
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from toughen.models.files.graph import Copy, Graph, GraphInput
from toughen.models.files.program_archive import DTYPES, read_archive
from toughen.models.files.program_steps import Steps, UnsupportedOperation
from toughen.utils.errors import ToughenError, brief

_STORED_INPUTS = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


class ProgramGraph(Graph):
    """The graph, run step by step on its stored tensors."""

    is_differentiable = True

    def __init__(self, path: Path) -> None:
        super().__init__()
        try:
            archive = read_archive(path)
            description = archive.program["graph_module"]
            self._steps = Steps.parse(description["graph"])
            self._attributes = self._add_inputs(description, archive.tensors, path)
            self._outputs = _user_outputs(description)
        except ToughenError:
            raise
        except UnsupportedOperation as error:
            raise ToughenError(
                f"{path} uses {brief(error)}, and toughen runs only torch's own tensor operations from a file; if "
                "you trust it, pass a file.py:factory that returns torch.export.load(file).module()."
            ) from None
        except (
            zipfile.BadZipFile,
            OSError,
            StopIteration,
            LookupError,
            TypeError,
            ValueError,
            AttributeError,
            RuntimeError,
        ) as error:
            raise ToughenError(
                f"{path} is not a program of torch.export, or is damaged ({brief(error)}); export it again."
            ) from None
        self.metadata = archive.metadata

    def forward(self, x: Tensor) -> dict[str, Tensor]:
        images = self.input.unbatched(x)
        inputs = [images if name is None else getattr(self, name, None) for name in self._attributes]
        outputs = self._steps(*inputs)
        return {name: outputs[position] for name, position in self._outputs.items()}

    def copies(self) -> Iterator[Copy]:
        batch = self.input.size("N")
        if batch is not None:
            free = copy.copy(self)  # it shares the tensors
            free._steps = self._steps.for_any_batch(batch)
            yield Copy(free, takes_any_batch=True)

    def _add_inputs(
        self, description: Mapping[str, Any], tensors: Mapping[str, Tensor], path: Path
    ) -> list[str | None]:
        """Register the stored tensors, and return the attribute for each input: None for the images."""
        attributes: list[str | None] = []
        image_inputs = []
        for number, spec in enumerate(description["signature"]["input_specs"]):
            ((kind, entry),) = spec.items()
            if kind == "user_input" and "as_tensor" in entry["arg"]:
                image_inputs.append(entry["arg"]["as_tensor"]["name"])
                attributes.append(None)
                continue
            name = entry[_STORED_INPUTS[kind]] if kind in _STORED_INPUTS else "constant"
            attributes.append(attribute := f"{number}_{name.replace('.', '_')}")
            if kind == "parameter":
                self.register_parameter(attribute, nn.Parameter(tensors[name], requires_grad=False))
            elif kind in _STORED_INPUTS:
                self.register_buffer(attribute, tensors[name])
        if len(image_inputs) != 1:
            names = ", ".join(image_inputs)
            raise ToughenError(
                f"{path} has {len(image_inputs)} inputs ({names}); export a model that takes only images."
            )
        images = description["graph"]["tensor_values"][image_inputs[0]]
        self.input = GraphInput.checked(
            [size.get("as_int") for size in images["sizes"]], DTYPES[images["dtype"]], path
        )
        return attributes


def _user_outputs(description: Mapping[str, Any]) -> dict[str, int]:
    """Return the position of each tensor that the model returns among the graph's outputs, by its name."""
    specs = description["signature"]["output_specs"]
    returned = {
        position: spec["user_output"]["arg"] for position, spec in enumerate(specs) if "user_output" in spec
    }
    _, structure = json.loads(description["module_call_graph"][0]["signature"]["out_spec"])
    names = _leaf_names(structure, description.get("treespec_namedtuple_fields", {}))
    return {
        name or "logits": position
        for name, (position, argument) in zip(names, returned.items(), strict=True)
        if "as_tensor" in argument
    }


def _leaf_names(structure: Mapping[str, Any], named_tuples: Mapping[str, Any]) -> list[str]:
    """Return a name for each value in nested outputs, from the keys, fields or positions on the way to it."""
    children = structure["children_spec"]
    if structure["type"] is None:
        return [""]
    context = structure["context"]
    if structure["type"] == "collections.namedtuple":
        keys = named_tuples.get(context, {}).get("field_names")
    else:
        keys = json.loads(context) if isinstance(context, str) else None
    if not (isinstance(keys, list) and len(keys) == len(children)):
        keys = range(len(children))
    return [
        f"{key}.{name}" if name else str(key)
        for key, child in zip(keys, children, strict=True)
        for name in _leaf_names(child, named_tuples)
    ]
