"""The paired interval, against its formulae and against simulated experiments whose truth is known."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from toughen.evaluation import paired_difference


@pytest.mark.parametrize(("both", "gained", "lost", "neither"), [(70, 12, 3, 15), (50, 0, 0, 0), (0, 0, 4, 1)])
def test_one_seed_gives_the_interval_of_bonett_and_price(both, gained, lost, neither):
    verdicts = torch.tensor([True] * (both + gained) + [False] * (lost + neither))
    baseline = torch.tensor([True] * both + [False] * gained + [True] * lost + [False] * neither)
    n = len(verdicts)
    p_gained, p_lost = (gained + 1) / (n + 2), (lost + 1) / (n + 2)
    centre = p_gained - p_lost
    reach = 1.959964 * math.sqrt((p_gained + p_lost - centre**2) / (n + 2))
    expected = ((gained - lost) / n, max(-1, centre - reach), centre + reach, 1)
    assert paired_difference(verdicts, baseline) == pytest.approx(expected)


def test_with_very_many_images_it_is_the_paired_t_interval_of_the_seeds():
    ours, theirs = np.array([0.5, 0.58, 0.53]), np.array([0.48, 0.5, 0.52])
    difficulty = np.arange(200_000) / 200_000
    found = paired_difference(difficulty < ours[:, None], difficulty < theirs[:, None])
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(ours, theirs).confidence_interval(), abs=1e-4)


@pytest.mark.parametrize(
    ("seeds", "images", "seed_noise", "lead"),
    [(1, 30, 0, 0.3), (1, 500, 0, 0), (3, 100, 0, 0.3), (5, 1000, 0.3, 0.1)],
)
def test_the_interval_covers_the_truth_and_is_not_idly_wide(seeds, images, seed_noise, lead):
    """An image is right if the model's skill exceeds its difficulty, which all seeds share."""
    draws = np.random.default_rng(0)
    spread = math.sqrt(1 + 0.3**2 + 0.2**2 + seed_noise**2)
    truth = stats.norm.cdf(lead / spread) - 0.5

    def verdicts(skill, difficulty):
        of_method = draws.normal(0, 0.3, images)
        of_seed = draws.normal(0, seed_noise, (seeds, 1))
        return skill + of_method + of_seed + draws.normal(0, 0.2, (seeds, images)) > difficulty

    found = []
    for difficulty in draws.normal(size=(400, images)):
        found.append(paired_difference(verdicts(lead, difficulty), verdicts(0, difficulty)))
    means, lows, highs, _ = np.array(found).T
    assert np.mean((lows <= truth) & (truth <= highs)) > 0.93
    assert np.mean(highs - lows) < 1.8 * (2 * 1.96 * means.std())
