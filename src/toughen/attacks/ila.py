"""The intermediate level attack (Huang et al. 2019), which refines another attack's images for transfer."""

import torch
from torch import Tensor, nn

from toughen.attacks.attack_state import AttackState
from toughen.attacks.ensemble import Ensemble
from toughen.attacks.pgd_loop import ascend
from toughen.models import LAYER_SEPARATOR
from toughen.threats import per_image
from toughen.utils.errors import ToughenError

_STEPS = 10
_MIDDLE_DEPTH = 0.4  # as a share of the layers that have weights


def intermediate_level(state: AttackState, index: Tensor, seeds: Tensor, layer: str) -> Tensor:
    """Return images that push a layer's features further in the direction in which `seeds` pushed them.

    Args:
        state: The batch under attack.
        index: The positions in `state` of the clean images.
        seeds: Another attack's images for them.
        layer: The name of the layer, or "auto" for the `middle_layer`.
    """
    if layer == "auto":
        layer = middle_layer(state.engine.module)
    engine = state.engine.using(layer=layer)
    threat = state.threat
    refined = []
    # Features can be far larger than images, so only a chunk of them is held at a time.
    for x, seed in zip(state.x[index].split(engine.chunk), seeds.split(engine.chunk), strict=True):
        shift = (engine.logits(seed) - engine.logits(x)).flatten(1)
        points = ascend(engine, x, x, _projection, shift, threat, steps=_STEPS, step=threat.eps / 5).points
        refined.append(points.where(per_image(shift.any(1), x), seed))
    return torch.cat(refined)


def _projection(features: Tensor, shift: Tensor) -> Tensor:
    along: Tensor = torch.linalg.vecdot(features.flatten(1), shift)
    return along


def middle_layer(module: nn.Module) -> str:
    """Return the name of the block that ends nearest to the middle of the network's depth."""
    if isinstance(module, Ensemble):
        names = [f"members.{number}.{middle_layer(member)}" for number, member in enumerate(module.members)]
        return LAYER_SEPARATOR.join(names)
    total_depth = _depth(module)
    depth_so_far = 0
    for name, child in module.named_children():
        depth = _depth(child)
        depth_so_far += depth
        if depth == 0 or depth_so_far < _MIDDLE_DEPTH * total_depth:
            continue
        holds_most_layers = depth > 1 and 2 * depth > total_depth
        has_no_output = isinstance(child, nn.ModuleList)
        if (holds_most_layers or has_no_output) and any(child.children()):
            return f"{name}.{middle_layer(child)}"
        return name
    raise ToughenError("The source model has no inner layer for ILA to work on; use a deeper one.")


def _depth(module: nn.Module) -> int:
    """Return the number of weight matrices and convolution kernels in `module`."""
    return sum(parameter.dim() > 1 for parameter in module.parameters())
