"""Cuts a traced pass into three graphs: what follows from the weights alone, the forward and the backward pass."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from toughen.engine.backends.compiled.storing import is_pointwise, is_view, size_of, store_broadcast_results
from toughen.engine.backends.compiled.tracing import TracedPass

_COPIES = {"_to_copy", "_unsafe_view", "clone"}


class Stages(NamedTuple):
    """The three graphs of a pass.

    Attributes:
        prepare: Maps the state to constants, which hold until the weights change.
        forward: Maps the constants and the images to the outputs, and then the tensors that `backward` needs.
        backward: Maps the constants, those tensors and the outputs' gradients to the inputs' gradients.
    """

    prepare: fx.GraphModule
    forward: fx.GraphModule
    backward: fx.GraphModule


def split_into_stages(traced: TracedPass, prepare_weights: bool) -> Stages:
    """Return the stages of a pass. Without `prepare_weights`, the constants are just the module's state."""
    graph = traced.graph.graph
    inputs = graph.find_nodes(op="placeholder")
    state = inputs[: len(traced.state)]
    images, *grad_outputs = inputs[len(traced.state) :]
    results: Any = graph.output_node().args[0]
    outputs = results[: traced.outputs]
    gradients = results[traced.outputs :]
    # Such as the new running statistics. Tracing has moved every write to the state to the end.
    writes = graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)

    prepared = set(state)
    if prepare_weights:
        changing = [images, *grad_outputs, *(write.args[0] for write in writes), *filter(_is_random, graph.nodes)]
        prepared |= set(graph.nodes) - _descendants(graph, changing)
    prepared = {node for node in prepared if node.op in ("placeholder", "call_function")}

    forward_nodes = _ancestors([*outputs, *writes], stop_at=prepared | {images})
    # Only tensors can be kept, so the forward pass takes its tuples apart.
    forward_nodes |= {user for node in forward_nodes for user in node.users if user.target is operator.getitem}
    kept = {node for node in forward_nodes if not _is_cheap_to_repeat(node, forward_nodes)}
    # What the state's old values went into cannot be computed again once they are overwritten.
    kept |= forward_nodes & _readers(write.args[0] for write in writes)
    backward_nodes = _ancestors(gradients, stop_at=prepared | kept | {images, *grad_outputs})
    constants = _read_from(graph, prepared, readers=forward_nodes | backward_nodes, results=results)
    saved = _read_from(graph, kept | {images}, readers=backward_nodes, results=gradients)

    return Stages(
        prepare=_subgraph(graph, state, _ancestors(constants, stop_at=set(state)), constants),
        forward=_subgraph(graph, [*constants, images], forward_nodes, [*outputs, *saved]),
        backward=_subgraph(graph, [*constants, *saved, *grad_outputs], backward_nodes, gradients),
    )


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_cheap_to_repeat(node: fx.Node, forward_nodes: set[fx.Node]) -> bool:
    """Return whether the backward pass should compute this again, as that reads no more memory than keeping it."""
    operation: Any = node.target
    if operation is operator.getitem or _is_random(node):
        return False
    if not (is_view(node) or is_pointwise(node) or operation.overloadpacket.__name__ in _COPIES):
        return False
    activations = [source for source in node.all_input_nodes if source in forward_nodes]
    return sum(size_of(source) >= size_of(node) for source in activations) <= 1


def _readers(sources: Iterable[fx.Node]) -> set[fx.Node]:
    """Return the nodes that compute with the values of `sources`, directly or through views."""
    found = set()
    for source in sources:
        for user in source.users:
            found |= _readers([user]) if is_view(user) else {user}
    return {node for node in found if isinstance(node.meta.get("val"), Tensor)}


def _descendants(graph: fx.Graph, sources: Iterable[fx.Node]) -> set[fx.Node]:
    """Return `sources` and every node that is computed from one of them."""
    found = set(sources)
    for node in graph.nodes:
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


def _ancestors(results: Iterable[fx.Node | None], stop_at: set[fx.Node]) -> set[fx.Node]:
    """Return the nodes that must run to get `results`, given those in `stop_at`."""
    found = set()
    waiting = list(results)
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node not in stop_at:
            found.add(node)
            waiting += node.all_input_nodes
    return found


def _read_from(
    graph: fx.Graph, offered: set[fx.Node], readers: set[fx.Node], results: Sequence[fx.Node | None]
) -> list[fx.Node]:
    """Return the offered nodes that a reader takes or that are results, in the graph's order."""
    return [node for node in graph.nodes if node in offered and (node in results or readers & node.users.keys())]


def _subgraph(
    graph: fx.Graph, inputs: Sequence[fx.Node], body: set[fx.Node], results: Sequence[fx.Node | None]
) -> fx.GraphModule:
    part = fx.Graph()
    copies = {node: part.placeholder(node.name) for node in inputs}
    for node in graph.nodes:
        if node in body:
            copies[node] = part.node_copy(node, copies.__getitem__)
    part.output([None if node is None else copies[node] for node in results])
    store_broadcast_results(part)
    return fx.GraphModule(torch.nn.Module(), part)
