"""The interquartile mean over seeds, with a bootstrap interval (Agarwal et al., 2021)."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

_RESAMPLES = 2_000


class Estimate(NamedTuple):
    """An interquartile mean (IQM) over seeds, and the ends of its 95% interval: three numbers, or three arrays."""

    iqm: float | np.ndarray
    low: float | np.ndarray
    high: float | np.ndarray


def _iqm(values: np.ndarray) -> np.ndarray:
    """The mean over the last axis without the lowest and the highest quarter, rounded down to whole values."""
    count = values.shape[-1]
    quarter = count // 4
    return np.sort(values)[..., quarter : count - quarter].mean(-1)


def estimate(values: npt.ArrayLike) -> Estimate:
    """The interquartile mean over seeds, with its 95% percentile bootstrap interval.

    Args:
        values: `[..., seed]`. With fewer than four seeds, the interquartile mean is the plain mean.

    Returns:
        An estimate whose fields have shape `[...]`. The same values always give the same interval.
    """
    scores = np.asarray(values, float)
    num_seeds = scores.shape[-1]
    resampled_seeds = np.random.default_rng(0).integers(num_seeds, size=(_RESAMPLES, num_seeds))
    rows = scores.reshape(-1, num_seeds)
    intervals = np.array([np.percentile(_iqm(row[resampled_seeds]), [2.5, 97.5]) for row in rows])
    low, high = intervals.T.reshape(2, *scores.shape[:-1])
    return Estimate(_iqm(scores), low, high)
