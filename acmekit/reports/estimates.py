"""The interquartile mean over seeds, with a bootstrap interval (Agarwal et al., 2021)."""

from typing import Any, NamedTuple

import numpy as np

_RESAMPLES = 2_000


class Estimate(NamedTuple):
    iqm: Any
    low: Any
    high: Any


def _iqm(values: np.ndarray) -> np.ndarray:
    """Over the last axis, without the lowest and the highest quarter, rounded down: below four seeds, the mean."""
    count = values.shape[-1]
    return np.sort(values)[..., count // 4 : count - count // 4].mean(-1)


def estimate(values: Any) -> Estimate:
    """Of `[..., seed]` values, with the 95% percentile interval."""
    values = np.asarray(values, float)
    seeds = np.random.default_rng(0).integers(values.shape[-1], size=(_RESAMPLES, values.shape[-1]))
    bounds = np.array([np.percentile(_iqm(row[seeds]), [2.5, 97.5]) for row in values.reshape(-1, values.shape[-1])])
    return Estimate(_iqm(values), *(bound.reshape(values.shape[:-1])[()] for bound in bounds.T))
