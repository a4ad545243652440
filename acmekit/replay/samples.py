"""What a dataset yields, with Reverb's field names."""

from typing import NamedTuple

import jax
import numpy as np

from acmekit.trees import Nest


class SampleInfo(NamedTuple):
    """The fields that every supported Reverb reports, as they were when the item was drawn."""

    key: np.ndarray
    """uint64. Keep keys out of JAX, which would cut them to 32 bits."""
    probability: np.ndarray
    table_size: np.ndarray
    priority: np.ndarray


class ReplaySample(NamedTuple):
    info: SampleInfo
    data: Nest


def concatenate(parts: list[ReplaySample]) -> ReplaySample:
    return parts[0] if len(parts) == 1 else jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def rows_of(sample: ReplaySample, rows: slice) -> ReplaySample:
    return jax.tree.map(lambda leaf: leaf[rows], sample)
