"""The cluster bootstrap: groups, such as patients, are resampled with replacement."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 1000


def draw_resample_counts(groups: ArrayLike) -> np.ndarray:
    """Draw how often each of n rows occurs in each resample, as `(RESAMPLE_COUNT, n)`.

    The same groups always give the same draws, so the resamples of two models are paired.
    """
    names, group_index = np.unique(groups, return_inverse=True)
    probabilities = np.full(len(names), 1 / len(names))
    counts = np.random.default_rng(0).multinomial(len(names), probabilities, RESAMPLE_COUNT)
    return counts[:, group_index]


def compute_interval(values: ArrayLike) -> tuple[float, float]:
    """Compute the 95% percentile interval of the resamples' values, ignoring any NaN."""
    finite = np.asarray(values, float)
    finite = finite[np.isfinite(finite)]
    low, high = np.percentile(finite, [2.5, 97.5]).tolist() if len(finite) else (np.nan, np.nan)
    return low, high


def bootstrap_statistic(
    statistic: Callable[[np.ndarray], float], groups: ArrayLike
) -> tuple[float, float]:
    """Compute the 95% interval of `statistic(row_indices)`, which is NaN where it is undefined."""
    resample_counts = draw_resample_counts(groups)
    indices = np.arange(resample_counts.shape[1])
    return compute_interval([statistic(indices.repeat(counts)) for counts in resample_counts])
