"""The difference of two accuracies that were measured on the same images, with its interval."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

_QUANTILE = 0.975


class Difference(NamedTuple):
    """A difference of two accuracies, as a fraction, and its 95% interval."""

    mean: float
    low: float
    high: float
    seeds: int  # the pairs of runs behind it


def paired_difference(verdicts: ArrayLike, baseline: ArrayLike) -> Difference:
    """Return the accuracy of `verdicts` minus that of `baseline`, with an interval for other images and seeds.

    All seeds share their images, so the two sources of chance are taken apart. The images give the interval of
    Bonett and Price for paired proportions, and several seeds a paired t-interval. Their half-widths add in
    squares. The noise of single verdicts is in both, so the interval errs on the wide side.

    Args:
        verdicts: Whether each image is right, of shape (images,) or (seeds, images).
        baseline: The same, for the same images and seeds in the same order.
    """
    from scipy import stats

    differences = np.atleast_2d(np.asarray(verdicts).astype(float) - np.asarray(baseline).astype(float))
    seeds = len(differences)
    # One made-up image for each side keeps the interval honest where the two hardly ever disagree.
    by_image = np.append(differences.mean(axis=0), [1, -1])
    reach = stats.norm.ppf(_QUANTILE) * by_image.std() / math.sqrt(len(by_image))
    if seeds > 1:
        by_seed = differences.mean(axis=1)
        reach = math.hypot(reach, stats.t.ppf(_QUANTILE, seeds - 1) * stats.sem(by_seed))
    limit = max(1.0, np.abs(differences).max())  # gaps between two checkpoints can differ by 2
    low, high = np.clip([by_image.mean() - reach, by_image.mean() + reach], -limit, limit).tolist()
    return Difference(float(differences.mean()), low, high, seeds)
