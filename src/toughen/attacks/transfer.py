"""Attacks whose images are meant to fool other models too."""

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor
from torch.nn.functional import interpolate, pad

from toughen.attacks import middle_layer
from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import log_odds
from toughen.attacks.pgd_loop import ascend, step_size
from toughen.threats import per_image
from toughen.utils.modules import own_autograd
from toughen.utils.settings import NonNegative, Positive, Settings, Share

_NEIGHBOURHOOD = 1.5  # radii
_ILA_STEPS = 10


class MomentumOptions(Settings):
    steps: PositiveInt = 10
    step: Positive | None = None  # the radius over the steps
    momentum: NonNegative = 1.0  # Dong et al. 2018
    diversity: Share = 0.0  # the chance of a resized input (Xie et al. 2019)
    neighbours: NonNegativeInt = 0  # sampled for variance tuning (Wang and He 2021)


class DiverseOptions(MomentumOptions):
    momentum: NonNegative = 0.0
    diversity: Share = 0.5


class VarianceOptions(MomentumOptions):
    neighbours: NonNegativeInt = 20


def _diversified(x: Tensor, generator: torch.Generator) -> Tensor:
    """Enlarged by up to an eighth, padded at random to an eighth more, and shrunk back."""
    growth, *shifts = torch.rand(3, generator=generator, device=generator.device).tolist()
    canvas = [side + max(side // 8, 1) for side in x.shape[2:]]
    sides = [side + int(growth * (most - side)) for side, most in zip(x.shape[2:], canvas, strict=True)]
    spare = [most - side for side, most in zip(sides, canvas, strict=True)]
    top, left = (int(shift * (room + 1)) for shift, room in zip(shifts, spare, strict=True))
    return interpolate(pad(interpolate(x, sides), (left, spare[1] - left, top, spare[0] - top)), x.shape[2:])


def momentum_attack(search: AttackState, options: MomentumOptions) -> None:
    if len(index := search.standing()) == 0:
        return
    engine, threat, generator = search.engine, search.threat, search.generator
    x, y, loss = search.x[index], search.y[index], search.aimed(log_odds)
    velocity, variance = torch.zeros_like(x), torch.zeros_like(x)

    def gradient_at(point: Tensor) -> Tensor:
        if float(torch.rand((), generator=generator, device=x.device)) >= options.diversity:
            return engine.gradient(point, loss, y).gradient
        with own_autograd():
            seen = _diversified(point := point.detach().requires_grad_(), generator)
            return torch.autograd.grad(seen, point, engine.gradient(seen.detach(), loss, y).gradient)[0]

    def steer(point: Tensor) -> Tensor:
        gradient = gradient_at(point)
        tuned = gradient + variance
        size = tuned.abs().flatten(1).mean(1).clamp(min=torch.finfo(x.dtype).tiny)
        velocity.mul_(options.momentum).add_(tuned / per_image(size, x))
        if options.neighbours:
            variance.copy_(-gradient)
            for _ in range(options.neighbours):
                neighbour = point + _NEIGHBOURHOOD * threat.eps * threat.geometry.noise(x, generator)
                variance.add_(gradient_at(neighbour), alpha=1 / options.neighbours)
        return velocity

    step = step_size(options.step or threat.eps / options.steps, options.steps, threat)
    search.judge(index, ascend(engine, x, x, loss, y, threat, steps=options.steps, step=step, steer=steer).points)


def intermediate_level(search: AttackState, index: Tensor, seeds: Tensor, layer: str) -> Tensor:
    """ILA (Huang et al. 2019): from the clean images, push a layer further the way that `seeds` pushed it."""
    engine = search.engine.using(layer=middle_layer(search.engine.module) if layer == "auto" else layer)
    threat, refined = search.threat, []
    # Features can be far larger than images, so only a chunk of them is held at a time.
    for x, seed in zip(search.x[index].split(engine.chunk), seeds.split(engine.chunk), strict=True):
        shift = (engine.logits(seed) - engine.logits(x)).flatten(1)
        along = lambda features, shift: torch.linalg.vecdot(features.flatten(1), shift)  # noqa: E731
        points = ascend(engine, x, x, along, shift, threat, steps=_ILA_STEPS, step=threat.eps / 5).points
        refined.append(points.where(per_image(shift.any(1), x), seed))
    return torch.cat(refined)
