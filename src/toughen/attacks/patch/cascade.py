"""The default attack on a patch: short runs at many places, and ever longer ones at the best of them."""

import math

from torch import Tensor

from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import margin
from toughen.attacks.patch.ascent import PATCH
from toughen.attacks.patch.random_search import random_search
from toughen.attacks.patch.trials import TrialRunner, Trials
from toughen.attacks.targets import likely_targets

_MOST_TARGETS = 19
_RESTARTED_TARGETS = 9
_LEADERS = 3
_PROMISING_PLACES = 5
# The most that may remain of an image's clean margin for it to take part in each round.
_PLACE_THRESHOLDS = (math.inf, 0.7, 0.6, 0.5, 0.4, 0.4, 0.3, 0.3, 0.3, 0.3)
_RESTART_THRESHOLDS = (0.5, 0.3)
_NEARLY_BROKEN = 0.15
_TRIAL_QUERIES = 100
_CLEAR_GAIN = 0.1  # of the trial queries, as a share of what the gradients gained
_FULL_QUERIES = 5000


def patch_cascade(state: AttackState) -> None:
    """Search the patch's place and content. The first stage alone is exact for a linear model of up to 20 classes.

    Args:
        state: The batch under attack.
    """
    if len(state.standing()) == 0 or PATCH.side(state.threat.eps, state.x.shape) == 0:
        return
    runner = TrialRunner(state)
    logits = state.engine.logits(state.x)
    clean_margins = state.aimed(margin)(logits, state.y)
    own_class = state.y[:, None]
    targets = own_class if state.targeted else likely_targets(logits, state.y, _MOST_TARGETS)

    def is_within(threshold: float, trials: Trials) -> Tensor:
        """Return whether each image has at most this share of its clean margin left."""
        return ~(trials.margins.amax(1) < threshold * clean_margins)  # so that NaN, as from 0 * inf, is within

    state.stage = "patch-gradient"
    first = runner.run(runner.linear_optima(own_class), steps=10)
    linear = runner.run(runner.linear_optima(targets), steps=3)
    if len(state.standing()) == 0:
        return

    state.stage = "patch-places"
    leaders = Trials.join(first, runner.run(linear.best(_LEADERS), steps=10)).best(_LEADERS)
    for number, threshold in enumerate(_PLACE_THRESHOLDS):
        only = is_within(threshold, leaders)
        promising = runner.run(runner.screen_places(number, _PROMISING_PLACES, only), steps=10, only=only)
        leaders = Trials.join(leaders, promising).best(_LEADERS)
    distance = runner.stride
    while distance > 1:
        distance = math.ceil(distance / 2)
        leaders = _moved_if_better(runner, leaders, distance, only=is_within(0.7, leaders))

    state.stage = "patch-restarts"
    for threshold in _RESTART_THRESHOLDS:
        leaders = _restarted(runner, leaders, targets[:, :_RESTARTED_TARGETS], only=is_within(threshold, leaders))
        leaders = _moved_if_better(runner, leaders, 1, only=is_within(threshold / 2, leaders))
    leaders = runner.run(leaders, steps=100, step=0.1, only=is_within(_NEARLY_BROKEN, leaders), float32=True)

    state.stage = "square"
    _search_without_gradients(state, leaders.best(1), clean_margins)


def _moved_if_better(runner: TrialRunner, leaders: Trials, distance: int, only: Tensor) -> Trials:
    moved = runner.run(runner.neighbours(leaders, distance), steps=8, only=only)
    return Trials.join(leaders, moved).best(_LEADERS)


def _restarted(runner: TrialRunner, leaders: Trials, targets: Tensor, only: Tensor) -> Trials:
    """Try each leader's place with new content for each target, and give the best trials a long run."""
    places = leaders.places.repeat_interleave(targets.shape[1], 1)
    restarts = runner.run(runner.random(places, targets.repeat(1, leaders.places.shape[1])), steps=10, only=only)
    finalists = Trials.join(leaders, restarts).best(2 * _LEADERS)
    return runner.run(finalists, steps=40, step=0.25, only=only).best(_LEADERS)


def _search_without_gradients(state: AttackState, best: Trials, clean_margins: Tensor) -> None:
    """Go on at random from each image's best patch, and search at length where that gets clearly further."""
    index = state.standing()
    if len(index) == 0:
        return
    before = best.margins[index, 0]
    after = random_search(state, index, _TRIAL_QUERIES, (best.places[index, 0], best.content[index, 0]))
    gained_by_gradients = before - clean_margins[index]
    is_misled = after - before >= _CLEAR_GAIN * gained_by_gradients
    misled = index[is_misled & ~state.broken[index]]
    if len(misled) > 0:
        random_search(state, misled, _FULL_QUERIES)
        state.gradients_misled = bool(state.broken[misled].any())
