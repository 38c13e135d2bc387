"""Random search on a patch, which needs only the model's scores, after Sparse-RS (Croce et al. 2022)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.attacks.active_set import ActiveSet
from toughen.attacks.attack_state import AttackState
from toughen.attacks.host_waits import steps_between_verdicts
from toughen.attacks.losses import margin
from toughen.attacks.patch.ascent import PATCH
from toughen.threats import per_image

_QUERIES_A_MOVE = 4  # one of so many changes the place, and the others the content
_EXPLORING_SHARE = 0.1  # of the queries, which try a new place with a new colour


@dataclass
class _Iterates(ActiveSet):
    x: Tensor
    y: Tensor
    places: Tensor
    content: Tensor
    margin: Tensor


def patch_square(state: AttackState, *, steps: int) -> None:
    """Attack by moving the patch and repainting parts of it. The arguments are those of `square`."""
    index = state.standing()
    if len(index) > 0 and PATCH.side(state.threat.eps, state.x.shape) > 0:
        random_search(state, index, steps)


def random_search(
    state: AttackState, index: Tensor, queries: int, start: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Keep each random change that does not lower the margin, and return each image's last margin.

    Args:
        state: The batch under attack, which judges the patches.
        index: The positions in `state` of the images to attack.
        queries: The number of changes to try.
        start: The places and the content from which to go on, or None to try random ones first.
    """
    engine = state.engine.using(float32=True)  # proposals differ by less than bfloat16 can tell
    loss = state.aimed(margin)
    side = PATCH.side(state.threat.eps, state.x.shape)
    x = state.x[index]
    y = state.y[index]

    def patched(x: Tensor, places: Tensor, content: Tensor) -> Tensor:
        return PATCH.paste(x, PATCH.pixels(places, side, x), content)

    places, content = start or _plain_patches(x, side, state.generator)
    active = _Iterates(index, x, y, places, content, loss(engine.logits(patched(x, places, content)), y))
    last_margins = torch.full_like(state.y, torch.inf, dtype=active.margin.dtype)  # for those that it breaks
    exploring = 0 if start else round(_EXPLORING_SHARE * queries)
    for query in range(queries):
        if query % steps_between_verdicts(x.device) == 0:
            crossed = (active.margin > 0).nonzero()[:, 0]
            if len(crossed) > 0:
                state.judge(active.index[crossed], patched(active.x, active.places, active.content)[crossed])
                active = active.without(state.broken[active.index])
            if len(active) == 0:
                return last_margins[index]

        share_left = 1 - query / queries
        places = active.places
        content = active.content
        if query < exploring:
            places, content = _plain_patches(active.x, side, state.generator)
        elif query % _QUERIES_A_MOVE == 0:
            places = _moved(places, active.x, side, share_left, state.generator)
        else:
            content = _repainted(content, side, share_left, state.generator)
        margins = loss(engine.logits(patched(active.x, places, content)), active.y)
        is_kept = margins >= active.margin  # so that it can cross a plateau
        active.places = places.where(is_kept, active.places)
        active.content = content.where(per_image(is_kept, content), active.content)
        active.margin = margins.where(is_kept, active.margin)
    state.judge(active.index, patched(active.x, active.places, active.content))
    return last_margins.index_copy_(0, active.index, active.margin)[index]


def _random_colours(like: Tensor, generator: torch.Generator) -> Tensor:
    """Return a corner of the colour cube for each image, with shape (n, channels, 1)."""
    return like.new_empty(*like.shape[:2], 1).bernoulli_(0.5, generator=generator)


def _plain_patches(x: Tensor, side: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    return PATCH.random_places(x, side, generator), _random_colours(x, generator).repeat(1, 1, side * side)


def _moved(places: Tensor, x: Tensor, side: int, share_left: float, generator: torch.Generator) -> Tensor:
    reach = max(1, round(share_left**3 * max(x.shape[2:]) / 2))
    down, right = torch.randint(-reach, reach + 1, (2, len(x)), generator=generator, device=x.device)
    return PATCH.shifted(places, down, right, side, x)


def _repainted(content: Tensor, side: int, share_left: float, generator: torch.Generator) -> Tensor:
    """Return the content with one random square of it in a random colour. The squares shrink to one pixel."""
    window = max(1, round(share_left**2 * side / 2))
    squares = content.unflatten(2, (side, side))
    pixels = PATCH.pixels(PATCH.random_places(squares, window, generator), window, squares)
    return content.scatter(2, pixels, _random_colours(content, generator).expand_as(pixels))
