"""AutoAugment, Cutout and colour jitter for float batches, with a draw of its own for each image.

Nothing is read back to the host, so every operation runs on the whole batch, and each image keeps its own result.
"""

import math
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import affine_grid, avg_pool2d, grid_sample

from toughen.threats import per_image

# An operation takes images and the level of each, from -1 to 1, and returns the changed images.
type Operation = Callable[[Tensor, Tensor], Tensor]

# AutoAugment's CIFAR-10 policy (Cubuk et al. 2019). Commas separate the sub-policies. Each has two stages:
# an operation, its probability in tenths, and its level out of 9.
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
    if x.shape[1] != 3:
        return x.mean(1, keepdim=True)
    return 0.299 * x[:, :1] + 0.587 * x[:, 1:2] + 0.114 * x[:, 2:]


def _blurred(x: Tensor) -> Tensor:
    """Return Pillow's smoothing, which weighs 5 for the pixel and 1 for each neighbour. The border stays."""
    blurred = x.clone()
    if min(x.shape[2:]) > 2:
        blurred[..., 1:-1, 1:-1] = (9 * avg_pool2d(x, 3, 1) + 4 * x[..., 1:-1, 1:-1]) / 13
    return blurred


def _enhancer(degenerate: Callable[[Tensor], Tensor]) -> Operation:
    """Return the operation that moves an image away from its `degenerate` version, as ImageEnhance does."""

    def enhance(x: Tensor, level: Tensor) -> Tensor:
        return (x + per_image(0.9 * level, x) * (x - degenerate(x))).clamp_(0, 1)

    return enhance


def _autocontrast(x: Tensor, level: Tensor) -> Tensor:
    low = x.amin((2, 3), keepdim=True)
    high = x.amax((2, 3), keepdim=True)
    return ((x - low) / (high - low)).where(high > low, x)


def _equalize(x: Tensor, level: Tensor) -> Tensor:
    """Equalise the histogram of each channel by Pillow's rule."""
    values = (255 * x).round_().flatten(2).long()
    counts = x.new_zeros(*x.shape[:2], 256).scatter_add_(2, values, x.new_ones(()).expand(values.shape))
    step = (values.shape[2] - counts.gather(2, values.amax(2, keepdim=True))) // 255
    table = ((counts.cumsum(2) - counts + step // 2) // step).clamp_(0, 255)
    return (table.gather(2, values) / 255).where(step > 0, x.flatten(2)).view(x.shape)


def _posterize(x: Tensor, level: Tensor) -> Tensor:
    coarseness = per_image(2 ** (4 * level.abs()).round(), x)
    return ((255 * x).round_() / coarseness).floor_() * coarseness / 255


def _warp(x: Tensor, rotate: Tensor, sheary: Tensor, translatex: Tensor, translatey: Tensor) -> Tensor:
    """Apply the geometric operations. Each image has at most one level, so one resampling serves them all."""
    height, width = x.shape[2:]
    angle = math.radians(30) * rotate
    shear = 0.3 * sheary * width / height
    # Whole pixels, in the grid's units of half a side.
    right = (_LONGEST_SHIFT * width * translatex).trunc() * 2 / width
    down = (_LONGEST_SHIFT * height * translatey).trunc() * 2 / height
    x_row = [angle.cos(), -angle.sin() * height / width, -right]
    y_row = [angle.sin() * width / height + shear, angle.cos(), shear - down]  # the shear holds the left edge still
    matrices = torch.stack([*x_row, *y_row], 1).view(-1, 2, 3)
    grid = affine_grid(matrices, list(x.shape), align_corners=False)
    outside = (grid.abs() > 1).any(3)[:, None]
    return grid_sample(x, grid, "nearest", "border", align_corners=False).masked_fill_(outside, _FILL)


_WARPS = ("rotate", "sheary", "translatex", "translatey")
_COLOUR_OPERATIONS: dict[str, Operation] = {
    "brightness": _enhancer(torch.zeros_like),
    "color": _enhancer(_grey),
    "contrast": _enhancer(lambda x: _grey(x).mean((2, 3), keepdim=True)),
    "sharpness": _enhancer(_blurred),
    "autocontrast": _autocontrast,
    "equalize": _equalize,
    "invert": lambda x, level: 1 - x,
    "posterize": _posterize,
    "solarize": lambda x, level: (1 - x).where(x >= per_image(1 - level.abs(), x), x),
}
OPERATIONS = (*_WARPS, *_COLOUR_OPERATIONS)


def operate(x: Tensor, chosen: Tensor, level: Tensor) -> Tensor:
    """Give each image the operation with its number in `OPERATIONS`. Any other number leaves it alone."""
    warp_levels = [level.where(chosen == number, 0) for number in range(len(_WARPS))]
    result = _warp(x, *warp_levels)
    for number, operation in enumerate(_COLOUR_OPERATIONS.values(), start=len(_WARPS)):
        result = operation(x, level).where(per_image(chosen == number, x), result)
    return result


@cache
def policy_table(device: torch.device) -> Tensor:
    """Return the policy as (sub-policies, 2 stages, 3): the operation's number, its probability and its level."""
    words = CIFAR10_POLICY.replace(",", " ").split()
    numbers = [int(word) if word.isdecimal() else OPERATIONS.index(word) for word in words]
    return torch.tensor(numbers, device=device).view(-1, 2, 3)


def auto_augment(x: Tensor, generator: torch.Generator) -> Tensor:
    """Apply a random sub-policy of AutoAugment's CIFAR-10 policy to each image."""
    policy = policy_table(x.device)
    sub_policies = policy[torch.randint(len(policy), (len(x),), generator=generator, device=x.device)]
    for stage in sub_policies.unbind(1):
        operation, tenths, level = stage.unbind(1)
        apply_draw, sign_draw = x.new_empty(2, len(x)).uniform_(generator=generator)
        chosen = operation.where(apply_draw < tenths / 10, -1)
        x = operate(x, chosen, (sign_draw - 0.5).sign() * level / 9)
    return x


def cutout(x: Tensor, generator: torch.Generator) -> Tensor:
    """Black out a patch of half the sides, centred anywhere (DeVries and Taylor 2017)."""
    inside = []
    for side in x.shape[2:]:
        start = torch.randint(side, (len(x), 1), generator=generator, device=x.device) - side // 4
        offset = torch.arange(side, device=x.device) - start
        inside.append((offset >= 0) & (offset < side // 2))
    return x.masked_fill(inside[0][:, None, :, None] & inside[1][:, None, None, :], 0)


def turn_hue(x: Tensor, turns: Tensor) -> Tensor:
    """Rotate the hue of HSV, keeping saturation and value."""
    high, largest = x.max(1, keepdim=True)
    spread = high - x.amin(1, keepdim=True)
    difference = x.gather(1, (largest + 1) % 3) - x.gather(1, (largest + 2) % 3)
    hue = 2 * largest + difference / spread.clamp(min=1e-12)  # in sixths of a turn
    channel_offsets = torch.arange(5, 0, -2, device=x.device).view(3, 1, 1)
    phase = (hue + per_image(6 * turns, x) + channel_offsets) % 6
    return high - spread * torch.minimum(phase, 4 - phase).clamp_(0, 1)


def colour_jitter(x: Tensor, generator: torch.Generator) -> Tensor:
    """Jitter 80% of the images (brightness, contrast and saturation by 0.4, hue by 0.1), and turn 20% grey."""
    *levels, hue, jitter_draw, grey_draw = x.new_empty(6, len(x)).uniform_(generator=generator)
    changed = x
    for name, level in zip(("brightness", "contrast", "color"), levels, strict=True):
        changed = _COLOUR_OPERATIONS[name](changed, (2 * level - 1) * 0.4 / 0.9)
    if x.shape[1] == 3:
        changed = turn_hue(changed, (2 * hue - 1) * 0.1)
    x = changed.where(per_image(jitter_draw < 0.8, x), x)
    return _grey(x).where(per_image(grey_draw < 0.2, x), x).clamp_(0, 1)
