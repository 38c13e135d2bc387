"""Writes a forward pass and its backward pass down as one graph of torch's basic operations."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from toughen.engine.backends.agreement import Forward, gradients_of


class TracedPass(NamedTuple):
    """A pass as a graph in which no intermediate tensor is changed in place.

    Attributes:
        graph: Maps the state, the images and one gradient for each output to the outputs and the inputs' gradients.
        state: The module's own tensors, in the order in which the graph takes them.
        outputs: The number of outputs: the logits, and perhaps the features.
    """

    graph: fx.GraphModule
    state: list[Tensor]
    outputs: int


def trace_pass(forward: Forward, x: Tensor, weights: Sequence[Tensor]) -> TracedPass:
    """Return what `forward` does on a batch like `x`.

    It runs on tensors without values, which takes no memory. So it raises if the pass reads a value in Python.

    Args:
        forward: The pass. It may use autograd functions, whose backward passes are traced too.
        x: Images. They get a gradient if they require one.
        weights: The weights that get a gradient.
    """

    def forward_and_backward(images: Tensor) -> list[Tensor | None]:
        _admit_real_tensors(images)
        outputs = [output for output in forward(images) if output is not None]
        grad_outputs = [torch.ones_like(output) for output in outputs]  # stand-ins, which become inputs below
        return [*grad_outputs, *outputs, *gradients_of(outputs, [images, *weights], grad_outputs)]

    graph = make_fx(forward_and_backward, tracing_mode="fake")(x)
    state = _turn_state_into_inputs(graph)
    grad_outputs = _turn_output_gradients_into_inputs(graph, 1 + len(weights), x.device)
    inputs = [tensor.detach() for tensor in (*state, x, *grad_outputs)]
    with torch.no_grad():
        graph = make_fx(torch.func.functionalize(graph), tracing_mode="fake")(*inputs)
    return TracedPass(graph, state, len(grad_outputs))


def _admit_real_tensors(images: Any) -> None:
    """Let the module's own tensors meet the images, which have no values."""
    images.fake_mode.allow_non_fake_inputs = True


def _turn_state_into_inputs(graph: fx.GraphModule) -> list[Tensor]:
    """Make an input of each tensor that the pass found in its module, and return those tensors."""
    (images,) = graph.graph.find_nodes(op="placeholder")
    inputs: dict[int, fx.Node] = {}
    state: list[Tensor] = []
    for node in graph.graph.find_nodes(op="get_attr"):
        tensor = attrgetter(node.target)(graph)
        if id(tensor) not in inputs:
            with graph.graph.inserting_before(images):
                inputs[id(tensor)] = graph.graph.placeholder(f"state_{len(state)}")
            state.append(tensor)
        node.replace_all_uses_with(inputs[id(tensor)])
        graph.graph.erase_node(node)
    return state


def _turn_output_gradients_into_inputs(graph: fx.GraphModule, gradients: int, device: torch.device) -> list[Tensor]:
    """Make inputs of the stand-ins for the outputs' gradients, and return an example of each.

    The graph returns those stand-ins, as many outputs, and so many `gradients`. Afterwards it omits the stand-ins.
    """
    output = graph.graph.output_node()
    returned: Any = output.args[0]
    count = (len(returned) - gradients) // 2
    examples: list[Tensor] = []
    output.args = (returned[count:],)
    for node in returned[:count]:
        with graph.graph.inserting_after(graph.graph.find_nodes(op="placeholder")[-1]):
            node.replace_all_uses_with(graph.graph.placeholder(f"grad_output_{len(examples)}"))
        value = node.meta["val"]
        examples.append(torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device))
        graph.graph.erase_node(node)
    graph.recompile()
    return examples
