"""Strong augmentations of float batches. Each image has its own draw, and nothing is read back to the host.

So every operation runs on the whole batch, with a strength for each image at which it does nothing.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from toughen.threats import per_image

Operation = Callable[[Tensor, Tensor], Tensor]
"""From images and each one's level, which is -1 to 1, to changed images."""

# AutoAugment's CIFAR-10 policy (Cubuk et al. 2019). Twice on a line: operation, chance in tenths, level of 9.
CIFAR10_POLICY = """
    invert 1 0 contrast 2 6, rotate 7 2 translatex 3 9, sharpness 8 1 sharpness 9 3, sheary 5 8 translatey 7 9,
    autocontrast 5 0 equalize 9 0, sheary 2 7 posterize 3 7, color 4 3 brightness 6 7, sharpness 3 9 brightness 7 9,
    equalize 6 0 equalize 5 0, contrast 6 7 sharpness 6 5, color 7 7 translatex 5 8, equalize 3 0 autocontrast 4 0,
    translatey 4 3 sharpness 2 6, brightness 9 6 color 2 8, solarize 5 2 invert 0 0, equalize 2 0 autocontrast 6 0,
    equalize 2 0 equalize 6 0, color 9 9 equalize 6 0, autocontrast 8 0 solarize 2 8, brightness 1 3 color 7 0,
    solarize 4 5 autocontrast 9 0, translatey 9 9 translatey 7 9, autocontrast 9 0 solarize 8 3,
    equalize 8 0 invert 1 0, translatey 7 9 autocontrast 9 0
"""
_FILL = 128 / 255
_LONGEST_SHIFT = 150 / 331  # of the side


def _grey(x: Tensor) -> Tensor:
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:] if x.shape[1] == 3 else x.mean(1, keepdim=True)


def _blurred(x: Tensor) -> Tensor:
    """Pillow's smoothing: 5 for the pixel and 1 for each neighbour. The border stays."""
    blurred = x.clone()
    if min(x.shape[2:]) > 2:
        blurred[..., 1:-1, 1:-1] = (9 * avg_pool2d(x, 3, 1) + 4 * x[..., 1:-1, 1:-1]) / 13
    return blurred


def _away_from(base: Callable[[Tensor], Tensor]) -> Operation:
    return lambda x, level: (x + per_image(0.9 * level, x) * (x - base(x))).clamp_(0, 1)


def _autocontrast(x: Tensor, level: Tensor) -> Tensor:
    low, high = x.amin((2, 3), keepdim=True), x.amax((2, 3), keepdim=True)
    return ((x - low) / (high - low)).where(high > low, x)


def _equalize(x: Tensor, level: Tensor) -> Tensor:
    """Pillow's rule, for each channel."""
    values = (255 * x).round_().flatten(2).long()
    counts = x.new_zeros(*x.shape[:2], 256).scatter_add_(2, values, x.new_ones(()).expand(values.shape))
    step = (values.shape[2] - counts.gather(2, values.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step).clamp_(0, 255)
    return (table.gather(2, values) / 255).where(step > 0, x.flatten(2)).view(x.shape)


def _posterize(x: Tensor, level: Tensor) -> Tensor:
    coarseness = per_image(2 ** (4 * level.abs()).round(), x)
    return ((255 * x).round_() / coarseness).floor_() * coarseness / 255


def _warp(x: Tensor, rotate: Tensor, sheary: Tensor, translatex: Tensor, translatey: Tensor) -> Tensor:
    """Each image has at most one of these levels, so one resampling serves them all."""
    height, width = x.shape[2:]
    angle, shear = math.radians(30) * rotate, 0.3 * sheary * width / height  # the shear holds the left edge still
    right, down = (
        (_LONGEST_SHIFT * side * it).trunc() * 2 / side for it, side in ((translatex, width), (translatey, height))
    )
    rows = [
        angle.cos(),
        -angle.sin() * height / width,
        -right,
        angle.sin() * width / height + shear,
        angle.cos(),
        shear - down,
    ]
    grid = affine_grid(torch.stack(rows, 1).view(-1, 2, 3), list(x.shape), align_corners=False)
    outside = (grid.abs() > 1).any(3)[:, None]
    return grid_sample(x, grid, "nearest", "border", align_corners=False).masked_fill_(outside, _FILL)


_WARPS = ("rotate", "sheary", "translatex", "translatey")
_COLOURS: dict[str, Operation] = {
    "brightness": _away_from(torch.zeros_like),
    "color": _away_from(_grey),
    "contrast": _away_from(lambda x: _grey(x).mean((2, 3), keepdim=True)),
    "sharpness": _away_from(_blurred),
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "invert": lambda x, level: 1 - x,
    "posterize": _posterize,
    "solarize": lambda x, level: (1 - x).where(x >= per_image(1 - level.abs(), x), x),
}
OPERATIONS = (*_WARPS, *_COLOURS)


def operate(x: Tensor, chosen: Tensor, level: Tensor) -> Tensor:
    """Give each image the operation with its number in `OPERATIONS`. Any other number leaves it alone."""
    result = _warp(x, *(level * (chosen == number) for number in range(len(_WARPS))))
    for number, operation in enumerate(_COLOURS.values(), start=len(_WARPS)):
        result = operation(x, level).where(per_image(chosen == number, x), result)
    return result


@cache
def _policy(device: torch.device) -> Tensor:
    words = CIFAR10_POLICY.replace(",", " ").split()
    numbers = [int(word) if word.isdecimal() else OPERATIONS.index(word) for word in words]
    return torch.tensor(numbers, device=device).view(-1, 2, 3)


def auto_augment(x: Tensor, generator: torch.Generator) -> Tensor:
    policy = _policy(x.device)
    for stage in policy[torch.randint(len(policy), (len(x),), generator=generator, device=x.device)].unbind(1):
        (chosen, chance, level), (luck, side) = (
            stage.unbind(1),
            x.new_empty(2, len(x)).uniform_(generator=generator),
        )
        x = operate(x, chosen.where(luck < chance / 10, -1), (side - 0.5).sign() * level / 9)
    return x


def cutout(x: Tensor, generator: torch.Generator) -> Tensor:
    """A black patch of half the sides, centred anywhere (DeVries and Taylor 2017)."""
    inside = []
    for side in x.shape[2:]:
        start = torch.randint(side, (len(x), 1), generator=generator, device=x.device) - side // 4
        offset = torch.arange(side, device=x.device) - start
        inside.append((offset >= 0) & (offset < side // 2))
    return x.masked_fill(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)


def turn_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue of HSV, keeping saturation and value."""
    (high, largest), low = x.max(1, keepdim=True), x.amin(1, keepdim=True)
    spread = high - low
    sixths = 2 * largest + (x.gather(1, (largest + 1) % 3) - x.gather(1, (largest + 2) % 3)) / spread.clamp(
        min=1e-12
    )
    place = (sixths + per_image(6 * turns, x) + torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)) % 6
    return high - spread * torch.minimum(place, 4 - place).clamp_(0, 1)


def colour_jitter(x: Tensor, generator: torch.Generator) -> Tensor:
    """With chance 0.8, brightness, contrast and saturation by 0.4 and hue by 0.1; then grey with chance 0.2."""
    *levels, hue, jitter, grey = x.new_empty(6, len(x)).uniform_(generator=generator)
    changed = x
    for name, level in zip(("brightness", "contrast", "color"), levels, strict=True):
        changed = _COLOURS[name](changed, (2 * level - 1) * 0.4 / 0.9)
    if x.shape[1] == 3:
        changed = turn_hue(changed, (2 * hue - 1) * 0.1)
    x = changed.where(per_image(jitter < 0.8, x), x)
    return _grey(x).where(per_image(grey < 0.2, x), x).clamp_(0, 1)
