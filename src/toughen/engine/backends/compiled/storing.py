"""Makes the compiler store a result that it would otherwise compute again wherever it is read."""

import torch
from torch import Tensor, fx

_LEAST_BROADCAST = 8


def stored(tensor: Tensor) -> Tensor:
    """Return `tensor`, which compiled code will hold in memory."""
    return tensor.as_strided(tensor.shape, tensor.stride())


def store_broadcast_results(graph: fx.Graph) -> None:
    """Store each result that a much larger one reads, such as the scale of a channel.

    Inductor would inline it, and so take a root or divide for every pixel.
    """
    small = set()
    for node in filter(is_pointwise, graph.nodes):
        for source in node.all_input_nodes:
            while is_view(source):
                source = source.all_input_nodes[0]
            if is_pointwise(source) and _LEAST_BROADCAST * size_of(source) <= size_of(node):
                small.add(source)
    for node in [node for node in graph.nodes if node in small]:
        with graph.inserting_after(node):
            result = graph.call_function(stored)
        node.replace_all_uses_with(result)
        result.args = (node,)


def size_of(node: fx.Node) -> int:
    """Return the number of values that a node of a traced graph gives, or 0 if it gives no tensor."""
    value = node.meta["val"]
    return value.numel() if isinstance(value, Tensor) else 0


def is_view(node: fx.Node) -> bool:
    """Return whether a node shares the memory of its first input."""
    return getattr(node.target, "is_view", False)


def is_pointwise(node: fx.Node) -> bool:
    """Return whether each value that a node gives follows from one value of each input."""
    return torch.Tag.pointwise in getattr(node.target, "tags", ())
