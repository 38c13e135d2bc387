"""MI-FGSM, DI-FGSM and VMI-FGSM: attacks whose images are meant to fool other models too."""

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import interpolate, pad

from toughen.attacks.attack_state import AttackState
from toughen.attacks.loss_option import CROSS_ENTROPY, AttackLoss
from toughen.attacks.pgd_loop import ascend, step_size
from toughen.threats import per_image
from toughen.utils.modules import own_autograd
from toughen.utils.settings import NonNegative, Positive, Share

_NEIGHBOURHOOD = 1.5  # in radii; the beta of variance tuning


def momentum_attack(
    state: AttackState,
    loss: AttackLoss = CROSS_ENTROPY,
    *,
    steps: PositiveInt = 10,
    step: Positive | None = None,
    momentum: NonNegative = 1.0,
    diversity: Share = 0.0,
    neighbours: NonNegativeInt = 0,
) -> None:
    """Attack from the clean image with any mix of momentum, diverse inputs and variance tuning.

    Args:
        state: The batch under attack.
        loss: What it maximises.
        steps: The number of steps.
        step: The step size in pixel units, by default the radius over the steps.
        momentum: The decay of the accumulated gradient (Dong et al. 2018).
        diversity: The chance that a gradient is taken through a random resizing (Xie et al. 2019).
        neighbours: The number of nearby points that are sampled for variance tuning (Wang and He 2021).
    """
    index = state.standing()
    if len(index) == 0:
        return
    engine = state.engine
    threat = state.threat
    x = state.x[index]
    loss.require_gradient_at_clean_image()
    maximised, target = loss.with_target(state, index)
    velocity = torch.zeros_like(x)
    variance = torch.zeros_like(x)

    def gradient_at(point: Tensor) -> Tensor:
        if float(torch.rand((), generator=state.generator, device=x.device)) >= diversity:
            return engine.gradient(point, maximised, target).gradient
        with own_autograd():
            point = point.detach().requires_grad_()
            resized = _resize_and_pad(point, state.generator)
            resized_gradient = engine.gradient(resized.detach(), maximised, target).gradient
            return torch.autograd.grad(resized, point, resized_gradient)[0]

    def update_velocity(point: Tensor) -> Tensor:
        gradient = gradient_at(point)
        tuned = gradient + variance
        mean_size = tuned.abs().flatten(1).mean(1).clamp(min=torch.finfo(x.dtype).tiny)
        velocity.mul_(momentum).add_(tuned / per_image(mean_size, x))
        if neighbours > 0:
            variance.copy_(-gradient)
            for _ in range(neighbours):
                neighbour = point + _NEIGHBOURHOOD * threat.eps * threat.geometry.noise(x, state.generator)
                variance.add_(gradient_at(neighbour), alpha=1 / neighbours)
        return velocity

    step = step_size(step or threat.eps / steps, steps, threat)
    result = ascend(
        engine, x, x, maximised, target, threat, steps=steps, step=step, custom_gradient=update_velocity
    )
    state.judge(index, result.points)


def _resize_and_pad(x: Tensor, generator: torch.Generator) -> Tensor:
    """Enlarge the images at random, place them at random on a canvas an eighth larger, and shrink that back."""
    growth, vertical, horizontal = torch.rand(3, generator=generator, device=generator.device).tolist()
    height, width = x.shape[2:]
    new_height, top, bottom = _place_on_canvas(height, growth, vertical)
    new_width, left, right = _place_on_canvas(width, growth, horizontal)
    canvas = pad(interpolate(x, [new_height, new_width]), (left, right, top, bottom))
    return interpolate(canvas, [height, width])


def _place_on_canvas(side: int, growth: float, position: float) -> tuple[int, int, int]:
    """Return the enlarged side and the padding before and after it. `growth` and `position` lie in [0, 1)."""
    border = max(side // 8, 1)
    added = int(growth * border)
    padding = border - added
    before = int(position * (padding + 1))
    return side + added, before, padding - before
