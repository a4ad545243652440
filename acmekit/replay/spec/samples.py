"""What a dataset yields, with Reverb's field names."""

from typing import NamedTuple

import jax
import numpy as np

from acmekit.trees import Nest
from acmekit.types import row


class SampleInfo(NamedTuple):
    """How each item of a batch was sampled. Every field is `[batch]`.

    Attributes:
        key: The item's uint64 key, by which its priority is updated. Keep keys out of JAX, which cuts them to 32 bits.
        probability: The probability with which the item was sampled.
        table_size: The number of items that the table then held.
        priority: The item's priority at that time.
    """

    key: np.ndarray
    probability: np.ndarray
    table_size: np.ndarray
    priority: np.ndarray


class ReplaySample(NamedTuple):
    """A batch of items from a table, and how they were sampled. Every leaf has one row for each item."""

    info: SampleInfo
    data: Nest


def concatenate(parts: list[Nest]) -> Nest:
    """Several batches, in order, as one. A single batch is returned without a copy."""
    if len(parts) == 1:
        return parts[0]
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *parts)


def count_items(parts: list[ReplaySample]) -> int:
    """The number of items in several batches."""
    return sum(len(part.info.key) for part in parts)


def split(parts: list[ReplaySample], count: int) -> tuple[list[ReplaySample], list[ReplaySample]]:
    """The first `count` items of several batches, and the rest."""
    first, rest = [], []
    for part in parts:
        size = len(part.info.key)
        if count >= size:
            first.append(part)
        elif count <= 0:
            rest.append(part)
        else:
            first.append(row(part, slice(count)))
            rest.append(row(part, slice(count, None)))
        count -= size
    return first, rest
