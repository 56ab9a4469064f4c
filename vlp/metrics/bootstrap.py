"""The bootstrap: how much a score would vary over other test sets of the same size."""

from collections.abc import Callable

import numpy as np


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], counts: np.ndarray, resamples: int, seed: int = 0
) -> np.ndarray:
    """Return the statistic of each resample of a test set, in which item i occurs `counts[i]` times.

    `statistic` takes a resample's counts. Equal items may be given as one, which makes VQA's 200,000 scores a handful.
    """
    random, size = np.random.default_rng(seed), int(counts.sum())
    if size == len(counts):  # Where every item occurs once, drawing them one by one is faster.
        draws = (np.bincount(random.integers(size, size=size), minlength=size) for _ in range(resamples))
    else:
        shares = counts / size
        draws = (random.multinomial(size, shares) for _ in range(resamples))
    return np.array([statistic(draw) for draw in draws])


def interval(resampled: np.ndarray) -> np.ndarray:
    """Return the 95% interval of a statistic's resamples: [resamples, ...] -> [2, ...]."""
    return np.percentile(resampled, [2.5, 97.5], axis=0)
